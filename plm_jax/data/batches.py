"""A batch as a pure function of the seed and the step, laid out as micro-batches."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from plm_jax.data.order import Shuffle, interleave
from plm_jax.hashing import Bits, fold, root

FILLER = -1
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


@dataclasses.dataclass(frozen=True)
class Stream:
    """One kind of example, drawn from weighted sources. Its fields include `segments`, which is 0 on padding."""

    build: Callable[[Picks], Fields]
    batch_size: int
    sizes: Sequence[int]  # examples in each source
    weights: Sequence[float]


@dataclasses.dataclass(frozen=True)
class Split:
    """How a global batch is divided. Filler rows make up the shape, so any batch size suits any split."""

    micro_batches: int = 1
    devices: int = 1
    host: int = 0
    hosts: int = 1

    def rows(self, batch_size: int) -> np.ndarray:
        """This host's row numbers, [micro-batches, rows]. Those from `batch_size` up are filler."""
        per_device = math.ceil(batch_size / self.micro_batches / self.devices)
        rows = np.arange(self.micro_batches * self.devices * per_device)
        return rows.reshape(self.micro_batches, self.hosts, -1)[:, self.host]


class Batches:
    def __init__(self, streams: Mapping[str, Stream], seed: int, split: Split) -> None:
        self._streams = streams
        self._rows = {name: split.rows(stream.batch_size) for name, stream in streams.items()}
        self._seeds = {name: fold(root(seed), name, np.arange(len(s.sizes))) for name, s in streams.items()}
        self._shuffles = {
            name: [Shuffle(size, self._seeds[name][source, None]) for source, size in enumerate(stream.sizes)]
            for name, stream in streams.items()
        }

    def shuffled(self, step: int) -> HostBatch:
        """The training batch of update `step`, counted from 1."""
        batch = {}
        for name, stream in self._streams.items():
            rows = self._rows[name].ravel()
            source, example, epoch = np.zeros((3, len(rows)), np.int64)
            example[:] = FILLER
            places = (step - 1) * stream.batch_size + rows[rows < stream.batch_size]  # filler rows come last
            for index, (slots, own_places) in enumerate(interleave(places, stream.weights)):
                source[slots] = index
                epoch[slots], example[slots] = self._shuffles[name][index](own_places)
            batch[name] = self._build(name, source, example, epoch)
        return batch

    def once_through(self) -> int:
        """How many batches `in_order` takes to give every example once."""
        return max(math.ceil(sum(stream.sizes) / stream.batch_size) for stream in self._streams.values())

    def in_order(self, index: int) -> HostBatch:
        batch = {}
        for name, stream in self._streams.items():
            rows, starts = self._rows[name].ravel(), np.cumsum([0, *stream.sizes])
            places = index * stream.batch_size + rows
            source = starts[:-1].searchsorted(places, side="right") - 1
            example = np.where((rows < stream.batch_size) & (places < starts[-1]), places - starts[source], FILLER)
            batch[name] = self._build(name, source, example, np.zeros_like(rows))
        return batch

    def _build(self, name: str, source: np.ndarray, example: np.ndarray, epoch: np.ndarray) -> Fields:
        fields = self._streams[name].build(Picks(source, example, epoch, fold(self._seeds[name][source], example)))
        return {key: array.reshape(self._rows[name].shape + array.shape[1:]) for key, array in fields.items()}


Item = TypeVar("Item")


def prefetched(make: Callable[[int], Item], indices: Iterable[int], ahead: int = 2) -> Iterator[Item]:
    with ThreadPoolExecutor(1, "prefetch") as thread:
        queue: collections.deque[Future[Item]] = collections.deque()
        for index in indices:
            queue.append(thread.submit(make, index))
            if len(queue) > ahead:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
