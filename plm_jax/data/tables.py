"""The rows of JSON Lines, JSON and Parquet files, each with its place."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from plm_jax.data.lines import COMPRESSED, read_lines
from plm_jax.errors import UserError


class Place(NamedTuple):
    file: Path | str
    unit: str  # line, row or record
    number: int

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


Row = tuple[Place, Any]  # mostly a mapping from column to value


def numbered(records: Any, file: Path | str, unit: str = "record") -> Iterator[Row]:
    return ((Place(file, unit, number), record) for number, record in enumerate(records, 1))


def read_jsonl(path: Path, encoding: str) -> Iterator[Row]:
    lines = numbered(read_lines(path, encoding), path, "line")
    return ((place, _parsed(line.strip(), path, place.number)) for place, line in lines if line.strip())


def read_json(path: Path, encoding: str) -> Any:
    return _parsed("".join(read_lines(path, encoding, in_parts=True)), path, 1)


def only_array(content: Any) -> list[Any]:
    """The records of a JSON file: an array, an object's only array, or else the one record that it is."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    arrays = [value for value in content.values() if isinstance(value, list)]
    arrays = [array for array in arrays if array and isinstance(array[0], dict)] if len(arrays) > 1 else arrays
    return arrays[0] if len(arrays) == 1 else [content]


def _parsed(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}"
        raise UserError(f"{where}: not valid JSON ({error.msg}). Mend or remove that record.") from None
    except (ValueError, RecursionError):
        raise UserError(
            f"{path}, line {line}: what begins here is nested too deeply, or has too long a number. Mend or remove it."
        ) from None


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        yield pq.ParquetFile(pa.BufferReader(pa.input_stream(path).read()) if path.suffix in COMPRESSED else path)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path}: not a readable Parquet file ({error}). Fetch or copy it again.") from None


def read_parquet(path: Path, columns: list[str] | None = None) -> Iterator[Row]:
    """Class numbers become the names that the `datasets` library stored for them."""
    with open_parquet(path) as file:
        stored = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = stored.get("info", {}).get("features", {})
        names = {
            column: _class_names(feature) for column, feature in features.items() if column in (columns or features)
        }
        batches = file.iter_batches(1024, columns=columns, use_threads=False)
        for place, row in numbered((row for batch in batches for row in batch.to_pylist()), path, "row"):
            yield place, row | {key: class_name(row[key], own) for key, own in names.items() if own and key in row}


def _class_names(feature: Any) -> list[str] | None:
    if isinstance(feature, list):
        return _class_names(feature[0])
    return feature.get("names") or (_class_names(feature["feature"]) if "feature" in feature else None)


def class_name(number: Any, names: list[str]) -> Any:
    """By custom -1 stands for no label."""
    if isinstance(number, list):
        return [class_name(each, names) for each in number]
    return number if not isinstance(number, int) else names[number] if 0 <= number < len(names) else None
