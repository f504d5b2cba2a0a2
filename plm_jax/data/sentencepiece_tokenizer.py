"""A SentencePiece model."""

import bisect
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from plm_jax.data.segment import is_unspaced
from plm_jax.data.tokenizer import MARKERS, Tokenizer, Tokens, Vocabulary, find_roles
from plm_jax.errors import UserError

ModelProto: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
Piece = ModelProto.SentencePiece
_REPEATING_BYTES = 30  # between spaces, on average; longer stretches, as in Chinese, seldom come twice


class SentencePieceTokenizer(Tokenizer):
    opening = " "

    def __init__(self, files: Mapping[str, bytes], origin: str = "the tokenizer") -> None:
        super().__init__(files)
        try:
            model = ModelProto.FromString(files["tokenizer.model"])
        except DecodeError:
            model = ModelProto()
        if not model.pieces:
            raise UserError(f"{origin} is not a SentencePiece model. Give the .model file that spm_train wrote.")
        remedy = "Train it with --control_symbols=[PAD],[CLS],[SEP],[MASK], or leave out tokenizer.path."
        roles = find_roles({piece.piece: index for index, piece in enumerate(model.pieces)}, origin, remedy)
        for index in roles.values():
            model.pieces[index].type = Piece.CONTROL  # a user-defined piece would match in text
        types = [piece.type for piece in model.pieces]
        special = tuple(index for index, kind in enumerate(types) if kind in (Piece.CONTROL, Piece.UNKNOWN))
        self.vocabulary = Vocabulary(len(types), **roles, unknown=types.index(Piece.UNKNOWN), special=special)
        self.model = model
        self._glued = self._processor(add_dummy_prefix=False)
        self._after_space = self._processor(add_dummy_prefix=True)

    @classmethod
    def of(cls, model: Any) -> Self:
        return cls({"tokenizer.model": model.SerializeToString()})

    def _processor(self, *, add_dummy_prefix: bool) -> sentencepiece.SentencePieceProcessor:
        self.model.normalizer_spec.add_dummy_prefix = add_dummy_prefix
        return sentencepiece.SentencePieceProcessor(model_proto=self.model.SerializeToString(), num_threads=1)

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        spaced = [len(text) > 1 and text[0] == " " for text in texts]
        pairs = list(zip(texts, spaced, strict=True))
        after_space = iter(self._after_space.encode([text[1:] for text, space in pairs if space], return_type="numpy"))
        glued = iter(self._glued.encode([text for text, space in pairs if not space], return_type="numpy"))
        return [next(after_space if space else glued) for space in spaced]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[Tokens, np.ndarray]]:
        encoded = []
        for each in self._after_space.encode(list(texts), return_type="offset_mapping"):
            offsets = np.array(each["offsets"], np.int32).reshape(-1, 2)
            is_byte = np.array([self.model.pieces[index].type == Piece.BYTE for index in each["ids"]], bool)
            offsets[is_byte, 1] = offsets[is_byte, 0] + 1  # the library gives a character to its last byte alone
            encoded.append((np.array(each["ids"], np.int32), offsets))
        return encoded

    def encode_sentences(self, documents: Sequence[list[str]]) -> list[Tokens]:
        """Where no piece spans a space, a word's ids do not depend on its neighbours, so each is encoded once."""
        if not self.is_plain_bpe or any(b" " in surface[1:] for surface in self.surfaces):
            return super().encode_sentences(documents)
        texts = pa.array(self._opened(documents), pa.large_string())
        words = pc.split_pattern(pc.replace_substring(texts, " ", "\n "), "\n")
        if texts.nbytes > _REPEATING_BYTES * len(words.values):
            return super().encode_sentences(documents)
        coded = words.values.dictionary_encode()
        ids = pa.array(self._glued.encode(coded.dictionary.to_pylist()), pa.large_list(pa.int32())).take(coded.indices)
        flat, edges = ids.values.to_numpy(), ids.offsets.take(words.offsets).to_pylist()
        return [flat[start:end] for start, end in itertools.pairwise(edges)]

    @functools.cached_property
    def is_plain_bpe(self) -> bool:
        """Whether it is of the kind trained here by default: merges, byte fallback, and nothing else."""
        model = self.model
        return (
            model.trainer_spec.model_type == model.trainer_spec.BPE
            and model.trainer_spec.byte_fallback
            and not model.trainer_spec.treat_whitespace_as_suffix
            and not model.normalizer_spec.precompiled_charsmap
            and not model.normalizer_spec.remove_extra_whitespaces
            and not any(piece.type in (Piece.USER_DEFINED, Piece.UNUSED) for piece in model.pieces)
        )

    def normalize(self, text: str) -> str:
        return str(self._glued.normalize(text)).replace("▁", " ")

    def clashes(self, word: str) -> bool:
        """An added piece matches before any other, even at the start of a longer one."""
        spelling, pieces = _spelling(word), self._sorted_pieces
        place = bisect.bisect_left(pieces, spelling)
        return place < len(pieces) and pieces[place].startswith(spelling)

    @functools.cached_property
    def _sorted_pieces(self) -> list[str]:
        return sorted(piece.piece for piece in self.model.pieces)

    def with_words(self, words: Sequence[str]) -> Self:
        model = ModelProto.FromString(self.files["tokenizer.model"])
        for word in words:
            model.pieces.add(piece=_spelling(word), type=Piece.USER_DEFINED)
        return self.of(model)

    def with_markers(self) -> Self:
        model = ModelProto.FromString(self.files["tokenizer.model"])
        for marker in MARKERS.values():
            model.pieces.add(piece=marker, type=Piece.CONTROL)
        return self.of(model)

    @functools.cached_property
    def surfaces(self) -> list[bytes]:
        return [
            bytes.fromhex(piece.piece[3:5]) if piece.type == Piece.BYTE else piece.piece.replace("▁", " ").encode()
            for piece in self.model.pieces
        ]


def _spelling(word: str) -> str:
    return (word if is_unspaced(word) else f" {word}").replace(" ", "▁")
