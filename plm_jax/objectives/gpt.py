"""GPT (Radford et al. 2018): the cross-entropy of each token, given those before it in its document and its row.

Rows hold plain text without frames. In training, a document's last token predicts the end token. Held-out text does
not count that, so its perplexity is the one that transformers gives for the same windows.
"""

from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from plm_jax.data.batches import RowStream, Stream
from plm_jax.data.corpus import Corpus
from plm_jax.data.rows import Rows
from plm_jax.errors import UserError
from plm_jax.models.architecture import Network
from plm_jax.models.softmax import logits_of, summed_cross_entropy
from plm_jax.models.transformer import Encoder, Ids, Picked, Vectors, continues
from plm_jax.objective import Batch, Objective, Term, Terms, perplexity, register
from plm_jax.objectives.masking import Examples
from plm_jax.settings import Config


def summed_token_loss(backbone: Encoder, vectors: Vectors, targets: Ids, weights: Float[Array, "B L"]) -> Array:
    """The output layer is the word table, with no bias."""
    x, table = vectors.reshape(-1, vectors.shape[-1]), backbone.embeddings.words.embedding
    return summed_cross_entropy(x, table, None, targets.ravel(), weights.ravel().astype(jnp.float32))


@register("gpt")
class Gpt(Objective):
    network: ClassVar[Network | None] = "a decoder"

    @classmethod
    def from_scratch(cls, config: Config) -> dict[str, Any]:
        if config.model.embedding_width:
            raise UserError("GPT predicts through its word table, so it takes no model.embedding_width.")
        changes: dict[str, dict[str, Any]] = {"classic": {"model.style": "gpt"}, "modern": {"model.causal": True}}
        return changes.get(config.model.style, {})

    @nn.nowrap
    def streams(self, corpus: Corpus, seq_len: int, batch_size: int, *, train: bool) -> dict[str, Stream]:
        rows = Rows(corpus, seq_len, "full", train=train, framed=False)
        return {
            "text": RowStream(batch_size=batch_size, mix=rows.mix, build=lambda p: rows.build(p) | {"seeds": p.seeds})
        }

    @nn.nowrap
    def flops(self, row_tokens: int) -> float:
        return super().flops(row_tokens) + 6 * self.arch.width * self.arch.vocab_size

    @nn.nowrap
    def derived(self, figures: dict[str, float]) -> dict[str, float]:
        return perplexity(figures)

    def setup(self) -> None:
        self.backbone = Encoder(self.arch, self.compute)

    def __call__(self, batch: Batch, *, train: bool, progress: Array) -> Terms:
        text = batch["text"]
        ids, segments = text["ids"], text["segments"]
        targets, scored = jnp.roll(ids, -1, axis=1), continues(segments)
        if train and self.vocabulary.end is not None:
            targets, scored = jnp.where(scored, targets, self.vocabulary.end), continues(segments.clip(max=1))
        seeds = Examples.rows(text["seeds"], ids.shape[1]).token_seeds("dropout") if train else None
        total = summed_token_loss(self.backbone, self.backbone(ids, segments, seeds=seeds), targets, scored)
        return {"lm": Term(total, scored.sum(dtype=jnp.float32))}

    def next_logits(self, ids: Ids, positions: Ids, picked: Picked) -> Float[Array, "K V"]:
        """For one text. With a `cache` collection, the tokens before `positions` are those that it holds."""
        vectors = self.backbone(ids, jnp.ones_like(ids), positions=positions, picked=picked)
        return logits_of(vectors[0], self.backbone.embeddings.words.embedding, None)
