"""From a labelled file, in any format, to its records: each with its text, its label and its place."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from plm_jax.data import annotated, tables
from plm_jax.data.cells import as_list, as_text
from plm_jax.data.columns import CONVERSATIONS, TEXTS, Columns, Needs, find_columns, plain
from plm_jax.data.formats import format_of, read_rows
from plm_jax.data.readers import File, list_files
from plm_jax.data.tables import Place, Row
from plm_jax.data.turns import Turn, as_turns
from plm_jax.data.unnamed import by_position
from plm_jax.errors import UserError
from plm_jax.files import fetched
from plm_jax.settings import Reading, Source

_SENTENCE_COLUMNS = {
    "sentence",
    "sent",
    "sentenceindex",
    "sentenceid",
    "sentid",
    "sentenceidx",
    "sentenceno",
    plain(annotated.SENTENCE),
}
_WORD_COLUMNS = {"tokens", "words"}
_SAMPLE_ROWS = 1000


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    where: Place
    text: Any  # or a list of words
    text_pair: Any = None
    choices: Any = None
    label: Any = None
    id: Any = None
    scores: Any = None  # each label's probability; for words, a list of such
    parts: tuple[str, ...] = ()  # where `text` joins several columns
    turns: tuple[Turn, ...] = ()  # where it joins those of a conversation

    def values(self) -> dict[str, Any]:
        """As a JSON record that reads back the same."""
        roles = ("id", "text", "text_pair", "choices", "label", "scores")
        values = {role: value for role in roles if (value := getattr(self, role)) is not None}
        return values | ({"text": [turn._asdict() for turn in self.turns]} if self.turns else {})


@dataclasses.dataclass(frozen=True)
class Table:
    name: Path | str
    kind: str
    columns: Columns
    records: Iterator[Record]

    def describe_columns(self) -> str:
        return ", ".join(f"{role} in {' + '.join(map(repr, names))}" for role, names in self.columns.items())


def open_tables(source: Source, needs: Needs) -> Iterator[Table]:
    """One for each of the source's files that holds any record."""
    files = list_files(source)
    files = [file for file in files if file.path.name != "schema.json"] or files  # beside Schema-Guided Dialogue's
    found = False
    for file in files:
        if table := _open(dataclasses.replace(file, path=fetched(file.path)), source, needs):
            found = True
            yield table
    if not found:
        raise UserError(f"{source.path} holds no records. Check the path and data.format.")


def in_memory(records: Iterable[Any], reading: Reading, needs: Needs) -> Iterator[Record]:
    """Texts, pairs of texts, lists of words or of turns, or mappings like the rows of a file."""

    def row(record: Any) -> Any:
        if isinstance(record, Mapping):
            return dict(record)
        is_pair = isinstance(record, list | tuple) and len(record) == 2 and not needs.words
        is_pair = is_pair and not isinstance(record[0], Mapping)
        return dict(zip(("text", "text_pair"), record, strict=True)) if is_pair else {"text": record}

    if hasattr(records, "columns") and hasattr(records, "to_dict"):  # a data frame would yield its columns' names
        records = records.to_dict("records")
    elif isinstance(records, Mapping):
        raise UserError("Give a list of records, even of one.")
    columns: dict[tuple[str, ...], Columns] = {}
    for place, values in tables.numbered(map(row, records), "the input"):
        if (names := tuple(map(str, values))) not in columns:
            columns[names] = find_columns(names, reading, _with_conversations(needs, (place, values)), place)
        yield _record(place, dict(zip(names, values.values(), strict=True)), columns[names], needs)


def _open(file: File, source: Source, needs: Needs) -> Table | None:
    kind = format_of(file, source, needs)
    names, rows = read_rows(kind, file, source, needs)
    top = list(itertools.islice(rows, _SAMPLE_ROWS))
    if not top:
        return None
    names = names or [
        name for name in dict.fromkeys(key for _, row in top for key in row) if name != annotated.SENTENCE
    ]
    if names[0] == "1":
        needs = by_position(kind, top, names, source, needs)
    if kind in ("lines", "labelled-lines") and (needs.pair or needs.choices):
        raise UserError(f"{file.path} has one text to a line, and this task needs columns. Give a table or JSON Lines.")
    columns = find_columns(names, source, _with_conversations(needs, top[0]), file.path)
    if needs.words and len(columns.get("label", ())) > 1:
        raise UserError("data.label names several columns, and a tagger learns one. Train a model for each.")
    rows = itertools.chain(top, rows)
    if needs.words and kind != "lines" and (annotated.SENTENCE in top[0][1] or _is_word_to_a_row(top, columns)):
        return Table(file.path, kind, columns, _sentences(rows, columns, _sentence_column(top, columns)))
    return Table(file.path, kind, columns, (_record(place, row, columns, needs) for place, row in rows))


