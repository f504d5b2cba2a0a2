"""Which example stands at each place of an endless stream. It is a closed form, so any place costs the same."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from plm_jax.hashing import Bits, fold

_BLOCK = 16  # neighbouring examples that are read close together in time
_WINDOW = 8192  # blocks whose examples are shuffled together
_SCALE = 2**20  # weights become fractions of this, so that the arithmetic is exact


def interleave(places: np.ndarray, weights: Sequence[float]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each source: which of `places` are its own, and their places within that source.

    Of the first n places the first source takes floor(n * its share); the others divide the rest in the same way.
    """
    shares = []
    slots = np.arange(len(places))
    for index, weight in enumerate(weights[:-1]):
        share = min(max(1, round(_SCALE * weight / sum(weights[index:]))), _SCALE - 1)
        before = places * share // _SCALE
        own = (places + 1) * share // _SCALE > before
        shares.append((slots[own], before[own]))
        slots, places = slots[~own], (places - before)[~own]
    return [*shares, (slots, places)]


class Shuffle:
    """A new order of `size` examples for each epoch: blocks are shuffled, then examples within a window of blocks.

    Memory is bounded by the window, and reading stays local enough for a store on slow storage.
    """

    def __init__(self, size: int, seed: Bits) -> None:
        self._size, self._seed = size, seed
        self._blocks = math.ceil(size / _BLOCK)
        self._windows = math.ceil(self._blocks / _WINDOW)
        self._window_blocks = math.ceil(self._blocks / self._windows)
        self._block_order = functools.lru_cache(2)(self._shuffle_blocks)
        self._window = functools.lru_cache(2)(self._shuffle_window)

    def __call__(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The epoch and the example at each of `places`, which ascend."""
        epochs, within = np.divmod(places, self._size)
        windows, offsets = np.divmod(within, self._window_blocks * _BLOCK)
        keys = epochs * self._windows + windows
        examples = np.empty_like(places)
        start = 0
        while start < len(places):
            end = keys.searchsorted(keys[start], side="right")
            examples[start:end] = self._window(int(epochs[start]), int(windows[start]))[offsets[start:end]]
            start = end
        return epochs, examples

    def _shuffle_blocks(self, epoch: int) -> np.ndarray:
        """The last block may be short, so it stays last and the windows keep one size."""
        return np.append(_permutation(self._blocks - 1, fold(self._seed, "blocks", epoch)), self._blocks - 1)

    def _shuffle_window(self, epoch: int, window: int) -> np.ndarray:
        blocks = self._block_order(epoch)[window * self._window_blocks :][: self._window_blocks]
        examples = (blocks[:, None] * _BLOCK + np.arange(_BLOCK)).ravel()
        examples = examples[examples < self._size]
        return examples[_permutation(len(examples), fold(self._seed, "window", epoch, window))]


def _permutation(size: int, seed: Bits) -> np.ndarray:
    """NumPy's generators may change between releases; the order of distinct hashes cannot."""
    return np.argsort(fold(seed, np.arange(size)))
