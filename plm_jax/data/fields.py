"""Files of a few known fields, such as triples. They are mostly large, tab-separated and without a header."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from plm_jax.data import sheets
from plm_jax.data.cells import as_text
from plm_jax.data.columns import Needs, plain
from plm_jax.data.formats import format_of, read_rows
from plm_jax.data.lines import head, read_lines
from plm_jax.data.readers import File, list_files
from plm_jax.data.tables import Place, Row
from plm_jax.errors import UserError
from plm_jax.files import fetched
from plm_jax.settings import Source

Roles = Sequence[str]  # for each field in its usual order, the names that its column may have


def read_fields(
    source: Source, roles: Roles, least: int | None = None, *, ends_in_text: bool = True
) -> Iterator[tuple[Place, list[str]]]:
    """A row must have `least` fields, by default all. A last one of text takes any further tabs of its line."""
    needs, least = Needs((" ".join(roles),), texts=(), pairs=(), labelled=False), least or len(roles)
    for file in list_files(source):
        file = File(fetched(file.path), file.size, file.changed, file.records)
        kind = format_of(file, source, needs)
        is_bare = kind in ("tsv", "lines") and not _has_header(file.path, source.encoding, roles)
        if is_bare and (kind == "tsv" or _is_spaced(head(file.path, source.encoding), least, len(roles))):
            yield from _split(file.path, source.encoding, roles, least, "\t" if kind == "tsv" else None, ends_in_text)
        else:
            yield from by_name(read_rows("csv" if kind == "lines" else kind, file, source, needs)[1], roles, least)


def _is_spaced(lines: list[str], least: int, most: int) -> bool:
    return all(least <= len(line.split()) <= most and not re.search("[,;|]", line) for line in lines if line)


def _has_header(path: Path, encoding: str, roles: Roles) -> bool:
    def is_header(cells: list[str]) -> int:
        return 2 * (sum(any(plain(cell) in role.split() for cell in cells) for role in roles) > 1)

    header = sheets.find_header(path, encoding, "\t", is_header)
    return bool(header and header.familiar)


def _split(
    path: Path, encoding: str, roles: Roles, least: int, mark: str | None, ends_in_text: bool
) -> Iterator[tuple[Place, list[str]]]:
    count = len(roles)
    splits = count - 1 if ends_in_text and mark else count
    for number, line in enumerate(read_lines(path, encoding), 1):
        if len(fields := line.rstrip().split(mark, splits)) != count:
            if not line.strip():
                continue
            if len(fields) > count:
                raise _surplus(Place(path, "line", number), roles)
            if len(fields) < least or (len(fields) == 1 and " " in fields[0]):
                raise _lacking(Place(path, "line", number), roles[len(fields)], roles)
        if '"' in line:
            fields = list(map(_unquoted, fields))
        yield Place(path, "line", number), [*map(str.strip, fields), *[""] * (count - len(fields))]


def _unquoted(field: str) -> str:
    """As a spreadsheet would have quoted it. Other programs leave quotes as they are."""
    is_quoted = len(field) > 1 and field[0] == field[-1] == '"' and '"' not in field[1:-1].replace('""', "")
    return field[1:-1].replace('""', '"') if is_quoted else field


def by_name(rows: Iterator[Row], roles: Roles, least: int) -> Iterator[tuple[Place, list[str]]]:
    columns: dict[tuple[str, ...], list[Any]] = {}
    for place, row in rows:
        if (names := tuple(row)) not in columns:
            columns[names] = [_column(names, [*role.split(), str(number)]) for number, role in enumerate(roles, 1)]
            if len(roles) - columns[names].count(None) < least:
                raise _lacking(place, roles[columns[names].index(None)], roles)
        if "1" in row and any(str(value).strip() for value in list(row.values())[len(roles) :]):
            raise _surplus(place, roles)
        yield place, [" ".join(as_text(row.get(name), place).split()) for name in columns[names]]


def _column(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    return next((name for each in wanted for name in names if plain(name) == each), None)


def _surplus(place: Place, roles: Roles) -> UserError:
    return UserError(
        f"{place}: this has more fields than {', '.join(each.split()[0] for each in roles)}. Name those columns in a "
        "header, or put a text that holds the separator in quotes."
    )


def _lacking(place: Place, role: str, roles: Roles) -> UserError:
    listed = ", ".join(each.split()[0] for each in roles)
    return UserError(
        f"{place}: this has no {role.split()[0]}. Give each row {listed}: between tabs in that order, or under a "
        "header of those names."
    )
