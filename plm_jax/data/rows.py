"""Packed rows of running text. A row is a stretch of one shard, with each document in it framed as [CLS] ... [SEP]."""

import bisect
import functools
from typing import Literal

import numpy as np

from plm_jax.bucket import concurrently
from plm_jax.data.batches import FILLER, Fields, Picks
from plm_jax.data.corpus import Corpus, Numbering
from plm_jax.data.store import OFFSET, Shard, are_remote, indexes
from plm_jax.data.tokenizer import Vocabulary

Cut = Literal["full", "full-sentences", "doc-sentences"]
_FRAME = 2  # tokens around each document of a row
_NOTHING = np.zeros(0, OFFSET)


class Rows:
    def __init__(
        self, corpus: Corpus, seq_len: int, cut: Cut, *, train: bool, words: bool = False, framed: bool = True
    ) -> None:
        self._framed, name = framed, f"rows-{cut}-{seq_len}" + "-plain" * (not framed)
        self._seq_len, self._vocabulary, self._words = seq_len, corpus.tokenizer.vocabulary, words
        self._shards = shards = [shard for source in corpus.shards(train=train) for shard in source]
        self._tokens, self._documents = ([shard.sliced(name) for shard in shards] for name in ("tokens", "documents"))
        self._indexes = indexes(shards, name, functools.partial(_index, seq_len, cut, _FRAME * framed), 2)
        self._remote = are_remote(shards)
        if words:
            corpus.mark_words(shards)
        self._numbering = Numbering(corpus, [len(index) - 1 for index in self._indexes], train=train)
        self.mix = self._numbering.mix

    def _read(self, shard: int, row: int) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
        """Where it starts, its tokens, the documents that start in it, and which tokens start a word."""
        (start, first), (end, last) = self._indexes[shard][row : row + 2].tolist()
        words = self._shards[shard].word_starts(start, end) if self._words else _NOTHING
        return start, self._tokens[shard][start:end], self._documents[shard][first:last], words

    def build(self, picks: Picks) -> Fields:
        """`ids` and `segments`, and `word_starts` if words were asked for; each [rows, seq_len]."""
        real = np.flatnonzero(picks.example != FILLER)
        read = concurrently(self._read, *self._numbering.places(picks.select(real)), remote=self._remote)

        tokens, words, cuts, row_starts, shifts = [_NOTHING], [_NOTHING], [_NOTHING], [], []
        filled = 0
        for start, own_tokens, own_cuts, own_words in read:
            tokens.append(own_tokens)
            cuts.append(own_cuts)
            words.append(own_words)
            row_starts.append(filled)
            shifts.append(filled - start)
            filled += len(own_tokens)

        document_starts = np.concatenate(cuts) + np.repeat(np.array(shifts, OFFSET), list(map(len, cuts[1:])))
        edges = np.unique(np.concatenate([document_starts, [*row_starts, filled]]))
        rows = real[np.searchsorted(row_starts, edges[:-1], side="right") - 1]
        shape = len(picks.example), self._seq_len
        fields, body = frame(
            np.concatenate(tokens, dtype=np.int32), np.diff(edges), rows, shape, self._vocabulary, self._framed
        )
        if self._words:
            fields["word_starts"] = np.ones(shape, bool)
            fields["word_starts"][body] = np.concatenate(words)
        return fields


def frame(
    tokens: np.ndarray,
    lengths: np.ndarray,
    rows: np.ndarray,
    shape: tuple[int, int],
    vocabulary: Vocabulary,
    marks: bool = True,
) -> tuple[Fields, np.ndarray]:
    """Lays consecutive pieces of `tokens` into their `rows`, which ascend. Also returns where the tokens went."""
    framed = lengths + _FRAME * marks
    offsets = np.cumsum(framed) - framed
    first_of_row = rows.searchsorted(rows)
    starts = rows * shape[1] + offsets - offsets[first_of_row]

    # Runs of equal values: the padding before each piece, the piece, and at last the final padding.
    runs = np.diff(np.stack([starts, starts + framed], axis=1).ravel(), prepend=0, append=shape[0] * shape[1])
    values = np.zeros(len(runs), np.int32)
    values[1::2] = np.arange(len(rows)) - first_of_row + 1
    segments = np.repeat(values, runs)

    body = segments > 0
    ids = np.full(len(body), vocabulary.pad, np.int32)
    if marks:
        body[starts] = body[starts + framed - 1] = False
        ids[starts], ids[starts + framed - 1] = vocabulary.cls, vocabulary.sep
    ids[body] = tokens
    return {"ids": ids.reshape(shape), "segments": segments.reshape(shape)}, body.reshape(shape)


def row_starts(sentences: np.ndarray, documents: np.ndarray, seq_len: int, cut: Cut, frame: int = _FRAME) -> np.ndarray:
    """The token at which each row begins, and then the number of tokens.

    Lengths are measured in slots: a token's slot is its offset plus the frames of the documents before it.
    """
    room, tokens = seq_len - frame, int(documents[-1])
    document_slots = documents + frame * np.arange(len(documents))
    if cut == "full":
        slots = np.arange(0, document_slots[-1], room)
        document = document_slots.searchsorted(slots, side="right") - 1
        return np.unique(np.append(np.minimum(slots - frame * document, documents[document + 1]), tokens))

    def boundaries(offsets: np.ndarray) -> tuple[memoryview, ...]:
        """Each offset, the slots used by what ends there, and the slot of what begins there."""
        ending, beginning = (offsets + frame * (documents.searchsorted(offsets, side) - 1) for side in _SIDES)
        return offsets.astype(np.int64).data, ending.data, beginning.data

    preferred = [boundaries(documents)] if cut == "doc-sentences" else []
    preferred.append(boundaries(sentences))
    starts, start, slot = [0], 0, 0
    while start < tokens:
        for offsets, ending, beginning in preferred:
            last = bisect.bisect_right(ending, slot + room) - 1
            if offsets[last] > start:
                start, slot = offsets[last], beginning[last]
                break
        else:  # a sentence longer than a row
            start, slot = start + room, slot + room
        starts.append(start)
    return np.array(starts)


_SIDES: tuple[Literal["left", "right"], ...] = "left", "right"


def _index(seq_len: int, cut: Cut, frame: int, shard: Shard) -> np.ndarray:
    """For each row, and for the shard's end: its first token, and the first document that begins at or after it."""
    starts = row_starts(shard.sentences, shard.documents, seq_len, cut, frame)
    return np.stack([starts, shard.documents.searchsorted(starts)], axis=1)
