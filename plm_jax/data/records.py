"""From a labelled file, in any format, to its records: each with its text, its label and its place."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from plm_jax.data import annotated, sheets, tables, tfds
from plm_jax.data.cells import as_list, as_text
from plm_jax.data.columns import Columns, Needs, find_columns, given_columns, is_header, plain
from plm_jax.data.lines import head
from plm_jax.data.readers import File, is_json_lines, list_files, suffix_of
from plm_jax.data.tables import Place, Row
from plm_jax.errors import UserError
from plm_jax.settings import Reading, Source

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".xml": "copa"}
_SUFFIXES |= dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "excel") | {".conllu": "conllu"}
_SENTENCE_COLUMNS = {"sentence", "sentenceid", "sentid", "sentenceidx", "sentenceno", plain(annotated.SENTENCE)}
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

    def values(self) -> dict[str, Any]:
        """As a JSON record that reads back the same."""
        roles = ("id", "text", "text_pair", "choices", "label")
        return {role: value for role in roles if (value := getattr(self, role)) is not None}


@dataclasses.dataclass(frozen=True)
class Table:
    name: Path | str
    kind: str
    columns: Columns
    records: Iterator[Record]


def open_tables(source: Source, needs: Needs) -> Iterator[Table]:
    """One for each of the source's files that holds any record."""
    files = list_files(source)
    found = False
    for file in files:
        if table := _open(file, source, needs):
            found = True
            yield table
    if not found:
        raise UserError(f"{source.path} holds no records. Check the path and data.format.")


def in_memory(records: Iterable[Any], reading: Reading, needs: Needs) -> Iterator[Record]:
    """Texts, pairs of texts, lists of words, or mappings like the rows of a file."""

    def row(record: Any) -> Any:
        if isinstance(record, Mapping):
            return dict(record)
        is_pair = isinstance(record, list | tuple) and len(record) == 2 and not needs.words
        return dict(zip(("text", "text_pair"), record, strict=True)) if is_pair else {"text": record}

    if hasattr(records, "columns") and hasattr(records, "to_dict"):  # a data frame would yield its columns' names
        records = records.to_dict("records")
    elif isinstance(records, Mapping):
        raise UserError("Give a list of records, even of one.")
    columns: dict[tuple[str, ...], Columns] = {}
    for place, values in tables.numbered(map(row, records), "the input"):
        if (names := tuple(map(str, values))) not in columns:
            columns[names] = find_columns(names, reading, needs, place)
        if "text_pair" in values and "text_pair" not in columns[names]:
            raise UserError(f"{place}: this is a pair of texts, and the model takes one.")
        yield _record(place, dict(zip(names, values.values(), strict=True)), columns[names], needs)


def _open(file: File, source: Source, needs: Needs) -> Table | None:
    kind = _format_of(file, source, needs)
    names, rows = _rows(kind, file, source, needs)
    top = list(itertools.islice(rows, _SAMPLE_ROWS))
    if not top:
        return None
    names = names or [name for name in top[0][1] if name != annotated.SENTENCE]
    if names[0] == "1":
        needs = _by_position(kind, top, names, source, needs)
    if kind in ("lines", "labelled-lines") and (needs.pair or needs.choices):
        raise UserError(f"{file.path} has one text to a line, and this task needs columns. Give a table or JSON Lines.")
    columns = find_columns(names, source, needs, file.path)
    rows = itertools.chain(top, rows)
    if needs.words and kind != "lines" and (annotated.SENTENCE in top[0][1] or _is_word_to_a_row(top, columns)):
        return Table(file.path, kind, columns, _sentences(rows, columns, top[0][1]))
    return Table(file.path, kind, columns, (_record(place, row, columns, needs) for place, row in rows))


