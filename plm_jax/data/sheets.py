"""Tables as spreadsheets and scripts save them: CSV, TSV and Excel, with titles above the header or with no header."""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from plm_jax.data.lines import MAX_DOCUMENT, read_lines
from plm_jax.data.tables import Place, Row, numbered
from plm_jax.errors import UserError

_HEADER_ROWS = 20
_DELIMITERS = ",;\t|"
_FEW_VALUES = 10_000  # in a column of labels
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")

Cells = list[str]


@dataclasses.dataclass(frozen=True)
class Header:
    """Where no row was recognised, the first row of the table's full width, which may be names or data."""

    line: int
    delimiter: str
    cells: Cells
    familiar: int  # how many of the cells are names that were looked for
    spaced: bool = True  # spaces after a delimiter are layout, and no part of the text


def find_header(path: Path, encoding: str, usual: str, is_header: Callable[[Cells], int]) -> Header | None:
    """None for an empty file."""
    csv.field_size_limit(MAX_DOCUMENT)
    lines = ((number, line) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip(",;|\t \n"))
    top = dict(itertools.islice(lines, _HEADER_ROWS))
    header = _header(
        [(n, {mark: _cells(line, mark) for mark in usual + _DELIMITERS}) for n, line in top.items()], is_header
    )
    return header and dataclasses.replace(header, spaced=f"{header.delimiter} " in top[header.line])


def _cells(line: str, mark: str) -> Cells:
    cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
    return line.rstrip("\n").split(mark) if mark == "\t" and len(cells) <= line.count(mark) else cells


def _header(top: list[tuple[int, dict[str, Cells]]], is_header: Callable[[Cells], int]) -> Header | None:
    """Takes the first rows, split at each delimiter. Narrower rows above the header are titles."""
    above = 0, 0  # the last row's line and width
    for index, (number, splits) in enumerate(top):
        width = _filled(max(splits.values(), key=len))
        if above[0] == number - 1 and above[1] >= max(2, width):  # so this is data, whatever words it holds
            break
        for mark, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            # One column has no narrower rows, so only the top, or a gap, tells a title from data.
            follows_data = len(cells) == 1 and index > 0 and (index > 3 or above[0] == number - 1)
            below = [own[mark] for _, own in top[index + 1 :] if own[mark] != cells and len(own[mark]) == len(cells)]
            recurs = any(cell.strip() and cell == row[at] for row in below for at, cell in enumerate(cells))
            if (familiar := is_header(cells)) > (recurs or follows_data):
                return Header(number, mark, cells, familiar)
        above = number, width
    if not top:
        return None
    usual = next(iter(top[0][1]))
    shapes = collections.Counter((mark, len(cells)) for _, splits in top for mark, cells in splits.items())
    wide = (shape for shape, count in shapes.most_common() if shape[1] > 1 and count > len(top) / 2)
    mark, width = next(wide, (usual, len(top[0][1][usual])))
    rows = [(number, splits[mark]) for number, splits in top if len(splits[mark]) == width]
    number, cells = next((row for row in rows if _filled(row[1]) >= min(2, width)), rows[0])
    return Header(number, mark, cells, 0)


def _filled(cells: Cells) -> int:
    return sum(1 for cell in cells if cell.strip())


