"""Documents in plain text: telling which layout a file has, and reading each."""

import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from plm_jax.data.lines import MAX_DOCUMENT, read_lines, too_long
from plm_jax.data.segment import UNSPACED
from plm_jax.errors import UserError

Layout = Literal["lines", "blocks", "wrapped", "wrapped-blocks", "wiki"]

_WIKI_START = re.compile(r"<doc(\s[^\n]*)?>$")
_SENTENCE_END = re.compile(r"[.!?。！？।…][\s\"'”’」』)）]*$")
_UNSPACED_WRAP = re.compile(f"(?<=[{UNSPACED}])\n(?=[{UNSPACED}])")


def detect_layout(head: list[str], path: Path) -> Layout:
    if head and _WIKI_START.match(head[0]):
        return "wiki"
    if _is_wrapped(head):
        has_chapters = ("", "") in itertools.pairwise(head)
        return "wrapped" if has_chapters else "wrapped-blocks"
    blocks = sum(1 for has_text, _ in itertools.groupby(head, bool) if has_text)
    if blocks <= 1:
        return "lines"
    # A few empty lines among hundreds of long ones are accidents, not separators.
    stray = len(head) / blocks > 50 and statistics.median(map(len, head)) > 300
    if not stray and len(head) / blocks > 500:
        raise UserError(
            f"{path}, line {head.index('') + 1}: this is one of only {blocks - 1} breaks in {len(head):,} lines. Set "
            "data.format=blocks if blank lines separate documents, or data.format=lines if each line is one."
        )
    return "lines" if stray else "blocks"


def _is_wrapped(head: list[str]) -> bool:
    """Wrapped lines stop near one margin, and mostly in the middle of a sentence."""
    continued = [line for line, following in itertools.pairwise(head) if line and following]
    if len(continued) < 3:
        return False
    margin = statistics.quantiles(map(len, continued), n=10, method="inclusive")[-1]
    at_margin = statistics.mean(len(line) >= 0.75 * margin for line in continued)
    unfinished = statistics.mean(not _SENTENCE_END.search(line[-20:]) for line in continued)
    # Titles or codes of even length look the same, but have no paragraphs and all begin alike.
    prose = "" in head or 0.5 < statistics.mean(line[0].islower() for line in continued) < 0.98
    return 20 <= margin <= 130 and at_margin > 0.65 and unfinished > 0.6 and prose


def read_plain(path: Path, encoding: str, layout: Layout) -> Iterator[str]:
    if layout == "lines":
        yield from read_lines(path, encoding)
        return
    finish = unwrap if layout.startswith("wrapped") else str
    document: list[str] = []
    size = blanks = 0
    for number, line in enumerate(map(str.strip, read_lines(path, encoding)), 1):
        blanks = 0 if line else blanks + 1
        if layout == "wiki":
            boundary = line == "</doc>" or bool(_WIKI_START.match(line))
        else:  # in wrapped prose one blank line ends a paragraph, and more end a chapter
            boundary = blanks >= (2 if layout == "wrapped" else 1)
        if boundary:
            yield finish("\n".join(document))
            document, size = [], 0
        elif (size := size + len(line)) > MAX_DOCUMENT:
            raise too_long(path, number, "Split it, or set data.format=lines if each line is a document")
        else:
            document.append(line)
    yield finish("\n".join(document))


def unwrap(text: str) -> str:
    """Makes one line of each paragraph. The lines must be stripped."""
    return "\n".join(_UNSPACED_WRAP.sub("", paragraph).replace("\n", " ") for paragraph in text.split("\n\n"))
