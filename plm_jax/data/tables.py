"""The text column of JSON Lines, JSON, CSV, TSV and Parquet files."""

import collections
import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from plm_jax.data.lines import COMPRESSED, MAX_DOCUMENT, read_lines
from plm_jax.errors import UserError

_USUAL_NAMES = ("content", "body", "document", "article", "paragraph", "sentence", "review", "text_a", "文本", "内容")
_HEADER_ROWS = 20


def text_column(columns: Sequence[str], wanted: str | None, where: str) -> str:
    if (found := _find_column(columns, wanted)) is not None:
        return found
    if len(columns) == 1 and wanted is None:
        return columns[0]
    raise _no_column(columns, wanted, where)


def _find_column(columns: Sequence[str], wanted: str | None) -> str | None:
    if wanted in columns:
        return wanted
    for names in [(wanted.strip().casefold(),)] if wanted else [("text",), _USUAL_NAMES]:
        if len(matches := [column for column in columns if column.strip().casefold() in names]) == 1:
            return matches[0]
    return None


def _no_column(columns: Sequence[str], wanted: str | None, where: str) -> UserError:
    problem = f"there is no column '{wanted}'" if wanted else "it is not clear which column holds the text"
    listed = ", ".join(repr(column[:40]) for column in columns[:30])
    return UserError(f"{where}: {problem}. The columns are {listed}. Name one with data.text.")


def texts_of(records: Iterable[tuple[str, Any]], wanted: str | None) -> Iterator[str]:
    """Takes records with their places. The first record decides the column."""
    column = None
    for where, record in records:
        if isinstance(record, dict):
            if column not in record:
                column = text_column(list(record), column or wanted, where)
            record = record[column]
        parts = record if isinstance(record, list) else [] if record is None else [record]
        if not all(isinstance(part, str) for part in parts):
            raise UserError(f"{where}: expected text, found {str(record)[:40]}. Name the text column with data.text.")
        yield "\n".join(parts)


def read_jsonl(path: Path, encoding: str, wanted: str | None) -> Iterator[str]:
    lines = enumerate(read_lines(path, encoding), 1)
    return texts_of(((f"{path}, line {n}", _json(line.strip(), path, n)) for n, line in lines if line.strip()), wanted)


def read_json(path: Path, encoding: str, wanted: str | None) -> Iterator[str]:
    """An array of records, or an object that holds one such array."""
    content = _json("".join(read_lines(path, encoding)), path, 1)
    if isinstance(content, dict) and _find_column(list(content), wanted) is None:
        arrays = [value for value in content.values() if isinstance(value, list)]
        content = arrays[0] if len(arrays) == 1 else content
    records = content if isinstance(content, list) else [content]
    return texts_of(((f"{path}, record {number}", record) for number, record in enumerate(records, 1)), wanted)


def _json(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}"
        raise UserError(f"{where}: not valid JSON ({error.msg}). Mend or remove that record.") from None


def read_parquet(path: Path, wanted: str | None) -> Iterator[str]:
    try:
        file = pq.ParquetFile(pa.BufferReader(pa.input_stream(path).read()) if path.suffix in COMPRESSED else path)
        column = text_column(file.schema_arrow.names, wanted, str(path))
        batches = file.iter_batches(1024, columns=[column], use_threads=False)
        values = itertools.chain.from_iterable(batch[0].to_pylist() for batch in batches)
        yield from texts_of(((f"{path}, row {number}", value) for number, value in enumerate(values, 1)), wanted)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path}: not a readable Parquet file ({error}). Fetch or copy it again.") from None


def read_delimited(path: Path, encoding: str, wanted: str | None, usual_delimiter: str) -> Iterator[str]:
    csv.field_size_limit(MAX_DOCUMENT)
    top = list(itertools.islice(_numbered(path, encoding), _HEADER_ROWS))
    if not top:
        return
    header_line, delimiter, header = _find_header(top, wanted, usual_delimiter, path)
    column = header.index(text_column(header, wanted, str(path)))

    def rows(quoting: Any) -> Iterator[str]:
        lines = itertools.islice(read_lines(path, encoding), header_line, None)
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
        line = header_line + 1
        try:
            for row in reader:
                filled = any(map(str.strip, row))
                if filled and (len(row) <= column or any(map(str.strip, row[len(header) :]))):
                    raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
                yield row[column] if filled else ""
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            remedy = f'Put a text that holds {delimiter!r} or a quote in quotes, and write its own quotes as "".'
            raise UserError(f"{path}, line {line}: {error}. {remedy}") from None

    quoting: Any = csv.QUOTE_MINIMAL
    if delimiter == "\t":  # Spreadsheets quote tab-separated text; most programs do not, and leave quotes unbalanced.
        try:
            records = sum(1 for _ in rows(quoting))
        except UserError:
            records = None
        lines = itertools.islice(read_lines(path, encoding), header_line, None)
        fields = collections.Counter(line.count("\t") + 1 if line.strip() else 0 for line in lines)
        one_to_a_line = len(header) > 1 and fields.keys() <= {0, len(header)}
        if records is None or (one_to_a_line and records != fields.total()):
            quoting = csv.QUOTE_NONE
    yield from rows(quoting)


def _numbered(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip(",;|\t \n"))


def _find_header(top: list[tuple[int, str]], wanted: str | None, usual: str, path: Path) -> tuple[int, str, list[str]]:
    """The first row that names the text column, under any common delimiter. Narrower rows above it are titles."""
    widest: list[str] = []
    above = 0, 0  # the last row's line and width
    for number, line in top:
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in usual + ",;\t|"}
        filled = [cell for cell in max(splits.values(), key=len) if cell.strip()]
        if above[0] == number - 1 and above[1] >= max(2, len(filled)):  # so this is data, whatever words it holds
            break
        for mark, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            if _find_column(cells, wanted) is not None:
                return number, mark, cells
        widest, above = max(widest, filled, key=len), (number, len(filled))
    if (
        wanted is None
        and top[0][1].strip().isidentifier()
        and all(len(cells) == 1 for cells in csv.reader((row for _, row in top), delimiter=usual))
    ):
        return top[0][0], usual, [top[0][1].strip()]  # one column, under any name
    raise _no_column(widest, wanted, str(path))
