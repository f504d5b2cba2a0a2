"""Images as a detector's regions, with their captions."""

from collections.abc import Container
from typing import ClassVar

import numpy as np
import xxhash

from plm_jax.data.arrays import Arrays, HeldOut, Prepared, Writer
from plm_jax.data.batches import Fields
from plm_jax.data.captions import Captions, image_key
from plm_jax.data.region_files import Image, read_images
from plm_jax.data.store import OFFSET
from plm_jax.errors import UserError
from plm_jax.settings import Data

_BY_REGION = "features", "boxes", "classes", "distributions"
_IMAGE_BYTES = 1000  # what one counts against `data.held_out_mb`


class Images(Prepared):
    """`images` has each one's first region and its end. An example is a text, and `examples` has its image."""

    unit: ClassVar[str] = "images"
    keys: ClassVar[tuple[str, ...]] = ("captions",)

    @staticmethod
    def write(data: Data, train: Writer, held_out: Writer) -> None:
        captions, chooser = Captions(data.sources("captions")), HeldOut(data)
        first = None
        named: dict[str, bytes] = {}
        for key in "eval", "train":
            for source in data.sources(key):
                matched = False
                for image in read_images(source):
                    _check_alike(image, first := first or image)
                    texts = captions.of(image.name, train=key == "train") if data.captions else [""]
                    matched |= bool(texts)
                    content = xxhash.xxh3_64_digest(image.arrays["features"].tobytes())
                    if data.captions and named.setdefault(image_key(image.name)[1], content) != content:
                        raise UserError(
                            f"{image.where}: an earlier image has this name, and so its captions. Rename one."
                        )
                    if (side := chooser.side(content, _IMAGE_BYTES, is_given=key == "eval")) is not None:
                        _add((train, held_out)[side], image, texts)
                if not matched:
                    raise _unmatched(source.path, first, next(iter(captions.by_key), None))

    def summary(self, part: Arrays) -> str:
        regions, width = part["features"].shape
        captions = f"{len(part['examples']):,} captions" if len(part["tokens"]) else "no captions"
        known = next((name for name in ("distributions", "classes") if name in part), "no classes")
        left = (
            f"; {count:,} images left out, with no caption or reserved for tests"
            if (count := part.facts.get("uncaptioned"))
            else ""
        )
        return f"{len(part['images']):,} images, {regions:,} regions of {width:,} features, {known}, {captions}{left}"


def regions_of(part: Arrays, image: int, most: int, names: Container[str]) -> Fields:
    """The arrays among `names`, and `is_region`. A detector lists the most confident first."""
    start, end = part["images"][image].tolist()
    fields = {name: part[name][start : min(end, start + most)] for name in _BY_REGION if name in names}
    return fields | {"is_region": np.ones(len(fields["boxes"]), bool)}


def _add(writer: Writer, image: Image, captions: list[str]) -> None:
    if not captions:
        writer.facts["uncaptioned"] = writer.facts.get("uncaptioned", 0) + 1
        return
    start = writer.rows("features")
    writer.add("examples", np.full(len(captions), writer.rows("images"), OFFSET))
    writer.add("images", np.array([[start, start + len(image.arrays["features"])]], OFFSET))
    for name, array in image.arrays.items():
        writer.add(name, array)
    for caption in captions:
        writer.add_text(caption)


def _check_alike(image: Image, first: Image) -> None:
    def contents(own: Image) -> str:
        return ", ".join(" ".join([*map(str, array.shape[1:]), name]) for name, array in own.arrays.items())

    if contents(image) != contents(first):
        raise UserError(
            f"{image.where} has {contents(image)} to a region, and {first.where} has {contents(first)}. Use the files "
            "of one detector."
        )


def _unmatched(path: str, image: Image | None, caption: str | None) -> UserError:
    if image is None:
        return UserError(f"{path} holds no images. Check the path.")
    return UserError(
        f"No image in {path} has a caption. The images have names such as {image.name!r}, and data.captions such as "
        f"{caption!r}. Name them alike."
    )
