"""A batch as a pure function of the seed and the step, laid out as micro-batches."""

import abc
import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction

import numpy as np

from plm_jax.data.order import Shuffle, interleave
from plm_jax.hashing import Bits, fold, root

FILLER = -1
_EXAMPLES_TO_JUDGE = 20_000
_STEPS_TO_COMPILE = 40  # about what a program costs
Fields = dict[str, np.ndarray]
HostBatch = dict[str, Fields]  # each array is [micro-batches, rows, ...]


@dataclasses.dataclass(frozen=True)
class Picks:
    """The examples wanted for some rows. A row whose example is FILLER must yield no target."""

    source: np.ndarray
    example: np.ndarray
    epoch: np.ndarray
    identity: Bits  # a seed for each example that stays the same in every epoch

    @property
    def seeds(self) -> Bits:
        return fold(self.identity, self.epoch)

    def select(self, chosen: np.ndarray) -> "Picks":
        return Picks(self.source[chosen], self.example[chosen], self.epoch[chosen], self.identity[chosen])


@dataclasses.dataclass(frozen=True)
class Split:
    """How a global batch is divided. Filler rows make up the shape, so any batch size suits any split."""

    share: Fraction = Fraction(1)  # of each stream's batch size that one micro-batch holds
    devices: int = 1
    host: int = 0
    hosts: int = 1

    def per_device(self, batch_size: int) -> int:
        return math.ceil(batch_size * self.share / self.devices)

    def rows(self, batch_size: int) -> np.ndarray:
        """This host's row numbers, [micro-batches, rows]. Those from `batch_size` up are filler."""
        micro_batches = math.ceil(1 / self.share)
        rows = np.arange(micro_batches * self.devices * self.per_device(batch_size))
        return rows.reshape(micro_batches, self.hosts, -1)[:, self.host]


@dataclasses.dataclass(frozen=True)
class Mix:
    sizes: Sequence[int]  # examples in each source
    weights: Sequence[float]
    epoch: float  # examples in one pass over the text


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stream(abc.ABC):
    """One kind of example, drawn from weighted sources. Its fields include `segments`, which is 0 on padding."""

    batch_size: int
    mix: Mix
    usual_per_row: int = 1  # examples; evaluation takes so many for each row that it has room for

    @abc.abstractmethod
    def assemble(self, picks_at: Callable[[np.ndarray], Picks], split: Split) -> Fields:
        """This host's rows, in order: of all micro-batches, or of the first ones if no host needs more.

        `picks_at` gives the examples at ascending places of the global batch.
        """

    def rows_needed(self, picks: Picks) -> int:
        return len(picks.example)

    def row_tokens(self, seq_len: int) -> int:
        return seq_len


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowStream(Stream):
    """An example to a row."""

    build: Callable[[Picks], Fields]

    def assemble(self, picks_at: Callable[[np.ndarray], Picks], split: Split) -> Fields:
        return self.build(picks_at(split.rows(self.batch_size).ravel()))


class Sampler:
    """Which examples of a stream stand in each batch."""

    def __init__(self, name: str, stream: Stream, seed: Bits) -> None:
        self._stream = stream
        self._seeds = fold(seed, name, np.arange(len(stream.mix.sizes)))
        self._shuffles = [Shuffle(size, self._seeds[source, None]) for source, size in enumerate(stream.mix.sizes)]

    def shuffled(self, step: int, slots: np.ndarray) -> Picks:
        batch_size = self._stream.batch_size
        source, example, epoch = np.zeros((3, len(slots)), np.int64)
        example[:] = FILLER
        places = (step - 1) * batch_size + slots[slots < batch_size]  # filler comes last
        for index, (own, own_places) in enumerate(interleave(places, self._stream.mix.weights)):
            source[own] = index
            epoch[own], example[own] = self._shuffles[index](own_places)
        return Picks(source, example, epoch, fold(self._seeds[source], example))

    def in_order(self, index: int, slots: np.ndarray) -> Picks:
        batch_size, starts = self._stream.batch_size, np.cumsum([0, *self._stream.mix.sizes])
        places = index * batch_size + slots
        source = starts[:-1].searchsorted(places, side="right") - 1
        example = np.where((slots < batch_size) & (places < starts[-1]), places - starts[source], FILLER)
        return Picks(source, example, np.zeros_like(slots), fold(self._seeds[source], example))


class Batches:
    def __init__(self, streams: Mapping[str, Stream], seed: int) -> None:
        self._streams = streams
        self._samplers = {name: Sampler(name, stream, root(seed)) for name, stream in streams.items()}

    def shuffled(self, step: int, split: Split) -> HostBatch:
        """The training batch of update `step`, counted from 1."""
        return self._assemble({name: functools.partial(s.shuffled, step) for name, s in self._samplers.items()}, split)

    def in_order(self, index: int, split: Split) -> HostBatch:
        return self._assemble({name: functools.partial(s.in_order, index) for name, s in self._samplers.items()}, split)

    def once_through(self) -> int:
        """How many batches `in_order` takes to give every example once."""
        return max(math.ceil(sum(stream.mix.sizes) / stream.batch_size) for stream in self._streams.values())

    def usual_rows(self, steps: range) -> int:
        """The rows to provide for a step, judged by the first ones. Packing needs fewer than `batch_size`.

        A step that needs more runs twice, in a second program. That is cheaper than padding all steps for a rare one.
        """
        name, stream = next(iter(self._streams.items()))
        first, slots = steps[: 1 + _EXAMPLES_TO_JUDGE // stream.batch_size], np.arange(stream.batch_size)
        needed = np.array([stream.rows_needed(self._samplers[name].shuffled(step, slots)) for step in first or [1]])

        def cost(rows: int) -> float:
            return rows * (np.ceil(needed / rows).mean() * len(steps) + _STEPS_TO_COMPILE * (rows < needed.max()))

        return min(set(needed.tolist()), key=lambda rows: (cost(rows), rows))

    def row_tokens(self, seq_len: int) -> int:
        return next(iter(self._streams.values())).row_tokens(seq_len)

    def _assemble(self, picks_at: Mapping[str, Callable[[np.ndarray], Picks]], split: Split) -> HostBatch:
        batch = {}
        for name, stream in self._streams.items():
            fields, rows = stream.assemble(picks_at[name], split), split.rows(stream.batch_size).shape[1]
            batch[name] = {key: array.reshape(-1, rows, *array.shape[1:]) for key, array in fields.items()}
        most = max(len(fields["segments"]) for fields in batch.values())
        return {name: {key: _padded(array, most) for key, array in own.items()} for name, own in batch.items()}


def _padded(array: np.ndarray, length: int) -> np.ndarray:
    return array if len(array) == length else np.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))


def prefetched[Item](make: Callable[[int], Item], indices: Iterable[int], ahead: int = 2) -> Iterator[Item]:
    with ThreadPoolExecutor(1, "prefetch") as thread:
        queue: collections.deque[Future[Item]] = collections.deque()
        for index in indices:
            queue.append(thread.submit(make, index))
            if len(queue) > ahead:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
