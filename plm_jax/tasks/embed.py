"""A vector for each text or each word, from any model. Nothing trains these; they are tasks so as to run like one."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from plm_jax.data.columns import Needs
from plm_jax.data.records import Record
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.models.heads import segment_means
from plm_jax.objective import Terms
from plm_jax.settings import Settings
from plm_jax.tasks.pieces import Piece
from plm_jax.tasks.tag import Tag
from plm_jax.tasks.task import DeviceFields, Prediction, Task


class EmbedSettings(Settings):
    pooling: Literal["mean", "cls", "words"] = "mean"
    normalize: bool = False
    labels: ClassVar[tuple[()]] = ()  # words are found as for tagging, without tags
    soft_labels: ClassVar[bool] = False


def _scaled(x: Array, settings: EmbedSettings) -> Array:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True).clip(1e-12) if settings.normalize else x


def _unframed(encoded: list[list[Piece]]) -> list[list[Piece]]:
    """As a decoder saw text in pre-training. An empty text keeps its frame."""

    def bare(piece: Piece) -> Piece:
        fields = {name: array[1:-1] for name, array in piece.fields.items()}
        return dataclasses.replace(piece, fields=fields, note=None if piece.note is None else piece.note - 1)

    return [[bare(piece) if len(piece) > 2 else piece for piece in own] for own in encoded]


class _Vectors(Task):
    Settings: ClassVar[type[Settings]] = EmbedSettings

    def pieces(self, records: Sequence[Record], tokenizer: Tokenizer, seq_len: int) -> list[list[Piece]]:
        if self.arch.causal:
            return _unframed(super().pieces(records, tokenizer, seq_len))
        return super().pieces(records, tokenizer, seq_len)


class Embed(_Vectors):
    @classmethod
    def needs(cls, settings: Any) -> Needs:
        return Needs(("label",), pair=False)

    def logits(self, fields: DeviceFields, *, train: bool, aside: Terms | None = None) -> Float[Array, "B K D"]:
        segments, starts = fields["segments"], fields["starts"]
        if self.arch.bilm:
            x = self.backbone(fields["spellings"], segments).astype(jnp.float32).mean(axis=0)
        else:
            x = self.vectors(fields, None, starts if self.settings.pooling == "cls" else None).astype(jnp.float32)
        x = x if self.settings.pooling == "cls" else segment_means(x, segments, starts.shape[1])
        return _scaled(x, self.settings)

    def predict(
        self, records: Sequence[Record], pieces: list[list[Piece]], outputs: list[list[np.ndarray]]
    ) -> list[Prediction]:
        return [{"vector": own[0]} for own in outputs]


class EmbedWords(_Vectors, Tag):
    """[words, width] from each word's first token; from ELMo, [layers, words, width]."""

    def logits(self, fields: DeviceFields, *, train: bool, aside: Terms | None = None) -> Float[Array, "B L ... D"]:
        if self.arch.bilm:
            x = jnp.moveaxis(self.backbone(fields["spellings"], fields["segments"]), 0, 2)
        else:
            x = self.vectors(fields, None)
        return _scaled(x.astype(jnp.float32), self.settings)

    def predict(
        self, records: Sequence[Record], pieces: list[list[Piece]], outputs: list[list[np.ndarray]]
    ) -> list[Prediction]:
        by_word = (
            np.concatenate([x[piece.note] for piece, x in zip(*own, strict=True)])
            for own in zip(pieces, outputs, strict=True)
        )
        return [{"vector": np.moveaxis(vectors, 0, -2)} for vectors in by_word]
