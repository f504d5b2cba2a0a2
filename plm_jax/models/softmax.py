"""Cross-entropy over a large vocabulary: exact but a few tokens at a time, or sampled."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

_MOST_TOKENS, _MOST_LOGITS = 1024, 2**26  # held at once by a CPU
_ACCELERATOR_FACTOR = 8  # an accelerator holds more, since each chunk adds to the whole table's gradient
_TILE = 128  # its fast products need sizes that this divides

Tokens = Float[Array, "T D"]
Table = Float[Array, "V D"]
Bias = Float[Array, " V"] | None
Targets = Int[Array, " T"]
Weights = Float[Array, " T"]


def logits_of(x: Tokens, table: Table, bias: Bias) -> Float[Array, "T V"]:
    logits = jnp.einsum("td,vd->tv", x, table.astype(x.dtype)).astype(jnp.float32)
    return logits if bias is None else logits + bias


def _accelerated() -> bool:
    return jax.default_backend() != "cpu"


def _in_chunks(vocabulary: int, *arrays: Array) -> list[Array]:
    """Padded with tokens of no weight."""
    tokens = len(arrays[0])
    most = max(1, min(_MOST_TOKENS, _MOST_LOGITS // vocabulary)) * (_ACCELERATOR_FACTOR if _accelerated() else 1)
    chunks = math.ceil(tokens / most)
    padded = (jnp.pad(array, [(0, -tokens % chunks)] + [(0, 0)] * (array.ndim - 1)) for array in arrays)
    return [array.reshape(chunks, -1, *array.shape[1:]) for array in padded]


def summed_cross_entropy(
    x: Tokens, table: Table, bias: Bias, targets: Targets, weights: Weights, dice: Float[Array, " S"] | None = None
) -> Float[Array, ""]:
    """The weighted sum of the losses. Neither it nor its gradient ever holds all logits.

    With `dice`, samples stand in for all ids but the target, each weighted by how rarely it is drawn (Jean et al.
    2015). They follow Zipf's law, so the ids must be in order of falling frequency.
    """
    true = (x.astype(jnp.float32) * table[targets]).sum(axis=1) + (0 if bias is None else bias[targets])
    ids = jnp.arange(len(table))
    if dice is not None:
        span = math.log(len(table) + 1)
        ids = jnp.expm1(dice * span).astype(jnp.int32).clip(0, len(table) - 1)
        log_counts = jnp.log(len(dice) * jnp.log1p(1 / (ids + 1)) / span)
        table, bias = table[ids], (0 if bias is None else bias[ids]) - log_counts
    if _accelerated() and (spare := -len(ids) % _TILE):  # copies of a real row cannot move the largest logit
        table, ids = jnp.pad(table, ((0, spare), (0, 0)), "edge"), jnp.pad(ids, (0, spare), constant_values=-1)
        bias = None if bias is None else jnp.pad(bias, (0, spare), "edge")
    return _against_others(x, table, bias, true, ids, targets, weights)


def _chunk_loss(x: Tokens, table: Table, bias: Bias, ids: Array, true: Array, targets: Targets) -> tuple[Array, ...]:
    """Each token's loss; and the other ids' probabilities as a matrix and a factor for each row, to save a pass."""
    logits = jnp.einsum("td,vd->tv", x, table)
    top = jnp.maximum(logits.max(axis=1) + (0 if bias is None else bias.max()), true)
    shifted = logits.astype(jnp.float32) - top[:, None] + (0 if bias is None else bias)
    others = jnp.where((ids == targets[:, None]) | (ids < 0), 0, jnp.exp(shifted)).astype(x.dtype)
    rest = others.sum(axis=1, dtype=jnp.float32)
    total = rest + jnp.exp(true - top)
    return jnp.log(total) + top - true, others, 1 / total, rest / total


@jax.custom_vjp
def _against_others(
    x: Tokens, table: Table, bias: Bias, true: Array, ids: Array, targets: Targets, weights: Weights
) -> Array:
    def chunk(own: list[Array]) -> Array:
        return (_chunk_loss(own[0], narrow, bias, ids, own[1], own[2])[0] * own[3]).sum()

    narrow = table.astype(x.dtype)
    return jax.lax.map(chunk, _in_chunks(len(table), x, true, targets, weights)).sum()


def _with_gradient(
    x: Tokens, table: Table, bias: Bias, true: Array, ids: Array, targets: Targets, weights: Weights
) -> tuple[Array, tuple]:
    """The result is one number, so a chunk's gradient can be taken while its logits are at hand, and scaled later."""
    narrow = table.astype(x.dtype)

    def chunk(sums: Any, own: list[Array]) -> tuple[Any, Any]:
        x, true, targets, weights = own
        losses, others, factors, missed = _chunk_loss(x, narrow, bias, ids, true, targets)
        factors = (factors * weights)[:, None]
        by_table = jnp.einsum("tv,td->vd", others, (x * factors).astype(x.dtype)).astype(table.dtype)
        by_bias = None if bias is None else jnp.einsum("tv,td->vd", others, factors.astype(x.dtype))[:, 0]
        by_x = (others @ narrow * factors).astype(x.dtype)
        return optax.tree.add(sums, (by_table, by_bias)), ((losses * weights).sum(), by_x, -missed * weights)

    zeros = optax.tree.zeros_like((table, bias))
    sums, by_chunk = jax.lax.scan(chunk, zeros, _in_chunks(len(table), x, true, targets, weights))
    by_x, by_true = (jax.lax.collapse(each, 0, 2)[: len(x)] for each in by_chunk[1:])
    return by_chunk[0].sum(), (by_x, *sums, by_true)


def _scaled(gradients: tuple, scale: Array) -> tuple:
    return *jax.tree.map(lambda gradient: (gradient * scale).astype(gradient.dtype), gradients), None, None, None


_against_others.defvjp(_with_gradient, _scaled)


def sample(logits: Float[Array, "... V"], dice: Float[Array, "... 2"]) -> Int[Array, "..."]:
    """A block of ids is drawn, and then an id in it: exact, without a random number or a running sum for every id."""

    def drawn(weights: Array, die: Array) -> Array:
        sums = jnp.cumsum(weights, axis=-1)
        return jnp.argmax((sums > die[..., None] * sums[..., -1:]) & (weights > 0), axis=-1)

    block = 1 << math.isqrt(logits.shape[-1]).bit_length()
    weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
    weights = jnp.pad(weights, [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % block)])
    weights = weights.reshape(*logits.shape[:-1], -1, block)
    chosen = drawn(weights.sum(axis=-1), dice[..., 0])
    within = jnp.take_along_axis(weights, chosen[..., None, None], axis=-2)[..., 0, :]
    return chosen * block + drawn(within, dice[..., 1])
