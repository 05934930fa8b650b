"""Map files and anonymous memory, and give their pages back to the system."""

import contextlib
import mmap
import sys
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import numpy as np

if sys.platform == "win32":
    from taut.system import kernel32

MemoryMap: TypeAlias = mmap.mmap


def map_file(descriptor: int) -> MemoryMap:
    """Map a whole file read-only. The map stays valid after the file is closed or removed.

    Windows lets no one remove the file until the map is freed.
    """
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)


def allocate(size: int) -> MemoryMap:
    """Return zeroed memory that becomes resident only when it is touched. A forked child gets its own copy."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    prefer_huge_pages(memory)
    return memory


def prefer_huge_pages(memory: MemoryMap) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)


def try_resize(memory: MemoryMap, size: int) -> bool:
    """Resize allocated memory without a copy. Only Linux can, and only while no array refers to the memory."""
    if sys.platform != "linux":  # On macOS the method fails or is missing, and on Windows it copies.
        return False
    try:
        memory.resize(size)
    except (BufferError, OSError, SystemError):
        return False
    return True


def discard(memory: MemoryMap, start: int, stop: int) -> None:
    """Free the whole pages in this range of allocated memory. Their contents are lost."""
    start, stop = start + -start % mmap.PAGESIZE, min(stop - stop % mmap.PAGESIZE, len(memory))
    if start >= stop:
        return
    if sys.platform == "win32":
        reset, read_write = 0x80000, 4  # After MEM_RESET, the pages are dropped and not written to the paging file.
        kernel32.VirtualAlloc(_address(memory) + start, stop - start, reset, read_write)
        _evict(memory, start, stop)
    elif sys.platform == "darwin":  # There, MADV_DONTNEED keeps the contents.
        memory.madvise(mmap.MADV_FREE, start, stop - start)
    else:
        memory.madvise(mmap.MADV_DONTNEED, start, stop - start)


def page_out(mapped_file: MemoryMap) -> None:
    """Give a mapped file's resident pages back to the system. They are read again when they are next touched."""
    _evict(mapped_file, 0, len(mapped_file))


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
        _evict(owner, start - start % mmap.PAGESIZE, stop)


def _evict(memory: MemoryMap, start: int, stop: int) -> None:
    if sys.platform == "win32":  # Unlocking pages that are not locked takes them out of the working set.
        kernel32.VirtualUnlock(_address(memory) + start, stop - start)
    else:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_DONTNEED, start, stop - start)


def _address(memory: MemoryMap) -> int:
    import numpy as np

    return np.frombuffer(memory, np.uint8).ctypes.data
