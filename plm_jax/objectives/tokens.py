"""The masked-token piece, which every encoder objective builds on."""

from collections.abc import Mapping
from typing import Annotated, Self

import flax.linen as nn
import optax
import pydantic
from jaxtyping import Array, Float

from plm_jax.models.heads import TokenHead
from plm_jax.models.transformer import Encoder, Ids, Picked
from plm_jax.objective import Objective, Term, Terms
from plm_jax.objectives.masking import Examples, Masked, mask_tokens
from plm_jax.settings import Settings, Share


class MaskSettings(Settings):
    mask_rate: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.15
    mask_share: Share = 0.8
    random_share: Share = 0.1
    whole_word: bool = False

    @pydantic.model_validator(mode="after")
    def _shares(self) -> Self:
        if self.mask_share + self.random_share > 1 + 1e-9:
            raise ValueError("objective.mask_share and objective.random_share add up to more than 1")
        return self


class MaskedTokens(Objective):
    """An encoder with a token head. Its term is the cross-entropy of the chosen tokens."""

    def setup(self) -> None:
        self.backbone = Encoder(self.arch, self.compute)
        self.token_head = TokenHead(self.arch, self.compute)

    @nn.nowrap
    def parameters(self) -> int:
        arch = self.arch
        return arch.parameters + arch.width * (arch.width + 1 + 2 * arch.bias) + arch.vocab_size

    @nn.nowrap
    def flops(self, row_tokens: int) -> float:
        head = self.arch.width * (self.arch.width + self.arch.vocab_size)
        return super().flops(row_tokens) + 6 * self.settings.mask_rate * head

    def mask(self, fields: Mapping[str, Array], examples: Examples, *, train: bool) -> Masked:
        settings = self.settings_for(train=train)
        return mask_tokens(
            fields["ids"],
            examples,
            self.vocabulary,
            settings.mask_rate,
            word_starts=fields.get("word_starts"),
            mask_share=settings.mask_share,
            random_share=settings.random_share,
        )

    def token_terms(self, vectors: Float[Array, "B K D"], masked: Masked, *, train: bool) -> Terms:
        logits = self.token_head(vectors, self.backbone.embeddings.words.embedding)
        terms = {"mlm": Term.over(optax.softmax_cross_entropy_with_integer_labels(logits, masked.targets), masked.used)}
        if not train:
            terms["accuracy"] = Term.over(logits.argmax(axis=-1) == masked.targets, masked.used, weight=0)
        return terms

    def token_logits(self, ids: Ids, segments: Ids, picked: Picked, types: Ids | None = None) -> Float[Array, "B K V"]:
        vectors = self.backbone(ids, segments, types=types, picked=picked)
        return self.token_head(vectors, self.backbone.embeddings.words.embedding)
