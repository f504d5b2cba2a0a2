"""The token store. docs/data.md describes its files."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from plm_jax import hosts
from plm_jax.bucket import concurrently, is_remote, read_range
from plm_jax.data.paged import Paged, damaged
from plm_jax.data.segment import sentences, word_starts
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.data.workers import in_parallel
from plm_jax.files import atomically, read_record, write_bytes, write_record

MANIFEST, SHARD_RECORD = "store.json", "shard.json"
OFFSET = np.dtype("<i8")
_WORD_TOKENS = 1_000_000  # decoded at once
_WORTH_WORKERS = 50_000_000  # tokens to index
_SHARDS_AT_ONCE = 32
_END = b"end of index"

Sliced = np.ndarray | Paged
MakeIndex = Callable[["Shard"], np.ndarray]


def mapped(path: Path, dtype: np.dtype | str) -> np.ndarray:
    """Arrow's maps, unlike NumPy's, hold no file descriptor, and a store has more files than a process may open."""
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype)


def whole(path: Path, dtype: np.dtype, length: int) -> np.ndarray:
    if not path.is_file() or path.stat().st_size != length * dtype.itemsize:
        raise damaged(path)
    return np.frombuffer(path.read_bytes(), dtype) if is_remote(path) else mapped(path, dtype)


def token_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocabulary.size <= 2**16 else "<u4"


class Shard:
    """Whole documents as flat token ids. Each array of offsets starts at 0 and ends with the number of tokens.

    From a bucket, `tokens`, `sentences` and `documents` are fetched whole. Training reads through `sliced` instead.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.record = record = read_record(folder / SHARD_RECORD)
        except FileNotFoundError:
            raise damaged(folder / SHARD_RECORD) from None
        self._shapes: dict[str, tuple[np.dtype, int]] = {
            name: (OFFSET, record[name] + 1) for name in ("sentences", "documents")
        }
        self._shapes["tokens"] = np.dtype(record["dtype"]), record["tokens"]
        self._shapes["words"] = np.dtype("u1"), (record["tokens"] + 7) // 8
        self._sliced: dict[str, Sliced] = {}

    @functools.cached_property
    def tokens(self) -> np.ndarray:
        return self._whole("tokens")

    @functools.cached_property
    def sentences(self) -> np.ndarray:
        return self._whole("sentences")

    @functools.cached_property
    def documents(self) -> np.ndarray:
        return self._whole("documents")

    def sliced(self, name: str) -> Sliced:
        """An array of which only the parts that are used are read."""
        if name not in self._sliced:
            path = self.folder / f"{name}.bin"
            self._sliced[name] = Paged(path, *self._shapes[name]) if is_remote(path) else self._whole(name)
        return self._sliced[name]

    def counts(self) -> np.ndarray:
        """How often each id occurs."""
        try:
            content = (path := self.folder / "counts.bin").read_bytes()
        except FileNotFoundError:
            raise damaged(path) from None
        counts = np.frombuffer(content, OFFSET, len(content) // OFFSET.itemsize)
        if len(content) % OFFSET.itemsize or counts.sum() != self.record["tokens"]:
            raise damaged(path)
        return counts

    def _whole(self, name: str) -> np.ndarray:
        return whole(self.folder / f"{name}.bin", *self._shapes[name])

    def index(self, name: str, make: MakeIndex, columns: int) -> Sliced:
        """Rows of integers computed from the shard, as for one length, and kept beside it."""
        path, row = self.folder / f"{name}.index", np.dtype((OFFSET, (columns,)))
        if not _is_whole_index(path) and (values := self.write_index(name, make)) is not None:
            return values.reshape(-1, columns)
        if is_remote(path):
            return Paged(path, row, (path.stat().st_size - len(_END)) // row.itemsize)
        return mapped(path, "u1")[: -len(_END)].view(OFFSET).reshape(-1, columns)

    def write_index(self, name: str, make: MakeIndex) -> np.ndarray | None:
        """It gives the values back if they cannot be kept: a read-only store works, and only starts more slowly."""
        values = make(Shard(self.folder)).astype(OFFSET)  # what the copy fetches is freed with it
        with contextlib.suppress(OSError):
            write_bytes(self.folder / f"{name}.index", values.tobytes() + _END)
            return None
        return values

    def word_starts(self, start: int, end: int) -> np.ndarray:
        """1 for each token of a stretch that begins a word. `mark_words` must have run."""
        return np.unpackbits(self.sliced("words")[start // 8 : end // 8 + 1])[start % 8 :][: end - start]

    def mark_words(self, tokenizer: Tokenizer) -> None:
        """Writes a bit for each token that begins a word. ICU is slower than tokenizing, so this waits for a need."""
        starts = np.zeros(len(self.tokens), bool)
        edges = self.sentences[np.unique(self.sentences.searchsorted(np.arange(0, len(starts), _WORD_TOKENS)))]
        for start, end in itertools.pairwise(sorted({*edges.tolist(), len(starts)})):
            starts[start:end] = word_starts([tokenizer.surfaces[index] for index in self.tokens[start:end].tolist()])
        starts[self.sentences[:-1]] = True
        write_bytes(self.folder / "words.bin", np.packbits(starts).tobytes())


def _is_whole_index(path: Path) -> bool:
    """Nothing records its length, and one that a copy cut short would pass for a smaller corpus."""
    size = path.stat().st_size if path.exists() else 0
    return size >= len(_END) and read_range(path, size - len(_END), size) == _END


def write_shard(target: Path, batches: Iterable[list[str]], tokenizer: Tokenizer, language: str) -> None:
    """Tokenizes batches of documents, holding one batch in memory at a time."""
    dtype = token_type(tokenizer)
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
        write_record(folder / SHARD_RECORD, {"dtype": dtype, "digest": digest, **totals})


def combined_digest(parts: Iterable[Any]) -> str:
    return xxhash.xxh3_64_hexdigest("\n".join(map(str, parts)).encode())


class Store:
    """One source's training and held-out shards, with the tokenizer that made them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = read_record(folder / MANIFEST)
        self.train, self.held_out = (
            list(concurrently(Shard, [folder / name for name in self.record[part]], remote=is_remote(folder)))
            for part in ("train", "held_out")
        )

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """How often each id occurs in the training text."""
        counts = np.array(0)
        for shards in itertools.batched(self.train, _SHARDS_AT_ONCE):
            counts = counts + sum(for_each(Shard.counts, shards))
        return counts


def are_remote(shards: Sequence[Shard]) -> bool:
    return any(is_remote(shard.folder) for shard in shards)


def for_each(function: Callable[[Shard], Any], shards: Sequence[Shard]) -> list[Any]:
    return list(concurrently(function, shards, remote=are_remote(shards)))


def lacking(shards: Sequence[Shard], file: str) -> list[Shard]:
    """Fresh copies, light enough to send to a worker, of those that have no such file yet."""
    present = for_each(lambda shard: (shard.folder / file).exists(), shards)
    return [Shard(shard.folder) for shard, is_present in zip(shards, present, strict=True) if not is_present]


def indexes(shards: Sequence[Shard], name: str, make: MakeIndex, columns: int) -> list[Sliced]:
    """Each shard's. Those of a large store are made on all cores of all hosts."""
    if total(shards, "tokens") > _WORTH_WORKERS:
        jobs = [(shard, name, make) for shard in lacking(hosts.own_share(shards), f"{name}.index")]
        list(in_parallel("Indexing", Shard.write_index, jobs))
        hosts.wait()
    return for_each(lambda shard: shard.index(name, make, columns), shards)


def total(shards: Sequence[Shard], what: str) -> int:
    return sum(shard.record[what] for shard in shards)


def copy_shards(shards: Sequence[Shard], target: Path) -> None:
    with atomically(target) as folder:
        folder.mkdir()
        for number, shard in enumerate(shards):
            (folder / f"{number:05}").mkdir()
            for path in *shard.folder.glob("*.bin"), shard.folder / SHARD_RECORD:
                (folder / f"{number:05}" / path.name).write_bytes(path.read_bytes())
