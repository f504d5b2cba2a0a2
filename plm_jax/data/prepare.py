"""From sources to token stores in the cache. Every step skips what an earlier attempt finished."""

import contextlib
import dataclasses
import itertools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import numpy as np

from plm_jax.console import say
from plm_jax.data import staging
from plm_jax.data.readers import File, list_files
from plm_jax.data.staging import Fate, Part, Staged
from plm_jax.data.store import MANIFEST, Store, combined_digest, write_shard
from plm_jax.data.tokenizer import Tokenizer, load_tokenizer
from plm_jax.data.tokenizer_training import train_tokenizer
from plm_jax.data.workers import in_parallel, runs_of
from plm_jax.errors import UserError
from plm_jax.files import FORMAT, PARTIAL, cache_folder, write_bytes, write_record
from plm_jax.settings import TASK_READING, Source, TokenizerSettings

_RULES = 1  # raise it when the same files would give other documents, sentences or shards
_MAX_SHARDS = 256  # for each source; shards grow with the corpus


@dataclasses.dataclass(frozen=True)
class Wanted:
    source: Source
    held_out: float  # a share of 1 holds out everything, whatever the limit
    limit_mb: float
    sampled: bool  # for training the tokenizer


def prepare_stores(wanted: list[Wanted], tokenizer: Tokenizer | TokenizerSettings) -> tuple[Tokenizer, list[Store]]:
    """One store for each source. Of equal documents the first stays. Given settings, it trains the tokenizer too."""
    sources = [(each.source, list_files(each.source)) for each in wanted]
    held_out = [(each.held_out, each.limit_mb, each.sampled) for each in wanted]
    key = combined_digest([FORMAT, _RULES, held_out, *(_fingerprint(*source) for source in sources)])
    folder = cache_folder() / "text" / key
    scratch = folder / "scratch"

    staged: list[Staged] = []

    def read() -> list[Staged]:
        if not staged:
            staged.extend(_read(scratch, sources, wanted))
        return staged

    with _locked(folder):
        if isinstance(tokenizer, TokenizerSettings):
            path = folder / f"{combined_digest([tokenizer, *(source.weight for source, _ in sources)])}.model"
            if not path.exists():
                trainable = [source for source, each in zip(read(), wanted, strict=True) if each.sampled]
                write_bytes(path, _train_tokenizer(trainable, tokenizer).files["tokenizer.model"])
            tokenizer = load_tokenizer(path)
        targets = [folder / f"{tokenizer.digest}-{index}" for index in range(len(sources))]
        if not all((target / MANIFEST).exists() for target in targets):
            _tokenize(read(), targets, tokenizer)
        for leftover in [scratch, *folder.glob(f"*/{PARTIAL}*")]:
            shutil.rmtree(leftover, ignore_errors=True)
    return tokenizer, [Store(target) for target in targets]


def _fingerprint(source: Source, files: list[File]) -> str:
    reading = source.model_dump(exclude={"path", "weight", *TASK_READING})
    return combined_digest([reading, *((f.path.absolute(), f.size, f.changed, f.records) for f in files)])


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder.parent / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n")  # bford.info/cachedir
    lock = filelock.FileLock(folder / "lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        say("Waiting for another job that is preparing the same text.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _read(scratch: Path, sources: list[tuple[Source, list[File]]], wanted: list[Wanted]) -> list[Staged]:
    staged = staging.stage(scratch, sources)
    for source in staged:
        if not source.parts:
            raise UserError(f"{source.source.path} holds no text. Check the path, and data.text if it is a table.")
    fates = staging.drop_duplicates(scratch, staged)
    for source, each in zip(staged, wanted, strict=True):
        if each.held_out == 1:
            staging.hold_out_all(source, fates)
            continue
        size = sum(part.size for part in source.parts)
        staging.hold_out(source, fates, min(each.held_out * size, each.limit_mb * 1e6))
        if not any(Fate.TRAIN in part.fates() for part in source.parts):
            raise UserError(
                f"{source.source.path}: every document is also in data.eval or in an earlier source, "
                "so none is left to train on. Give each its own text."
            )
    return staged


def _train_tokenizer(staged: Sequence[Staged], settings: TokenizerSettings) -> Tokenizer:
    """Each source's part of the sample follows its weight, and is spread evenly over all of its files."""
    sizes = np.array([sum(part.size for part in source.parts) for source in staged])
    weights = np.array([source.source.weight or size for source, size in zip(staged, sizes, strict=True)])
    shares = np.minimum(1, min(settings.sample_mb * 1e6, sizes.sum()) * weights / weights.sum() / sizes)
    jobs = [
        (part, source.source.language, share)
        for source, share in zip(staged, shares.tolist(), strict=True)
        for part in source.parts
    ]
    say(f"Training a tokenizer on {shares @ sizes / 1e6:,.1f} of {sizes.sum() / 1e6:,.1f} MB.")
    sample = in_parallel("Sampling", staging.sample_sentences, jobs)
    return train_tokenizer(itertools.chain.from_iterable(sample), settings)


def _tokenize(staged: Sequence[Staged], targets: Sequence[Path], tokenizer: Tokenizer) -> None:
    jobs, manifests = [], []
    for source, target in zip(staged, targets, strict=True):
        names: dict[str, list[str]] = {"train": [], "held_out": []}
        for name, fate in ("train", Fate.TRAIN), ("held_out", Fate.HELD_OUT):
            sized = [(part, size) for part in source.parts if (size := part.size_of(fate))]
            sizes = [size for _, size in sized]
            for number, run in enumerate(runs_of(sizes, max(staging.PART_BYTES * 0.75, sum(sizes) / _MAX_SHARDS))):
                names[name].append(f"{name}-{number:05}")
                if not (shard := target / names[name][-1]).exists():
                    jobs.append((shard, [part for part, _ in sized[run]], fate, tokenizer, source.source.language))
        duplicates = sum(int((part.fates() == Fate.DUPLICATE).sum()) for part in source.parts)
        manifests.append({"tokenizer": tokenizer.digest, "files": source.formats, "duplicates": duplicates, **names})
    list(in_parallel("Tokenizing", _write_shard, jobs))
    for target, manifest in zip(targets, manifests, strict=True):
        tokenizer.save(target)
        write_record(target / MANIFEST, manifest)


def _write_shard(target: Path, parts: list[Part], fate: Fate, tokenizer: Tokenizer, language: str) -> None:
    write_shard(target, (part.texts(fate) for part in parts), tokenizer, language)
