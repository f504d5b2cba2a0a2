"""Examples of uneven length, packed several to a row. Every host plans the whole step from lengths alone."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from plm_jax.data.batches import FILLER, Fields, Picks, Split, Stream


@dataclasses.dataclass(frozen=True)
class Example:
    """Its tokens are read only by the host that gets it."""

    length: int
    read: Callable[[], Fields]  # arrays with an entry for each token
    facts: dict[str, int]  # such as its label and its seed


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedStream(Stream):
    """`batch_size` counts examples. The rows that they do not need are filler, which the step mostly skips.

    Its fields are `segments` and those of `token_fields`, each [rows, seq_len]; and `starts`, `present` and those of
    `fact_fields`, each [rows, most examples in a row].
    """

    draw: Callable[[Picks], list[Example]]
    seq_len: int
    token_fields: dict[str, np.generic]  # each with its value on padding
    fact_fields: dict[str, type[np.generic]]

    @property
    def per_row(self) -> int:
        return max(4, self.seq_len // 32)

    def rows_needed(self, picks: Picks) -> int:
        return len(pack([example.length for example in self.draw(picks)], self.seq_len, self.per_row))

    def assemble(self, picks_at: Callable[[np.ndarray], Picks], split: Split) -> Fields:
        picks = picks_at(np.arange(self.batch_size))
        examples = self.draw(picks.select(picks.example != FILLER))
        plan = pack([example.length for example in examples], self.seq_len, self.per_row)
        rows = split.rows(self.batch_size).ravel()

        by_token, by_example = (len(rows), self.seq_len), (len(rows), self.per_row)
        fields = {name: np.full(by_token, padding) for name, padding in self.token_fields.items()}
        fields |= {name: np.zeros(by_example, kind) for name, kind in self.fact_fields.items()}
        fields |= {"segments": np.zeros(by_token, np.int32), "starts": np.zeros(by_example, np.int32)}
        fields["present"] = np.zeros(by_example, bool)
        for local, row in enumerate(rows[rows < len(plan)].tolist()):
            start = 0
            for slot, example in enumerate(examples[index] for index in plan[row]):
                for name, values in (example.read() | {"segments": slot + 1}).items():
                    fields[name][local, start : start + example.length] = values
                for name, fact in (example.facts | {"starts": start, "present": True}).items():
                    fields[name][local, slot] = fact
                start += example.length
        return fields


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
