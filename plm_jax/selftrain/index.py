"""A FAISS index over one block of unit vectors: exact when small, and otherwise quantized and read from disk."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from jaxtyping import Float, Int

from plm_jax.console import progress
from plm_jax.errors import UserError

Vectors = Float[np.ndarray, "N D"]
Numbers = Int[np.ndarray, " N"]

MOST_EXACT = 250_000  # vectors; a query of so many takes about as long as one of the largest quantized block
_TRAINING_PER_LIST = 40  # FAISS asks for 39
_SEARCHED = 0.05  # of the lists
_SCANNED_PER_HIT = 20
_SPARE_HITS = 3  # four bits to a number blur the order, so this many times the hits are scored again


def write_index(path: Path, parts: Sequence[Callable[[], Vectors]], count: int, width: int) -> None:
    """Only one of the `parts` is in memory at a time."""
    index: Any
    if count <= MOST_EXACT:
        index = faiss.IndexFlatIP(width)
    else:
        lists = round(2 * math.sqrt(count))
        index = faiss.index_factory(width, f"IVF{lists},SQ4")  # between unit vectors, distance ranks as cosine does
        stride = max(1, count // (_TRAINING_PER_LIST * lists))
        index.train(np.concatenate([read()[::stride].copy() for read in parts]))
    with progress("Indexing", len(parts)) as advance:
        for done, read in enumerate(parts, 1):
            index.add(read())
            advance(done, "")
    with path.open("wb") as file:  # FAISS's own writer would not notice a full disk on closing
        faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))  # type: ignore[attr-defined]


class Index:
    def __init__(self, path: Path, *, is_exact: bool) -> None:
        try:
            self._index: Any = faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC if is_exact else faiss.IO_FLAG_MMAP)
        except RuntimeError:
            raise UserError(f"{path} is damaged. Delete it, and the same command builds it again.") from None
        self._is_exact = is_exact

    def search(
        self, queries: Vectors, hits: int, vectors: Callable[[Numbers], Vectors]
    ) -> list[tuple[Numbers, Float[np.ndarray, " N"]]]:
        """For each query the numbers and cosines of at least its best `hits`, if the block has so many."""
        size = self._index.ntotal
        if self._is_exact:
            cosines, numbers = self._index.search(queries, min(hits, size))
            return list(zip(numbers, cosines, strict=True))
        lists = math.ceil(self._index.nlist * min(1, max(_SEARCHED, _SCANNED_PER_HIT * hits / size)))
        self._index.nprobe = lists
        _, found = self._index.search(queries, min(_SPARE_HITS * hits, size))
        real = [numbers[numbers >= 0] for numbers in found]  # FAISS fills up with -1
        return [(numbers, vectors(numbers) @ query) for numbers, query in zip(real, queries, strict=True)]
