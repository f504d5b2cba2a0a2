"""KM-BART's masked regions (Xing et al. 2021, arXiv 2101.00419), on an encoder and a decoder.

The encoder reads `<img> regions </img> <s> caption </s>`, with both corrupted. The decoder reads the same with the true
caption, but `<feat>` for a visible region and `<zero>` for a masked one. It predicts the caption's next tokens, and
each masked region's classes at its own slot. docs/regions.md lists the departures.
"""

import dataclasses
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float

from plm_jax.data.batches import Fields, Picks, Stream
from plm_jax.data.images import Images, regions_of
from plm_jax.data.packing import Example
from plm_jax.errors import UserError
from plm_jax.models.architecture import Architecture
from plm_jax.models.layers import INIT, Dense
from plm_jax.models.transformer import Encoder, Memory, Vectors, continues, pick
from plm_jax.objective import Batch, Term, Terms, register
from plm_jax.objectives.gpt import summed_token_loss
from plm_jax.objectives.masking import Examples
from plm_jax.objectives.regions import RegionSettings, WithRegions, accuracy_term, distribution_term
from plm_jax.settings import Settings

TEXT, OPEN, CLOSE, FEAT, ZERO = range(5)  # what stands in a slot


class KmBartSettings(RegionSettings):
    regions: pydantic.PositiveInt = 30  # the most of an image
    text_weight: pydantic.PositiveFloat = 5  # of the loss on the caption


class SlotHead(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x: Float[Array, "B K D"]) -> Float[Array, "B K C"]:
        return Dense(self.classes, True, name="out")(jnp.tanh(Dense(x.shape[-1], True, name="dense")(x)).astype("f4"))


@register("km-bart")
class KmBart(WithRegions):
    Settings: ClassVar[type[Settings]] = KmBartSettings
    by_feature: ClassVar[tuple[str, ...]] = ("feature_projection/kernel",)
    by_class: ClassVar[tuple[str, ...]] = ("slot_head/out/bias",)

    def setup(self) -> None:
        width = self.arch.width
        self.backbone, self.decoder = Encoder(self.arch, self.compute), Encoder(self.arch.decoder(), self.compute)
        self.feature_projection, self.box_projection = Dense(width, bias=True), Dense(width, bias=False)
        self.markers, self.slot_head = nn.Embed(ZERO, width, embedding_init=INIT), SlotHead(self.settings.classes)

    @property
    def bulk(self) -> Architecture:
        return dataclasses.replace(self.arch, layers=self.arch.layers * 5 // 2)

    @nn.nowrap
    def flops(self, row_tokens: int) -> float:
        arch = self.arch
        cross = arch.layers * arch.width * (24 * arch.width + 12 * row_tokens)
        return 2 * arch.flops(row_tokens) + cross + 6 * arch.width * (self.settings.features + arch.vocab_size)

    @nn.nowrap
    def streams(self, corpus: Images, seq_len: int, batch_size: int, *, train: bool) -> dict[str, Stream]:
        if self.arch.embedding_width:
            raise UserError("KM-BART predicts through its word table, so it takes no model.embedding_width.")
        part, vocabulary = corpus.part(train=train), self.vocabulary
        needs = dict.fromkeys(("captions", "distributions", "classes"), "km-bart {}. The uniter preset can do without.")
        captions = min(seq_len - 2, int(np.diff(part["texts"]).max()))
        layout = self.layout(part, captions + 4, needs, {"slots": np.int8(TEXT)}, {})
        if self.arch.positions == "learned" and captions + 4 + self.settings.regions > self.arch.max_positions:
            raise UserError(f"The model has {self.arch.max_positions} positions. Lower seq_len or objective.regions.")

        def example(text: int, seed: int) -> Example:
            regions = regions_of(part, part["examples"][text], self.settings.regions, layout.token_fields)
            ids, count = [vocabulary.cls, *part.tokens(text)[:captions].tolist(), vocabulary.sep], len(regions["boxes"])

            def read() -> Fields:
                fields = {name: np.pad(x, [(1, 1 + len(ids))] + [(0, 0)] * (x.ndim - 1)) for name, x in regions.items()}
                slots = np.repeat([OPEN, FEAT, CLOSE, TEXT], [1, count, 1, len(ids)])
                return fields | {"slots": slots, "ids": np.array([vocabulary.pad] * (count + 2) + ids)}

            return Example(count + 2 + len(ids), read, {"seeds": seed})

        def draw(picks: Picks) -> list[Example]:
            return list(map(example, picks.example.tolist(), picks.seeds.tolist()))

        return {"examples": self.packed(corpus.tokenizer, draw, layout, len(part["examples"]), batch_size, train=train)}

    def _words(self, ids: Array, slots: Array) -> Vectors:
        marks = self.markers((slots.astype(jnp.int32) - OPEN).clip(0))
        return jnp.where(slots[..., None] == TEXT, self.backbone.embeddings.words(ids), marks)

    def __call__(self, batch: Batch, *, train: bool, progress: Array) -> Terms:
        fields = batch["examples"]
        ids, segments, slots = fields["ids"], fields["segments"], fields["slots"]
        examples = Examples.packed(fields["seeds"], segments)
        seeds = {name: examples.token_seeds(name) if train else None for name in ("dropout", "decoder")}
        masked = self.mask(fields, examples, train=train)
        regions = self.mask_regions(fields, fields["is_region"], examples, train)

        image = self.feature_projection(regions.features) + self.box_projection(fields["boxes"])
        words = jnp.where(fields["is_region"][..., None], image, self._words(masked.ids, slots))
        memory = Memory(self.backbone(ids, segments, seeds=seeds["dropout"], words=words), segments)
        words = self._words(ids, jnp.where(regions.chosen, ZERO, slots))
        x = self.decoder(ids, segments, seeds=seeds["decoder"], words=words, memory=memory)

        scored, logits = (slots == TEXT) & continues(segments), self.slot_head(pick(x, regions.picked))
        total = summed_token_loss(self.backbone, x, jnp.roll(ids, -1, axis=1), scored)
        return {
            "lm": Term(total, scored.sum(dtype=jnp.float32), self.settings.text_weight),
            "mrm": distribution_term(logits, fields, regions),
            "region_accuracy": accuracy_term(logits, fields, regions),
        }
