"""What one machine decides before any can tokenize: which documents stay, and which parts make each shard."""

import dataclasses
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plm_jax.bucket import is_remote
from plm_jax.data import staging
from plm_jax.data.readers import File
from plm_jax.data.staging import Fate, Part, Staged
from plm_jax.data.workers import runs_of
from plm_jax.errors import UserError
from plm_jax.files import PARTIAL, atomically, read_record, write_record
from plm_jax.settings import Source

_PLAN = "plan.json"
_MAX_SHARDS = 256  # for each source; shards grow with the corpus
KINDS = {"train": Fate.TRAIN, "held_out": Fate.HELD_OUT}


@dataclasses.dataclass(frozen=True)
class Wanted:
    source: Source
    held_out: float | None  # a share of 1 holds out everything, whatever the limit; None is not for training
    limit_mb: float
    sampled: bool  # for training the tokenizer


@dataclasses.dataclass(frozen=True)
class Planned:
    """One source."""

    parts: list[Part]
    shards: dict[str, list[int]]  # the parts of each, under names such as `train-00000`
    formats: dict[str, int]
    duplicates: int


def read_plan(scratch: Path) -> list[Planned] | None:
    if not (scratch / _PLAN).exists():
        return None

    def part(name: str, first: int, documents: int, size: int) -> Part:
        return Part(scratch / name, first, documents, size, scratch / "fates")

    sources = read_record(scratch / _PLAN)["sources"]
    return [Planned([part(*place) for place in source.pop("parts")], **source) for source in sources]


def write_plan(
    scratch: Path, wanted: Sequence[Wanted], files: Sequence[list[File]], units: staging.Units | None = None
) -> None:
    staged = staging.stage(scratch, [(each.source, own) for each, own in zip(wanted, files, strict=True)], units)
    for source in staged:
        if not source.parts:
            raise UserError(f"{source.source.path} holds no text. Check the path, and data.text if it is a table.")
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=None if is_remote(scratch) else scratch) as local:
        light = staging.without_texts(staged, Path(local))
        fates = staging.drop_duplicates(Path(local), light)
        for source, each in zip(light, wanted, strict=True):
            _hold_out(source, each, fates)
        sources = [_summary(source) | {"parts": _places(whole)} for source, whole in zip(light, staged, strict=True)]
        with atomically(scratch / "fates") as path:
            shutil.copyfile(Path(local, "fates"), path)
    write_record(scratch / _PLAN, {"sources": sources})


def _hold_out(source: Staged, wanted: Wanted, fates: np.ndarray) -> None:
    if wanted.held_out is None:
        return None
    if wanted.held_out == 1:
        return staging.hold_out_all(source, fates)
    size = sum(part.size for part in source.parts)
    staging.hold_out(source, fates, min(wanted.held_out * size, wanted.limit_mb * 1e6))
    if not any(Fate.TRAIN in part.fates() for part in source.parts):
        raise UserError(
            f"{source.source.path}: every document is also in data.eval or in an earlier source, "
            "so none is left to train on. Give each its own text."
        )


def _places(source: Staged) -> list[tuple[str, int, int, int]]:
    return [("/".join(part.path.parts[-2:]), part.first, part.documents, part.size) for part in source.parts]


def _summary(source: Staged) -> dict[str, Any]:
    shards: dict[str, list[int]] = {}
    for kind, fate in KINDS.items():
        sized = {number: size for number, part in enumerate(source.parts) if (size := part.size_of(fate))}
        numbers, sizes = list(sized), list(sized.values())
        runs = runs_of(sizes, max(staging.PART_BYTES * 0.75, sum(sizes) / _MAX_SHARDS))
        shards |= {f"{kind}-{shard:05}": numbers[run] for shard, run in enumerate(runs)}
    duplicates = sum(int((part.fates() == Fate.DUPLICATE).sum()) for part in source.parts)
    return {"shards": shards, "formats": source.formats, "duplicates": duplicates}
