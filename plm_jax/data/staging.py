"""The quick pass over a corpus: read every file once, and keep its documents in parts of a few megabytes.

Faults in the files surface here, before any long work. Duplicates, held-out documents and the tokenizer's sample are
then chosen from the parts, and all cores can tokenize them however the text was spread over files.
"""

import collections
import dataclasses
import enum
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from pyarrow import feather

from plm_jax.bucket import concurrently, download, is_remote, read_range
from plm_jax.data.readers import File, read_documents
from plm_jax.data.segment import sentences
from plm_jax.data.workers import in_parallel, runs_of
from plm_jax.errors import UserError
from plm_jax.files import atomically, read_record, write_record
from plm_jax.settings import Source

PART_BYTES = 4_000_000
_JOB_BYTES = 2_000_000  # on disk, where text is often compressed
_BUCKET_DOCUMENTS = 1_000_000  # hashes in memory at once
_MOST_HELD_OUT = 0.25  # of a source whose documents are all too large
_SAMPLE_CHARACTERS = 20_000  # a long document is sampled in stretches of this length


class Fate(enum.IntEnum):
    TRAIN = 0
    HELD_OUT = 1
    DUPLICATE = 2


@dataclasses.dataclass(frozen=True)
class Part:
    path: Path
    first: int  # its first document's number in the whole corpus
    documents: int
    size: int
    fates_path: Path

    def column(self, name: str) -> pa.ChunkedArray:
        return self.table(name)[0]

    def table(self, *names: str) -> pa.Table:
        source = pa.BufferReader(self.path.read_bytes()) if is_remote(self.path) else self.path
        return feather.read_table(source, columns=names, use_threads=False)

    def fates(self) -> np.ndarray:
        return np.frombuffer(read_range(self.fates_path, self.first, self.first + self.documents), np.uint8)

    def texts(self, fate: Fate) -> list[str]:
        return self.column("text").filter(self.fates() == fate).to_pylist()

    def size_of(self, fate: Fate) -> int:
        return int(self.column("size").to_numpy()[self.fates() == fate].sum())


@dataclasses.dataclass(frozen=True)
class Staged:
    source: Source
    parts: list[Part]
    formats: dict[str, int]  # files read in each


@dataclasses.dataclass(frozen=True)
class Units:
    """What to stage in place of whole documents."""

    split: Callable[[str, str], Iterable[str]]  # a document, given its language
    key: Callable[[str], str]  # equal for duplicates


def stage(folder: Path, sources: Sequence[tuple[Source, list[File]]], units: Units | None = None) -> list[Staged]:
    jobs = [
        (folder / f"{index}-{run.start}", source, files[run], units)
        for index, (source, files) in enumerate(sources)
        for run in runs_of([file.size for file in files], _JOB_BYTES)
    ]
    staged = {id(source): Staged(source, [], collections.Counter()) for source, _ in sources}
    first = 0
    for record, (job_folder, source, *_) in zip(in_parallel("Reading", _stage_files, jobs), jobs, strict=True):
        staged[id(source)].formats.update(record["formats"])
        for number, (documents, size) in enumerate(record["parts"]):
            staged[id(source)].parts.append(Part(job_folder / str(number), first, documents, size, folder / "fates"))
            first += documents
    return list(staged.values())


def _stage_files(target: Path, source: Source, files: list[File], units: Units | None) -> dict:
    formats: collections.Counter[str] = collections.Counter()

    def batches() -> Iterator[list[bytes]]:
        batch, size = [], 0
        for file in files:
            texts: Iterable[str] = _documents(file, source, formats)
            for text in (own for whole in texts for own in units.split(whole, source.language)) if units else texts:
                batch.append(text.encode(errors="replace"))  # JSON can spell half a surrogate pair
                if (size := size + len(batch[-1])) >= PART_BYTES:
                    yield batch
                    batch, size = [], 0
        if batch:
            yield batch

    if not (target / "job.json").exists():
        with atomically(target) as folder:
            folder.mkdir()
            parts = [_write_part(folder / str(number), batch, units) for number, batch in enumerate(batches())]
            write_record(folder / "job.json", {"formats": formats, "parts": parts})
    return read_record(target / "job.json")


def _documents(file: File, source: Source, formats: collections.Counter[str]) -> Iterator[str]:
    if is_remote(file.path):
        with tempfile.TemporaryDirectory() as folder:
            download(file.path, copy := Path(folder, file.path.name))
            try:
                yield from _documents(dataclasses.replace(file, path=copy), source, formats)
            except UserError as error:
                raise UserError(str(error).replace(str(copy), str(file.path))) from None
        return
    kind, documents = read_documents(file, source)
    formats[kind] += 1
    yield from documents


