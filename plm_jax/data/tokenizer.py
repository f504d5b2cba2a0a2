"""A SentencePiece model. Special tokens enter by id only, so text that spells one stays text."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import sentencepiece
import xxhash
from google.protobuf.message import DecodeError
from jaxtyping import Int
from sentencepiece import sentencepiece_model_pb2

from plm_jax.errors import UserError
from plm_jax.files import write_bytes

FILE_NAME = "tokenizer.model"
SPELLINGS = {
    "pad": ("[PAD]", "<pad>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>"),
    "mask": ("[MASK]", "<mask>"),
}

ModelProto: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
_Piece = ModelProto.SentencePiece


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """What a network needs to know of a tokenizer."""

    size: int
    pad: int
    cls: int
    sep: int
    mask: int
    unknown: int
    special: tuple[int, ...]  # never a target and never a substitute


class Tokenizer:
    def __init__(self, serialized: bytes, origin: str = "the tokenizer") -> None:
        self.serialized = serialized
        self.digest = xxhash.xxh3_64_hexdigest(serialized)
        try:
            model = ModelProto.FromString(serialized)
        except DecodeError:
            model = ModelProto()
        if not model.pieces:
            raise UserError(f"{origin} is not a SentencePiece model. Give the .model file that spm_train wrote.")
        ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
        roles = {}
        for role, spellings in SPELLINGS.items():
            if not (found := [ids[spelling] for spelling in spellings if spelling in ids]):
                raise UserError(
                    f"{origin} has no {' or '.join(spellings)} piece. Train it with "
                    "--control_symbols=[PAD],[CLS],[SEP],[MASK], or leave out tokenizer.path to have one trained."
                )
            roles[role] = found[0]
            model.pieces[found[0]].type = _Piece.CONTROL  # a user-defined piece would match in text
        types = [piece.type for piece in model.pieces]
        special = tuple(index for index, kind in enumerate(types) if kind in (_Piece.CONTROL, _Piece.UNKNOWN))
        self.vocabulary = Vocabulary(len(types), **roles, unknown=types.index(_Piece.UNKNOWN), special=special)
        self._model = model
        self._after_space = self._processor(add_dummy_prefix=True)
        self._glued = self._processor(add_dummy_prefix=False)

    def _processor(self, *, add_dummy_prefix: bool) -> sentencepiece.SentencePieceProcessor:
        self._model.normalizer_spec.add_dummy_prefix = add_dummy_prefix
        return sentencepiece.SentencePieceProcessor(model_proto=self._model.SerializeToString(), num_threads=1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.serialized,)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Takes a model file, or a run folder or token store that holds one."""
        path = path / FILE_NAME if path.is_dir() else path
        if not path.is_file():
            raise UserError(f"{path}: no such file. tokenizer.path takes a SentencePiece .model file or a run folder.")
        return cls(path.read_bytes(), str(path))

    def save(self, folder: Path) -> None:
        write_bytes(folder / FILE_NAME, self.serialized)

    def encode(self, texts: Sequence[str]) -> list[Int[np.ndarray, " tokens"]]:
        """Encodes stretches of running text. One that begins with a space begins a word; any other continues one."""
        spaced = [len(text) > 1 and text[0] == " " for text in texts]
        pairs = list(zip(texts, spaced, strict=True))
        after_space = iter(self._after_space.encode([text[1:] for text, space in pairs if space], return_type="numpy"))
        glued = iter(self._glued.encode([text for text, space in pairs if not space], return_type="numpy"))
        return [next(after_space if space else glued) for space in spaced]

    @functools.cached_property
    def surfaces(self) -> list[bytes]:
        """The UTF-8 bytes that each id stands for."""
        return [
            bytes.fromhex(piece.piece[3:5]) if piece.type == _Piece.BYTE else piece.piece.replace("▁", " ").encode()
            for piece in self._model.pieces
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.surfaces[index] for index in ids).decode(errors="replace")


@functools.lru_cache(maxsize=1)
def _shared(serialized: bytes) -> Tokenizer:
    """A worker process gets the tokenizer with each job, and loads it once."""
    return Tokenizer(serialized)
