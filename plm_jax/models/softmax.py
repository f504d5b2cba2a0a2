"""Cross-entropy over a large vocabulary: exact but a few tokens at a time, or sampled."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

_MOST_TOKENS, _MOST_LOGITS = 1024, 2**26  # held at once

Tokens = Float[Array, "T D"]
Table = Float[Array, "V D"]
Bias = Float[Array, " V"] | None
Targets = Int[Array, " T"]
Weights = Float[Array, " T"]


def logits_of(x: Tokens, table: Table, bias: Bias) -> Float[Array, "T V"]:
    logits = jnp.einsum("td,vd->tv", x, table.astype(x.dtype)).astype(jnp.float32)
    return logits if bias is None else logits + bias


def _in_chunks(vocabulary: int, *arrays: Array) -> list[Array]:
    """Padded with tokens of no weight."""
    tokens = len(arrays[0])
    chunks = math.ceil(tokens / max(1, min(_MOST_TOKENS, _MOST_LOGITS // vocabulary)))
    padded = (jnp.pad(array, [(0, -tokens % chunks)] + [(0, 0)] * (array.ndim - 1)) for array in arrays)
    return [array.reshape(chunks, -1, *array.shape[1:]) for array in padded]


@jax.custom_vjp
def summed_cross_entropy(x: Tokens, table: Table, bias: Bias, targets: Targets, weights: Weights) -> Float[Array, ""]:
    """The weighted sum of the losses. Neither it nor its gradient ever holds all logits."""

    def chunk(own: list[Array]) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits_of(own[0], narrow, bias), own[1]) @ own[2]

    narrow = table.astype(x.dtype)
    return jax.lax.map(chunk, _in_chunks(len(table), x, targets, weights)).sum()


def _with_gradient(x: Tokens, table: Table, bias: Bias, targets: Targets, weights: Weights) -> tuple[Array, tuple]:
    """The result is one number, so a chunk's gradient can be taken while its logits are at hand, and scaled later."""
    narrow = table.astype(x.dtype)

    def chunk(sums: Any, own: list[Array]) -> tuple[Any, Any]:
        x, targets, weights = own
        logits = logits_of(x, narrow, bias)
        normalizer = jax.nn.logsumexp(logits, axis=1, keepdims=True)
        losses = normalizer - jnp.take_along_axis(logits, targets[:, None], axis=1)
        errors = (jnp.exp(logits - normalizer) - (jnp.arange(len(table)) == targets[:, None])) * weights[:, None]
        by_bias, errors = None if bias is None else errors.sum(axis=0), errors.astype(x.dtype)
        by_table = jnp.einsum("tv,td->vd", errors, x).astype(table.dtype)
        return optax.tree.add(sums, (by_table, by_bias)), ((losses[:, 0] * weights).sum(), errors @ narrow)

    zeros = optax.tree.zeros_like((table, bias))
    sums, by_chunk = jax.lax.scan(chunk, zeros, _in_chunks(len(table), x, targets, weights))
    return by_chunk[0].sum(), (by_chunk[1].reshape(-1, x.shape[1])[: len(x)], *sums)


def _scaled(gradients: tuple, scale: Array) -> tuple:
    return *jax.tree.map(lambda gradient: (gradient * scale).astype(gradient.dtype), gradients), None, None


summed_cross_entropy.defvjp(_with_gradient, _scaled)


def log_uniform(dice: Float[Array, " S"], vocabulary: int) -> tuple[Int[Array, " S"], Float[Array, " S"]]:
    """An id for each die, by Zipf's law over ids in order of falling frequency; and the log of its expected count."""
    span = math.log(vocabulary + 1)
    ids = jnp.expm1(dice * span).astype(jnp.int32).clip(0, vocabulary - 1)
    return ids, jnp.log(len(dice) * jnp.log1p(1 / (ids + 1)) / span)


def sampled_cross_entropy(x: Tokens, table: Table, bias: Array, targets: Targets, dice: Array) -> Float[Array, " T"]:
    """The samples, each weighted by how rarely it is drawn, stand in for all ids but the target (Jean et al. 2015)."""
    ids, log_counts = log_uniform(dice, len(table))
    true = (x.astype(jnp.float32) * table[targets]).sum(axis=1) + bias[targets]
    others = jnp.where(ids == targets[:, None], -1e9, logits_of(x, table[ids], bias[ids] - log_counts))
    return jax.nn.softplus(jax.nn.logsumexp(others, axis=1) - true)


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
