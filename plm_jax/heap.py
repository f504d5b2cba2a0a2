"""Keeps a CPU step's working memory mapped from one step to the next.

XLA allocates a step's temporaries as one large block. glibc maps such a block afresh and unmaps it every time, and the
page faults then take about 40% of a small model's step. Other C libraries are left alone.
"""

import ctypes
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h
_SETTLING_STEPS = 2
_GROWTH = 1.25

_libc: ctypes.CDLL | None = None
_steps_since_release = _settled_pages = 0


def keep_freed_memory() -> None:
    """It affects threads that start later, so it must come before JAX starts its own."""
    global _libc
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        _libc = ctypes.CDLL(None)
        _libc.mallopt(_M_ARENA_MAX, 1)  # only the main arena can hold a block of any size
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_gaps() -> None:
    """Call once a step. Now and then alignment keeps the freed block from being reused; this gives such gaps back."""
    global _steps_since_release, _settled_pages
    if not _libc:
        return
    _steps_since_release += 1
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    if _steps_since_release == _SETTLING_STEPS and _settled_pages:
        _settled_pages = resident_pages
    elif _steps_since_release > _SETTLING_STEPS and resident_pages > _settled_pages * _GROWTH:
        _libc.malloc_trim(ctypes.c_size_t(0))
        _steps_since_release, _settled_pages = 0, resident_pages
