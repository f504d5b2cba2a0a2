"""ELMo (Peters et al. 2018, arXiv 1802.05365): one LSTM stack predicts the next word, and another the word before.

The loss is the mean of their cross-entropies, through one softmax. Training samples it if the vocabulary is large;
held-out text gets all of it. docs/methods.md lists the departures.
"""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array

from plm_jax.data.batches import RowStream, Stream
from plm_jax.data.corpus import Corpus
from plm_jax.data.word_rows import WordRows
from plm_jax.data.word_tokenizer import BYTES
from plm_jax.hashing import fold, uniform
from plm_jax.models.architecture import Network
from plm_jax.models.bilm import BiLm
from plm_jax.models.layers import dropout
from plm_jax.models.softmax import summed_cross_entropy
from plm_jax.models.transformer import Ids, Vectors, continues
from plm_jax.objective import Batch, Objective, Term, Terms, perplexity, register
from plm_jax.objectives.masking import Examples
from plm_jax.settings import Config, Settings


class ElmoSettings(Settings):
    samples: pydantic.PositiveInt = 8192  # words that stand in for the vocabulary in training


class Softmax(nn.Module):
    words: int

    @nn.compact
    def __call__(self, vectors: Vectors, targets: Ids, scored: Array, dice: Array | None) -> Array:
        x = vectors.reshape(-1, width := vectors.shape[-1])
        table = self.param("embedding", nn.initializers.normal(width**-0.5), (self.words, width))
        bias, weights = self.param("bias", nn.initializers.zeros, (self.words,)), scored.ravel().astype(jnp.float32)
        return summed_cross_entropy(x, table, bias, targets.ravel(), weights, dice)


@register("elmo")
class Elmo(Objective):
    Settings: ClassVar[type[Settings]] = ElmoSettings
    network: ClassVar[Network | None] = "a biLM"

    @classmethod
    def from_scratch(cls, config: Config) -> dict[str, Any]:
        return {"model.style": "elmo", "model.window": None, "tokenizer.words": True}

    @property
    def words(self) -> int:
        return self.arch.vocab_size - BYTES

    @nn.nowrap
    def streams(self, corpus: Corpus, seq_len: int, batch_size: int, *, train: bool) -> dict[str, Stream]:
        rows = WordRows(corpus, seq_len, train=train)
        return {"text": RowStream(batch_size=batch_size, mix=rows.mix, build=rows.build)}

    @nn.nowrap
    def parameters(self) -> int:
        return super().parameters() + self.words * (self.arch.width // 2 + 1)

    @nn.nowrap
    def flops(self, row_tokens: int) -> float:
        return super().flops(row_tokens) + 6 * self.arch.width * min(self.words, self.settings.samples)

    @nn.nowrap
    def derived(self, figures: dict[str, float]) -> dict[str, float]:
        return perplexity(figures)

    def setup(self) -> None:
        self.backbone, self.softmax = BiLm(self.arch, self.compute), Softmax(self.words)

    def __call__(self, batch: Batch, *, train: bool, progress: Array) -> Terms:
        text, samples = batch["text"], self.settings.samples
        ids, segments = text["ids"], text["segments"]
        seeds = Examples.rows(text["seeds"], ids.shape[1]).token_seeds("dropout") if train else None
        top = dropout(self.backbone(text["spellings"], segments, seeds=seeds)[-1], self.arch.dropout, seeds, "top")

        dice = None
        if train and self.words > samples:  # one set for the whole step, however it is split, and evenly spread
            step = jax.lax.bitcast_convert_type(jnp.float32(progress), jnp.uint32)
            dice = (jnp.arange(samples) + uniform(fold(step[None], jnp.arange(samples)))) / samples

        terms, ahead = {}, continues(segments)
        directions = ("forward", -1, ahead), ("backward", 1, jnp.roll(ahead, 1, axis=1))
        for (name, shift, scored), vectors in zip(directions, jnp.split(top, 2, axis=-1), strict=True):
            total = self.softmax(vectors, jnp.roll(ids, shift, axis=1), scored, dice)
            terms[name] = Term(total, scored.sum(dtype=jnp.float32), 0.5)
        return terms
