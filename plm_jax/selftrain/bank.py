"""A sentence bank on disk: shards of sentences with their vectors, and an index for each block of shards.

A shard is a folder with `sentences.txt`, `offsets` (int64: where each line starts, and the file's end) and `vectors`
(float16, of length 1), all little-endian. Nothing is held in memory that grows with the bank.
"""

import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from plm_jax.errors import UserError
from plm_jax.files import atomically, fetched, read_record, write_record
from plm_jax.selftrain import index
from plm_jax.selftrain.index import Index, Numbers, Vectors

MANIFEST, SHARD_RECORD = "bank.json", "shard.json"
BLOCK = 5_000_000  # vectors in one index, which is built in memory

_NEITHER_LETTER_NOR_DIGIT = re.compile(r"-[lr][rsc]b-|[\W_]")  # treebanks spell their brackets


def sentence_key(text: str) -> str:
    """Sentences are the same if they differ only in case, spacing and punctuation."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return _NEITHER_LETTER_NOR_DIGIT.sub(_marks, folded)


def _marks(match: re.Match[str]) -> str:
    """`re` counts no combining mark as a letter, though in Indian scripts and Thai they are the vowels."""
    return match[0] if unicodedata.category(match[0][0])[0] == "M" else ""


def write_shard(target: Path, sentences: Sequence[str], vectors: Vectors) -> None:
    lines = [f"{sentence}\n".encode() for sentence in sentences]
    digest = xxhash.xxh3_64_hexdigest(b"".join(lines))
    with atomically(target) as folder:
        folder.mkdir()
        (folder / "sentences.txt").write_bytes(b"".join(lines))
        (folder / "offsets").write_bytes(np.cumsum([0, *map(len, lines)], dtype="<i8").tobytes())
        (folder / "vectors").write_bytes(vectors.astype("<f2").tobytes())
        write_record(folder / SHARD_RECORD, {"sentences": len(lines), "digest": digest})


def plan_blocks(shards: dict[str, int]) -> list[dict[str, object]]:
    """For the manifest. `shards` gives each one's number of sentences."""
    blocks: list[dict[str, int]] = [{}]
    for name, count in shards.items():
        if blocks[-1] and sum(blocks[-1].values()) + count > BLOCK:
            blocks.append({})
        blocks[-1][name] = count
    return [{"shards": own, "exact": sum(own.values()) <= index.MOST_EXACT} for own in blocks]


class Bank:
    """Sentences are numbered from 0, through all shards."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.facts = folder, read_record(folder / MANIFEST)
        self._blocks, self._width = self.facts["blocks"], self.facts["width"]
        counts = {name: count for block in self._blocks for name, count in block["shards"].items()}
        self._shards = [folder / Path(name).name for name in counts]
        self._starts = np.cumsum([0, *counts.values()])
        self._on_disk = functools.cache(fetched)  # from a bucket, a file is copied when it is first needed
        self._opened = functools.lru_cache(1)(Index)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def missing_indexes(self) -> list[int]:
        return [number for number in range(len(self._blocks)) if not self.index_path(number).exists()]

    def index_path(self, block: int) -> Path:
        return self.folder / f"index-{block:05}.faiss"

    def write_index(self, block: int) -> None:
        def read(name: str) -> Vectors:
            content = (self.folder / Path(name).name / "vectors").read_bytes()
            if len(content) != 2 * self._width * shards[name]:
                raise _damaged(self.folder / name)
            return np.frombuffer(content, "<f2").reshape(-1, self._width).astype(np.float32)

        shards = self._blocks[block]["shards"]
        with atomically(self.index_path(block)) as path:
            index.write_index(
                path, [functools.partial(read, name) for name in shards], sum(shards.values()), self._width
            )

    def search(self, queries: Vectors, hits: int) -> list[Numbers]:
        """For each query its nearest sentences, best first. There may be fewer than `hits`."""
        best = [(np.zeros(0, np.int64), np.zeros(0, np.float32))] * len(queries)
        first = 0
        for number, block in enumerate(self._blocks):
            searched = self._opened(self._on_disk(self.index_path(number)), is_exact=block["exact"])
            found = searched.search(queries, hits, lambda own: self.vectors(first + own))  # noqa: B023
            for query, (numbers, cosines) in enumerate(found):
                numbers, cosines = np.append(best[query][0], first + numbers), np.append(best[query][1], cosines)
                order = np.lexsort([numbers, -cosines])[:hits]
                best[query] = numbers[order], cosines[order]
            first += sum(block["shards"].values())
        return [numbers for numbers, _ in best]

    def vectors(self, numbers: Numbers) -> Vectors:
        shards, rows = self._places(numbers)
        size = 2 * self._width
        content = b"".join(self._read("vectors", shards, rows * size, rows * size + size))
        return np.frombuffer(content, "<f2").reshape(-1, self._width).astype(np.float32)

    def sentences(self, numbers: Numbers) -> list[str]:
        shards, rows = self._places(numbers)
        edges = np.frombuffer(b"".join(self._read("offsets", shards, rows * 8, rows * 8 + 16)), "<i8")
        return [line.decode()[:-1] for line in self._read("sentences.txt", shards, edges[::2], edges[1::2])]

    def _places(self, numbers: Numbers) -> tuple[Numbers, Numbers]:
        shards = self._starts.searchsorted(numbers, side="right") - 1
        return shards, numbers - self._starts[shards]

    def _read(self, name: str, shards: Numbers, starts: Numbers, ends: Numbers) -> list[bytes]:
        found = [b""] * len(shards)
        for shard, places in _grouped(shards):
            try:
                with self._on_disk(self._shards[shard] / name).open("rb", buffering=0) as file:
                    for place in places:
                        found[place] = os.pread(file.fileno(), ends[place] - starts[place], starts[place])
            except FileNotFoundError:
                raise _damaged(self._shards[shard]) from None
            if any(len(found[place]) < ends[place] - starts[place] for place in places):
                raise _damaged(self._shards[shard])
        return found


def _grouped(values: Numbers) -> Iterator[tuple[int, list[int]]]:
    order = np.argsort(values, kind="stable").tolist()
    return ((value, list(places)) for value, places in itertools.groupby(order, values.tolist().__getitem__))


def _damaged(shard: Path) -> UserError:
    return UserError(
        f"{shard} is damaged. Delete that folder, and give the bank's text as data.bank to embed it again."
    )
