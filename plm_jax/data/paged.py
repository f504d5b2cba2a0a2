"""Arrays in a bucket, read as they are used. Pages stay in a nameless local file, so each is fetched about once."""

import functools
import os
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np

from plm_jax.bucket import read_range
from plm_jax.errors import UserError
from plm_jax.files import cache_folder

_PAGE_BYTES = 2**18  # few enough requests to be cheap, and a cold step's rows still come in well under a second
_DISK_SHARE = 0.5  # of what was free; beyond it, just the bytes that a row needs are fetched


class _Pages:
    def __init__(self) -> None:
        cache_folder().mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        self._room = shutil.disk_usage(cache_folder()).free * _DISK_SHARE
        self._end, self._lock = 0, threading.Lock()

    @property
    def is_full(self) -> bool:
        return self._end >= self._room

    def keep(self, page: bytes) -> int:
        with self._lock:
            place, self._end = self._end, self._end + len(page)
            self._file.write(page)
            self._file.flush()
        return place

    def read(self, place: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, place)


_pages = functools.cache(_Pages)


class Paged:
    """Takes an index or a slice without a step, and gives what an array would."""

    def __init__(self, path: Path, dtype: np.dtype, length: int) -> None:
        self._path, self._dtype, self._length = path, dtype, length
        self._pages = _pages()
        self._places: dict[int, int] = {}
        self._fetching: dict[int, threading.Lock] = {}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self[index : index + 1 or None][0]
        start, end = (edge * self._dtype.itemsize for edge in index.indices(self._length)[:2])
        numbers = range(start // _PAGE_BYTES, -(-end // _PAGE_BYTES)) if start < end else ()
        return np.frombuffer(b"".join(self._part(number, start, end) for number in numbers), self._dtype)

    def _part(self, number: int, start: int, end: int) -> bytes:
        """What that page holds of those bytes."""
        first = number * _PAGE_BYTES
        last = min(first + _PAGE_BYTES, self._length * self._dtype.itemsize)
        start, end = max(start, first), min(end, last)
        if number not in self._places:
            if self._pages.is_full:
                return self._fetch(start, end)
            with self._fetching.setdefault(number, threading.Lock()):
                if number not in self._places:
                    self._places[number] = self._pages.keep(self._fetch(first, last))
            self._fetching.pop(number, None)
        return self._pages.read(self._places[number] + start - first, end - start)

    def _fetch(self, start: int, end: int) -> bytes:
        if len(content := read_range(self._path, start, end)) != end - start:
            raise damaged(self._path)
        return content


def damaged(path: Path) -> UserError:
    return UserError(f"{path} is missing or cut short. Delete {path.parent}, and prepare the store again.")
