"""The token store. docs/data.md describes its files."""

import contextlib
import functools
import itertools
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from plm_jax.data.segment import sentences, word_starts
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.errors import UserError
from plm_jax.files import atomically, read_record, write_bytes, write_record

MANIFEST = "store.json"
OFFSET = np.dtype("<i8")
_WORD_TOKENS = 1_000_000  # decoded at once


def mapped(path: Path, dtype: np.dtype | str) -> np.ndarray:
    """Arrow's maps, unlike NumPy's, hold no file descriptor, and a store has more files than a process may open."""
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype)


class Shard:
    """Whole documents as flat token ids. Each array of offsets starts at 0 and ends with the number of tokens."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = read_record(folder / "shard.json")

    @functools.cached_property
    def tokens(self) -> np.ndarray:
        return self._array("tokens", self.record["dtype"], self.record["tokens"])

    @functools.cached_property
    def sentences(self) -> np.ndarray:
        return self._array("sentences", OFFSET, self.record["sentences"] + 1)

    @functools.cached_property
    def documents(self) -> np.ndarray:
        return self._array("documents", OFFSET, self.record["documents"] + 1)

    def counts(self) -> np.ndarray:
        """How often each id occurs."""
        return np.fromfile(self.folder / "counts.bin", OFFSET)

    def _array(self, name: str, dtype: np.dtype | str, length: int) -> np.ndarray:
        path = self.folder / f"{name}.bin"
        if not path.is_file() or path.stat().st_size != length * np.dtype(dtype).itemsize:
            raise UserError(f"{path} is missing or cut short. Delete {self.folder.parent} and prepare it again.")
        return mapped(path, dtype)

    def derived(self, name: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        """Flat integers computed from the shard, such as an index for one length, and kept beside it."""
        path = self.folder / f"{name}.bin"
        if path.exists():
            return mapped(path, OFFSET)
        values = make().astype(OFFSET).ravel()
        with contextlib.suppress(OSError):  # a read-only store works, and only starts more slowly
            write_bytes(path, values.tobytes())
        return mapped(path, OFFSET) if path.exists() else values

    def word_starts(self, start: int, end: int) -> np.ndarray:
        """1 for each token of a stretch that begins a word. `mark_words` must have run."""
        return np.unpackbits(self._word_bits[start // 8 : end // 8 + 1])[start % 8 :][: end - start]

    @functools.cached_property
    def _word_bits(self) -> np.ndarray:
        return self._array("words", "u1", (self.record["tokens"] + 7) // 8)

    def mark_words(self, tokenizer: Tokenizer) -> None:
        """Writes a bit for each token that begins a word. ICU is slower than tokenizing, so this waits for a need."""
        starts = np.zeros(len(self.tokens), bool)
        edges = self.sentences[np.unique(self.sentences.searchsorted(np.arange(0, len(starts), _WORD_TOKENS)))]
        for start, end in itertools.pairwise(sorted({*edges.tolist(), len(starts)})):
            starts[start:end] = word_starts([tokenizer.surfaces[index] for index in self.tokens[start:end].tolist()])
        starts[self.sentences[:-1]] = True
        write_bytes(self.folder / "words.bin", np.packbits(starts).tobytes())


def write_shard(target: Path, batches: Iterable[list[str]], tokenizer: Tokenizer, language: str) -> None:
    """Tokenizes batches of documents, holding one batch in memory at a time."""
    dtype = "<u2" if tokenizer.vocabulary.size <= 2**16 else "<u4"
    totals = dict.fromkeys(("tokens", "sentences", "documents"), 0)
    counts = np.zeros(tokenizer.vocabulary.size, OFFSET)
    digests = {name: xxhash.xxh3_64() for name in totals}

    with atomically(target) as folder:
        folder.mkdir()

        def append(name: str, values: np.ndarray) -> None:
            digests[name].update(values.data)
            with (folder / f"{name}.bin").open("ab") as file:
                file.write(values.data)

        append("sentences", np.zeros(1, OFFSET))
        append("documents", np.zeros(1, OFFSET))
        for documents in filter(None, batches):
            split = [sentences(document, language) for document in documents]
            encoded = tokenizer.encode_sentences(split)
            ends = totals["tokens"] + np.cumsum([0, *map(len, encoded)], dtype=OFFSET)
            arrays = {  # `unique` drops what a user's tokenizer normalized away to nothing
                "tokens": np.concatenate(encoded).astype(dtype),
                "sentences": np.unique(ends)[1:],
                "documents": np.unique(ends[np.cumsum([0, *map(len, split)])])[1:],
            }
            counts += np.bincount(arrays["tokens"], minlength=len(counts))
            for name, values in arrays.items():
                append(name, values)
                totals[name] += len(values)
        (folder / "counts.bin").write_bytes(counts.tobytes())
        digest = combined_digest(digest.hexdigest() for digest in digests.values())
        write_record(folder / "shard.json", {"dtype": dtype, "digest": digest, **totals})


def combined_digest(parts: Iterable[Any]) -> str:
    return xxhash.xxh3_64_hexdigest("\n".join(map(str, parts)).encode())


class Store:
    """One source's training and held-out shards, with the tokenizer that made them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = read_record(folder / MANIFEST)
        self.train = [Shard(folder / name) for name in self.record["train"]]
        self.held_out = [Shard(folder / name) for name in self.record["held_out"]]


def total(shards: Sequence[Shard], what: str) -> int:
    return sum(shard.record[what] for shard in shards)


def copy_shards(shards: Sequence[Shard], target: Path) -> None:
    with atomically(target) as folder:
        folder.mkdir()
        for number, shard in enumerate(shards):
            shutil.copytree(shard.folder, folder / f"{number:05}", copy_function=shutil.copyfile)
