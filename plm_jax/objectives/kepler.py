"""KEPLER (Wang et al. 2021, arXiv 1911.06136): TransE on entities encoded from their descriptions, plus masked tokens.

A triple scores margin - |head + relation - tail|. The loss is the mean of -log sigmoid(score) on true triples and of
-log sigmoid(-score) on corrupted ones, plus the masked-token loss of an independent text. docs/graphs.md lists the
departures.
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Float

from plm_jax.data.batches import Stream
from plm_jax.data.graph import Graph
from plm_jax.data.material import Material
from plm_jax.data.triples import Groups, Recipe, Variant
from plm_jax.errors import UserError
from plm_jax.hashing import fold
from plm_jax.models.architecture import Architecture
from plm_jax.models.heads import segment_means
from plm_jax.models.transformer import pick
from plm_jax.objective import Batch, Term, Terms, register
from plm_jax.objectives.masking import Examples
from plm_jax.objectives.tokens import MaskedTokens, MaskSettings
from plm_jax.settings import Settings, Share
from plm_jax.transfer import Weights

TABLE = "relation_table/embedding"


class KeplerSettings(MaskSettings):
    variant: Variant = "table"  # where relations' vectors come from
    margin: pydantic.PositiveFloat = 4  # of the distance
    norm: Literal["l2", "l1"] = "l2"  # the distance
    negatives: Annotated[int, pydantic.Field(ge=1, le=256)] = 1  # heads, and as many tails, for each group
    group: Annotated[int, pydantic.Field(ge=1, le=256)] = 1  # triples whose entities are negatives for each other
    hardness: pydantic.NonNegativeFloat = 0  # negatives count by the softmax of this times their scores
    pooling: Literal["cls", "mean"] = "cls"  # a description's vector
    text_share: Share = 1  # of triples that bring a text for the masked-token loss
    candidates: Literal["auto", "all", "evaluated"] = "auto"  # the entities that are ranked
    relations: tuple[str, ...] | None = None  # their names; found if unset


def distance(x: Float[Array, "... D"], norm: str) -> Float[Array, "..."]:
    return jnp.abs(x).sum(axis=-1) if norm == "l1" else jnp.sqrt(jnp.square(x).sum(axis=-1) + 1e-12)


@register("kepler")
class Kepler(MaskedTokens):
    Settings: ClassVar[type[Settings]] = KeplerSettings
    reads: ClassVar[type[Material]] = Graph

    @classmethod
    def inherited(cls, earlier: Mapping[str, Any], companion: Architecture | None) -> dict[str, Any]:
        return {"relations": earlier["relations"]} if earlier else {}

    @classmethod
    def fitted(cls, settings: Any, corpus: Graph) -> Any:
        if corpus.general and not settings.text_share:
            raise UserError("With objective.text_share=0 no text is masked. Leave out data.general.")
        return settings.model_copy(update={"relations": tuple(corpus.relations)})

    @nn.nowrap
    def inherit(self, weights: Weights, earlier: Mapping[str, Any], name: str) -> Weights:
        """The table is kept if it has every relation, by name."""
        weights, rows = dict(weights), {name: row for row, name in enumerate(earlier.get("relations") or ())}
        if (table := weights.pop(TABLE, None)) is not None and rows.keys() >= {*self.settings.relations}:
            weights[TABLE] = table[[rows[relation] for relation in self.settings.relations]]
        return weights

    @property
    def bulk(self) -> Architecture:
        return dataclasses.replace(self.arch, heads=1)  # attention spans a lane, of which a row has a dozen

    @nn.nowrap
    def flops(self, row_tokens: int) -> float:
        """Without attention and the token head, which see only a part of a row."""
        return self.arch.flops(0)

    @nn.nowrap
    def recipe(self, *, train: bool) -> Recipe:
        """Held-out triples stand alone, with one negative for each end."""
        own = self.settings
        if train:
            return Recipe(own.variant, own.group, own.negatives, own.text_share)
        return Recipe(own.variant, 1, 1, float(own.text_share > 0))

    @nn.nowrap
    def streams(self, corpus: Graph, seq_len: int, batch_size: int, *, train: bool) -> dict[str, Stream]:
        groups = Groups(corpus, self.recipe(train=train), seq_len, train=train)
        count = len(corpus.keys_of(train=train))
        return {"triples": self.packed(corpus.tokenizer, groups.draw, groups.layout, count, batch_size, train=train)}

    def setup(self) -> None:
        super().setup()
        bound = (self.settings.margin + 2) / self.arch.width

        def within(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
            return jax.random.uniform(key, shape, dtype, -bound, bound)

        self.relation_table = nn.Embed(len(self.settings.relations), self.arch.width, embedding_init=within)

    def __call__(self, batch: Batch, *, train: bool, progress: Array) -> Terms:
        fields, recipe = batch["triples"], self.recipe(train=train)
        ids, segments, lane = fields["ids"], fields["segments"], fields["parts"].shape[-1]
        parts, groups = fields["parts"].reshape(ids.shape).astype(jnp.int32), fields["seeds"].shape[1]
        is_masked, opens = parts >= recipe.texts, _changes(segments) | _changes(parts)
        seeds = fold(pick(fields["seeds"], (segments - 1).clip(0)), parts)
        texts = Examples(jnp.cumsum(opens, axis=1), seeds, max(1, groups * recipe.masked_texts), lane)
        masked = self.mask({**fields, "ids": jnp.where(is_masked, ids, self.vocabulary.pad)}, texts, train=train)

        # A row of general text has several documents, and perhaps padding.
        opens |= (ids == self.vocabulary.cls) | _changes(ids == self.vocabulary.pad)
        x = self.backbone(
            jnp.where(is_masked, masked.ids, ids).reshape(-1, lane),
            ((1 + jnp.cumsum(opens, axis=1)) * (segments > 0)).reshape(-1, lane),
            seeds=texts.token_seeds("dropout").reshape(-1, lane) if train else None,
        ).reshape(*ids.shape, -1)

        pooled = (segments > 0) & ~is_masked & (self.settings.pooling == "mean" or ids == self.vocabulary.cls)
        vectors = segment_means(x, ((segments - 1) * recipe.texts + parts + 1) * pooled, groups * recipe.texts)
        terms = self.link_terms(vectors.astype(jnp.float32).reshape(len(x), groups, recipe.texts, -1), fields, train)
        if recipe.text_share:  # fewer texts weigh less, or their noise would drown the triples
            terms |= self.token_terms(pick(x, masked.picked), masked, train=train)
            terms["mlm"] = dataclasses.replace(terms["mlm"], weight=recipe.text_share)
        return terms

    def link_terms(self, vectors: Float[Array, "B K texts D"], fields: Mapping[str, Array], train: bool) -> Terms:
        own, recipe = self.settings, self.recipe(train=train)
        entities, added = jnp.split(vectors, [recipe.entities], axis=2)
        heads, tails = jnp.split(entities[:, :, : 2 * recipe.group], 2, axis=2)
        relations = added if own.variant == "described" else self.relation_table(fields["relations"])
        asking_heads, asking_tails = jnp.split(added, 2, axis=2) if own.variant == "conditioned" else (heads, tails)

        # For each triple, where its head and where its tail should lie.
        points = jnp.stack([asking_tails - relations, asking_heads + relations], axis=3)
        true = (own.margin - distance(points - jnp.stack([heads, tails], axis=3), own.norm)).mean(axis=3)
        false = own.margin - distance(points[..., None, :] - entities[:, :, None, None], own.norm)
        counted = fields["false"]
        weights = jax.nn.softmax(jax.lax.stop_gradient(own.hardness * train * false), axis=(3, 4), where=counted)
        return {
            "positive": Term.over(jax.nn.softplus(-true), fields["true"], weight=0.5),
            "negative": Term.over((weights * jax.nn.softplus(false)).sum((3, 4)), counted.any((3, 4)), weight=0.5),
            "link_accuracy": Term.over(true[..., None, None] > false, counted, weight=0),
        }


def _changes(values: Array) -> Array:
    return jnp.pad(values[:, 1:] != values[:, :-1], ((0, 0), (1, 0)))