def read_delimited(path: Path, encoding: str, header: Header, needed: int | None = None) -> Iterator[Row]:
    """A corpus's row must have `needed` fields. Without that, the rows are records: each is whole, and none merged."""
    names, delimiter = header.cells, header.delimiter
    least = needed or max(index for index, name in enumerate(names, 1) if name.strip())

    def lines() -> Iterator[str]:
        return itertools.islice(read_lines(path, encoding), header.line, None)

    def rows(quoting: Any) -> Iterator[tuple[int, Cells]]:
        spaced = header.spaced and delimiter != "\t"
        reader = csv.reader(lines(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=spaced)
        line = header.line + 1
        try:
            for row in reader:
                if _filled(row) and (len(row) < least or _filled(row[len(names) :])):
                    raise csv.Error(f"{len(row)} fields under a header of {len(names)}")
                yield line, row
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise _misquoted(Place(path, "line", line), str(error), delimiter) from None

    quoting: Any = csv.QUOTE_MINIMAL
    if delimiter == "\t" and not _is_quoted(rows(quoting), lines, len(names)):
        quoting = csv.QUOTE_NONE
    return _named(rows(quoting) if needed else _unmerged(rows(quoting), path, delimiter), names, path, "line")


def _is_quoted(rows: Iterator[tuple[int, Cells]], lines: Callable[[], Iterator[str]], width: int) -> bool:
    """Spreadsheets quote tab-separated text where they must. Most programs never do, and leave quotes unbalanced."""
    try:
        records = sum(1 for _ in rows)
    except UserError:
        return False
    widths: collections.Counter[int] = collections.Counter()
    has_cause = False  # a quoted field holds what needs quoting, or a whole column is quoted
    always = set(range(width))
    for line in lines():
        cells = line.rstrip("\n").split("\t") if line.strip() else []
        widths[len(cells)] += 1
        quoted = {index for index, cell in enumerate(cells) if cell.startswith('"')}
        has_cause = has_cause or any('""' in cells[index] or "," in cells[index] for index in quoted)
        always &= quoted if cells else always
    if width > 1 and widths.keys() <= {0, width}:
        return records == widths.total() and (has_cause or bool(always))
    return True


def _unmerged(rows: Iterable[tuple[int, Cells]], path: Path, mark: str) -> Iterator[tuple[int, Cells]]:
    """Two stray quotes make one valid field of the rows between them. Their labels or numbers give that away."""
    seen: dict[int, set[str]] = collections.defaultdict(set)
    suspects = []
    for line, row in rows:
        for index, cell in enumerate(row):
            if len(seen[index]) <= _FEW_VALUES and len(cell) < 100:
                seen[index].add(cell.strip())
        if "\n" in (whole := mark.join(row)):
            parts = [part.split(mark) for part in whole.split("\n") if part]
            if len(parts) > 1 and len(row) > 1 and all(len(part) == len(row) for part in parts):
                suspects.append((line, parts))
        yield line, row
    for (line, parts), (index, values) in itertools.product(suspects, seen.items()):
        if all(
            cell and (cell in values or _NUMBER.fullmatch(cell)) for cell in (part[index].strip() for part in parts)
        ):
            fault = f"a quote is not closed until line {line + len(parts) - 1}, which makes one row of {len(parts)}"
            raise _misquoted(Place(path, "line", line), fault, mark)


def _misquoted(place: Place, fault: str, mark: str) -> UserError:
    return UserError(
        f"{place}: {fault}. Give each row every field, put a text that holds {mark!r} or a quote in quotes, and "
        'write its own quotes as "".'
    )


def _named(rows: Iterable[tuple[int, Cells]], names: Cells, path: Path, unit: str) -> Iterator[Row]:
    """Without empty rows, and without the header where joined files repeat it. A lone "" is an empty text."""
    for number, row in rows:
        if (_filled(row) or (unit == "line" and row == [""] and len(names) == 1)) and (
            row != names or len(names) == 1 or names[0] == "1"
        ):
            yield Place(path, unit, number), dict(zip(names, row, strict=False))


class Workbook:
    """The one sheet of an Excel or OpenDocument file that holds the table. Formulas give their saved values."""

    def __init__(self, path: Path, wanted: str | None, is_header: Callable[[Cells], int]) -> None:
        import python_calamine

        try:
            book = python_calamine.CalamineWorkbook.from_path(path)
            names = [name for name in book.sheet_names if (wanted or name).casefold() == name.casefold()]
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
                for name in names
            }
        except (python_calamine.CalamineError, OSError) as error:
            raise UserError(f"{path}: not a readable workbook ({error}). Save it again, with no password.") from None
        tables = {}
        for name, sheet in sheets.items():
            rows = [(place.number, list(map(_as_typed, row))) for place, row in numbered(sheet, path)]
            top = itertools.islice(((n, {"": cells}) for n, cells in rows if _filled(cells)), _HEADER_ROWS)
            if header := _header(list(top), is_header):
                tables[name] = header, rows
        tables = {name: table for name, table in tables.items() if table[0].familiar} or tables
        if len(tables) != 1:
            problem = (
                "several sheets hold a table" if tables else f"no sheet{f' {wanted!r}' * bool(wanted)} holds a table"
            )
            raise UserError(f"{path}: {problem}. Name one of {', '.join(map(repr, book.sheet_names))} with data.sheet.")
        self._path = path
        ((self.header, self._rows),) = tables.values()

    def read(self, header: Header) -> Iterator[Row]:
        return _named(self._rows[header.line :], header.cells, self._path, "row")


def _as_typed(cell: Any) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).replace("\r\n", "\n")
