"""BERT (Devlin et al. 2019, arXiv 1810.04805): masked tokens plus next-sentence prediction, the two losses summed.

An example is `[CLS] A [SEP] B [SEP]`. Half of the time B follows A (label 0), and otherwise it comes from another
document (label 1). docs/methods.md lists the departures from the reference.
"""

from collections.abc import Mapping
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from plm_jax.data.batches import Stream
from plm_jax.data.corpus import Corpus
from plm_jax.data.pairs import Pairs
from plm_jax.models.layers import Dense
from plm_jax.objective import Batch, Term, Terms, register
from plm_jax.objectives.masking import Examples
from plm_jax.objectives.tokens import MaskedTokens, MaskSettings
from plm_jax.settings import Settings, Share


class BertSettings(MaskSettings):
    short_share: Share = 0.1  # of pairs that aim at a random length, as fine-tuning inputs are often short


def relation_terms(name: str, logits: Float[Array, "B K relations"], pairs: Mapping[str, Array]) -> Terms:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), pairs["labels"])
    return {
        name: Term.over(losses, pairs["present"]),
        f"{name}_accuracy": Term.over(logits.argmax(axis=-1) == pairs["labels"], pairs["present"], weight=0),
    }


@register("bert")
class Bert(MaskedTokens):
    Settings: ClassVar[type[Settings]] = BertSettings

    def setup(self) -> None:
        super().setup()
        self.pooler = Dense(self.arch.width, bias=True)
        self.next_sentence_head = Dense(2, bias=True)

    @nn.nowrap
    def parameters(self) -> int:
        return super().parameters() + (self.arch.width + 1) * (self.arch.width + 2)

    @nn.nowrap
    def streams(self, corpus: Corpus, seq_len: int, batch_size: int, *, train: bool) -> dict[str, Stream]:
        settings = self.settings_for(train=train)
        pairs = Pairs(corpus, seq_len, train=train, words=settings.whole_word, short_share=settings.short_share)
        return {"pairs": pairs.stream(batch_size)}

    def __call__(self, batch: Batch, *, train: bool, progress: Array) -> Terms:
        pairs = batch["pairs"]
        examples = Examples.packed(pairs["seeds"], pairs["segments"])
        masked = self.mask(pairs, examples, train=train)
        vectors = self.backbone(
            masked.ids,
            pairs["segments"],
            types=pairs["types"],
            seeds=examples.token_seeds("dropout") if train else None,
            picked=jnp.concatenate([pairs["starts"], masked.picked], axis=1),
        )
        firsts, chosen = jnp.split(vectors, [examples.most], axis=1)

        logits = self.next_sentence_head(jnp.tanh(self.pooler(firsts)))
        return self.token_terms(chosen, masked, train=train) | relation_terms("nsp", logits, pairs)
