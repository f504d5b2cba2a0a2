"""An objective of your own: some neighbouring tokens change places, and the encoder says which.

python examples/word_order.py data.train=TEXT out=DIR
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import optax

import plm_jax
from plm_jax.config import parse_overrides
from plm_jax.data.batches import RowStream
from plm_jax.data.rows import Rows
from plm_jax.hashing import fold, uniform
from plm_jax.models.heads import DiscriminatorHead
from plm_jax.models.transformer import Encoder
from plm_jax.objective import Objective, Term, register
from plm_jax.settings import Settings, Share


class WordOrderSettings(Settings):
    swap_rate: Share = 0.15


@register("word-order")
class WordOrder(Objective):
    Settings = WordOrderSettings

    @nn.nowrap
    def streams(self, corpus, seq_len, batch_size, *, train):
        rows = Rows(corpus, seq_len, "full", train=train)
        return {
            "text": RowStream(batch_size=batch_size, mix=rows.mix, build=lambda p: rows.build(p) | {"seeds": p.seeds})
        }

    def setup(self):
        self.backbone, self.order_head = Encoder(self.arch, self.compute), DiscriminatorHead()

    def __call__(self, batch, *, train, progress):
        ids, segments, seeds = (batch["text"][name] for name in ("ids", "segments", "seeds"))
        places = jnp.arange(ids.shape[1])
        partners = ids[:, jnp.minimum(places ^ 1, places[-1])]
        ordinary = ~jnp.isin(jnp.stack([ids, partners]), jnp.array(self.vocabulary.special)).any(axis=0)
        swapped = ordinary & (ids != partners) & (uniform(fold(seeds[:, None], places // 2)) < self.settings.swap_rate)
        odds = self.order_head(self.backbone(jnp.where(swapped, partners, ids), segments))
        return {"order": Term.over(optax.sigmoid_binary_cross_entropy(odds, swapped), ordinary)}


if __name__ == "__main__":
    plm_jax.train(Path(__file__).with_suffix(".yaml"), **parse_overrides(sys.argv[1:]))
