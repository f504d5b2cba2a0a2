"""Sentence boundaries from sentencex and word boundaries from ICU."""

import re
from collections.abc import Iterator

import numpy as np
import sentencex
from icu4py.breakers import WordBreaker
from jaxtyping import Bool

# Thai, Lao, Myanmar, Khmer, Chinese and Japanese, with their punctuation.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uff9f"
MAX_SENTENCE = 1000  # characters; a longer one is cut, at a space if it has one

_MAX_LINE = 20_000
_BEFORE_CLITIC = re.compile(r".+(?=['\u2019]s$)|.+", re.DOTALL)
_THAI = re.compile("[\u0e01-\u0e5b] [\u0e01-\u0e5b]")
# Thai ends a sentence with a space alone, which neither library counts. Names hold spaces too, hence a minimum.
_THAI_SENTENCE = re.compile(".{15,}?[\u0e01-\u0e45\u0e47-\u0e5b](?= [\u0e01-\u0e44])|.+", re.DOTALL)


def is_unspaced(text: str) -> bool:
    """Whether it begins in a script that puts no spaces between words."""
    return bool(re.match(f"[{UNSPACED}]", text))


def sentences(document: str, language: str) -> list[str]:
    """Joined together, they are the document with a space for each line end. A space belongs to what follows it."""
    found: list[str] = []
    for line in document.split("\n"):
        gap = " " if found else ""
        for stretch in _cut(line, _MAX_LINE):
            for sentence in sentencex.segment(language, stretch):
                if not (body := sentence.rstrip()):
                    gap += sentence
                    continue
                parts = [gap + body]
                gap = sentence[len(body) :]
                if not body.isascii() and _THAI.search(body):
                    parts = _THAI_SENTENCE.findall(parts[0])
                for part in parts:
                    found += _cut(part, MAX_SENTENCE) if len(part) > MAX_SENTENCE else (part,)
    return found


def _cut(text: str, limit: int) -> Iterator[str]:
    start = 0
    while len(text) - start > limit:
        space = text.rfind(" ", start + limit // 2, start + limit)
        end = space if space > 0 else start + limit
        yield text[start:end]
        start = end
    yield text[start:]


def word_ranges(text: str) -> list[tuple[int, int]]:
    """Words and punctuation as taggers are trained on them. In a script without spaces each character is one."""
    ranges, start = [], 0
    for segment in WordBreaker(text, ""):
        if is_unspaced(segment):
            ranges += [(start + index, start + index + 1) for index in range(len(segment))]
        else:  # ICU keeps "Smith's" whole, and a name must be able to end before its 's
            ranges += [(start + part.start(), start + part.end()) for part in _BEFORE_CLITIC.finditer(segment)]
        start += len(segment)
    return [(first, end) for first, end in ranges if not text[first:end].isspace()]


def word_starts(pieces: list[bytes]) -> Bool[np.ndarray, " tokens"]:
    """Which tokens of a text begin a word, given the UTF-8 bytes that each stands for.

    A token that spans a boundary joins the two words, so no word is ever split between groups.
    """
    raw = b"".join(pieces)
    text = raw.decode(errors="replace")
    data = np.frombuffer(raw, np.uint8)
    begins_character = np.append((data & 0xC0) != 0x80, True)
    units = begins_character + np.append(data >= 0xF0, False).astype(np.int64)  # ICU counts in UTF-16
    units_before = np.cumsum(units) - units

    boundary = np.zeros(len(raw) + 1, bool)
    boundary[[start for start, _ in WordBreaker(text, "").segments()]] = True
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
    offsets = np.cumsum(lengths) - lengths
    starts = begins_character[offsets] & boundary[units_before[offsets]]
    starts[1:] &= np.fromiter((piece != b" " for piece in pieces[:-1]), bool, len(pieces) - 1)  # a lone space leads
    return starts
