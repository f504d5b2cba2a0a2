"""Which format a labelled file has, and its rows."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from plm_jax.data import annotated, sheets, tables, tfds
from plm_jax.data.columns import Needs, familiar_names
from plm_jax.data.lines import head
from plm_jax.data.readers import File, is_json_lines, suffix_of
from plm_jax.data.tables import Row
from plm_jax.errors import UserError
from plm_jax.settings import Source

_SUFFIXES = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".xml": "copa"}
_SUFFIXES |= dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "excel") | {".conllu": "conllu"}


def format_of(file: File, source: Source, needs: Needs) -> str:
    if file.records is not None or source.format != "auto":
        return "tfds" if file.records is not None else source.format
    suffix = suffix_of(file.path, also=_SUFFIXES)
    if suffix in _SUFFIXES and not (suffix == ".tsv" and needs.words):
        return _SUFFIXES[suffix]
    top = head(file.path, source.encoding)
    if is_json_lines(top, suffix) or (suffix in (".jsonl", ".ndjson") and top[:1] not in (["["], ["{"])):
        return "jsonl"
    if suffix in (".json", ".jsonl", ".ndjson"):
        return "json"
    lines = list(filter(None, top))
    if needs.words and (width := annotated.conll_width(top)):
        rows = [fields for fields in map(annotated.conll_fields, lines) if len(fields) == width]
        tagged = needs.labelled or sum(needs.is_label(fields[-1]) for fields in rows) > len(rows) / 2
        is_table = any(" " in fields[-1].strip() for fields in rows)
        if not is_table and (tagged or (width == 1 and "" in top) or suffix == ".conll"):
            return "conllu" if width == 10 and rows[0][0][0] == "1" else "conll"
    if suffix == ".tsv" or sum("\t" in line for line in lines) > 0.8 * len(lines):
        return "tsv"
    return _format_of_lines(file.path, lines, source, needs)


def _format_of_lines(path: Path, lines: list[str], source: Source, needs: Needs) -> str:
    """A table under another name, lines that open with a label, or plain lines."""
    header = sheets.find_header(path, source.encoding, ",", lambda cells: familiar_names(cells, source, needs))
    if header and len(header.cells) > 1:
        is_even = len(lines) > 2 and all(line.count(header.delimiter) == 1 for line in lines)
        has_label = needs.labelled or any(needs.is_label(cell.strip()) for cell in header.cells)
        if header.familiar > 1 or (header.familiar and needs.labelled) or (is_even and has_label and not needs.words):
            return "csv"
    if needs.words:
        return "conll" if needs.labelled else "lines"
    firsts = [line.split()[0].removeprefix("__label__") for line in lines]
    if not needs.labelled:  # a plain sentence may open with a label's word, so training must have had this format
        known = sum(map(needs.is_label, firsts)) > 0.9 * len(lines)
        return "labelled-lines" if known and annotated.FIRST_WORD in needs.remembered.get("label", ()) else "lines"
    words = collections.Counter(first for first in firsts if not re.fullmatch(r"[-+]?[\d.]+", first))
    odd = sum(count for word, count in words.items() if count == 1 or re.search("[,;|]", word))
    if odd > max(10, len(lines) / 10) and not lines[0].startswith("__label__"):
        raise UserError(
            f"{path}: its lines do not seem to open with a label, as {len(words):,} different words open them. For a "
            "table, set data.format=csv; if those are the labels, data.format=labelled-lines."
        )
    return "labelled-lines"


def read_rows(kind: str, file: File, source: Source, needs: Needs) -> tuple[list[str], Iterator[Row]]:
    """The header's names, if the format has one, and the rows as mappings."""
    path, encoding = file.path, source.encoding

    def names_columns(cells: list[str]) -> int:
        return familiar_names(cells, source, needs)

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
            rows = annotated.read_conll(path, encoding, width, lambda fields: names_columns(fields) > 1)
        case "conllu":
            rows = annotated.read_conllu(path, encoding)
        case "copa":
            rows = annotated.read_copa(path, encoding)
        case "lines" | "labelled-lines":
            rows = annotated.read_text_lines(path, encoding, labelled=kind != "lines")
        case _:
            raise UserError(f"data.format={kind} is for running text. Leave it out, or name a format of records.")
    return [], ((place, as_mapping(row)) for place, row in rows)


def _under(
    header: sheets.Header | None, read: Callable[[sheets.Header], Iterator[Row]]
) -> tuple[list[str], Iterator[Row]]:
    if header is None:
        return [], iter(())
    if not header.familiar:  # the columns go by number, and the row is data unless it is pandas' 0, 1, ...
        numbers = list(map(str, range(len(header.cells) + 1)))
        is_data = header.cells != numbers[:-1] or len(header.cells) == 1
        header = dataclasses.replace(header, line=header.line - is_data, cells=numbers[1:])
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
        elif all(isinstance(own, list) and len(own) == len(values[0]) for own in values) and "data" not in content:
            content = [dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)]
    records = tables.only_array(content)
    if isinstance(content, dict) and len(content) > 1 and not all(isinstance(each, dict) for each in records):
        records = [content]
    return annotated.read_squad(records, path) if annotated.is_squad(records) else tables.numbered(records, path)


def as_mapping(row: Any) -> dict[str, Any]:
    if isinstance(row, list | tuple):
        return {str(number): value for number, value in enumerate(row, 1)}
    return row if isinstance(row, dict) and row else {"text": row}
