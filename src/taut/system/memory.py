"""Map files and anonymous memory, and give their pages back to the system."""

import contextlib
import mmap
from typing import TypeAlias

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
