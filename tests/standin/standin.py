"""`standin://BUCKET/KEY`: a local folder that allows only what a bucket does.

An object appears whole, nothing is renamed or appended to, and a folder is there only while it holds an object. The
entry points beside this file make it known to any process that has this folder on its path.
"""

import datetime
import io
import os
import tempfile
import time
from pathlib import Path

from fsspec import AbstractFileSystem
from upath.implementations.cloud import CloudPath


class BucketPath(CloudPath):
    __slots__ = ()


class Bucket(AbstractFileSystem):
    protocol = "standin"
    bytes_read = 0

    def local_path(self, path):
        return str(self._file(path))

    def _file(self, path):
        time.sleep(float(os.environ.get("STANDIN_LATENCY", 0)))
        return Path(os.environ["STANDIN_ROOT"], self._strip_protocol(path))

    def _facts(self, name, file):
        try:
            if file.is_file():
                stat = file.stat()
                mtime = datetime.datetime.fromtimestamp(stat.st_mtime, datetime.UTC)
                return {"name": name, "type": "file", "size": stat.st_size, "mtime": mtime}
        except FileNotFoundError:
            return None
        is_there = any(files for _, _, files in os.walk(file)) or ("/" not in name and file.is_dir())
        return {"name": name, "type": "directory", "size": 0} if is_there else None

    def info(self, path, **_):
        if facts := self._facts(self._strip_protocol(path), self._file(path)):
            return facts
        raise FileNotFoundError(path)

    def ls(self, path, detail=True, **_):
        own, folder = self.info(path), self._file(path)
        if own["type"] == "file":
            entries = [own]
        else:
            entries = list(filter(None, (self._facts(f"{own['name']}/{e.name}", e) for e in folder.iterdir())))
        return entries if detail else [entry["name"] for entry in entries]

    def cat_file(self, path, start=None, end=None, **_):
        with self._file(path).open("rb") as file:
            file.seek(start or 0)
            content = file.read(-1 if end is None else end - (start or 0))
        Bucket.bytes_read += len(content)
        return content

    def pipe_file(self, path, value, mode="overwrite", **_):
        (target := self._file(path)).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=os.environ["STANDIN_ROOT"]) as folder:
            (whole := Path(folder, "upload")).write_bytes(value)
            (os.link if mode == "create" else os.replace)(whole, target)

    def put_file(self, lpath, rpath, **_):
        self.pipe_file(rpath, Path(lpath).read_bytes())

    def _open(self, path, mode="rb", **_):
        assert mode == "rb", "objects are written whole"
        return io.BytesIO(self.cat_file(path))

    def rm_file(self, path):
        self._file(path).unlink()

    def mkdir(self, path, **_):
        raise AssertionError("on GCS this may try to create the bucket")

    makedirs = mkdir
