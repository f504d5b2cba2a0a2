"""A run's figures, written to metrics.jsonl and as TensorBoard events."""

import collections
import itertools
import json
from pathlib import Path

from plm_jax.files import atomically

_EVAL = "eval/"
_FILE = "metrics.jsonl"


def as_held_out(figures: dict[str, float]) -> dict[str, float]:
    return {_EVAL + name: value for name, value in figures.items()}


def held_out_figures(folder: Path, step: int) -> dict[str, float]:
    with (folder / _FILE).open() as file:
        row: dict[str, float] = next((row for row in map(json.loads, file) if row["step"] == step), {})
    return {name.removeprefix(_EVAL): value for name, value in row.items() if name.startswith(_EVAL)}


def listed(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in figures.items())


class MetricsLog:
    def __init__(self, folder: Path, start: int) -> None:
        """Forgets what was logged after step `start`, since those steps are about to be run again."""
        from tensorboardX import SummaryWriter  # slow to import, and `plm prepare` has no use for it

        self._path = path = folder / _FILE
        path.touch()
        with atomically(path) as copy, path.open() as old, copy.open("w") as new:
            new.writelines(line for line in old if line.endswith("\n") and start and json.loads(line)["step"] <= start)
        self._file = path.open("a", buffering=1)
        self._events = SummaryWriter(
            str(folder.absolute() / "tensorboard"), purge_step=start and start + 1, flush_secs=10
        )

    def write(self, step: int, values: dict[str, float]) -> None:
        self._file.write(json.dumps({"step": step, **values}) + "\n")
        for name, value in values.items():
            self._events.add_scalar(name, value, step)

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
