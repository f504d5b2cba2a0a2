"""Examples that are more than running text: prepared once as flat arrays, and read through memory maps."""

import contextlib
import dataclasses
import itertools
import json
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Self

import numpy as np
import xxhash

from plm_jax.bucket import remove
from plm_jax.data.dataset import check_training_names
from plm_jax.data.material import KEPT, Material
from plm_jax.data.prepare import ArrayTask, fingerprint, store_root, waiting
from plm_jax.data.readers import list_files
from plm_jax.data.segment import MAX_SENTENCE
from plm_jax.data.store import OFFSET, combined_digest, token_type, whole
from plm_jax.data.tokenizer import Tokenizer, Tokens, load_tokenizer
from plm_jax.data.tokenizer_training import train_tokenizer
from plm_jax.data.workers import in_parallel
from plm_jax.errors import UserError
from plm_jax.files import FORMAT, PARTIAL, atomically, fetched, read_record, write_record
from plm_jax.locks import locked
from plm_jax.settings import SOURCE_KEYS, Data, TokenizerSettings

RECORD = "arrays.json"
_PART_CHARACTERS = 2_000_000  # tokenized at once
_PARTS = "train", "held_out"


class Arrays:
    """Named arrays, and numbered texts as tokens."""

    def __init__(self, folder: Path) -> None:
        self.folder, record = folder, read_record(folder / RECORD)
        self.digest, self.facts = record["digest"], record["facts"]
        self._arrays = {name: self._mapped(name, *shape) for name, shape in record["arrays"].items()}

    def _mapped(self, name: str, dtype: str, *shape: int) -> np.ndarray:
        return whole(self.folder / f"{name}.bin", np.dtype(dtype), math.prod(shape)).reshape(shape)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def tokens(self, text: int) -> Tokens:
        return self["tokens"][self["texts"][text] : self["texts"][text + 1]]

    def lengths(self, texts: np.ndarray) -> np.ndarray:
        return self["texts"][texts + 1] - self["texts"][texts]

    def copy_to(self, target: Path) -> None:
        with atomically(target) as folder:
            shutil.copytree(self.folder, folder)


class Writer:
    """It holds little in memory. Texts wait in files until there is a tokenizer."""

    def __init__(self, folder: Path, closing: contextlib.ExitStack) -> None:
        folder.mkdir(parents=True)
        self.folder, self._closing = folder, closing
        self.facts: dict[str, Any] = {}
        self.texts = self.characters = 0
        self._files: dict[str, tuple[BinaryIO, xxhash.xxh3_64, list[Any]]] = {}
        self._waiting: list[str] = []
        self._parts: list[Path] = []

    def add(self, name: str, rows: np.ndarray) -> None:
        if name not in self._files:
            opened = self._closing.enter_context((self.folder / f"{name}.bin").open("wb"))
            self._files[name] = opened, xxhash.xxh3_64(), [rows.dtype.str, 0, *rows.shape[1:]]
        file, digest, shape = self._files[name]
        content = np.ascontiguousarray(rows).ravel().data
        file.write(content)
        digest.update(content)
        shape[1] += len(rows)

    def rows(self, name: str) -> int:
        return self._files[name][2][1] if name in self._files else 0

    def add_text(self, text: str) -> None:
        self._waiting.append(text)
        self.texts, self.characters = self.texts + 1, self.characters + len(text)
        if self.characters > _PART_CHARACTERS * (len(self._parts) + 1):
            self._put_aside()

    def _put_aside(self) -> None:
        self._parts.append(part := self.folder / f"{len(self._parts)}.texts")
        part.write_text(json.dumps(self._waiting))
        self._waiting = []

    def sample(self, characters: float) -> Iterator[str]:
        self._put_aside()
        texts = itertools.chain.from_iterable(json.loads(part.read_text()) for part in self._parts)
        chosen = itertools.islice(texts, 0, None, 1 + int(self.characters / characters))
        return (text[:MAX_SENTENCE] for text in itertools.chain(["."], chosen))  # images may come without any

    def finish(self, tokenizer: Tokenizer) -> None:
        if self._waiting or not self._parts:
            self._put_aside()
        self.add("texts", np.zeros(1, OFFSET))
        for tokens, lengths in in_parallel("Tokenizing", _tokenized, [(part, tokenizer) for part in self._parts]):
            self.add("texts", self.rows("tokens") + np.cumsum(lengths, dtype=OFFSET))
            self.add("tokens", tokens)
        files = sorted(self._files.items())
        record = {
            "digest": combined_digest(digest.hexdigest() for _, (_, digest, _) in files),
            "facts": self.facts,
            "arrays": {name: shape for name, (_, _, shape) in files},
        }
        write_record(self.folder / RECORD, record)


def _tokenized(part: Path, tokenizer: Tokenizer) -> tuple[np.ndarray, list[int]]:
    encoded = tokenizer.encode_texts(json.loads(part.read_text()))
    part.unlink()
    return np.concatenate([np.zeros(0, int), *encoded]).astype(token_type(tokenizer)), list(map(len, encoded))