def _with_conversations(needs: Needs, first: Row) -> Needs:
    """A column that has their name, and holds one, comes before a title or a description."""
    place, row = first
    cells = {plain(str(name)): cell for name, cell in row.items()} if needs.texts == TEXTS else {}
    own = [name for name in CONVERSATIONS.split() if as_turns(cells.get(name), place)]
    return dataclasses.replace(needs, texts=(*TEXTS[:-1], " ".join(own), TEXTS[-1])) if own else needs


def _record(place: Place, row: dict[str, Any], columns: Columns, needs: Needs) -> Record:
    def cells(role: str) -> list[Any]:
        try:
            return [row[name] for name in columns.get(role, ())]
        except KeyError as name:
            raise UserError(f"{place}: this record has no {name}. Add it, or remove the record.") from None

    def joined(role: str) -> str:
        return " ".join(filter(None, (as_text(cell, place) for cell in cells(role))))

    text: Any = as_list(cells("text")[0]) if needs.words else None
    turns = None if needs.words or len(columns["text"]) > 1 else as_turns(cells("text")[0], place)
    if turns is not None:
        text = " ".join(turn.content for turn in turns)
    if text is None:
        is_split = needs.words and ("label" in columns or plain(columns["text"][0]) in _WORD_COLUMNS)
        text = joined("text").split() if is_split else joined("text")
    label = None
    if needs.labelled and "label" in columns:
        label = cells("label")[0] if len(columns["label"]) == 1 else {n: row.get(n) for n in columns["label"]}
    pair = joined("text_pair") if "text_pair" in columns else None
    choices = [row.get(name) for name in columns.get("choices", ())] or None
    name = row.get(columns["id"][0], "") if "id" in columns else None
    scores = row.get("scores") if needs.scores and needs.labelled else None
    parts = tuple(as_text(cell, place) for cell in cells("text")) if len(columns["text"]) > 1 else ()
    return Record(place, text, pair, choices, label, name, scores, parts, turns or ())


def _is_word_to_a_row(top: list[Row], columns: Columns) -> bool:
    values = [row.get(columns.get("label", columns["text"])[0]) for _, row in top]
    return all(
        isinstance(v, int) or (isinstance(v, str) and len(v.split()) < 2 and not as_list(v)) for v in values
    ) and ("label" in columns or plain(columns["text"][0]) in ("token", "word"))


def _sentence_column(top: list[Row], columns: Columns) -> str | None:
    names = [name for name in top[0][1] if name not in columns["text"]]
    if named := [name for name in names if plain(name) in _SENTENCE_COLUMNS]:
        return named[-1]
    if len(top) > 100 and top[-1][0].number - top[0][0].number < len(top):
        raise UserError(
            f"{top[0][0].file} has a word to a row, and nothing shows where sentences end. Put empty rows between "
            "them, or name the column that numbers them `sentence`."
        )
    return None


def _sentences(rows: Iterator[Row], columns: Columns, column: str | None) -> Iterator[Record]:
    """A sentence ends where its column's value changes; without such a column, at an empty row."""
    count, last = 0, (None, None)

    def sentence(entry: Row) -> int:
        nonlocal count, last
        (place, row), (mark, number) = entry, last
        own = row.get(column) if column else None
        count += own not in ("", None, mark) if column else place.number - 1 != number
        last = mark if own in ("", None) else own, place.number  # type: ignore[assignment]
        return count

    for _, group in itertools.groupby(rows, sentence):
        places, words = zip(*group, strict=True)
        text, *label = ([row.get(columns[role][0]) for row in words] for role in ("text", "label") if role in columns)
        yield Record(places[0], text, label=label[0] if label else None)
