"""Paths in a bucket, where a file appears whole or not at all and nothing can be renamed, appended to or mapped."""

import functools
import os
import re
import shutil
import tempfile
import typing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from plm_jax.errors import OutageError, UserError

_URL = re.compile(r"([a-z][a-z0-9]+)://", re.IGNORECASE)
_REQUESTS_AT_ONCE = 64


def name_of(path: Any) -> str:
    return os.fspath(path) if isinstance(path, os.PathLike) else str(path)


def locate(name: str | os.PathLike[str], *, pattern: bool = False) -> Path:
    """A URL gives a `UPath`, which has the methods of a `Path`."""
    if not (url := _URL.match(text := name_of(name))):
        return Path(text).expanduser()
    if not pattern and re.search(r"[*?[]", text):  # any listing below it would take them as wildcards
        raise UserError(f"{text}: in a bucket, *, ? and [ are wildcards. Choose a name without them.")
    return _root(url[1].lower(), bucket := text[url.end() :].partition("/")[0]) / text[url.end() + len(bucket) + 1 :]


@functools.cache
def _root(scheme: str, bucket: str) -> Path:
    from upath import UPath

    if not bucket or not (scheme == "gs" or _is_on_this_machine(scheme)):
        raise UserError(f"{scheme}://{bucket} cannot be used. Give a path on this machine, or gs://BUCKET/PATH.")
    try:
        root = UPath(f"{scheme}://{bucket}/", use_listings_cache=False)  # other hosts write there too
        if not root.exists():
            raise FileNotFoundError("no such bucket")
    except Exception as error:  # the file system, its HTTP client and its credentials each have their own
        raise (OutageError if is_outage(error) else UserError)(
            f"{scheme}://{bucket} cannot be reached: {str(error)[:200]}\n"
            "Check the name, and that this machine's service account or default credentials may use it."
        ) from None
    return typing.cast(Path, root)


def _is_on_this_machine(scheme: str) -> bool:
    """Orbax must reach the same files. A file system that stands in for a bucket tells it where, by `local_path`."""
    import fsspec

    try:
        return hasattr(fsspec.get_filesystem_class(scheme), "local_path")
    except (ImportError, ValueError):
        return False


def is_outage(error: BaseException | None) -> bool:
    """Whether a bucket's client gave up on the network or the server. gcsfs and TensorStore retry for a while first."""
    if error is None:
        return False
    library, code = type(error).__module__.partition(".")[0], getattr(error, "code", None)
    is_servers = library == "gcsfs" and isinstance(code, int) and (code >= 500 or code == 429)
    is_tensorstores = bool(re.match("(UNAVAILABLE|ABORTED): ", str(error))) and "gs://" in str(error)
    return library == "aiohttp" or is_servers or is_tensorstores or is_outage(error.__cause__)


def is_remote(path: Any) -> bool:
    return not isinstance(path, Path)


def for_orbax(path: Any) -> str:
    if is_remote(path) and path.protocol != "gs":
        return path.fs.local_path(path.path)
    path = path.absolute()
    # Orbax lists folders by patterns that hold their own paths. Below a `[` it finds nothing, and saves no index.
    if bracketed := next((own for own in path.parents if "[" in own.name), None):
        return str(Path(_linked(bracketed).name, "link", path.relative_to(bracketed)))
    return str(path)


@functools.cache
def _linked(folder: Path) -> tempfile.TemporaryDirectory[str]:
    scratch = tempfile.TemporaryDirectory()
    Path(scratch.name, "link").symlink_to(folder)
    return scratch


def read_range(path: Any, start: int, end: int) -> bytes:
    if is_remote(path):
        return path.fs.cat_file(path.path, start, end)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


def files_below(path: Any) -> list[tuple[Path, int, int]]:
    """What a remote file, folder or glob holds, from listings alone: each path with its size and time."""
    is_pattern = not path.exists()
    matches = path.fs.glob(path.path, detail=True) if is_pattern else {path.path: path.fs.info(path.path)}
    found: dict[str, Any] = {}
    for name, facts in matches.items():
        found |= {name: facts} if facts["type"] == "file" else path.fs.find(name, detail=True)
    files = [(name, found[name]) for name in sorted(found, key=Path) if not name.endswith("/")]  # in a disk's order
    return [
        (locate(f"{path.protocol}://{n}", pattern=True), f["size"], int(f["mtime"].timestamp() * 1e6)) for n, f in files
    ]


def download(path: Any, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    path.fs.get_file(path.path, str(target))


def upload(local: Path, target: Any) -> None:
    """A file or a folder. Records go last, since they tell readers that the rest is there."""
    files = [path for path in local.rglob("*") if path.is_file()] if local.is_dir() else [local]
    for file in sorted(files, key=lambda file: (file.suffix == ".json", -len(file.parts))):
        target.fs.put_file(str(file), target.joinpath(*file.relative_to(local).parts).path)


def remove(path: Any) -> None:
    """A file or a folder, if it is there."""
    if is_remote(path):
        list(concurrently(path.fs.rm_file, path.fs.find(path.path)))
    elif path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def concurrently[Result](
    function: Callable[..., Result], *arguments: Iterable[Any], remote: bool = True
) -> Iterator[Result]:
    """`map` for calls that mostly wait on a bucket. Without `remote`, threads would only slow them."""
    return _threads().map(function, *arguments) if remote else map(function, *arguments)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_REQUESTS_AT_ONCE, "bucket")