def prepared(
    kind: str, data: Data, tokenizer: Tokenizer | TokenizerSettings, task: ArrayTask | None, write: Callable[..., None]
) -> tuple[Tokenizer, Arrays, Arrays]:
    """`write` fills a `Writer` for training and one for what is held out, unless it has for the same files before."""
    if task:
        raise UserError("--part is for running text. These files are prepared by one job, so leave it out.")
    sources = [(key, source) for key in SOURCE_KEYS if key != "general" for source in data.sources(key)]
    if any(source.weight for _, source in sources):
        raise UserError("Only running text takes weights on its files. Leave them out.")
    facts = [FORMAT, kind, data.held_out, data.held_out_mb, getattr(tokenizer, "digest", tokenizer)]
    for key, source in sources:
        facts += [key, fingerprint(source, files := list_files(source))]
        if key == "train":
            check_training_names([file.path for file in files], source.path)
    home = store_root(data.store, "text") / combined_digest(facts)

    def is_finished() -> bool:
        return all((home / kind / part / RECORD).exists() for part in _PARTS)

    # A finished store needs no lock, and may be on a read-only disk.
    with contextlib.nullcontext() if is_finished() else locked(home, waiting):
        if not is_finished():
            for leftover in home / kind, *home.glob(f"{PARTIAL}*"):
                remove(leftover)
            write_record(home / "stores.json", {"sources": [source.path for _, source in sources]})
            with atomically(home / kind) as folder, contextlib.ExitStack() as closing:
                train, held_out = (Writer(folder / part, closing) for part in _PARTS)
                write(data, train, held_out)
                own = tokenizer
                if isinstance(own, TokenizerSettings):
                    (own := train_tokenizer(train.sample(own.sample_mb * 1e6), own)).save(folder)
                train.finish(own)
                held_out.finish(own)
    folder = fetched(home / kind)
    tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(folder)
    return tokenizer, Arrays(folder / "train"), Arrays(folder / "held_out")


class HeldOut:
    """Chooses by content, as the examples stream by, so that equal ones are never on both sides."""

    def __init__(self, data: Data) -> None:
        self._share, self._room = 0 if data.eval else data.held_out, data.held_out_mb * 1e6
        self._held: set[int] = set()

    def side(self, content: bytes, size: int, *, is_given: bool) -> int | None:
        """0 is training and 1 held out. `data.eval`, which `is_given`, comes first. None is for its doubles."""
        if (key := xxhash.xxh3_64_intdigest(content)) in self._held and not is_given:
            return None
        if is_given or (key < self._share * 2**64 and self._room > 0):
            self._held.add(key)
            self._room -= size
            return 1
        return 0


@dataclasses.dataclass(frozen=True)
class Prepared(Material):
    """Examples that stand alone. The array `examples` has a row for each."""

    tokenizer: Tokenizer
    train: Arrays | None
    held_out: Arrays | None

    unit: ClassVar[str]

    @staticmethod
    def write(data: Data, train: Writer, held_out: Writer) -> None:
        raise NotImplementedError

    @classmethod
    def open(cls, data: Data, tokenizer: Tokenizer | TokenizerSettings, task: ArrayTask | None = None) -> Self:
        tokenizer, *parts = prepared(cls.__name__.lower(), data, tokenizer, task, cls.write)
        train, held_out = (part if "examples" in part else None for part in parts)
        if data.train and not train:
            raise UserError(f"{data.train[0].path} has no {cls.unit} left to train on, beside the held-out ones.")
        return cls(tokenizer, train, held_out)

    @classmethod
    def kept_in(cls, run: Path, tokenizer: Tokenizer) -> Self:
        return cls(tokenizer, None, Arrays(fetched(run / KEPT)) if (run / KEPT / RECORD).exists() else None)

    def part(self, *, train: bool) -> Arrays:
        arrays = self.train if train else self.held_out
        assert arrays
        return arrays

    @property
    def stores(self) -> list[Path]:
        return [self.part(train=True).folder.parent]

    def held_out_parts(self) -> dict[str, Self]:
        return {"": self} if self.held_out else {}

    def identity(self) -> dict[str, object]:
        return {
            name: part and f"{len(part['examples']):,} {self.unit}, digest {part.digest}"
            for name, part in zip(_PARTS, (self.train, self.held_out), strict=True)
        }

    def save_held_out(self, folder: Path) -> None:
        if self.held_out:
            self.held_out.copy_to(folder / KEPT)

    def describe(self) -> str:
        held_out = self.summary(self.held_out) if self.held_out else "nothing; to evaluate, give data.eval"
        return f"Training      {self.summary(self.part(train=True))}\nHeld out      {held_out}"

    def summary(self, part: Arrays) -> str:
        raise NotImplementedError
