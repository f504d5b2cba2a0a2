"""From sources to token stores. One machine reads the text and trains the tokenizer; any number write the shards.

Every step skips what an earlier attempt finished, so a shard that is deleted is the only one made again.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plm_jax import hosts
from plm_jax.bucket import concurrently, is_remote, locate, remove
from plm_jax.console import say
from plm_jax.data import staging, word_tokenizer
from plm_jax.data.planning import KINDS, Planned, Wanted, read_plan, write_plan
from plm_jax.data.readers import File, list_files
from plm_jax.data.staging import Fate, Part
from plm_jax.data.store import MANIFEST, SHARD_RECORD, Store, combined_digest, write_shard
from plm_jax.data.tokenizer import Tokenizer, load_tokenizer
from plm_jax.data.tokenizer_training import train_tokenizer
from plm_jax.data.workers import in_parallel
from plm_jax.errors import UserError
from plm_jax.files import FORMAT, PARTIAL, cache_folder, read_record, write_bytes, write_record
from plm_jax.locks import locked
from plm_jax.settings import TASK_READING, Source, TokenizerSettings

_RULES = 1  # raise it when the same files would give other documents, sentences or shards


@dataclasses.dataclass(frozen=True)
class ArrayTask:
    """One of `count` jobs that share the shards, and that may run at any times."""

    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "ArrayTask":
        index, _, count = text.partition("/")
        if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
            raise UserError(f"--part {text} is not I/N with I from 0 to N - 1, such as 0/16 or 15/16.")
        if hosts.count() > 1:
            raise UserError("--part is for separate jobs. The hosts of one job share the shards without it.")
        return cls(int(index), int(count))


class LeftToOthers(Exception):
    """This task of a job array has written its shards, and others are still missing."""


def prepare_stores(
    wanted: list[Wanted], tokenizer: Tokenizer | TokenizerSettings, home: str | None, task: ArrayTask | None
) -> tuple[Tokenizer, list[Store]]:
    """One store for each source. Of equal documents the first stays. Given settings, it trains the tokenizer too."""
    root = store_root(home, "text")
    together = not task and hosts.all_see(root)  # or else each host has a folder of its own to fill
    once: Any = hosts.on_lead if together else lambda function: function()
    files = functools.cache(lambda: [list_files(each.source) for each in wanted])
    work = _Preparation(root / once(lambda: _key(wanted, files())), wanted, tokenizer)

    if not once(work.is_finished):
        with contextlib.ExitStack() as lock:
            if once(lambda: work.begin(lock, files())):
                if task:
                    lock.close()
                work.tokenize(task or (ArrayTask(hosts.index(), hosts.count()) if together else ArrayTask(0, 1)))
                if together:
                    hosts.wait()
                if task:
                    work.lock(lock)
                if not once(work.finish):
                    raise LeftToOthers
    return work.tokenizer, [Store(target) for target in work.targets]


def store_root(given: str | None, kind: str) -> Path:
    if given:
        return locate(given).absolute()
    if not (tag := cache_folder() / kind / "CACHEDIR.TAG").exists():
        write_bytes(tag, b"Signature: 8a477f597d28d172789f06886806bc55\n")  # bford.info/cachedir
    return tag.parent


def waiting() -> None:
    say("Waiting for another job that prepares the same files.")


def fingerprint(source: Source, files: list[File]) -> str:
    reading = source.model_dump(exclude={"path", "weight", *TASK_READING})
    return combined_digest([reading, *((f.path.absolute(), f.size, f.changed, f.records) for f in files)])


def _key(wanted: Sequence[Wanted], files: Sequence[list[File]]) -> str:
    held_out = [(each.held_out, each.limit_mb, each.sampled) for each in wanted]
    return combined_digest([FORMAT, _RULES, held_out, *map(fingerprint, (each.source for each in wanted), files)])


class _Preparation:
    def __init__(self, folder: Path, wanted: list[Wanted], tokenizer: Tokenizer | TokenizerSettings) -> None:
        self._folder, self._scratch, self._wanted, self._given = folder, folder / "scratch", wanted, tokenizer
        words = isinstance(tokenizer, TokenizerSettings) and tokenizer.words
        self._file = word_tokenizer.FILE if words else "tokenizer.model"
        name = combined_digest([tokenizer, *(each.source.weight for each in wanted)])
        self._trained = (folder / name).with_suffix(Path(self._file).suffix)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self._given if isinstance(self._given, Tokenizer) else load_tokenizer(self._trained)

    @property
    def targets(self) -> list[Path]:
        return [self._folder / f"{self.tokenizer.digest}-{index}" for index in range(len(self._wanted))]

    @functools.cached_property
    def _plan(self) -> list[Planned]:
        return read_plan(self._scratch) or []

    def _has_tokenizer(self) -> bool:
        return isinstance(self._given, Tokenizer) or self._trained.exists()

    def is_finished(self) -> bool:
        if not self._has_tokenizer() or not all((target / MANIFEST).exists() for target in self.targets):
            return False
        manifests = ((target, read_record(target / MANIFEST)) for target in self.targets)
        return not self._missing([target / name for target, own in manifests for kind in KINDS for name in own[kind]])

    def lock(self, held: contextlib.ExitStack) -> None:
        held.enter_context(locked(self._folder, waiting))

    def begin(self, held: contextlib.ExitStack, files: list[list[File]]) -> bool:
        """Takes the lock, and makes the plan and the tokenizer. False if another job has finished it all meanwhile."""
        write_record(self._folder / "stores.json", {"sources": [each.source.path for each in self._wanted]})
        self.lock(held)
        if self.is_finished():
            return False
        if read_plan(self._scratch) is None:
            write_plan(self._scratch, self._wanted, files)
        plan = self._plan
        if not is_remote(self._folder) and self._has_tokenizer():  # a damaged shard's folder would be in the way
            for shard in filter(Path.exists, self._missing(list(self._shards()))):
                if not (shard / SHARD_RECORD).exists():
                    remove(shard)
        if isinstance(self._given, TokenizerSettings) and not self._trained.exists():
            sampled = [(each.source, own.parts) for each, own in zip(self._wanted, plan, strict=True) if each.sampled]
            write_bytes(self._trained, _train_tokenizer(sampled, self._given).files[self._file])
        return True

    def tokenize(self, task: ArrayTask) -> None:
        jobs = dict(list(self._shards().items())[task.index :: task.count])
        list(in_parallel("Tokenizing", _write_shard, [(shard, *jobs[shard]) for shard in self._missing(list(jobs))]))

    def finish(self) -> bool:
        if missing := self._missing(list(self._shards())):
            say(f"{len(missing):,} of {len(self._shards()):,} shards in {self._folder} are left to the other parts.")
            return False
        for target, planned in zip(self.targets, self._plan, strict=True):
            self.tokenizer.save(target)
            names = {kind: [name for name in planned.shards if name.startswith(kind)] for kind in KINDS}
            facts = {"tokenizer": self.tokenizer.digest, "files": planned.formats, "duplicates": planned.duplicates}
            write_record(target / MANIFEST, facts | names)
        # An array with another tokenizer may still be reading the parts.
        if all((other / MANIFEST).exists() for other in self._folder.glob("*-[0-9]*") if other.name[0] != "."):
            remove(self._scratch / "plan.json")
            remove(self._scratch)
        for leftover in (path for target in self.targets for path in target.glob(f"{PARTIAL}*")):
            remove(leftover)
        return True

    def _shards(self) -> dict[Path, tuple[list[Part], Fate, Tokenizer, str]]:
        return {
            target / name: (
                [planned.parts[number] for number in numbers],
                KINDS[name.partition("-")[0]],
                self.tokenizer,
                each.source.language,
            )
            for each, planned, target in zip(self._wanted, self._plan, self.targets, strict=True)
            for name, numbers in planned.shards.items()
        }

    def _missing(self, shards: list[Path]) -> list[Path]:
        present = concurrently(lambda shard: (shard / SHARD_RECORD).exists(), shards, remote=is_remote(self._folder))
        return [shard for shard, is_present in zip(shards, present, strict=True) if not is_present]


def _train_tokenizer(sources: Sequence[tuple[Source, list[Part]]], settings: TokenizerSettings) -> Tokenizer:
    """Each source's part of the sample follows its weight, and is spread evenly over all of its files."""
    sizes = np.array([sum(part.size for part in parts) for _, parts in sources])
    weights = np.array([source.weight or size for (source, _), size in zip(sources, sizes, strict=True)])
    shares = np.minimum(1, min(settings.sample_mb * 1e6, sizes.sum()) * weights / weights.sum() / sizes)
    jobs = [
        (part, source.language, share)
        for (source, parts), share in zip(sources, shares.tolist(), strict=True)
        for part in parts
    ]
    say(f"Training a tokenizer on {shares @ sizes / 1e6:,.1f} of {sizes.sum() / 1e6:,.1f} MB.")
    sample = in_parallel("Sampling", staging.sample_sentences, jobs)
    if settings.words:
        return word_tokenizer.WordTokenizer.train(itertools.chain.from_iterable(sample), settings.vocab_size)
    return train_tokenizer(itertools.chain.from_iterable(sample), settings)


def _write_shard(target: Path, parts: list[Part], fate: Fate, tokenizer: Tokenizer, language: str) -> None:
    """Another job may finish the same shard, or the whole store, at any moment."""
    try:
        if not (target / SHARD_RECORD).exists():
            write_shard(target, (part.texts(fate) for part in parts), tokenizer, language)
    except FileNotFoundError:
        if not (target / SHARD_RECORD).exists():
            raise
