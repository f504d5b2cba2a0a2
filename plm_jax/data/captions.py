"""Captions from COCO's, Karpathy's and Flickr30k's files and from tables, and which image each belongs to."""

import collections
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from plm_jax.data import tables
from plm_jax.data.fields import by_name, read_fields
from plm_jax.data.lines import head
from plm_jax.data.readers import is_json_lines, list_files, suffix_of
from plm_jax.errors import UserError
from plm_jax.files import fetched
from plm_jax.settings import Source

_ROLES = "image imageid imgid imagename filename file id 图片", "caption text sentence comment 描述"
_NAME = re.compile(
    r"(.*[/\\])?(?:coco_[a-z]+\d{4}_|flickr30k_)?0*([^.].*?)(?:\.(?:jpe?g|png|webp|bmp|gif|tiff?|npz))*(?:#\d+)?", re.I
)


def image_key(name: str) -> tuple[str, str]:
    """Its folder, and a key by which `COCO_val2014_000000000042.jpg` finds image 42."""
    return (match[1] or "", match[2].casefold()) if (match := _NAME.fullmatch(name)) else ("", name)


class Captions:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.by_key: dict[str, list[str]] = collections.defaultdict(list)
        self._ids: dict[str, str] = {}  # of the files that COCO's format lists
        self._reserved: set[str] = set()  # for validation or testing
        folders: dict[str, str] = {}
        for place, (image, caption) in (row for source in sources for row in self._rows(source)):
            folder, key = image_key(image)
            if folder and folders.setdefault(key, folder) != folder:
                raise UserError(
                    f"{place}: {image} has a namesake in {folders[key]}, and folders do not tell images apart. "
                    "Rename one."
                )
            if caption:
                self.by_key[key].append(" ".join(caption.split()))

    def of(self, name: str, *, train: bool) -> list[str]:
        """`name` is an id, or that of an npz file."""
        key = image_key(name)[1]
        key = self._ids.get(key, key) if name.lower().endswith(".npz") else key
        return [] if train and key in self._reserved else self.by_key.get(key, [])

    def _rows(self, source: Source) -> Iterator[tuple[tables.Place, list[str]]]:
        for file in list_files(source):
            suffix = suffix_of(path := fetched(file.path), {".xlsx"})
            if suffix == ".json" and not is_json_lines(head(path, source.encoding), suffix):
                yield from by_name(self._json_rows(path, source.encoding), _ROLES, 2)
            else:
                yield from read_fields(source.model_copy(update={"path": str(path)}), _ROLES)

    def _json_rows(self, path: Path, encoding: str) -> Iterator[tables.Row]:
        content = tables.read_json(path, encoding)
        if isinstance(content, dict) and isinstance(content.get("annotations"), list):
            for image in content.get("images") or ():
                if isinstance(image, dict) and {"file_name", "id"} <= image.keys():
                    self._ids[image_key(str(image["file_name"]))[1]] = image_key(str(image["id"]))[1]
            content = content["annotations"]
        for place, record in tables.numbered(tables.only_array(content), path):
            record = record if isinstance(record, dict) else {}
            if isinstance(sentences := record.get("sentences"), list):
                if record.get("split") in ("val", "test"):
                    self._reserved.add(image_key(str(record.get("filename")))[1])
                texts = (each.get("raw") if isinstance(each, dict) else each for each in sentences)
                yield from ((place, {"image": record.get("filename"), "caption": text}) for text in texts)
            else:
                yield place, record