def _format_of(file: File, source: Source, needs: Needs) -> str:
    if file.records is not None or source.format != "auto":
        return "tfds" if file.records is not None else source.format
    suffix = suffix_of(file.path, also=_SUFFIXES)
    if suffix in _SUFFIXES and not (suffix == ".tsv" and needs.words):
        return _SUFFIXES[suffix]
    top = head(file.path, source.encoding)
    if is_json_lines(top, suffix) or suffix == ".json":
        return "jsonl" if is_json_lines(top, suffix) else "json"
    lines = list(filter(None, top))
    if needs.words and (width := annotated.conll_width(top)):
        rows = [fields for fields in map(annotated.conll_fields, lines) if len(fields) == width]
        tagged = needs.labelled or sum(needs.is_label(fields[-1]) for fields in rows) > len(rows) / 2
        is_table = any(" " in fields[-1].strip() for fields in rows)
        if not is_table and (tagged or (width == 1 and "" in top) or suffix == ".conll"):
            return "conllu" if width == 10 and rows[0][0][0] == "1" else "conll"
    if suffix == ".tsv" or sum("\t" in line for line in lines) > 0.8 * len(lines):
        return "tsv"
    if needs.labelled:
        header = sheets.find_header(file.path, source.encoding, ",", lambda cells: is_header(cells, source, needs))
        return "csv" if header and header.recognised else "conll" if needs.words else "labelled-lines"
    labels = (annotated.split_label(line)[0] for line in lines)
    known = all(needs.is_label(label if isinstance(label, str) else label[0]) for label in labels)
    return "labelled-lines" if known and len(lines) > 2 and not needs.words else "lines"


def _rows(kind: str, file: File, source: Source, needs: Needs) -> tuple[list[str], Iterator[Row]]:
    """The header's names, if the format has one, and the rows as mappings."""
    path, encoding = file.path, source.encoding

    def names_columns(cells: list[str]) -> bool:
        return is_header(cells, source, needs)

    match kind:
        case "csv" | "tsv":
            header = sheets.find_header(path, encoding, "," if kind == "csv" else "\t", names_columns)
            return _under(header, lambda own: sheets.read_delimited(path, encoding, own))
        case "excel":
            book = sheets.Workbook(path, source.sheet, names_columns)
            return _under(book.header, book.read)
        case "jsonl":
            rows = tables.read_jsonl(path, encoding)
        case "json":
            rows = _json_rows(tables.read_json(path, encoding), path)
        case "parquet":
            rows = tables.read_parquet(path)
        case "tfds":
            rows = tfds.read_rows(path, file.records or range(0))
        case "conll":
            top = head(path, encoding)
            width = annotated.conll_width(top) or len(annotated.conll_fields(top[0] if top else ""))
            rows = annotated.read_conll(path, encoding, width, names_columns)
        case "conllu":
            rows = annotated.read_conllu(path, encoding)
        case "copa":
            rows = annotated.read_copa(path, encoding)
        case "lines" | "labelled-lines":
            rows = annotated.read_text_lines(path, encoding, labelled=kind != "lines")
        case _:
            raise UserError(f"data.format={kind} is for running text. Leave it out, or name a format of records.")
    return [], ((place, _as_mapping(row)) for place, row in rows)


def _under(
    header: sheets.Header | None, read: Callable[[sheets.Header], Iterator[Row]]
) -> tuple[list[str], Iterator[Row]]:
    if header is None:
        return [], iter(())
    if not header.recognised and not (len(header.cells) == 1 and header.cells[0].strip().isidentifier()):
        header = header.as_numbers()
    return header.cells, read(header)


def _json_rows(content: Any, path: Path) -> Iterator[Row]:
    """Besides arrays of records: SQuAD, records by their ids, and columns as pandas writes them."""
    if isinstance(content, dict) and len(content) > 1:
        values = list(content.values())
        if {"columns", "data"} <= content.keys():
            content = [dict(zip(content["columns"], row, strict=False)) for row in content["data"]]
        elif all(isinstance(own, dict) and own.keys() == values[0].keys() for own in values):
            by_column = all(map(str.isdecimal, values[0]))
            content = [{key: content[key][row] for key in content} for row in values[0]] if by_column else values
        elif all(isinstance(own, list) and len(own) == len(values[0]) for own in values):
            content = [dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)]
    records = tables.only_array(content)
    if isinstance(content, dict) and len(content) > 1 and not all(isinstance(each, dict) for each in records):
        records = [content]
    return annotated.read_squad(records, path) if annotated.is_squad(records) else tables.numbered(records, path)


