"""The masked-token piece, which every encoder objective builds on."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

import flax.linen as nn
import numpy as np
import optax
import pydantic
from jaxtyping import Array, Float

from plm_jax.data.batches import Fields, Mix
from plm_jax.data.packing import Draw, Example, Layout, PackedStream
from plm_jax.data.segment import word_starts
from plm_jax.data.tokenizer import Tokenizer, Vocabulary
from plm_jax.errors import UserError
from plm_jax.models.architecture import Architecture, Network
from plm_jax.models.heads import TokenHead
from plm_jax.models.transformer import Encoder, Ids, Picked
from plm_jax.objective import Objective, Term, Terms
from plm_jax.objectives.masking import Examples, Masked, mask_tokens
from plm_jax.settings import Settings, Share


class MaskSettings(Settings):
    mask_rate: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.15  # the share of tokens to predict
    mask_share: Share = 0.8  # the share of those that is masked
    random_share: Share = 0.1  # the share that is replaced at random; the rest stay
    whole_word: bool = False  # chooses whole words

    @pydantic.model_validator(mode="after")
    def _shares(self) -> Self:
        if self.mask_share + self.random_share > 1 + 1e-9:
            raise ValueError("objective.mask_share and objective.random_share add up to more than 1")
        return self


def masked_terms(logits: Float[Array, "B K V"], masked: Masked, *, train: bool, name: str = "mlm") -> Terms:
    terms = {name: Term.over(optax.softmax_cross_entropy_with_integer_labels(logits, masked.targets), masked.used)}
    if not train:
        right = logits.argmax(axis=-1) == masked.targets
        terms["accuracy" if name == "mlm" else f"{name}_accuracy"] = Term.over(right, masked.used, weight=0)
    return terms


def token_head_weights(arch: Architecture) -> int:
    """In the matrices that a predicted token passes through."""
    return arch.table_width * (arch.width + arch.vocab_size)


class MaskedTokens(Objective):
    """An encoder with a token head. Its term is the cross-entropy of the chosen tokens."""

    network: ClassVar[Network | None] = "an encoder"

    @classmethod
    def check(cls, arch: Architecture, vocabulary: Vocabulary | None) -> None:
        super().check(arch, vocabulary)
        if vocabulary and vocabulary.mask == vocabulary.pad:
            raise UserError("The tokenizer is a decoder's. Masked-token models need [PAD], [CLS], [SEP] and [MASK].")

    def setup(self) -> None:
        self.backbone = Encoder(self.arch, self.compute)
        self.token_head = TokenHead(self.arch, self.compute)

    @nn.nowrap
    def parameters(self) -> int:
        arch = self.arch
        return arch.parameters + arch.table_width * (arch.width + 1 + 2 * arch.bias) + arch.vocab_size

    @nn.nowrap
    def flops(self, row_tokens: int) -> float:
        return super().flops(row_tokens) + 6 * self.settings.mask_rate * token_head_weights(self.arch)

    @nn.nowrap
    def packed(
        self, tokenizer: Tokenizer, draw: Draw, layout: Layout, count: int, batch_size: int, *, train: bool
    ) -> PackedStream:
        """`count` examples from one source, of which a row has room for twice the usual. They gain what masks need."""

        def with_words(example: Example) -> Example:
            def read() -> Fields:
                fields = example.read()
                return fields | {"word_starts": word_starts([tokenizer.surfaces[i] for i in fields["ids"].tolist()])}

            return dataclasses.replace(example, read=read)

        words = {"word_starts": np.True_} if self.settings_for(train=train).whole_word else {}
        tokens, facts = {**layout.token_fields, **words}, {**layout.fact_fields, "seeds": np.uint32}
        return PackedStream(
            batch_size=batch_size,
            mix=Mix([count], [1], count),
            usual_per_row=max(1, layout.per_row // 2),
            draw=(lambda picks: list(map(with_words, draw(picks)))) if words else draw,
            layout=dataclasses.replace(layout, token_fields=tokens, fact_fields=facts),
        )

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

    def token_terms(self, vectors: Float[Array, "B K D"], masked: Masked, *, train: bool, name: str = "mlm") -> Terms:
        scores = self.token_head(vectors, self.backbone.embeddings.words.embedding)
        if train:
            return {name: Term(scores.summed_loss(masked.targets, masked.used), masked.used.sum(dtype=np.float32))}
        return masked_terms(scores.logits(), masked, train=train, name=name)

    def token_logits(self, ids: Ids, segments: Ids, picked: Picked, types: Ids | None = None) -> Float[Array, "B K V"]:
        vectors = self.backbone(ids, segments, types=types, picked=picked)
        return self.token_head(vectors, self.backbone.embeddings.words.embedding).logits()
