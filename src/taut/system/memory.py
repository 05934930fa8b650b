"""Map files and anonymous memory, and give their pages back to the system."""

import contextlib
import mmap
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import numpy as np

MemoryMap: TypeAlias = mmap.mmap


def map_file(descriptor: int) -> MemoryMap:
    """Map a whole file read-only. The map stays valid after the file is closed or removed."""
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)


def allocate(size: int) -> MemoryMap:
    """Return zeroed memory that becomes resident only when it is touched. A forked child gets its own copy."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    prefer_huge_pages(memory)
    return memory


def prefer_huge_pages(memory: MemoryMap) -> None:
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def try_resize(memory: MemoryMap, size: int) -> bool:
    """Resize allocated memory without a copy. Only Linux can, and only while no array refers to the memory."""
    try:
        memory.resize(size)
    except (BufferError, OSError, SystemError):
        return False
    return True


def discard(memory: MemoryMap, start: int, stop: int) -> None:
    """Free the whole pages in this range of allocated memory. Their contents are lost."""
    start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
    if start < stop:
        memory.madvise(mmap.MADV_DONTNEED, start, stop - start)


def page_out(mapped_file: MemoryMap) -> None:
    """Give a mapped file's resident pages back to the system. They are read again when they are next touched."""
    with contextlib.suppress(AttributeError, OSError):
        mapped_file.madvise(mmap.MADV_DONTNEED)


def page_out_array(array: "np.ndarray") -> None:
    """Give back the pages under an array, if it is a view of a mapped file. Leave any other array alone."""
    # LAMMPS imports this module as it starts, and must not wait for NumPy.
    import numpy as np
    from numpy.lib.array_utils import byte_bounds

    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap) or not array.size:
        return
    whole = np.frombuffer(owner, np.uint8)
    if not whole.flags.writeable:  # Allocated memory would lose its contents.
        start, stop = (address - whole.ctypes.data for address in byte_bounds(array))
        start -= start % mmap.PAGESIZE
        with contextlib.suppress(AttributeError, OSError):
            owner.madvise(mmap.MADV_DONTNEED, start, stop - start)
