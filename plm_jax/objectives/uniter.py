"""UNITER (Chen et al. 2020, arXiv 1909.11740): one encoder reads `[CLS] caption [SEP]` and then an image's regions.

Each example is drawn for one thing: masked tokens, masked regions (MRFR, MRC and MRC-kl), or telling whether the image
was swapped. A term's weight is its share of the ratio. docs/regions.md lists the departures.
"""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pydantic
from jaxtyping import Array, Float

from plm_jax.data.batches import Fields, Picks, Stream
from plm_jax.data.images import Images, regions_of
from plm_jax.data.packing import Example
from plm_jax.errors import UserError
from plm_jax.hashing import fold, uniform
from plm_jax.models.architecture import Architecture
from plm_jax.models.heads import Transform
from plm_jax.models.layers import INIT, Dense, dropout
from plm_jax.models.transformer import Compute, Vectors, norm, pick, positions_within
from plm_jax.objective import Batch, Term, Terms, register
from plm_jax.objectives.bert import relation_terms
from plm_jax.objectives.masking import Examples
from plm_jax.objectives.regions import MaskedRegions, RegionSettings, WithRegions, accuracy_term, distribution_term
from plm_jax.settings import Settings

WORDS, REGIONS, MATCH = range(3)
# What each term is drawn for, and needs of the files.
_TERMS = {
    "mlm": (WORDS, ["captions"]),
    "mrfr": (REGIONS, []),
    "mrc": (REGIONS, ["classes"]),
    "mrc_kl": (REGIONS, ["distributions", "classes"]),
    "itm": (MATCH, ["captions"]),
}


class UniterSettings(RegionSettings):
    mlm: pydantic.NonNegativeFloat = 4  # its part in the ratio of the terms: masked tokens
    mrfr: pydantic.NonNegativeFloat = 2  # masked regions' features
    mrc: pydantic.NonNegativeFloat = 0  # masked regions' classes
    mrc_kl: pydantic.NonNegativeFloat = 2  # masked regions' distributions of classes
    itm: pydantic.NonNegativeFloat = 3  # whether image and text match

    @pydantic.model_validator(mode="after")
    def _any(self) -> Self:
        if not any(getattr(self, name) for name in _TERMS):
            raise ValueError(f"one of objective.{', objective.'.join(_TERMS)} must be above 0")
        return self

    @property
    def shares(self) -> dict[str, float]:
        ratio = {name: getattr(self, name) for name in _TERMS if getattr(self, name)}
        return {name: part / sum(ratio.values()) for name, part in ratio.items()}


class RegionEmbeddings(nn.Module):
    arch: Architecture
    compute: Compute
    features: int

    def setup(self) -> None:
        width, zeros = self.arch.table_width, nn.initializers.zeros
        self.kernel, self.bias = self.param("kernel", INIT, (self.features, width)), self.param("bias", zeros, (width,))
        self.hidden, self.kind = self.param("hidden", zeros, (self.features,)), self.param("kind", zeros, (width,))
        self.box = Dense(width, bias=True)
        self.norms = [norm(self.arch, self.compute, name) for name in ("feature_norm", "box_norm", "norm")]

    def __call__(self, masked: MaskedRegions, boxes: Float[Array, "B L 7"]) -> Vectors:
        features = jnp.where(masked.zeroed[..., None], self.hidden, masked.features).astype(self.compute.dtype)
        x = self.norms[0](features @ self.kernel.astype(features.dtype) + self.bias) + self.norms[1](self.box(boxes))
        return self.norms[2](x + self.kind)


class RegionHead(nn.Module):
    """Dense, GELU and norm; then a layer of its own, or the `transposed` one that projects the features."""

    arch: Architecture
    compute: Compute
    outputs: int

    @nn.compact
    def __call__(self, x: Float[Array, "B K D"], transposed: Array | None = None) -> Float[Array, "B K outputs"]:
        x = Transform(dataclasses.replace(self.arch, width=self.arch.table_width), self.compute, name="transform")(x)
        kernel = self.param("kernel", INIT, (x.shape[-1], self.outputs)) if transposed is None else transposed.T
        return (x @ kernel.astype(x.dtype)).astype(jnp.float32) + self.param(
            "bias", nn.initializers.zeros, self.outputs
        )


