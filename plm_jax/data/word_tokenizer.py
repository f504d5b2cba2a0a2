"""Whole words and their spellings, for a network that reads characters.

Ids are `<S>`, `</S>`, `<UNK>`, the words by falling frequency, and then the 256 bytes. In a store each sentence stands
between its marks, and a word outside the vocabulary is `<UNK>` followed by its bytes. Elsewhere such a word gets one id
beyond the vocabulary, which holds only within this process.
"""

import collections
import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np
from jaxtyping import Int

from plm_jax.data.segment import is_unspaced, word_ranges
from plm_jax.data.tokenizer import Tokenizer, Tokens, Vocabulary
from plm_jax.errors import UserError

FILE = "tokenizer.words"
MARKS = "<S>", "</S>", "<UNK>"
START, END, UNKNOWN = range(3)
BYTES, WORD_LENGTH = 256, 50
CHARACTERS = BYTES + 5
_SENTENCE_START, _SENTENCE_END, _WORD_START, _WORD_END, _FILLER = range(BYTES, CHARACTERS)
_LONGEST = WORD_LENGTH - 2  # bytes; the rest of a word is not seen
_FEWEST = 2  # occurrences in the sample; rarer words teach the network what `<UNK>` is


@functools.lru_cache(2**18)
def _split(run: str) -> tuple[str, ...]:
    return (run,) if run.isascii() and run.isalpha() else tuple(run[start:end] for start, end in word_ranges(run))


def words_of(text: str) -> list[str]:
    return list(itertools.chain.from_iterable(map(_split, text.split())))


def spell(words: Sequence[str]) -> Int[np.ndarray, "words 50"]:
    encoded = [word.encode(errors="replace")[:_LONGEST] for word in words]
    return _spell_bytes(np.frombuffer(b"".join(encoded), np.uint8), np.fromiter(map(len, encoded), int, len(words)))


def _spell_bytes(content: np.ndarray, lengths: np.ndarray) -> Int[np.ndarray, "words 50"]:
    spellings = np.full((len(lengths), WORD_LENGTH), _FILLER, np.int16)
    spellings[:, 1:][np.arange(WORD_LENGTH - 1) < lengths[:, None]] = content
    spellings[:, 0], spellings[np.arange(len(lengths)), lengths + 1] = _WORD_START, _WORD_END
    return spellings


class WordTokenizer(Tokenizer):
    opening = ""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self._words = list(filter(None, re.split(r"\r?\n", files[FILE].decode("utf-8-sig", "replace"))))
        self.known = len(self._words)
        self._ids = {word: index for index, word in enumerate(self._words) if index > UNKNOWN}
        self.vocabulary = Vocabulary(self.known + BYTES, START, START, END, START, UNKNOWN, (START, END), spelled=True)
        self._spellings = np.concatenate([spell(self._words), np.zeros((BYTES, WORD_LENGTH), np.int16)])
        self._spellings[[START, END]] = _spell_bytes(np.array([_SENTENCE_START, _SENTENCE_END]), np.array([1, 1]))
        self._new: list[str] = []
        self._new_ids: dict[str, int] = {}

    @classmethod
    def of(cls, words: Iterable[str]) -> Self:
        return cls({FILE: "".join(f"{word}\n" for word in (*MARKS, *words)).encode(errors="replace")})

    @classmethod
    def train(cls, sentences: Iterable[str], size: int) -> Self:
        counts = collections.Counter(itertools.chain.from_iterable(map(words_of, sentences)))
        return cls.of(word for word, count in counts.most_common(size - len(MARKS)) if count >= _FEWEST)

    @property
    def predicted(self) -> np.ndarray:
        return np.arange(1, self.known)  # each direction predicts one of the two marks

    def _id(self, word: str) -> int:
        if (index := self._ids.get(word) or self._new_ids.get(word)) is None:
            index = self._new_ids[word] = self.vocabulary.size + len(self._new_ids)
            self._new.append(word)
        return index

    def _encode(self, words: Iterable[str]) -> Tokens:
        return np.fromiter(map(self._id, words), np.int32)

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return [self._encode(words_of(text)) for text in texts]

    def encode_words(self, words: Sequence[str]) -> list[Tokens]:
        return [self._encode([word]) for word in words]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[Tokens, np.ndarray]]:
        def offsets(text: str) -> Iterable[tuple[int, int]]:
            end = 0
            for word in words_of(text):
                yield (start := text.index(word, end)), (end := start + len(word))

        return [(self.encode([text])[0], np.array(list(offsets(text)), np.int32).reshape(-1, 2)) for text in texts]

    def encode_sentences(self, documents: Sequence[list[str]]) -> list[Tokens]:
        def ids(sentence: str) -> Iterable[int]:
            yield START
            for word in words_of(sentence):
                if index := self._ids.get(word):
                    yield index
                else:
                    yield UNKNOWN
                    yield from (self.known + byte for byte in word.encode(errors="replace")[:_LONGEST])
            yield END

        return [np.fromiter(ids(sentence), np.int32) for sentence in itertools.chain.from_iterable(documents)]

    def spellings(self, ids: np.ndarray) -> Int[np.ndarray, "... 50"]:
        """Of what `encode` gave."""
        if self._new:
            self._spellings, self._new = np.concatenate([self._spellings, spell(self._new)]), []
        return self._spellings[ids]

    def stored_words(self, tokens: Tokens) -> tuple[Tokens, Int[np.ndarray, "words 50"]]:
        """The id and the spelling of each word in a stretch of a store."""
        starts = np.flatnonzero(is_word := tokens < self.known)
        ids, lengths = tokens[starts], np.diff(starts, append=len(tokens)) - 1
        spellings = self._spellings[ids]
        spellings[ids == UNKNOWN] = _spell_bytes(tokens[~is_word] - self.known, lengths[ids == UNKNOWN])
        return ids, spellings

    def with_words(self, words: Sequence[str]) -> Self:
        raise UserError("ELMo reads any word from its characters. Leave out tokenizer.add_words.")

    def clashes(self, word: str) -> bool:
        return word in self._ids

    def normalize(self, text: str) -> str:
        return text

    @functools.cached_property
    def surfaces(self) -> list[bytes]:
        words = [(" " * (not is_unspaced(word)) + word).encode() for word in self._words]
        return words + [bytes([byte]) for byte in range(BYTES)]
