"""Predictions as JSON Lines or CSV, and vectors as .npy or .npz. All are written as they come."""

import csv
import itertools
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from plm_jax.bucket import locate
from plm_jax.errors import UserError

_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d{0,14}[1-9])?")
# What a spreadsheet would run as a formula, or rewrite as a number or a date.
_NOT_LEFT_ALONE = re.compile(
    r"\s*[=+\-@＝＋－＠].*|[\t\r].*|\s*(\(|[$€£¥]|[A-Z][a-z]{2,8}[ -])?\d[\d\s.,:/eE+%)-]*", re.DOTALL
)


def new_target(name: str, suffixes: tuple[str, ...]) -> Path:
    """A slip of the hand must not replace someone's labelled data."""
    if (target := locate(name)).suffix.lower() not in suffixes:
        raise UserError(f"--out {target} must end in {' or '.join(suffixes)}.")
    if target.is_dir() or (target.exists() and target.stat().st_size):
        raise UserError(f"{target} exists. Remove it, or name another file with --out.")
    return target


def write_jsonl(predictions: Iterable[dict[str, Any]], file: TextIO) -> None:
    for prediction in predictions:
        file.write(json.dumps(prediction, ensure_ascii=False, default=str) + "\n")


def write_csv(predictions: Iterable[dict[str, Any]], file: TextIO) -> None:
    """The byte-order mark tells Excel that it is UTF-8."""
    file.write("\ufeff")
    writer, names = csv.writer(file), None
    for row in map(dict, map(_columns, predictions)):
        if names is None:
            writer.writerow(map(_cell, names := list(row)))
        writer.writerow(_cell(row.get(name)) for name in names)


def _columns(prediction: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in prediction.items():
        if name == "scores" and isinstance(value, dict):
            yield from ((f"score {label}", score) for label, score in value.items())
        else:
            yield name, json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps text as text."""
    is_at_risk = isinstance(value, str) and _NOT_LEFT_ALONE.fullmatch(value) and not _PLAIN_NUMBER.fullmatch(value)
    return f"'{value}" if is_at_risk else value


def write_npy(vectors: Iterable[np.ndarray], path: Path) -> None:
    """NumPy leaves room in the header for the number of rows to grow, so that is filled in last."""
    first = next(vectors := iter(vectors))
    header = np.lib.format.header_data_from_array_1_0(first[None])
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        rows = sum(bool(file.write(vector.tobytes())) for vector in itertools.chain([first], vectors))
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, len(first))})


def write_npz(arrays: Iterable[np.ndarray], path: Path) -> None:
    """Each is named by its number, from 0."""
    with zipfile.ZipFile(path, "w") as archive:
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as file:
                np.save(file, array)
