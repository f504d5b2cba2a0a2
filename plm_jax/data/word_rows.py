"""Full rows of words with their spellings. Each sentence is a segment, and a row may begin or end within one."""

import functools

import numpy as np

from plm_jax.bucket import concurrently
from plm_jax.data.batches import FILLER, Fields, Picks
from plm_jax.data.corpus import Corpus, Numbering
from plm_jax.data.store import Shard, are_remote, indexes
from plm_jax.data.word_tokenizer import START, WORD_LENGTH, WordTokenizer


class WordRows:
    def __init__(self, corpus: Corpus, seq_len: int, *, train: bool) -> None:
        assert isinstance(corpus.tokenizer, WordTokenizer)
        self._tokenizer, self._seq_len = corpus.tokenizer, seq_len
        self._shards = shards = [shard for source in corpus.shards(train=train) for shard in source]
        self._starts = indexes(
            shards, f"rows-words-{seq_len}", functools.partial(_index, seq_len, self._tokenizer.known), 1
        )
        self._numbering = Numbering(corpus, [len(starts) - 1 for starts in self._starts], train=train)
        self.mix, self._remote = self._numbering.mix, are_remote(shards)

    def _read(self, shard: int, row: int) -> tuple[np.ndarray, np.ndarray]:
        (start,), (end,) = self._starts[shard][row : row + 2].tolist()
        return self._tokenizer.stored_words(self._shards[shard].sliced("tokens")[start:end].astype(np.int32))

    def build(self, picks: Picks) -> Fields:
        shape = len(picks.example), self._seq_len
        ids, segments, spellings = *np.zeros((2, *shape), np.int32), np.zeros((*shape, WORD_LENGTH), np.int16)
        real = picks.example != FILLER
        read = concurrently(self._read, *self._numbering.places(picks.select(real)), remote=self._remote)
        for row, (own_ids, own_spellings) in zip(np.flatnonzero(real), read, strict=True):
            ids[row, : len(own_ids)], spellings[row, : len(own_ids)] = own_ids, own_spellings
            segments[row, : len(own_ids)] = np.cumsum(own_ids == START) + (own_ids[0] != START)
        return {"ids": ids, "segments": segments, "spellings": spellings, "seeds": picks.seeds}


def _index(seq_len: int, known: int, shard: Shard) -> np.ndarray:
    return np.append(np.flatnonzero(shard.tokens < known)[::seq_len], len(shard.tokens))
