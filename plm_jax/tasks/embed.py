"""A vector for each text, from any encoder. Nothing trains it; it is a task so that it runs like one."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from plm_jax.data.columns import Needs
from plm_jax.data.records import Record
from plm_jax.models.heads import segment_means
from plm_jax.settings import Settings
from plm_jax.tasks.pieces import Piece
from plm_jax.tasks.task import DeviceFields, Prediction, Task


class EmbedSettings(Settings):
    pooling: Literal["mean", "cls"] = "mean"
    normalize: bool = False


class Embed(Task):
    Settings: ClassVar[type[Settings]] = EmbedSettings

    @classmethod
    def needs(cls, settings: Any) -> Needs:
        return Needs(("label",), pair=False)

    def logits(self, fields: DeviceFields, *, train: bool) -> Float[Array, "B K D"]:
        ids, segments, starts = fields["ids"], fields["segments"], fields["starts"]
        if self.settings.pooling == "cls":
            x = self.backbone(ids, segments, picked=starts).astype(jnp.float32)
        else:
            x = segment_means(self.backbone(ids, segments).astype(jnp.float32), segments, starts.shape[1])
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True).clip(1e-12) if self.settings.normalize else x

    def predict(
        self, records: Sequence[Record], pieces: list[list[Piece]], outputs: list[list[np.ndarray]]
    ) -> list[Prediction]:
        return [{"vector": own[0]} for own in outputs]
