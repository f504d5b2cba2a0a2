"""The field's own formats for labelled text, as rows: CoNLL, CoNLL-U, SQuAD, COPA, and lines that open with a label."""

import collections
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from plm_jax.data.lines import read_lines
from plm_jax.data.tables import Place, Row, numbered
from plm_jax.errors import UserError

_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_LABELLED_LINE = re.compile(r"\s*(\S+(?:[ \t]+__label__\S+)*)[ \t]?(.*)", re.DOTALL)
_COPA_QUESTIONS = {"cause": "What was the cause?", "effect": "What happened as a result?"}
FIRST_WORD = "first word"  # the column of a line's label
SENTENCE = "sentence number"  # the column that joins the words of a sentence


def conll_fields(line: str) -> list[str]:
    """Only tabs and plain spaces separate, since a wide space can be a token."""
    line = line.rstrip(" \t\n")
    return [] if not line else line.split("\t") if "\t" in line else re.split(" +", line.lstrip(" "))


def _is_comment(line: str) -> bool:
    """Tokens begin with # too, and `# O` is one with its tag."""
    return line.startswith("-DOCSTART-") or bool(re.match(r"#\s+(new(doc|par)\s*$|[\w.: -]+ =(\s|$))", line))


def conll_width(top: list[str]) -> int:
    """The number of columns, if the lines agree on one as those of a CoNLL file do. Otherwise 0."""
    widths = collections.Counter(len(conll_fields(line)) for line in top if line and not _is_comment(line))
    return next((width for width, count in widths.most_common(1) if count > 0.9 * widths.total()), 0)


def read_conll(path: Path, encoding: str, width: int, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    """A row for each word. Without a header, the columns go by number."""
    names: list[str] = []
    sentence = 0
    for place, line in numbered(read_lines(path, encoding), path, "line"):
        if not (fields := conll_fields(line)) or _is_comment(line):
            sentence += not fields or line.startswith("-DOCSTART-")
            continue
        if len(fields) != width:
            raise UserError(
                f"{place}: {len(fields)} fields where the other lines have {width}. Give each word a line of its own "
                "with its tag, and put an empty line between sentences."
            )
        if not names and width > 1 and is_header(fields):
            names = fields
            continue
        names = names or [str(number) for number in range(1, width + 1)]
        yield place, dict(zip(names, fields, strict=True)) | {SENTENCE: sentence}


def read_conllu(path: Path, encoding: str) -> Iterator[Row]:
    """A row for each word, without ranges (3-4) and empty nodes (8.1)."""
    sentence = 0
    for place, line in numbered(read_lines(path, encoding), path, "line"):
        if not line.strip() or line.startswith("#"):
            continue
        if len(fields := line.rstrip("\t\n").split("\t")) != len(_CONLLU):
            raise UserError(f"{place}: {len(fields)} fields, where CoNLL-U has ten with tabs between. Mend the line.")
        if fields[0].isdecimal():
            sentence += fields[0] == "1"
            yield place, dict(zip(_CONLLU, fields, strict=True)) | {SENTENCE: sentence}


def split_label(line: str) -> tuple[str | list[str], str]:
    """`LABEL text`, or fastText's `__label__a __label__b text`."""
    label, text = _LABELLED_LINE.fullmatch(line.rstrip("\n")).groups()  # type: ignore[union-attr]  # never blank
    labels = [each.removeprefix("__label__") for each in label.split()]
    return labels[0] if len(labels) == 1 else labels, text


def read_text_lines(path: Path, encoding: str, *, labelled: bool) -> Iterator[Row]:
    for place, line in numbered(read_lines(path, encoding), path, "line"):
        if line.strip():
            label, text = split_label(line) if labelled else (None, line.rstrip("\n"))
            yield place, {"text": text} | ({FIRST_WORD: label} if labelled else {})


def is_squad(records: list[Any]) -> bool:
    return bool(records) and isinstance(records[0], dict) and not {"paragraphs", "qas"}.isdisjoint(records[0])


def read_squad(articles: list[Any], path: Path) -> Iterator[Row]:
    number = 0
    try:
        for paragraph in (each for article in articles for each in article.get("paragraphs", [article])):
            for question in paragraph["qas"]:
                row = {key: question[key] for key in ("id", "answers") if key in question}
                row |= {"answers": []} if question.get("is_impossible") else {}
                row |= {"question": question["question"], "context": paragraph["context"]}
                yield Place(path, "question", number := number + 1), row
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path}, question {number + 1}: not in SQuAD's layout ({error!r}). Each paragraph needs `context` and "
            "`qas`, and each of those a `question`."
        ) from None


def read_copa(path: Path, encoding: str) -> Iterator[Row]:
    """ElementTree fetches no external entity, and its parser limits the growth of internal ones."""
    try:
        items = ElementTree.fromstring("".join(read_lines(path, encoding)).lstrip()).findall("item")
    except ElementTree.ParseError as error:
        raise UserError(f"{path}: not valid XML ({error}). Mend that line.") from None
    for place, item in numbered(items, path, "item"):
        row = {"id": item.get("id"), "premise": item.findtext("p"), "label": item.get("most-plausible-alternative")}
        row["question"] = _COPA_QUESTIONS.get(item.get("asks-for", ""))
        row |= {f"choice{number}": item.findtext(f"a{number}") for number in (1, 2)}
        yield place, {key: value for key, value in row.items() if value is not None}