@register("uniter")
class Uniter(WithRegions):
    Settings: ClassVar[type[Settings]] = UniterSettings
    by_feature: ClassVar[tuple[str, ...]] = "region_embeddings/kernel", "feature_head/bias"
    by_class: ClassVar[tuple[str, ...]] = ("class_head/bias",)

    def setup(self) -> None:
        super().setup()
        self.region_embeddings = RegionEmbeddings(self.arch, self.compute, self.settings.features)
        self.feature_head = RegionHead(self.arch, self.compute, self.settings.features)
        self.class_head = RegionHead(self.arch, self.compute, self.settings.classes)
        self.pooler, self.match_head = Dense(self.arch.width, bias=True), Dense(2, bias=True)

    @nn.nowrap
    def streams(self, corpus: Images, seq_len: int, batch_size: int, *, train: bool) -> dict[str, Stream]:
        part, shares, most = corpus.part(train=train), self.settings.shares, self.settings.regions
        needs: dict[str, list[str]] = {}
        for name in shares:
            for need in _TERMS[name][1]:
                needs.setdefault(need, []).append(f"objective.{name}")
        reasons = {need: f"{own[0]} {{}}. Set {'=0 '.join(own)}=0." for need, own in needs.items()}
        captions = min(seq_len - 2, int(np.diff(part["texts"]).max()))
        layout = self.layout(part, captions + 2, reasons, {}, {"purposes": np.int8, "labels": np.int32})
        images, purposes = len(part["images"]), np.array([_TERMS[name][0] for name in shares])
        if "itm" in shares and train and images < 2:
            raise UserError("objective.itm swaps an image for another, and there is only one. Set objective.itm=0.")
        distinct = np.unique(purposes)  # a held-out example is seen once for each

        def example(text: int, purpose: int, seed: np.ndarray) -> Example:
            image, (coin, other) = int(part["examples"][text]), fold(seed, "swap", np.arange(2)).tolist()
            swapped = purpose == MATCH and images > 1 and coin % 2 == 1
            image = (image + 1 + other % (images - 1)) % images if swapped else image
            ids = [self.vocabulary.cls, *part.tokens(text)[:captions].tolist(), self.vocabulary.sep]
            regions = regions_of(part, image, most, layout.token_fields)

            def read() -> Fields:
                fields = {
                    name: np.pad(own, [(len(ids), 0)] + [(0, 0)] * (own.ndim - 1)) for name, own in regions.items()
                }
                return fields | {"ids": np.array(ids + [self.vocabulary.pad] * len(regions["is_region"]))}

            facts = {"seeds": seed[0], "purposes": purpose, "labels": not swapped}
            return Example(len(ids) + len(regions["is_region"]), read, facts)

        def draw(picks: Picks) -> list[Example]:
            texts, drawn = np.divmod(picks.example, len(distinct))
            drawn = distinct[drawn]
            if train:
                edges = np.cumsum(list(shares.values()))[:-1]
                texts, drawn = picks.example, purposes[edges.searchsorted(uniform(fold(picks.seeds, "purpose")))]
            return list(map(example, texts.tolist(), drawn.tolist(), picks.seeds[:, None]))

        count = len(part["examples"]) * (1 if train else len(distinct))
        return {"examples": self.packed(corpus.tokenizer, draw, layout, count, batch_size, train=train)}

    def __call__(self, batch: Batch, *, train: bool, progress: Array) -> Terms:
        fields, shares = batch["examples"], self.settings.shares
        ids, segments, is_region = fields["ids"], fields["segments"], fields["is_region"]
        examples, purposes = (
            Examples.packed(fields["seeds"], segments),
            pick(fields["purposes"], (segments - 1).clip(0)),
        )
        masked = self.mask(
            {**fields, "ids": jnp.where(purposes == WORDS, ids, self.vocabulary.pad)}, examples, train=train
        )
        regions = self.mask_regions(fields, is_region & (purposes == REGIONS), examples, train)
        seeds = examples.token_seeds("dropout") if train else None

        # Regions have no order. Where positions are rotary, they all share the one after the caption.
        positions = (positions_within(segments) - positions_within(is_region) * is_region) * (segments > 0)
        text = self.backbone.embeddings(
            jnp.where(purposes == WORDS, masked.ids, ids), positions * ~is_region, None, seeds
        )
        image = dropout(self.region_embeddings(regions, fields["boxes"]), self.arch.dropout, seeds, "regions")
        picked = jnp.concatenate([fields["starts"], masked.picked, regions.picked], axis=1)
        x = self.backbone.on_vectors(jnp.where(is_region[..., None], image, text), segments, positions, seeds, picked)
        firsts, words, hidden = jnp.split(x, np.cumsum([examples.most, masked.picked.shape[1]]), axis=1)

        terms = self._region_terms(hidden, fields, regions)
        if "mlm" in shares:
            terms |= self.token_terms(words, masked, train=train)
        if "itm" in shares:
            pairs = {"labels": fields["labels"], "present": fields["present"] & (fields["purposes"] == MATCH)}
            terms |= relation_terms("itm", self.match_head(jnp.tanh(self.pooler(firsts))), pairs)
        return {name: dataclasses.replace(term, weight=shares.get(name, 0)) for name, term in terms.items()}

    def _region_terms(self, x: Float[Array, "B K D"], fields: Mapping[str, Array], masked: MaskedRegions) -> Terms:
        terms, shares = {}, self.settings.shares
        if "mrfr" in shares:
            errors = self.feature_head(x, self.region_embeddings.kernel) - pick(fields["features"], masked.picked)
            terms["mrfr"] = Term.over(jnp.square(errors).mean(axis=-1), masked.used)
        if "mrc" in shares or "mrc_kl" in shares:
            terms["region_accuracy"] = accuracy_term(logits := self.class_head(x), fields, masked)
        if "mrc" in shares:
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, pick(fields["classes"], masked.picked))
            terms["mrc"] = Term.over(losses, masked.used)
        if "mrc_kl" in shares:
            terms["mrc_kl"] = distribution_term(logits, fields, masked)
        return terms
