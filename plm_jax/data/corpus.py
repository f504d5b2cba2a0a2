"""The text of one run: its stores, their weights and their tokenizer, and an account of them for the user."""

import dataclasses
from pathlib import Path

import numpy as np

from plm_jax.data.store import MANIFEST, Shard, Store, combined_digest, total
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.errors import UserError
from plm_jax.settings import Data, Source, TokenizerSettings

_FORMATS = {
    "lines": "a document per line",
    "blocks": "documents between blank lines",
    "wrapped": "hard-wrapped prose",
    "wiki": "WikiExtractor output",
    "jsonl": "JSON Lines",
    "parquet": "Parquet",
    "docstrings": "Python docstrings",
}
_SAMPLE_TOKENS = 48


@dataclasses.dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    held_out: list[Shard]
    train: list[tuple[Source, Store]] = dataclasses.field(default_factory=list)

    def identity(self) -> dict[str, object]:
        """What decides the batches, whatever the files are called and wherever they lie."""
        weights = [source.weight or 0 for source, _ in self.train]
        return {
            "sources": [_identity(store.train) for _, store in self.train],
            "weights": [round(weight / sum(weights), 9) for weight in weights if weight],
            "held_out": _identity(self.held_out),
        }

    def unigram_loss(self) -> float | None:
        """The held-out loss of guessing each token from its training frequency: the score of learning no context."""
        if not self.held_out:
            return None
        expected = 0.0
        for source, store in self.train:
            counts = sum((shard.counts() for shard in store.train), np.array(0.5))
            expected += counts / counts.sum() * (source.weight or counts.sum())
        seen = sum(shard.counts() for shard in self.held_out)
        return float(-np.sum(seen * np.log(expected / np.sum(expected))) / np.sum(seen))

    def describe(self) -> str:
        lines = []
        for source, store in self.train:
            kinds = store.record["files"]
            read_as = ", ".join(f"{count:,} as {_FORMATS.get(kind, kind.upper())}" for kind, count in kinds.items())
            lines += [
                source.path + (f" (weight {source.weight:g})" if source.weight else ""),
                f"  files       {read_as}",
                f"  training    {_sizes(store.train)}",
                f"  duplicates  {store.record['duplicates']:,} documents dropped",
                f"  sample      {self._sample(store.train[0])!r}",
            ]
        vocabulary, shards = self.tokenizer.vocabulary, [shard for _, store in self.train for shard in store.train]
        unknown = sum(shard.counts()[vocabulary.unknown] for shard in shards) / total(shards, "tokens")
        baseline = self.unigram_loss()
        held_out = f"{_sizes(self.held_out)}; unigram loss {baseline:.2f}" if baseline else "nothing, so no evaluation"
        return "\n".join(
            [*lines, f"Held out      {held_out}", f"Tokenizer     {vocabulary.size:,} pieces, {unknown:.2%} unknown"]
        )

    def _sample(self, shard: Shard) -> str:
        """The start of a document, with a bar between its tokens."""
        start, end = shard.documents[(len(shard.documents) - 1) // 2 :][:2]
        return "|".join(self.tokenizer.decode([index]) for index in shard.tokens[start:end][:_SAMPLE_TOKENS].tolist())


def _identity(shards: list[Shard]) -> str:
    digest = combined_digest(shard.record["digest"] for shard in shards)
    return f"{total(shards, 'documents'):,} documents, {total(shards, 'tokens'):,} tokens, digest {digest}"


def _sizes(shards: list[Shard]) -> str:
    return ", ".join(f"{total(shards, what):,} {what}" for what in ("documents", "sentences", "tokens"))


def open_corpus(data: Data, tokenizer: Tokenizer | TokenizerSettings) -> Corpus:
    """Opens the sources that are token stores, and prepares the others."""
    train, evaluation = data.sources("train"), data.sources("eval")
    folders = {id(source): Path(source.path).expanduser() for source in [*train, *evaluation]}
    stores = {key: Store(folder) for key, folder in folders.items() if (folder / MANIFEST).is_file()}
    if isinstance(tokenizer, TokenizerSettings) and stores:
        tokenizer = Tokenizer.load(next(iter(stores.values())).folder)
    for store in stores.values():
        if isinstance(tokenizer, Tokenizer) and store.record["tokenizer"] != tokenizer.digest:
            raise UserError(f"{store.folder} was made with another tokenizer. Prepare its text again with this one.")

    raw_train, raw_eval = ([source for source in group if id(source) not in stores] for group in (train, evaluation))
    if raw_train or raw_eval:
        from plm_jax.data.prepare import prepare_stores

        tokenizer, made = prepare_stores(data, raw_train, raw_eval, tokenizer)
        stores |= dict(zip(map(id, [*raw_eval, *raw_train]), made, strict=True))
    assert isinstance(tokenizer, Tokenizer)
    for source in train:
        if not total(stores[id(source)].train, "tokens"):
            raise UserError(f"{source.path} holds no training tokens. Check the path and the tokenizer.")
    held_out = [shard for source in evaluation or train for shard in stores[id(source)].held_out]
    return Corpus(tokenizer, held_out, [(source, stores[id(source)]) for source in train])
