"""What a run folder tells about its run."""

import collections
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from plm_jax.bucket import locate, name_of
from plm_jax.errors import UserError
from plm_jax.files import read_record
from plm_jax.folder import RECORD, SAMPLES, Record, RunFolder
from plm_jax.metrics import logged_rows

Curve = list[tuple[int, float]]


@dataclasses.dataclass(frozen=True)
class History:
    name: str
    record: Record
    curves: dict[str, Curve]
    samples: dict[str, Any]
    best_step: int | None

    @classmethod
    def of(cls, folder: RunFolder, name: str) -> "History":
        curves = collections.defaultdict(list)
        for row in logged_rows(folder.path):
            for figure in row.keys() - {"step"}:
                curves[figure].append((int(row["step"]), row[figure]))
        samples = read_record(path) if (path := folder.path / SAMPLES).exists() else {}
        return cls(name, folder.record(), dict(curves), samples, folder.best_step())

    def values(self, figure: str) -> list[float]:
        return [value for _, value in self.curves.get(figure, ())]

    @property
    def step(self) -> int:
        return max((curve[-1][0] for curve in self.curves.values()), default=0)

    @property
    def evaluated_step(self) -> int | None:
        """That of the best checkpoint if there is one, and otherwise of the last evaluation."""
        return self.best_step or max((step for step, _ in self.curves.get("eval/loss", ())), default=None)

    @property
    def held_out(self) -> dict[str, float]:
        curves = {name.removeprefix("eval/"): own for name, own in self.curves.items() if name.startswith("eval/")}
        step = self.evaluated_step
        return {name: value for name, own in curves.items() for at, value in own if at == step}

    def ancestry(self) -> Iterator[dict[str, Any]]:
        parent = self.record.parent
        while parent:
            yield parent
            parent = parent.get("parent")


def histories(run: str | os.PathLike[str]) -> list[History]:
    """A folder of several seeds, or of teachers and students, gives each run in it."""
    path, name = locate(run), name_of(run).rstrip("/")
    found = next(filter(None, (sorted(path.glob("*/" * depth + RECORD)) for depth in range(3))), None)
    if not found:
        raise UserError(f"{name} holds no run. Name a folder that was given to plm train or plm self-train as out=.")
    return [History.of(RunFolder(own.parent), "/".join([name, *own.parts[len(path.parts) : -1]])) for own in found]
