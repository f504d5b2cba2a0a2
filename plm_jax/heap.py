"""Keeps a CPU step's working memory mapped from one step to the next.

XLA allocates a step's temporaries as one large block. glibc maps such a block afresh and unmaps it every time, and the
page faults then take about 40% of a small model's step. Other C libraries are left alone.
"""

import ctypes
import importlib.util
import mmap
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h
_MADV_HUGEPAGE = 14  # from mman.h
_SETTLING_STEPS = 8  # two steps are under way at once, so the usual size takes a few to show
_GROWTH = 1.5

_libc: ctypes.CDLL | None = None
_steps_since_release = _settled_pages = 0


def keep_freed_memory() -> None:
    """Call it before importing libraries: a thread that has started keeps an arena, which later threads then share."""
    global _libc
    plugins = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))  # asking JAX would start its threads
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not plugins
    if not _libc and on_cpu and platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        _libc = ctypes.CDLL(None)
        _libc.mallopt(_M_ARENA_MAX, 1)  # only the main arena can hold a block of any size
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)
        _reserve_huge_pages(_libc)


def _reserve_huge_pages(libc: ctypes.CDLL) -> None:
    """When the block does move, huge pages make its faults cheap. This takes addresses, and no memory."""
    import resource

    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return
    size = os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE
    libc.valloc.restype = ctypes.c_void_p
    if start := libc.valloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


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
        _reserve_huge_pages(_libc)
        _steps_since_release, _settled_pages = 0, resident_pages
