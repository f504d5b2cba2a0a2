"""A run's figures, written to metrics.jsonl and as TensorBoard events."""

import json
from pathlib import Path

from tensorboardX import SummaryWriter

from plm_jax.files import atomically


class MetricsLog:
    def __init__(self, folder: Path, start: int) -> None:
        """Forgets what was logged after step `start`, since those steps are about to be run again."""
        path = folder / "metrics.jsonl"
        path.touch()
        with atomically(path) as copy, path.open() as old, copy.open("w") as new:
            new.writelines(line for line in old if line.endswith("\n") and json.loads(line)["step"] <= start)
        self._file = path.open("a", buffering=1)
        self._events = SummaryWriter(str(folder.absolute() / "tensorboard"), purge_step=start + 1, flush_secs=10)

    def write(self, step: int, values: dict[str, float]) -> None:
        self._file.write(json.dumps({"step": step, **values}) + "\n")
        for name, value in values.items():
            self._events.add_scalar(name, value, step)

    def close(self) -> None:
        self._file.close()
        self._events.close()
