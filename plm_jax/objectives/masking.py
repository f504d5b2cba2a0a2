"""Choosing and corrupting tokens, on the device, from each example's seed."""

import math

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from plm_jax.data.tokenizer import Vocabulary
from plm_jax.hashing import fold, uniform
from plm_jax.models.transformer import Ids, Picked, Seeds, pick, positions_within

_WORD_SLACK = 8  # slots for a last word that reaches past an example's share
Flags = Bool[Array, "B L"]


@flax.struct.dataclass
class Masked:
    ids: Ids  # what the network sees
    picked: Picked  # distinct positions, of which `used` says which are targets
    used: Bool[Array, "B K"]
    targets: Int[Array, "B K"]


@flax.struct.dataclass
class Examples:
    """Which example each token of a row belongs to, and that example's seed. A whole row may be one example."""

    numbers: Ids
    seeds: Seeds
    most: int = flax.struct.field(pytree_node=False, default=1)  # in one row
    longest: int = flax.struct.field(pytree_node=False, default=2**31)  # in tokens

    @classmethod
    def rows(cls, seeds: Array, length: int) -> "Examples":
        return cls(jnp.zeros((len(seeds), length), jnp.int32), jnp.broadcast_to(seeds[:, None], (len(seeds), length)))

    @classmethod
    def packed(cls, seeds: Array, segments: Ids) -> "Examples":
        return cls(segments, pick(seeds, jnp.maximum(segments - 1, 0)), seeds.shape[1])

    def token_seeds(self, purpose: str) -> Seeds:
        """They do not depend on where in a row, or in which row, the example lies."""
        return fold(self.seeds, purpose, positions_within(self.numbers))


def put(rows: Array, picked: Picked, used: Bool[Array, "B K"], values: Array | bool) -> Array:
    places = jnp.where(used, picked, rows.shape[1])
    return jnp.asarray(rows).at[jnp.arange(len(rows))[:, None], places].set(values, mode="drop")


def mask_tokens(
    ids: Ids,
    examples: Examples,
    vocabulary: Vocabulary,
    rate: float,
    *,
    word_starts: Flags | None = None,
    mask_share: float = 0.8,
    random_share: float = 0.1,
) -> Masked:
    """Chooses `rate` of each example's ordinary tokens, singly or as whole words, and masks, replaces or keeps each."""
    ordinary = ~jnp.isin(ids, np.array(vocabulary.special))
    picked, used = choose(ordinary, word_starts, examples, rate)
    targets = pick(ids, picked)

    seeds = pick(examples.token_seeds("fate"), picked)
    fate = uniform(seeds)
    ordinary_ids = np.setdiff1d(np.arange(vocabulary.size, dtype=np.int32), vocabulary.special)
    substitutes = jnp.asarray(ordinary_ids)[fold(seeds, "substitute") % len(ordinary_ids)]
    shown = jnp.select([fate < mask_share, fate < mask_share + random_share], [vocabulary.mask, substitutes], targets)
    return Masked(put(ids, picked, used, shown), picked, used, targets)


def choose(ordinary: Flags, word_starts: Flags | None, examples: Examples, rate: float) -> tuple[Picked, Array]:
    """Shuffles each example's words, and takes them from the front until its share is reached.

    The word that straddles the share is taken with the probability of its part inside, which keeps the expected
    count exact. With one token to a word, that is RoBERTa's stochastic rounding.
    """
    length = ordinary.shape[1]
    word, slack = jnp.broadcast_to(jnp.arange(length), ordinary.shape), 0
    if word_starts is not None:
        starts = word_starts | ~ordinary | ~jnp.roll(ordinary, 1, axis=1)
        word, slack = jax.lax.cummax(jnp.where(starts, word, 0), axis=1), _WORD_SLACK

    # The sort is stable and a word's tokens share a key, so they stay side by side. Special tokens go last.
    example = jnp.where(ordinary, examples.numbers, length)
    order = jnp.lexsort((pick(examples.token_seeds("order"), word), example), axis=1)
    (word_start, word_end), (start, end) = _runs(pick(word, order)), _runs(pick(example, order))
    share, rounding = rate * (end - start), uniform(fold(pick(examples.seeds, order), "rounding"))
    taken = word_start - start + rounding * (word_end - word_start) < share
    taken &= pick(ordinary, order) & (word_end - start <= jnp.ceil(share) + slack)

    tokens = min(length, examples.most * examples.longest) - 2  # two are special
    slots = min(length, math.ceil(rate * tokens) + examples.most * (1 + slack) - 1)
    front = jnp.argsort(~taken, axis=1)[:, :slots]
    return pick(order, front), pick(taken, front)


def _runs(values: Ids) -> tuple[Ids, Ids]:
    """Where the run of equal values around each place starts and ends."""
    index = jnp.arange(values.shape[1])
    return index - positions_within(values), index + 1 + positions_within(values[:, ::-1])[:, ::-1]
