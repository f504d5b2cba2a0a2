"""The text of one run: its stores, their weights and their tokenizer, and an account of them for the user."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from plm_jax import hosts
from plm_jax.bucket import locate
from plm_jax.data.batches import Mix, Picks
from plm_jax.data.material import COLUMN_KEYS, KEPT, Material
from plm_jax.data.planning import Wanted
from plm_jax.data.prepare import ArrayTask, prepare_stores
from plm_jax.data.store import MANIFEST, Shard, Store, combined_digest, copy_shards, lacking, total
from plm_jax.data.tokenizer import Tokenizer, load_tokenizer
from plm_jax.data.workers import in_parallel
from plm_jax.errors import UserError
from plm_jax.settings import TASK_READING, Data, Source, TokenizerSettings

_FORMATS = {
    "lines": "a document per line",
    "blocks": "documents between blank lines",
    "wrapped": "hard-wrapped prose",
    "wrapped-blocks": "hard-wrapped documents between blank lines",
    "wiki": "WikiExtractor output",
    "jsonl": "JSON Lines",
    "parquet": "Parquet",
    "docstrings": "Python docstrings",
}
_SAMPLE_TOKENS = 48

Stores = list[tuple[Source, Store]]


@dataclasses.dataclass(frozen=True)
class Corpus(Material):
    tokenizer: Tokenizer
    held_out: list[Shard]
    general_held_out: list[Shard] = dataclasses.field(default_factory=list)
    train: Stores = dataclasses.field(default_factory=list)
    replayed: Stores = dataclasses.field(default_factory=list)  # general text, which takes `replay` of the examples
    replay: float = 0

    keys: ClassVar[tuple[str, ...]] = *COLUMN_KEYS, "general", "replay"

    @classmethod
    def open(cls, data: Data, tokenizer: Tokenizer | TokenizerSettings, task: ArrayTask | None = None) -> "Corpus":
        return open_corpus(data, tokenizer, task)

    @classmethod
    def kept_in(cls, run: Path, tokenizer: Tokenizer) -> Self:
        texts = ([Shard(path) for path in sorted(run.glob(f"{name}/[0-9]*"))] for name in (KEPT, "general"))
        return cls(tokenizer, next(texts), next(texts))

    def held_out_parts(self) -> dict[str, Self]:
        texts = {"": self.held_out, "general/": self.general_held_out}
        return {prefix: type(self)(self.tokenizer, shards) for prefix, shards in texts.items() if shards}

    @property
    def stores(self) -> list[Path]:
        return [store.folder for _, store in self.train]

    def shards(self, *, train: bool) -> list[list[Shard]]:
        """For each source. All held-out text is one source."""
        return [store.train for _, store in self.train + self.replayed] if train else [self.held_out]

    def names(self, *, train: bool) -> list[str]:
        return [source.path for source, _ in self.train + self.replayed] if train else ["The held-out text"]

    def mix(self, sizes: Sequence[int], *, train: bool) -> Mix:
        """Takes the examples in each source of `shards`. A source without a weight counts by its size."""
        if not train:
            return Mix(sizes, sizes, sum(sizes))
        own, weights = len(self.train), []
        for stores, counts, share in (
            (self.train, sizes[:own], 1 - self.replay),
            (self.replayed, sizes[own:], self.replay),
        ):
            given = [source.weight or count for (source, _), count in zip(stores, counts, strict=True)]
            weights += [share * weight / sum(given) for weight in given]
        return Mix(sizes, weights, sum(sizes[:own]) / (1 - self.replay))

    def mark_words(self, shards: Sequence[Shard]) -> None:
        for own in hosts.own_share(shards), shards:  # where hosts have stores of their own, each does the rest too
            jobs = [(shard, self.tokenizer) for shard in lacking(own, "words.bin")]
            list(in_parallel("Finding words", Shard.mark_words, jobs))
            hosts.wait()

    def identity(self) -> dict[str, object]:
        sources = self.shards(train=True)
        weights = self.mix([total(shards, "tokens") for shards in sources], train=True).weights
        return {
            "sources": list(map(_identity, sources)),
            "weights": [round(weight, 9) for weight in weights],
            "held_out": _identity(self.held_out),
            "general": _identity(self.general_held_out),
        }

    def unigram_loss(self) -> float | None:
        """The held-out loss of guessing each token from its training frequency: the score of learning no context."""
        if not self.held_out:
            return None
        expected = 0.0
        for source, store in self.train:
            counts = store.counts[self.tokenizer.predicted] + 0.5
            expected += counts / counts.sum() * (source.weight or counts.sum())
        seen = sum(shard.counts()[self.tokenizer.predicted] for shard in self.held_out)
        return float(-np.sum(seen * np.log(expected / np.sum(expected))) / np.sum(seen))

    def save_held_out(self, folder: Path) -> None:
        for name, shards in (KEPT, self.held_out), ("general", self.general_held_out):
            if shards:
                copy_shards(shards, folder / name)

    def describe(self) -> str:
        lines = []
        for number, (source, store) in enumerate(self.train + self.replayed):
            kinds = store.record["files"]
            read_as = ", ".join(f"{count:,} as {_FORMATS.get(kind, kind.upper())}" for kind, count in kinds.items())
            notes = [
                f" (weight {source.weight:g})" if source.weight else "",
                " (replayed)" * (number >= len(self.train)),
            ]
            lines += [
                source.path + "".join(notes),
                f"  files       {read_as}",
                f"  training    {_sizes(store.train)}",
                f"  duplicates  {store.record['duplicates']:,} documents dropped",
                f"  sample      {self._sample(store.train[0])!r}",
            ]
        baseline = self.unigram_loss()
        held_out = (
            f"{_sizes(self.held_out)}; unigram loss {baseline:.2f}"
            if baseline
            else "nothing; to evaluate, give data.eval"
        )
        lines.append(f"Held out      {held_out}")
        if self.general_held_out:
            lines.append(f"General       {_sizes(self.general_held_out)} held out")
        vocabulary, shards = self.tokenizer.vocabulary, [shard for _, store in self.train for shard in store.train]
        unknown = sum(store.counts[vocabulary.unknown] for _, store in self.train if vocabulary.unknown is not None)
        lines.append(f"Tokenizer     {vocabulary.size:,} pieces, {unknown / total(shards, 'tokens'):.2%} unknown")
        return "\n".join(lines)

    def _sample(self, shard: Shard) -> str:
        """The start of a document, with a bar between its tokens."""
        middle = shard.record["documents"] // 2
        start, end = shard.sliced("documents")[middle : middle + 2]
        ids = shard.sliced("tokens")[start : min(end, start + _SAMPLE_TOKENS)]
        return "|".join(self.tokenizer.decode([index]) for index in ids.tolist())


class Numbering:
    """Examples are numbered through all shards of all sources. `counts` are each shard's."""

    def __init__(self, corpus: Corpus, counts: Sequence[int], *, train: bool) -> None:
        self.shard_starts = np.cumsum([0, *counts])
        self.source_starts = self.shard_starts[np.cumsum([0, *map(len, corpus.shards(train=train))])]
        self.mix = corpus.mix(np.diff(self.source_starts).tolist(), train=train)

    def places(self, picks: Picks) -> tuple[list[int], list[int]]:
        """The shard of each, and its number there."""
        numbers = self.source_starts[picks.source] + picks.example
        shards = self.shard_starts.searchsorted(numbers, side="right") - 1
        return shards.tolist(), (numbers - self.shard_starts[shards]).tolist()


