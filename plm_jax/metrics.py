"""A run's figures, written to metrics.jsonl and as TensorBoard events."""

import collections
import itertools
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from plm_jax import hosts
from plm_jax.bucket import is_remote
from plm_jax.files import atomically

_EVAL = "eval/"
_FILE = "metrics.jsonl"
_SECONDS_BETWEEN_COPIES = 60


def as_held_out(figures: dict[str, float]) -> dict[str, float]:
    return {_EVAL + name: value for name, value in figures.items()}


def logged_rows(folder: Path) -> Iterator[dict[str, float]]:
    """A job that runs or was killed may have left half a line."""
    if (folder / _FILE).exists():
        with (folder / _FILE).open() as file:
            yield from (json.loads(line) for line in file if line.endswith("\n"))


def held_out_figures(folder: Path, step: int) -> dict[str, float]:
    row = next((row for row in logged_rows(folder) if row["step"] == step), {})
    return {name.removeprefix(_EVAL): value for name, value in row.items() if name.startswith(_EVAL)}


def listed(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in figures.items())


class MetricsLog:
    """Only the lead writes. For a bucket it writes on this machine, and sends copies."""

    def __init__(self, folder: Path, start: int, check_claim: Callable[[], None]) -> None:
        """Forgets what was logged after step `start`, since those steps are about to be run again."""
        from tensorboardX import SummaryWriter  # slow to import, and `plm prepare` has no use for it

        self._target, self._check_claim, self._sent = folder, check_claim, time.monotonic()
        self._sizes: dict[Path, int] = {}
        self._scratch = tempfile.TemporaryDirectory()
        local = folder if hosts.is_lead() and not is_remote(folder) else Path(self._scratch.name)
        self._path, self.events_folder = local / _FILE, local.absolute() / "tensorboard"
        with atomically(self._path) as copy, copy.open("w") as new:
            if start and hosts.is_lead():
                new.writelines(json.dumps(row) + "\n" for row in logged_rows(folder) if row["step"] <= start)
        self._file = self._path.open("a", buffering=1)
        self._events = SummaryWriter(str(self.events_folder), purge_step=start and start + 1, flush_secs=10)

    def write(self, step: int, values: dict[str, float]) -> None:
        self._file.write(json.dumps({"step": step, **values}) + "\n")
        for name, value in values.items():
            self._events.add_scalar(name, value, step)
        if time.monotonic() - self._sent > _SECONDS_BETWEEN_COPIES:
            self.send()

    def send(self) -> None:
        """Call it before each save: a resumed run then finds every line up to its step, and a deposed one stops."""
        self._check_claim()
        self._sent = time.monotonic()
        if hosts.is_lead() and is_remote(self._target):
            for path in filter(Path.is_file, (local := self._path.parent).rglob("*")):
                if (size := path.stat().st_size) != self._sizes.get(path):
                    with atomically(self._target.joinpath(*path.relative_to(local).parts)) as copy:
                        shutil.copyfile(path, copy)  # the events' own thread may be writing
                    self._sizes[path] = size

    def before_and_after(self) -> dict[str, tuple[float, float]]:
        """The held-out losses at step 0, if they were measured, and on the last line."""
        with self._path.open() as file:
            first = json.loads(line := next(file))
            last = json.loads(collections.deque(itertools.chain([line], file), maxlen=1)[0])
        names = {"eval/loss": "Held-out loss", "eval/general/loss": "Loss on general text"}
        return {title: (first[key], last[key]) for key, title in names.items() if first["step"] == 0 and key in first}

    def close(self) -> None:
        self._file.close()
        self._events.close()
        with self._scratch:
            self.send()
