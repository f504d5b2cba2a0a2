"""Files of a few known fields, such as triples. They are mostly large, tab-separated and without a header."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from plm_jax.data import sheets
from plm_jax.data.cells import as_text
from plm_jax.data.columns import Needs, plain
from plm_jax.data.formats import format_of, read_rows
from plm_jax.data.lines import read_lines
from plm_jax.data.readers import File, list_files
from plm_jax.data.tables import Place, Row
from plm_jax.errors import UserError
from plm_jax.files import fetched
from plm_jax.settings import Source

Roles = Sequence[str]  # for each field in its usual order, the names that its column may have


def read_fields(source: Source, roles: Roles, least: int | None = None) -> Iterator[tuple[Place, list[str]]]:
    """A row must have the `least` first fields, by default all. Without a header, the last takes the line's rest."""
    for file in list_files(source):
        file = File(fetched(file.path), file.size, file.changed, file.records)
        names = " ".join(roles)
        needs = Needs((names,), texts=(), pairs=(), labelled=False)
        kind = format_of(file, source, needs)
        if kind in ("tsv", "lines") and not _has_header(file.path, source.encoding, roles):
            yield from _split(file.path, source.encoding, roles, least or len(roles))
        else:
            _, rows = read_rows("tsv" if kind == "lines" else kind, file, source, needs)
            yield from by_name(rows, roles, least or len(roles))


def _has_header(path: Path, encoding: str, roles: Roles) -> bool:
    def is_header(cells: list[str]) -> int:
        return 2 * (sum(any(plain(cell) in role.split() for cell in cells) for role in roles) > 1)

    header = sheets.find_header(path, encoding, "\t", is_header)
    return bool(header and header.familiar)


def _split(path: Path, encoding: str, roles: Roles, least: int) -> Iterator[tuple[Place, list[str]]]:
    count = len(roles)
    for number, line in enumerate(read_lines(path, encoding), 1):
        fields = line.rstrip().split("\t", count - 1)
        if len(fields) < least:
            if not line.strip():
                continue
            if len(fields) > 1 or len(fields := line.split(maxsplit=count - 1)) < least:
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
            if None in columns[names][:least]:
                raise _lacking(place, roles[columns[names].index(None)], roles)
        yield place, [as_text(row.get(name), place).strip() for name in columns[names]]


def _column(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    return next((name for each in wanted for name in names if plain(name) == each), None)


def _lacking(place: Place, role: str, roles: Roles) -> UserError:
    listed = ", ".join(each.split()[0] for each in roles)
    return UserError(
        f"{place}: this has no {role.split()[0]}. Give each row {listed}: between tabs in that order, or under a "
        "header of those names."
    )
