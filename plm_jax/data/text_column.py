"""The text column of a table, for pre-training."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from plm_jax.data import sheets, tables
from plm_jax.errors import UserError

_USUAL_NAMES = ("content", "body", "document", "article", "paragraph", "sentence", "review", "text_a", "文本", "内容")


def text_column(columns: Sequence[str], wanted: str | None, where: object) -> str:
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


def _no_column(columns: Sequence[str], wanted: str | None, where: object) -> UserError:
    problem = f"there is no column '{wanted}'" if wanted else "it is not clear which column holds the text"
    listed = ", ".join(repr(column[:40]) for column in columns[:30])
    return UserError(f"{where}: {problem}. The columns are {listed}. Name one with data.text.")


def texts_of(rows: Iterable[tables.Row], wanted: str | None) -> Iterator[str]:
    """The first record decides the column."""
    column = None
    for where, record in rows:
        if isinstance(record, dict):
            if column not in record:
                column = text_column(list(record), column or wanted, where)
            record = record[column]
        parts = record if isinstance(record, list) else [] if record is None else [record]
        if not all(isinstance(part, str) for part in parts):
            raise UserError(f"{where}: expected text, found {str(record)[:40]}. Name the text column with data.text.")
        yield "\n".join(parts)


def read_json(path: Path, encoding: str, wanted: str | None) -> Iterator[str]:
    content = tables.read_json(path, encoding)
    is_record = isinstance(content, dict) and _find_column(list(content), wanted) is not None
    return texts_of(tables.numbered([content] if is_record else tables.only_array(content), path), wanted)


def read_parquet(path: Path, wanted: str | None) -> Iterator[str]:
    with tables.open_parquet(path) as file:
        column = text_column(file.schema_arrow.names, wanted, path)
    return texts_of(tables.read_parquet(path, [column]), column)


def read_delimited(path: Path, encoding: str, wanted: str | None, usual_delimiter: str) -> Iterator[str]:
    header = sheets.find_header(path, encoding, usual_delimiter, lambda cells: 2 * bool(_find_column(cells, wanted)))
    if header is None:
        return iter(())
    if not header.familiar and not header.cells[0].strip().isidentifier():  # or it is one column, under any name
        raise _no_column(header.cells, wanted, path)
    column = text_column(header.cells, wanted, path)
    header = dataclasses.replace(header, spaced=True)
    return texts_of(sheets.read_delimited(path, encoding, header, header.cells.index(column) + 1), column)
