"""Examples of uneven length, packed several to a row. Every host plans the whole step from lengths alone."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    parts: tuple[int, ...] = ()  # for `Lanes`: the lengths of the texts that it consists of


Draw = Callable[[Picks], list[Example]]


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
            own = [examples[index] for index in indices]
            for slot, (example, (start, tokens)) in enumerate(zip(own, self._places(own), strict=True)):
                for name, values in (next(read) | {"segments": slot + 1}).items():
                    fields[name][row, tokens] = values
                for name, fact in (example.facts | {"starts": start, "present": True}).items():
                    fields[name][row, slot] = fact
        return fields

    def _places(self, row: Sequence[Example]) -> Iterator[tuple[int, slice | np.ndarray]]:
        """Where each starts, and where its tokens go."""
        edges = itertools.accumulate((example.length for example in row), initial=0)
        return ((start, slice(start, end)) for start, end in itertools.pairwise(edges))

    @property
    def row_tokens(self) -> int:
        return self.seq_len * self.token_fields["ids"].size


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lanes(Layout):
    """For examples of several texts. A row is cut into lanes that no text crosses, so attention need span only one.

    The further field `parts` is [rows, lanes, lane], and numbers the texts within each example.
    """

    lane: int

    def plan(self, examples: Sequence[Example]) -> list[list[int]]:
        rows: list[list[int]] = []
        used: list[int] = []
        for index, example in enumerate(examples):
            if not rows or len(rows[-1]) == self.per_row or not self._fit(example, used):
                rows.append([])
                self._fit(example, used := [0] * (self.seq_len // self.lane))
            rows[-1].append(index)
        return rows

    def fill(self, examples: Sequence[Example], plan: Sequence[list[int]], rows: int) -> Fields:
        fields = super().fill(examples, plan, rows)
        return fields | {"parts": fields["parts"].reshape(rows, -1, self.lane)}

    def _fit(self, example: Example, used: list[int]) -> list[int] | None:
        """First fit, longest first: where each part starts. It adds to the tokens that each lane has `used`."""
        starts = [0] * len(example.parts)
        for part, length in sorted(enumerate(example.parts), key=lambda part: -part[1]):
            if (lane := next((lane for lane, n in enumerate(used) if n + length <= self.lane), None)) is None:
                return None
            starts[part], used[lane] = lane * self.lane + used[lane], used[lane] + length
        return starts

    def _places(self, row: Sequence[Example]) -> Iterator[tuple[int, slice | np.ndarray]]:
        used = [0] * (self.seq_len // self.lane)
        for example in row:
            starts = np.array(self._fit(example, used))
            shifts = starts - np.cumsum([0, *example.parts[:-1]])
            yield starts[0], np.arange(example.length) + np.repeat(shifts, example.parts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedStream(Stream):
    """`batch_size` counts examples. The rows that they do not need are filler, which the step mostly skips."""

    draw: Draw
    layout: Layout

    def row_tokens(self, seq_len: int) -> int:
        return self.layout.row_tokens

    def rows_needed(self, picks: Picks) -> int:
        return len(self.layout.plan(self.draw(picks)))

    def assemble(self, picks_at: Callable[[np.ndarray], Picks], split: Split) -> Fields:
        picks = picks_at(np.arange(self.batch_size))
        examples = self.draw(picks.select(picks.example != FILLER))
        plan, rows = self.layout.plan(examples), split.rows(self.batch_size)
        # Usually one micro-batch, whose program need not sum gradients; otherwise a power of two, for few programs.
        rows = rows[: 1 << (max(len(plan) - 1, 0) // (rows.shape[1] * split.hosts)).bit_length()]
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
