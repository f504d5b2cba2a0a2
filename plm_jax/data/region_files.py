"""A detector's regions of each image, from TSV and npz files. docs/regions.md describes the files."""

import base64
import dataclasses
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from plm_jax.data import tables
from plm_jax.data.columns import plain
from plm_jax.data.lines import read_lines
from plm_jax.data.readers import list_files
from plm_jax.errors import UserError
from plm_jax.files import fetched
from plm_jax.settings import Source

_TSV_COLUMNS = {
    6: ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features"),  # bottom-up attention
    10: ("image_id", "image_h", "image_w", "objects_id", "-", "-", "-", "num_boxes", "boxes", "features"),  # LXMERT
}
_CONFIDENT, _FEWEST = 0.2, 10  # UNITER's files hold more regions than it uses
_MOST_CLASSES = 100_000
_MOST_BYTES = 2**30  # in an npz file, unpacked


@dataclasses.dataclass(frozen=True)
class Image:
    where: object
    name: str
    arrays: dict[str, np.ndarray]  # by region: `features`, `boxes`, and perhaps `classes` and `distributions`


def read_images(source: Source) -> Iterator[Image]:
    for file in list_files(source):
        if (path := fetched(file.path)).suffix.lower() == ".npz":
            yield _from_npz(path)
        else:
            lines = tables.numbered(read_lines(path, source.encoding), path, "line")
            rows = ((place, [cell.strip() for cell in line.strip().split("\t")]) for place, line in lines)
            yield from (_from_row(*row) for row in rows if row[1] != [""] and plain(row[1][-1]) != "features")


def _from_row(place: tables.Place, cells: list[str]) -> Image:
    if len(cells) not in _TSV_COLUMNS:
        raise UserError(
            f"{place}: {len(cells)} fields, where bottom-up attention's TSV has 6 and LXMERT's 10. Name files of "
            "features alone, and give captions with data.captions."
        )
    row = dict(zip(_TSV_COLUMNS[len(cells)], cells, strict=True))
    try:
        found: dict[str, Any] = {name: float(row[name]) for name in ("image_w", "image_h")}
        for name, dtype in ("features", "<f4"), ("boxes", "<f4"), ("objects_id", "<i8"):
            if name in row:  # Python 3 makes the authors' scripts write b'...'
                content = base64.b64decode(row[name].removeprefix("b'").strip("'\""), validate=True)
                found[name] = np.frombuffer(content, dtype).reshape(int(row["num_boxes"]), -1)
        return _image(place, row["image_id"], found)
    except ValueError as error:
        raise UserError(f"{place}: these are not an image's regions ({error}). Fetch the file again.") from None


def _from_npz(path: Path) -> Image:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MOST_BYTES:
                raise ValueError("it unpacks to over 1 GB")
        with np.load(path, allow_pickle=False) as content:
            return _image(path, path.name, content)
    except (ValueError, TypeError, IndexError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path}: these are not an image's regions ({error}). Save or fetch it again.") from None


def _image(where: object, name: str, found: Mapping[str, Any]) -> Image:
    def first(*names: str) -> Any:
        return next((found[name] for name in names if name in found), None)

    features = found["x"].T if "x" in found else first("features", "feat")
    corners, size = first("bbox", "boxes"), [first("image_w", "img_w"), first("image_h", "img_h")]
    if "norm_bb" in found:
        corners, size = found["norm_bb"][:, :4], [1, 1]
    if features is None or corners is None or any(side is None for side in size):
        raise ValueError("it needs `features`, and either `norm_bb` or `boxes` with `image_w` and `image_h`")
    with np.errstate(all="ignore"):
        corners = corners.astype(np.float32) / np.tile(np.array(size, np.float32).ravel(), 2)
        sides = corners[:, 2:] - corners[:, :2]
        arrays = {
            "features": (features.T if "x" in found and len(features) != len(corners) else features).astype("<f2"),
            "boxes": np.column_stack([corners, sides, sides.prod(axis=1)]).astype("<f4"),
        }
    if (distributions := first("soft_labels", "cls_prob")) is not None:
        if distributions.min() < 0 or not np.allclose(distributions.sum(axis=1, dtype=np.float32), 1, atol=0.05):
            raise ValueError("its class distributions are not probabilities that add up to 1")
        arrays["distributions"] = distributions.astype("<f2")
        arrays["classes"] = (1 + distributions[:, 1:].argmax(axis=1)).astype("<i4")  # class 0 is the background
    elif (classes := first("objects_id", "classes")) is not None:
        if not 0 <= classes.min() <= classes.max() < _MOST_CLASSES:
            raise ValueError(f"its classes are not numbers from 0 to {_MOST_CLASSES:,}")
        arrays["classes"] = (1 + classes.ravel()).astype("<i4")
    if {len(array) for array in arrays.values()} != {len(corners)} or arrays["features"].ndim != 2 or not len(corners):
        raise ValueError("its arrays do not have one row for each of its regions")
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError("a value is not finite, or a feature is beyond 65,504")
    count = max(_FEWEST, int((found["conf"] > _CONFIDENT).sum())) if "conf" in found else None
    return Image(where, name, {name: array[:count] for name, array in arrays.items()})
