"""One writer to a folder. However a holder dies, the next job gets the lock."""

import contextlib
import threading
import time
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from plm_jax.bucket import is_remote
from plm_jax.errors import TrainingError

LOCK = ".lock"
_RENEWAL_SECONDS = 3  # a bucket takes one write to an object each second
_LAPSE_SECONDS = 15


@contextlib.contextmanager
def locked(folder: Path, when_busy: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Unless `when_busy` raises, it waits for a live holder. It yields a check that the lock is still held."""
    lock = _Lease(folder / LOCK) if is_remote(folder) else _SystemLock(folder / LOCK)
    if not lock.take():
        when_busy()
        while not lock.take():
            time.sleep(0.2)
    try:
        yield lock.check
    finally:
        lock.release()


class _SystemLock:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(path)
        self.release = self._lock.release

    def take(self) -> bool:
        with contextlib.suppress(filelock.Timeout):
            self._lock.acquire(timeout=0)
        return self._lock.is_locked

    def check(self) -> None:
        """The system keeps it until this process ends."""


class _Lease:
    """Holders are numbered. Each keeps writing the time into its own file, and empties it when done.

    A bucket lets only one job create the next file. That file also tells a holder which was merely stalled to stop.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._number, self._done = folder, 0, threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="lease", daemon=True)

    def take(self) -> bool:
        last = max((int(path.name) for path in self._folder.glob("*")), default=0)
        if last and self._is_alive(last):
            return False
        self._number = last + 1
        try:
            self._write(str(time.time()), "create")
        except FileExistsError:
            return False
        self._renewing.start()
        return True

    def _is_alive(self, number: int) -> bool:
        file = self._folder / str(number)
        if not (renewed := file.read_bytes()):
            return False
        # The holder's clock may be off, so a wait is never skipped, nor longer than a lapse.
        wait = min(max(float(renewed) + _LAPSE_SECONDS - time.time(), 2 * _RENEWAL_SECONDS), _LAPSE_SECONDS)
        deadline = time.monotonic() + wait
        while (latest := file.read_bytes()) == renewed and time.monotonic() < deadline:
            time.sleep(_RENEWAL_SECONDS / 3)
        return latest not in (renewed, b"")

    def _renew(self) -> None:
        while not self._done.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # the next try may get through, and `check` guards the folder
                self._write(str(time.time()))

    def check(self) -> None:
        if (self._folder / str(self._number + 1)).exists():
            raise TrainingError(f"Another job took over {self._folder.parent} while this one was stalled or cut off.")

    def release(self) -> None:
        self._done.set()
        self._renewing.join()
        with contextlib.suppress(Exception):  # it lapses
            self._write("")

    def _write(self, content: str, mode: str = "overwrite") -> None:
        file = typing.cast(Any, self._folder / str(self._number))
        file.fs.pipe_file(file.path, content.encode(), mode=mode)
