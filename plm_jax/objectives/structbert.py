"""StructBERT (Wang et al. 2020, arXiv 1908.04577): masked tokens, shuffled trigrams, and the order of two texts.

The three losses are each a mean over their own targets, and are summed. The authors released no code for them;
docs/methods.md says how we read the paper where it is silent.
"""

import dataclasses
import itertools
import math
from typing import Annotated, ClassVar, Literal, Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array

from plm_jax.data.batches import Stream
from plm_jax.data.corpus import Corpus
from plm_jax.data.pairs import FOREIGN, NEXT, PREVIOUS, Pairs
from plm_jax.data.tokenizer import Vocabulary
from plm_jax.hashing import fold
from plm_jax.models.heads import segment_means
from plm_jax.models.layers import Dense
from plm_jax.models.transformer import pick, positions_within
from plm_jax.objective import Batch, Terms, register
from plm_jax.objectives.bert import BertSettings, relation_terms
from plm_jax.objectives.masking import Examples, Masked, choose, put
from plm_jax.objectives.tokens import MaskedTokens, token_head_weights
from plm_jax.settings import Settings, Share

_ORDERS = np.array(list(itertools.permutations(range(3)))[1:])  # all but the unchanged one


class StructBertSettings(BertSettings):
    mask_rate: Share = 0.15  # the share of tokens to predict
    shuffle_rate: Annotated[float, pydantic.Field(ge=0, le=1 / 3)] = 0.05  # of the trigrams that masking left alone
    # next, previous or random; next or random; or none
    sentence_task: Literal["three-way", "next", "off"] = "three-way"

    @pydantic.model_validator(mode="after")
    def _something(self) -> Self:
        if not (self.mask_rate or self.shuffle_rate or self.sentence_task != "off"):
            raise ValueError("all three of StructBERT's parts are off")
        return self


def shuffle_trigrams(masked: Masked, examples: Examples, vocabulary: Vocabulary, rate: float) -> Masked:
    """Only ids move. Candidates start at every third place, so that none overlap, and each is thrice as likely."""
    ids, length = masked.ids, masked.ids.shape[1]
    free = put(~jnp.isin(ids, np.array(vocabulary.special)), masked.picked, masked.used, False)
    own = dataclasses.replace(examples, seeds=fold(examples.seeds, "trigrams"))
    starts = free & jnp.roll(free, -1, axis=1) & jnp.roll(free, -2, axis=1)  # a row begins with a special token
    starts &= positions_within(own.numbers) % 3 == own.seeds % 3
    firsts, used = (array[:, : math.ceil(rate * length) + own.most] for array in choose(starts, None, own, 3 * rate))

    orders = jnp.asarray(_ORDERS)[pick(own.token_seeds("permutation"), firsts) % len(_ORDERS)]
    places, sources = (
        (firsts[..., None] + each).reshape(len(ids), -1).clip(max=length - 1) for each in (np.arange(3), orders)
    )
    used = used.repeat(3, axis=1)
    return Masked(put(ids, places, used, pick(ids, sources)), places, used, pick(ids, places))


@register("structbert")
class StructBert(MaskedTokens):
    Settings: ClassVar[type[Settings]] = StructBertSettings
    held_out_keeps: ClassVar[tuple[str, ...]] = ("shuffle_rate", "sentence_task")
    muon_scale: ClassVar[float | None] = 3  # at the usual 12 the result fine-tunes no better than random weights

    @property
    def relations(self) -> tuple[int, ...]:
        """By label: the paper's order for three, and BERT's for two."""
        return {"three-way": (FOREIGN, NEXT, PREVIOUS), "next": (NEXT, FOREIGN), "off": (NEXT,)}[
            self.settings.sentence_task
        ]

    def setup(self) -> None:
        super().setup()
        self.pooler = Dense(self.arch.width, bias=True)
        self.next_sentence_head, self.sentence_order_head = Dense(2, bias=True), Dense(3, bias=True)

    @nn.nowrap
    def parameters(self) -> int:
        relations = len(self.relations)
        return super().parameters() + (self.arch.width + 1) * (self.arch.width + relations) * (relations > 1)

    @nn.nowrap
    def flops(self, row_tokens: int) -> float:
        shuffled = 3 * self.settings.shuffle_rate * (1 - self.settings.mask_rate) ** 3
        return super().flops(row_tokens) + 6 * shuffled * token_head_weights(self.arch)

    @nn.nowrap
    def streams(self, corpus: Corpus, seq_len: int, batch_size: int, *, train: bool) -> dict[str, Stream]:
        settings = self.settings_for(train=train)
        own = {"words": settings.whole_word, "short_share": settings.short_share, "relations": self.relations}
        return {"pairs": Pairs(corpus, seq_len, train=train, **own).stream(batch_size)}

    def __call__(self, batch: Batch, *, train: bool, progress: Array) -> Terms:
        pairs = batch["pairs"]
        examples = Examples.packed(pairs["seeds"], pairs["segments"])
        masked = self.mask(pairs, examples, train=train)
        parts = {"mlm": masked}
        if self.settings.shuffle_rate:
            parts["shuffled"] = shuffle_trigrams(masked, examples, self.vocabulary, self.settings.shuffle_rate)
        picked = jnp.concatenate([pairs["starts"], *(part.picked for part in parts.values())], axis=1)
        compares = len(self.relations) > 1 and self.arch.token_types < 2
        whole = self.backbone(
            parts.get("shuffled", masked).ids,
            pairs["segments"],
            types=pairs["types"],
            seeds=examples.token_seeds("dropout") if train else None,
            picked=None if compares else picked,
        )
        vectors = pick(whole, picked) if compares else whole
        firsts, *chosen = jnp.split(vectors, [examples.most, examples.most + masked.picked.shape[1]], axis=1)

        terms: Terms = {}
        for (name, part), own in zip(parts.items(), chosen, strict=False):
            terms |= self.token_terms(own, part, train=train, name=name)
        if compares:  # without token types, the first token long fails to tell the two texts apart
            a, b = (segment_means(whole, pairs["segments"] * (pairs["types"] == t), examples.most) for t in (0, 1))
            firsts += nn.standardize(a) * nn.standardize(b)
        if len(self.relations) > 1:
            head = self.sentence_order_head if len(self.relations) == 3 else self.next_sentence_head
            terms |= relation_terms("sentence", head(jnp.tanh(self.pooler(firsts))), pairs)
        return terms
