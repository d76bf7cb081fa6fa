"""Tunes glibc's allocator for a process that makes and drops large bodies all the time. Elsewhere it does nothing."""

import ctypes
import sys

# The numbers of settings in malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_ARENA_MAX = -8


def reuse_memory(largest: int) -> None:
    """Let a body of up to so many bytes reuse the memory that any thread has freed, which spares it page faults."""
    _call_glibc("mallopt", _ARENA_MAX, 1)
    _call_glibc("mallopt", _MMAP_THRESHOLD, largest)
    _call_glibc("mallopt", _TRIM_THRESHOLD, 2 * largest)


def release_memory() -> None:
    """Give free memory back to the system. The allocator keeps the holes that bodies leave, unless it is asked."""
    _call_glibc("malloc_trim", ctypes.c_size_t(0))


def _call_glibc(name: str, *arguments: object) -> None:
    """Call a function of the C library, where that has it."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, name):
            getattr(libc, name)(*arguments)
