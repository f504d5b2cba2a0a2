"""Keeps a CPU step's working memory mapped from one step to the next.

XLA allocates a step's temporaries as one large block. glibc maps such a block afresh and unmaps it every time, and the
page faults then take about 40% of a small model's step. Other C libraries are left alone.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h
_GROWTH = 64 * 2**20

_libc: ctypes.CDLL | None = None
_heap_end = 0


def keep_freed_memory() -> None:
    """It affects threads that start later, so it must come before JAX starts its own."""
    global _libc
    if platform.libc_ver()[0] == "glibc":
        _libc = ctypes.CDLL(None)
        _libc.sbrk.restype = ctypes.c_size_t
        _libc.mallopt(_M_ARENA_MAX, 1)  # only the main arena can hold a block of any size
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_gaps() -> None:
    """Call between steps. Now and then the freed block cannot be reused; the heap grows, and the gap is given back."""
    global _heap_end
    if _libc and _libc.sbrk(ctypes.c_ssize_t(0)) > _heap_end + _GROWTH:
        _libc.malloc_trim(ctypes.c_size_t(0))
        _heap_end = _libc.sbrk(ctypes.c_ssize_t(0))
