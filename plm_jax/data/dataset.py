"""The labelled records of one run, their held-out share, and an account of them for the user."""

import collections
import dataclasses
import json
import posixpath
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import xxhash

from plm_jax.data.columns import Columns
from plm_jax.data.material import COLUMN_KEYS, Material
from plm_jax.data.records import Record, Table
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.errors import UserError
from plm_jax.files import write_bytes
from plm_jax.settings import Data

HELD_OUT = "held_out.jsonl"
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(dev|val|valid|validation|test)(?![a-z])")


@dataclasses.dataclass(frozen=True)
class Read:
    """What one file gave."""

    table: Table
    records: list[Record]


@dataclasses.dataclass(frozen=True)
class Dataset(Material):
    tokenizer: Tokenizer
    train: list[Record]
    held_out: list[Record]
    files: list[Read]  # for training, then for evaluation

    keys: ClassVar[tuple[str, ...]] = COLUMN_KEYS

    @property
    def columns(self) -> Columns:
        return {role: names for role, names in self.files[0].table.columns.items() if role != "id"}

    def identity(self) -> dict[str, object]:
        return {"train": digest(self.train), "held_out": digest(self.held_out)}

    def save_held_out(self, folder: Path) -> None:
        if self.held_out:
            write_rows(folder / HELD_OUT, map(Record.values, self.held_out))

    def describe(self) -> str:
        inputs = set(map(same_input, self.train))
        seen = sum(same_input(record) in inputs for record in self.held_out)
        held_out = f"{len(self.held_out):,} held out" + f", of which {seen:,} are among the former too" * bool(seen)
        remark = held_out if self.held_out else "none held out; to evaluate, give data.eval"
        return f"{describe_files(self.files)}\nExamples      {len(self.train):,} for training; {remark}"


def digest(records: Sequence[Record]) -> str:
    content = json.dumps([(each.text, each.text_pair, each.choices, each.label) for each in records])
    content += "".join(json.dumps(each.scores) for each in records if each.scores)
    content += "".join(json.dumps(each.turns) for each in records if each.turns)
    return f"{len(records):,} examples, digest {xxhash.xxh3_64_hexdigest(content.encode())}"


def describe_files(files: Sequence[Read]) -> str:
    lines = []
    for read in files[:10]:
        empty = sum(not any(map(str.strip, record.text)) for record in read.records)
        lines += [
            str(read.table.name),
            f"  records     {len(read.records):,} as {read.table.kind}" + f", {empty:,} with no text" * bool(empty),
            f"  columns     {read.table.describe_columns()}",
            f"  first       {_shortened(read.records[0].values())}",
        ]
    return "\n".join(lines)


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    write_bytes(path, "".join(lines).encode(errors="replace"))


def _shortened(values: dict[str, Any]) -> str:
    return ", ".join(
        f"{role} {(shown := repr(value))[:70]}{'...' * (len(shown) > 70)}" for role, value in values.items()
    )


def same_input(record: Record) -> str:
    """Case and spacing aside."""
    return repr([" ".join(str(part).casefold().split()) for part in (record.text, record.text_pair, record.choices)])


def check_training_names(files: Sequence[Path | str], source: str) -> None:
    """A folder or a glob easily takes in the test set. Subfolders name splits as often as files do."""
    shared = posixpath.commonpath(paths := list(map(str, files)))
    names = [posixpath.relpath(path, shared).lower() for path in paths]
    if any("train" in name for name in names) and (
        others := [name for name in names if _HELD_OUT_NAME.search(name) and "train" not in name]
    ):
        raise UserError(
            f"{source} takes in {others[0]} too. Name the training files alone, or list each that is meant."
        )


def hold_out(
    records: list[Record], data: Data, stratum: Callable[[Record], Hashable], group: Callable[[Record], str]
) -> tuple[list[Record], list[Record]]:
    """Takes the same share of each stratum, and never all of one. A group, such as equal texts, stays together.

    The choice follows from the content alone, so every seed and every order of the file has the same split.
    """
    groups: dict[str, list[int]] = collections.defaultdict(list)
    for index, record in enumerate(records):
        groups[group(record)].append(index)
    strata: dict[str, list[list[int]]] = collections.defaultdict(list)
    for name in sorted(groups, key=lambda name: xxhash.xxh3_64_intdigest(name.encode())):
        strata[min(repr(stratum(records[index])) for index in groups[name])].append(groups[name])

    share = min(data.held_out, data.held_out_mb * 1e6 / sum(len(same_input(each).encode()) for each in records))
    held: set[int] = set()
    owed = 0.0  # carried from one stratum to the next, or many small ones would give nothing
    for _, own in sorted(strata.items()):
        owed += share * sum(map(len, own))
        for members in own[:-1]:
            if owed < len(members) / 2:
                break
            held.update(members)
            owed -= len(members)
        owed = min(owed, 1)
    train, held_out = (
        [each for index, each in enumerate(records) if (index in held) == side] for side in (False, True)
    )
    return train, held_out
