"""From a source to its files, and from a file to its documents."""

import dataclasses
import glob
import json
import os
from collections.abc import Container, Iterator
from pathlib import Path

from plm_jax.bucket import files_below, is_remote, locate
from plm_jax.data import docstrings, plain, tables, text_column, tfds
from plm_jax.data.lines import COMPRESSED, head
from plm_jax.errors import UserError
from plm_jax.settings import Source

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
_NOT_TEXT = {".zip", ".tar", ".tgz", ".7z", ".rar", ".pdf", ".doc", ".docx", ".xls", ".xlsx", ".epub"}
_OUR_RECORDS = {
    "run.json",
    "store.json",
    "stores.json",
    "self-training.json",
    "CACHEDIR.TAG",
}  # folders that hold these are output, even inside a corpus
_LITTER = {"__MACOSX", "Thumbs.db", "desktop.ini"}


@dataclasses.dataclass(frozen=True)
class File:
    path: Path
    size: int
    changed: tuple[int, int]
    records: range | None = None  # of a TFDS file


def list_files(source: Source) -> list[File]:
    found: list[tuple[Path, range | None]]
    if source.path.startswith("tfds:"):
        found = list(tfds.tfds_files(source.path.removeprefix("tfds:"), source))
    elif source.path == "docstrings:":
        found = [(path, None) for path in docstrings.python_files()]
    elif is_remote(root := locate(source.path, pattern=True)):
        if files := _remote_files(root):
            return files
        found = []
    else:
        matches = [root] if os.path.exists(root) else map(Path, glob.glob(str(root), recursive=True))  # noqa: PTH110, PTH207
        found = [(path, None) for path in sorted({path for match in matches for path in _files_in(match)})]
    if not found:
        raise UserError(f"{source.path}: no files there. Give a file, a folder, a quoted glob or tfds:name.")
    stats = ((path, records, path.stat()) for path, records in found)
    return [File(path, stat.st_size, (stat.st_mtime_ns, stat.st_ctime_ns), records) for path, records, stat in stats]


def _remote_files(root: Path) -> list[File]:
    found = files_below(root)
    ours = {path.parent for path, _, _ in found if path.name in _OUR_RECORDS}
    return [
        File(path, size, (time, 0))
        for path, size, time in found
        if all(map(_is_shown, path.parts[len(root.parts) :])) and ours.isdisjoint(path.parents)
    ]


def _files_in(root: Path) -> Iterator[Path]:
    if not root.is_dir():
        if not root.is_file():
            raise UserError(f"{root} is not a regular file. Text is read more than once, so save it to a file first.")
        yield root
        return

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
        if not _OUR_RECORDS.isdisjoint(names) or (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_is_shown, folders))
        yield from (Path(folder, name) for name in names if _is_shown(name))


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name not in _LITTER


def read_documents(file: File, source: Source) -> tuple[str, Iterator[str]]:
    """The file's format, and its documents with one paragraph or sentence to a line and no blank lines."""
    path, encoding, column = file.path, source.encoding, source.text
    assert not isinstance(column, tuple), "only tasks join columns"
    kind = _format_of(file, source)
    match kind:
        case "tfds":
            texts = tfds.read_tfds(path, file.records or range(0), column)
        case "docstrings":
            texts = docstrings.read_docstrings(path)
        case "jsonl":
            texts = text_column.texts_of(tables.read_jsonl(path, encoding), column)
        case "json":
            texts = text_column.read_json(path, encoding, column)
        case "csv" | "tsv":
            texts = text_column.read_delimited(path, encoding, column, "," if kind == "csv" else "\t")
        case "parquet":
            texts = text_column.read_parquet(path, column)
        case "lines" | "blocks" | "wrapped" | "wrapped-blocks" | "wiki":
            texts = plain.read_plain(path, encoding, kind)
        case _:
            raise UserError(f"data.format={kind} is for labelled files. Leave it out, or name a format of text.")
    tidied = ("\n".join(filter(None, map(str.strip, text.splitlines()))) for text in texts)
    return kind, filter(None, tidied)


def _format_of(file: File, source: Source) -> str:
    if file.records is not None:
        return "tfds"
    if source.path == "docstrings:":
        return "docstrings"
    if source.format != "auto":
        return source.format
    if (suffix := suffix_of(file.path)) in _SUFFIXES:
        return _SUFFIXES[suffix]
    top = head(file.path, source.encoding)
    if is_json_lines(top, suffix):
        return "jsonl"
    return "json" if top and suffix == ".json" else plain.detect_layout(top, file.path)


def suffix_of(path: Path, also: Container[str] = ()) -> str:
    """Under any compression. A file that is not text is refused, unless its suffix is in `also`."""
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix
    if suffix in _NOT_TEXT and suffix not in also:
        raise UserError(f"{path} is not a text file. Unpack it or convert it to text, or leave it out of the path.")
    return suffix


def is_json_lines(top: list[str], suffix: str) -> bool:
    return bool(top) and _is_json_object(top[0]) and (suffix != ".json" or len(top) > 1)


def _is_json_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(json.loads(line, strict=False), dict)
    except (ValueError, RecursionError):
        return False