def _write_part(path: Path, texts: list[bytes], units: Units | None) -> tuple[int, int]:
    keys = (units.key(text.decode()).encode() for text in texts) if units else texts
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, keys), np.uint64, len(texts))
    sizes = np.fromiter(map(len, texts), np.int64, len(texts))
    table = pa.table({"hash": hashes, "size": sizes, "text": pa.array(texts, pa.string())})
    feather.write_feather(table, path, compression="lz4")
    return len(texts), int(sizes.sum())


def without_texts(staged: Sequence[Staged], folder: Path) -> list[Staged]:
    """For choosing the fates, which passes over all hashes and sizes several times: those, in a local folder."""

    def copy(part: Part) -> Part:
        path = folder / str(part.first) if is_remote(part.path) else part.path
        if is_remote(part.path):
            feather.write_feather(part.table("hash", "size"), path, compression="uncompressed")
        return dataclasses.replace(part, path=path, fates_path=folder / "fates")

    return [dataclasses.replace(source, parts=list(concurrently(copy, source.parts))) for source in staged]


def drop_duplicates(folder: Path, staged: Sequence[Staged]) -> np.ndarray:
    """Returns every document's fate, mapped from disk. Of equal documents the first stays, across all sources.

    Hashes are spread over bucket files and compared one bucket at a time, so memory does not grow with the corpus.
    """
    parts = [part for source in staged for part in source.parts]
    documents = sum(part.documents for part in parts)
    buckets = [folder / f"bucket-{number}" for number in range(math.ceil(documents / _BUCKET_DOCUMENTS))]
    for bucket in buckets:
        bucket.write_bytes(b"")
    for run in runs_of([part.documents for part in parts], _BUCKET_DOCUMENTS):
        hashes = np.concatenate([part.column("hash").to_numpy() for part in parts[run]])
        pairs = np.stack([hashes, np.arange(len(hashes), dtype=np.uint64) + parts[run][0].first], axis=1)
        homes = hashes % len(buckets)
        for number, bucket in enumerate(buckets):
            with bucket.open("ab") as file:
                file.write(pairs[homes == number].tobytes())
    (folder / "fates").write_bytes(bytes(documents))  # on a full disk, a sparse file's map would kill the process
    fates = np.memmap(folder / "fates", np.uint8, "r+")
    for bucket in buckets:
        hashes, numbers = np.fromfile(bucket, np.uint64).reshape(-1, 2).T
        fates[np.delete(numbers, np.unique(hashes, return_index=True)[1])] = Fate.DUPLICATE
        bucket.unlink()
    return fates


def hold_out_all(source: Staged, fates: np.ndarray) -> None:
    for part in source.parts:
        own = fates[part.first : part.first + part.documents]
        own[own == Fate.TRAIN] = Fate.HELD_OUT


def hold_out(source: Staged, fates: np.ndarray, budget: float) -> None:
    """Holds out about `budget` bytes of whole documents: those of lowest hash, so file order plays no part.

    Documents larger than the budget are taken only if the others are too few, as when they are a book's headings.
    """
    fields = np.dtype([("hash", np.uint64), ("size", np.int64), ("number", np.int64)])
    fitting, large, available = np.zeros(0, fields), np.zeros(0, fields), 0
    for part in source.parts:
        own = np.empty(part.documents, fields)
        own["hash"], own["size"] = part.column("hash").to_numpy(), part.column("size").to_numpy()
        own["number"] = part.first + np.arange(part.documents)
        own = own[part.fates() == Fate.TRAIN]
        available += own["size"].sum()
        fitting = np.concatenate([fitting, own[own["size"] <= budget]])
        fitting = fitting[np.argsort(fitting["hash"])]
        fitting = fitting[np.cumsum(fitting["size"]) - fitting["size"] < budget]
        large = np.concatenate([large, own[own["size"] > budget]])
        large = large[np.lexsort([large["hash"], large["size"]])[:2]]
    if fitting["size"].sum() < budget / 2:
        fitting = np.concatenate([fitting, large[np.cumsum(large["size"]) <= available * _MOST_HELD_OUT]])
    if fitting["size"].sum() < available:
        fates[fitting["number"]] = Fate.HELD_OUT


def sample_sentences(part: Part, language: str, share: float) -> list[str]:
    """An evenly spaced `share` of the part's training text."""
    sample: list[str] = []
    owed = 0.0
    for text in part.texts(Fate.TRAIN):
        for start in range(0, len(text), _SAMPLE_CHARACTERS):
            stretch = text[start : start + _SAMPLE_CHARACTERS]
            if (owed := owed + share * len(stretch)) > 0:
                owed -= len(stretch)
                sample += sentences(stretch, language)
    return [sentence.removeprefix(" ") for sentence in sample]