def _identity(shards: list[Shard]) -> str:
    digest = combined_digest(shard.record["digest"] for shard in shards)
    return f"{total(shards, 'documents'):,} documents, {total(shards, 'tokens'):,} tokens, digest {digest}"


def _sizes(shards: list[Shard]) -> str:
    return ", ".join(f"{total(shards, what):,} {what}" for what in ("documents", "sentences", "tokens"))


def open_corpus(data: Data, tokenizer: Tokenizer | TokenizerSettings, task: ArrayTask | None = None) -> Corpus:
    """Opens the sources that are token stores, and prepares the others."""
    evaluation, train, general = data.sources("eval"), data.sources("train"), data.sources("general")
    for source in *evaluation, *train, *general:
        if isinstance(source.text, tuple) or any(getattr(source, key) for key in TASK_READING):
            raise UserError(f"Pre-training reads one column, data.text. Leave out data.{', data.'.join(TASK_READING)}.")
    folders = {id(source): locate(source.path, pattern=True) for source in [*train, *general, *evaluation]}
    stores = {key: Store(locate(folder)) for key, folder in folders.items() if (folder / MANIFEST).is_file()}
    if isinstance(tokenizer, TokenizerSettings) and stores:
        tokenizer = load_tokenizer(next(iter(stores.values())).folder)
    for store in stores.values():
        if isinstance(tokenizer, Tokenizer) and store.record["tokenizer"] != tokenizer.digest:
            raise UserError(f"{store.folder} was made with another tokenizer. Prepare its text again with this one.")

    # In this order, a document that is in both data.eval and data.train leaves the training text.
    shares = (evaluation, 1), (train, 0 if evaluation else data.held_out), (general, data.held_out or 0.02)
    if raw := [
        Wanted(source, share, data.held_out_mb / len(group), sampled=group is train)
        for group, share in shares
        for source in group
        if id(source) not in stores
    ]:
        tokenizer, made = prepare_stores(raw, tokenizer, data.store, task)
        stores |= {id(wanted.source): store for wanted, store in zip(raw, made, strict=True)}
    assert isinstance(tokenizer, Tokenizer)

    def held_out(sources: list[Source]) -> list[Shard]:
        return [shard for source in sources for shard in stores[id(source)].held_out]

    def for_training(sources: list[Source]) -> Stores:
        for source in sources:
            if not total(stores[id(source)].train, "tokens"):
                raise UserError(f"{source.path} holds no training tokens. Check the path and the tokenizer.")
        return [(source, stores[id(source)]) for source in sources]

    if general and not held_out(general):
        raise UserError(f"{general[0].path} has no document to hold out. Give data.general more documents.")
    replayed = for_training(general if data.replay else [])
    return Corpus(
        tokenizer, held_out(evaluation or train), held_out(general), for_training(train), replayed, data.replay
    )
