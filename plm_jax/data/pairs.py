"""BERT's pairs: a run of sentences, and then either what follows it or a run from another document."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from plm_jax.bucket import concurrently
from plm_jax.data.batches import Fields, Picks
from plm_jax.data.corpus import Corpus, Numbering
from plm_jax.data.packing import Example, Layout, PackedStream
from plm_jax.data.store import Shard, Sliced, are_remote, indexes
from plm_jax.errors import UserError
from plm_jax.hashing import fold

NEXT, FOREIGN, PREVIOUS = range(3)


@dataclasses.dataclass(frozen=True)
class _Span:
    shard: int
    start: int
    end: int

    def __len__(self) -> int:
        return self.end - self.start

    def trimmed(self, length: int) -> "_Span":
        """The reference drops each token from the front or the back by a coin flip, which comes to half from each."""
        start = self.start + (len(self) - length) // 2
        return _Span(self.shard, start, start + length)


class Pairs:
    """An example is an anchor: a sentence that has a successor, about one pair's length from the next anchor.

    Everything else about its pair follows from the example's seed, and so is new in each epoch. Since every anchor has
    both a true and a foreign continuation, the labels are even and a lone sentence gives nothing away.
    """

    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        *,
        train: bool,
        words: bool,
        short_share: float,
        relations: Sequence[int] = (NEXT, FOREIGN),
    ) -> None:
        """Each of `relations` is as likely as the others, and its place there is its label."""
        self._relations = relations
        sources = corpus.shards(train=train)
        self._vocabulary, self._seq_len, self._short_share = corpus.tokenizer.vocabulary, seq_len, short_share
        self._budget = seq_len - 2 - self._vocabulary.pair_separators
        if self._budget < 2:
            raise UserError(f"seq_len={seq_len} has no room for a pair of texts. Raise it.")
        self._shards = shards = [shard for source in sources for shard in source]
        self._sentences = [_quick_to_bisect(shard.sliced("sentences")) for shard in shards]
        self._anchors = indexes(shards, f"anchors-{self._budget}", functools.partial(find_anchors, self._budget), 4)
        self._words, self._remote = words, are_remote(shards)
        if words:
            corpus.mark_words(shards)
        for name, source in zip(corpus.names(train=train), sources, strict=True):
            _check_usable(name, source, train)
        numbering = Numbering(corpus, list(map(len, self._anchors)), train=train)
        self._shard_starts, self._source_starts = numbering.shard_starts.tolist(), numbering.source_starts.tolist()
        self._mix = numbering.mix

    def stream(self, batch_size: int) -> PackedStream:
        token_fields: dict[str, np.generic] = {"ids": np.int32(self._vocabulary.pad), "types": np.int32(0)}
        token_fields |= {"word_starts": np.True_} if self._words else {}
        facts = {"labels": np.int32, "seeds": np.uint32}
        layout = Layout(self._seq_len, max(4, self._seq_len // 32), token_fields, facts, self._remote)
        return PackedStream(batch_size=batch_size, mix=self._mix, draw=self._draw, layout=layout)

    def _draw(self, picks: Picks) -> list[Example]:
        dice = (fold(fold(picks.seeds, "pair")[:, None], np.arange(6)) / 2**32).tolist()
        drawn = picks.source.tolist(), picks.example.tolist(), picks.seeds.tolist(), dice
        return list(concurrently(self._pair, *drawn, remote=self._remote))

    def _pair(self, source: int, example: int, seed: int, dice: list[float]) -> Example:
        is_short, short_length, cut, coin, partner, partner_cut = dice
        target = 2 + int(short_length * (self._budget - 1)) if is_short < self._short_share else self._budget
        first_anchor, end_anchor = self._source_starts[source : source + 2]
        shard, anchor = self._anchor(first_anchor + example)
        sentences = self._sentences[shard]
        middle, end = self._cut(shard, anchor, target, cut)
        first, second = (
            _Span(shard, sentences[anchor[0]], sentences[middle]),
            _Span(shard, sentences[middle], sentences[end]),
        )

        label = len(self._relations) - 1 - int(coin * len(self._relations))
        if self._relations[label] == PREVIOUS:
            first, second = second, first
        elif self._relations[label] == FOREIGN:
            # any anchor of this source outside this document, from where its true second text starts
            own_start, own_count = self._shard_starts[shard] + anchor[2], anchor[3] - anchor[2]
            other = first_anchor + int(partner * (end_anchor - first_anchor - own_count))
            shard, anchor = self._anchor(other + own_count * (other >= own_start))
            sentences, (start, _) = self._sentences[shard], self._cut(shard, anchor, target, partner_cut)
            end = bisect.bisect_left(sentences, sentences[start] + target - len(first), start + 1, anchor[1])
            second = _Span(shard, sentences[start], sentences[end])

        first = first.trimmed(min(len(first), max(self._budget - len(second), (self._budget + 1) // 2)))
        second = second.trimmed(min(len(second), self._budget - len(first)))
        length = len(first) + len(second) + self._seq_len - self._budget
        return Example(length, functools.partial(self._read, first, second), {"labels": label, "seeds": seed})

    def _anchor(self, number: int) -> tuple[int, list[int]]:
        shard = bisect.bisect_right(self._shard_starts, number) - 1
        return shard, self._anchors[shard][number - self._shard_starts[shard]].tolist()

    def _cut(self, shard: int, anchor: list[int], target: int, die: float) -> tuple[int, int]:
        """Gathers two sentences or more, up to the target. Returns where the second text begins, and where it ends."""
        sentences, (start, document_end, _, _) = self._sentences[shard], anchor
        end = bisect.bisect_left(sentences, sentences[start] + target, start + 2, document_end)
        return start + 1 + int(die * (end - start - 1)), end

    def _read(self, first: _Span, second: _Span) -> Fields:
        vocabulary, spans = self._vocabulary, (first, second)
        between = [vocabulary.sep] * vocabulary.pair_separators
        a, b = (self._shards[span.shard].sliced("tokens")[span.start : span.end] for span in spans)
        ids = np.concatenate([[vocabulary.cls], a, between, b, [vocabulary.sep]])
        fields = {"ids": ids, "types": np.arange(len(ids)) > len(first) + 1}
        if self._words:
            a, b = (self._shards[span.shard].word_starts(span.start, span.end) for span in spans)
            fields["word_starts"] = np.concatenate([[1], a, [1] * len(between), b, [1]])
        return fields


def _quick_to_bisect(offsets: Sliced) -> Any:
    return offsets.astype(np.int64, copy=False).data if isinstance(offsets, np.ndarray) else offsets


def find_anchors(budget: int, shard: Shard) -> np.ndarray:
    """For each anchor: its sentence, the sentence after its document, and the range of that document's anchors."""
    sentences = _quick_to_bisect(shard.sentences)
    anchors: list[int] = []
    for start, end in itertools.pairwise(shard.sentences.searchsorted(shard.documents).tolist()):
        own: list[int] = []
        while start < end and end - start + len(own) > 1:
            own.append(min(start, end - 2))  # a last sentence on its own pairs with the one before it
            start = bisect.bisect_left(sentences, sentences[own[-1]] + budget, own[-1] + 2, end)
        first = len(anchors) // 4
        anchors += itertools.chain.from_iterable((anchor, end, first, first + len(own)) for anchor in own)
    return np.array(anchors, np.int64)


def _count_usable(shard: Shard) -> np.ndarray:
    usable = np.diff(shard.sentences.searchsorted(shard.documents)) > 1
    return np.array([usable.sum(), np.diff(shard.documents)[usable].sum(), len(usable), shard.documents[-1]])


def _check_usable(name: str, shards: list[Shard], train: bool) -> None:
    counts = list(
        concurrently(lambda rows: rows[0], indexes(shards, "usable", _count_usable, 4), remote=are_remote(shards))
    )
    usable, usable_tokens, documents, tokens = np.sum(counts, axis=0).tolist()
    if usable < 2 or usable_tokens < tokens / 2:
        remedy = (
            "Put blank lines between documents, check data.format, or use objective.name=mlm, which needs no pairs."
            if train
            else "Raise data.held_out, or give data.eval."
        )
        raise UserError(
            f"{name} cannot give sentence pairs. They need two or more documents of several sentences, with "
            f"most of the text; it has {usable:,} among its {documents:,}, with {usable_tokens / tokens:.0%}. {remedy}"
        )
