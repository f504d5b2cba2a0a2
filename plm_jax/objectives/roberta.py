"""Masked language modelling as in RoBERTa (Liu et al. 2019, arXiv 1907.11692).

The loss is the cross-entropy of the chosen tokens, averaged over all of them in the global batch. Departures from the
reference: special tokens are never chosen, and the documents of a row do not attend to each other.
"""

from typing import Annotated, ClassVar, Literal, Self

import flax.linen as nn
import jax.numpy as jnp
import optax
import pydantic
from jaxtyping import Array, Float

from plm_jax.data.batches import Fields, Picks, Stream
from plm_jax.data.corpus import Corpus
from plm_jax.data.rows import Cut, Rows
from plm_jax.hashing import fold
from plm_jax.models.heads import TokenHead
from plm_jax.models.transformer import Encoder, Ids, Picked, Seeds
from plm_jax.objective import Batch, Objective, Term, Terms, register
from plm_jax.objectives.masking import mask_tokens
from plm_jax.settings import Settings, Share


class MaskedLMSettings(Settings):
    mask_rate: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.15
    mask_share: Share = 0.8
    random_share: Share = 0.1
    whole_word: bool = False
    masks: Literal["dynamic", "static"] = "dynamic"
    static_copies: pydantic.PositiveInt = 10
    rows: Cut = "full-sentences"

    @pydantic.model_validator(mode="after")
    def _shares(self) -> Self:
        if self.mask_share + self.random_share > 1 + 1e-9:
            raise ValueError("objective.mask_share and objective.random_share add up to more than 1")
        return self


# Held-out text is cut and masked in one way whatever the recipe, so that the losses of two runs can be compared.
_HELD_OUT = MaskedLMSettings()


@register("mlm")
class MaskedLM(Objective):
    settings: MaskedLMSettings
    Settings: ClassVar[type[Settings]] = MaskedLMSettings

    def setup(self) -> None:
        self.backbone = Encoder(self.arch, self.compute)
        self.token_head = TokenHead(self.arch, self.compute)

    @nn.nowrap
    def streams(self, corpus: Corpus, seq_len: int, batch_size: int, *, train: bool) -> dict[str, Stream]:
        settings = self.settings if train else _HELD_OUT
        rows = Rows(corpus, seq_len, settings.rows, train=train, words=settings.whole_word)

        def build(picks: Picks) -> Fields:
            copy = picks.epoch % settings.static_copies if settings.masks == "static" else picks.epoch
            return rows.build(picks) | {"seeds": picks.seeds, "mask_seeds": fold(picks.identity, "masks", copy)}

        return {"text": Stream(build, batch_size, rows.sizes, rows.weights)}

    def __call__(self, batch: Batch, *, train: bool, progress: Array) -> Terms:
        text, settings = batch["text"], self.settings if train else _HELD_OUT
        masked = mask_tokens(
            text["ids"],
            text["mask_seeds"],
            self.vocabulary,
            settings.mask_rate,
            word_starts=text.get("word_starts"),
            mask_share=settings.mask_share,
            random_share=settings.random_share,
        )
        seeds = fold(text["seeds"][:, None], jnp.arange(masked.ids.shape[1])) if train else None
        logits = self.token_logits(masked.ids, text["segments"], masked.picked, seeds)
        terms = {"mlm": Term.over(optax.softmax_cross_entropy_with_integer_labels(logits, masked.targets), masked.used)}
        if not train:
            terms["accuracy"] = Term.over(logits.argmax(axis=-1) == masked.targets, masked.used, weight=0)
        return terms

    def token_logits(
        self, ids: Ids, segments: Ids, picked: Picked, seeds: Seeds | None = None
    ) -> Float[Array, "B K V"]:
        vectors = self.backbone(ids, segments, seeds=seeds, picked=picked)
        return self.token_head(vectors, self.backbone.embeddings.words.embedding)
