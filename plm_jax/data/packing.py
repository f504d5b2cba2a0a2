"""Examples of uneven length, packed several to a row. Every host plans the whole step from lengths alone."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from plm_jax.bucket import concurrently
from plm_jax.data.batches import FILLER, Fields, Picks, Split, Stream


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    """Its tokens are read only by the host that gets it."""

    length: int
    read: Callable[[], Fields]  # arrays with an entry for each token
    facts: dict[str, Any]  # such as its label and its seed


@dataclasses.dataclass(frozen=True)
class Layout:
    """Rows of examples. Their fields are `segments` and those of `token_fields`, each [rows, seq_len, ...]; and
    `starts`, `present` and those of `fact_fields`, each [rows, per_row, ...].
    """

    seq_len: int
    per_row: int
    token_fields: Mapping[str, Any]  # each with its value on padding, which gives its type and any further axes
    fact_fields: Mapping[str, DTypeLike]
    remote: bool = False  # whether reading an example may wait on a bucket

    def plan(self, examples: Sequence[Example]) -> list[list[int]]:
        return pack([example.length for example in examples], self.seq_len, self.per_row)

    def fill(self, examples: Sequence[Example], plan: Sequence[list[int]], rows: int) -> Fields:
        """The rows beyond the plan are filler."""
        by_token, by_example = (rows, self.seq_len), (rows, self.per_row)
        fields = {name: np.full(by_token + padding.shape, padding) for name, padding in self.token_fields.items()}
        fields |= {name: np.zeros(by_example, kind) for name, kind in self.fact_fields.items()}
        fields |= {"segments": np.zeros(by_token, np.int32), "starts": np.zeros(by_example, np.int32)}
        fields["present"] = np.zeros(by_example, bool)
        read = concurrently(lambda index: examples[index].read(), itertools.chain(*plan), remote=self.remote)
        for row, indices in enumerate(plan):
            start = 0
            for slot, example in enumerate(examples[index] for index in indices):
                for name, values in (next(read) | {"segments": slot + 1}).items():
                    fields[name][row, start : start + example.length] = values
                for name, fact in (example.facts | {"starts": start, "present": True}).items():
                    fields[name][row, slot] = fact
                start += example.length
        return fields

    @property
    def row_tokens(self) -> int:
        return self.seq_len * self.token_fields["ids"].size


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedStream(Stream):
    """`batch_size` counts examples. The rows that they do not need are filler, which the step mostly skips."""

    draw: Callable[[Picks], list[Example]]
    layout: Layout

    def row_tokens(self, seq_len: int) -> int:
        return self.layout.row_tokens

    def rows_needed(self, picks: Picks) -> int:
        return len(self.layout.plan(self.draw(picks)))

    def assemble(self, picks_at: Callable[[np.ndarray], Picks], split: Split) -> Fields:
        picks = picks_at(np.arange(self.batch_size))
        examples = self.draw(picks.select(picks.example != FILLER))
        plan, rows = self.layout.plan(examples), split.rows(self.batch_size)
        if len(plan) <= rows.shape[1] * split.hosts:  # the usual case, whose program need not sum gradients
            rows = rows[:1]
        return self.layout.fill(examples, [plan[row] for row in rows[rows < len(plan)].tolist()], rows.size)


def pack(lengths: Sequence[int], room: int, per_row: int) -> list[list[int]]:
    """Best fit, longest first: the examples of each row."""
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # sorted (free tokens, row)
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect.bisect_left(gaps, (lengths[index], -math.inf))
        free, row = gaps.pop(place) if place < len(gaps) else (room, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        if len(rows[row]) < per_row:
            bisect.insort(gaps, (free - lengths[index], row))
    return rows
