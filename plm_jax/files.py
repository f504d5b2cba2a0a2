"""Writing so that a kill at any moment leaves the old thing or the new one, and stamping what is stored."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from plm_jax.bucket import download, files_below, is_remote, upload
from plm_jax.errors import UserError

FORMAT = 1  # of run folders, token stores and sentence banks
PARTIAL = ".partial-"


def cache_folder() -> Path:
    return Path(os.environ.get("PLM_CACHE") or platformdirs.user_cache_dir("plm-jax")).absolute()


@contextlib.contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """Yields a path at which to make a file or a folder, which becomes `target` when the block ends well.

    In a bucket a folder appears file by file, so its readers look for its record.
    """
    if is_remote(target):
        with tempfile.TemporaryDirectory() as local:
            yield Path(local, target.name)
            upload(Path(local, target.name), target)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=target.parent))
    try:
        yield scratch / target.name
        if not any(target.glob("*")):  # the worker of a killed job may have finished the same folder meanwhile
            (scratch / target.name).replace(target)
    except OSError as error:
        if error.errno and not error.filename:  # a failed write does not say which disk is full
            error.filename = str(target)
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def require_new(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("*")):
        raise UserError(f"{folder} exists and is not empty. Name a new folder.")


def fetched(path: Path) -> Path:
    """A file or folder on this machine: itself, or its copy in the cache."""
    if not is_remote(path):
        return path
    files = files_below(path)
    copy = cache_folder() / "fetched" / xxhash.xxh3_64_hexdigest(repr(files).encode()) / path.name
    if not copy.exists():
        with atomically(copy) as local:
            for file, _, _ in files:
                download(file, local.joinpath(*file.parts[len(path.parts) :]))
    return copy


def write_bytes(target: Path, content: bytes) -> None:
    with atomically(target) as path:
        path.write_bytes(content)


def write_record(target: Path, record: dict[str, Any]) -> None:
    write_bytes(target, json.dumps({"format": FORMAT, **record}, indent=1).encode())


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        version = record.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this plm-jax reads up to {FORMAT}. Upgrade plm-jax.")
    return record