def _as_mapping(row: Any) -> dict[str, Any]:
    if isinstance(row, list):
        return {str(number): value for number, value in enumerate(row, 1)}
    return row if isinstance(row, dict) and row else {"text": row}


def _by_position(kind: str, top: list[Row], names: list[str], reading: Reading, needs: Needs) -> Needs:
    """A table without a header. Its first row must be data, and of two columns the one that repeats is the label."""
    if kind == "conll":
        return dataclasses.replace(needs, remembered={"text": ["1"], "label": names[1:][-1:], **needs.remembered})
    (place, first), given = top[0], given_columns(reading)

    def holds_labels(name: str) -> bool:
        counts = collections.Counter(str(row.get(name)).strip().casefold() for _, row in top)
        if all(re.fullmatch(r"[-+]?[\d.,]+", value) for value in counts):
            return True
        if needs.words:  # a sentence's tags seldom repeat
            return len(str(first.get(name)).split()) > 1 and name == names[-1]
        return counts[str(first.get(name)).strip().casefold()] > 1 and len(counts) <= 0.7 * len(top)

    labels = [name for name in names if holds_labels(name)]
    if len(names) == 2 and len(labels) == 1 and not needs.pair:
        guess = {"label": labels, "text": [name for name in names if name not in labels]}
        return dataclasses.replace(needs, remembered=guess)
    chosen = {**needs.remembered, **given}
    if len(names) == 1 or (chosen.get("text") and set(chosen["text"]) <= set(names)):
        label = chosen.get("label", [""])[0]
        if len(top) < 20 or label not in names or label in labels or needs.is_label(str(first[label])):
            return needs
    listed = ", ".join(repr(str(value)[:40]) for value in list(first.values())[:30])
    raise UserError(
        f"{place}: it is not clear which columns hold the text and the label. The first row has {listed}. If those "
        "are names, give them as data.text and data.label. If the file has no header, give column numbers from 1."
    )


def _record(place: Place, row: dict[str, Any], columns: Columns, needs: Needs) -> Record:
    def cells(role: str) -> list[Any]:
        try:
            return [row[name] for name in columns.get(role, ())]
        except KeyError as name:
            raise UserError(f"{place}: this record has no {name}. Add it, or remove the record.") from None

    def joined(role: str) -> str:
        return " ".join(filter(None, (as_text(cell, place) for cell in cells(role))))

    text: Any = as_list(cells("text")[0]) if needs.words else None
    if text is None:
        is_split = needs.words and ("label" in columns or plain(columns["text"][0]) in _WORD_COLUMNS)
        text = joined("text").split() if is_split else joined("text")
    label = None
    if needs.labelled:
        label = cells("label")[0] if len(columns["label"]) == 1 else {n: row.get(n) for n in columns["label"]}
    pair = joined("text_pair") if "text_pair" in columns else None
    return Record(
        place, text, pair, cells("choices") or None, label, row.get(columns["id"][0]) if "id" in columns else None
    )


def _is_word_to_a_row(top: list[Row], columns: Columns) -> bool:
    values = [row.get(columns.get("label", columns["text"])[0]) for _, row in top]
    return all(
        isinstance(v, int) or (isinstance(v, str) and len(v.split()) < 2 and not as_list(v)) for v in values
    ) and ("label" in columns or plain(columns["text"][0]) in ("token", "word"))


def _sentences(rows: Iterator[Row], columns: Columns, first: dict[str, Any]) -> Iterator[Record]:
    """A sentence ends where its column's value changes; without such a column, at an empty row."""
    marks = [name for name in first if plain(name) in _SENTENCE_COLUMNS and name not in columns["text"]]
    count, last = 0, (None, None)

    def sentence(entry: Row) -> int:
        nonlocal count, last
        (place, row), (mark, number) = entry, last
        own = row.get(marks[0]) if marks else None
        count += own not in ("", None, mark) if marks else place.number - 1 != number
        last = mark if own in ("", None) else own, place.number  # type: ignore[assignment]
        return count

    for _, group in itertools.groupby(rows, sentence):
        places, words = zip(*group, strict=True)
        text, *label = ([row.get(columns[role][0]) for row in words] for role in ("text", "label") if role in columns)
        yield Record(places[0], text, label=label[0] if label else None)
