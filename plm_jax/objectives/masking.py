"""Choosing and corrupting tokens, on the device, from each row's seed."""

import math

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from plm_jax.data.tokenizer import Vocabulary
from plm_jax.hashing import fold, uniform
from plm_jax.models.transformer import Ids, Picked, pick

_WORD_SLACK = 8  # slots for a last word that reaches past the row's share


@flax.struct.dataclass
class Masked:
    ids: Ids  # what the network sees
    picked: Picked  # distinct positions, of which `used` says which are targets
    used: Bool[Array, "B K"]
    targets: Int[Array, "B K"]


def mask_tokens(
    ids: Ids,
    seeds: UInt32[Array, "B"],
    vocabulary: Vocabulary,
    rate: float,
    *,
    word_starts: Bool[Array, "B L"] | None = None,
    mask_share: float = 0.8,
    random_share: float = 0.1,
) -> Masked:
    """Chooses `rate` of each row's ordinary tokens, singly or as whole words, and masks, replaces or keeps each."""
    ordinary = ~jnp.isin(ids, np.array(vocabulary.special))
    picked, used = _choose(ordinary, word_starts, seeds, rate)
    targets = pick(ids, picked)

    slot_seeds = fold(seeds[:, None], picked)
    fate = uniform(fold(slot_seeds, "fate"))
    ordinary_ids = np.setdiff1d(np.arange(vocabulary.size, dtype=np.int32), vocabulary.special)
    substitutes = jnp.asarray(ordinary_ids)[fold(slot_seeds, "substitute") % len(ordinary_ids)]
    shown = jnp.select(
        [~used, fate < mask_share, fate < mask_share + random_share], [targets, vocabulary.mask, substitutes], targets
    )
    corrupted = jax.vmap(lambda row, where, new: row.at[where].set(new))(ids, picked, shown)
    return Masked(corrupted, picked, used, targets)


def _choose(
    ordinary: Bool[Array, "B L"], word_starts: Bool[Array, "B L"] | None, seeds: UInt32[Array, "B"], rate: float
) -> tuple[Picked, Bool[Array, "B K"]]:
    """Shuffles the words and takes them from the front until the row's share is reached.

    The word that straddles the share is taken with the probability of its part inside, which keeps the expected
    count exact. With one token to a word, that is RoBERTa's stochastic rounding.
    """
    length = ordinary.shape[1]
    index = jnp.arange(length)
    slots = math.ceil(rate * (length - 2))  # a row holds at least two special tokens
    if word_starts is None:
        word = jnp.broadcast_to(index, ordinary.shape)
    else:
        starts = word_starts | ~ordinary | ~jnp.roll(ordinary, 1, axis=1)
        word = jax.lax.cummax(jnp.where(starts, index, 0), axis=1)
        slots = min(length, slots + _WORD_SLACK)

    # The sort is stable and a word's tokens share a key, so they stay side by side.
    order = jnp.argsort(jnp.where(ordinary, fold(fold(seeds, "order")[:, None], word) >> 1, np.uint32(2**31)), axis=1)
    word = pick(word, order)
    first = jax.lax.cummax(jnp.where(word != jnp.roll(word, 1, axis=1), index, 0), axis=1)
    end = jax.lax.cummin(jnp.where(word != jnp.roll(word, -1, axis=1), index + 1, length), axis=1, reverse=True)
    share = rate * ordinary.sum(axis=1, keepdims=True)
    taken = (first + uniform(fold(seeds, "rounding"))[:, None] * (end - first) < share) & (end <= slots)
    return order[:, :slots], taken[:, :slots]
