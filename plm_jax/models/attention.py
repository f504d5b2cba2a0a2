"""Attention within packed rows: which tokens see each other, and the kernels that compute it."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from plm_jax.hashing import fold
from plm_jax.models.layers import dropout

Kernel = Literal["xla", "cudnn", "splash"]
Heads = Float[Array, "B L N H"]
Cached = Float[Array, "B N keys H"]


def visibility(
    segments: Int[Array, "B L"], reach: int | None, causal: bool = False, keys: Int[Array, "B keys"] | None = None
) -> Bool[Array, "B L keys"]:
    """Padding is a segment like any other, so every token sees at least itself and no softmax is empty."""
    keys = segments if keys is None else keys
    distances = jnp.arange(segments.shape[1])[:, None] - jnp.arange(keys.shape[1])
    return (segments[:, :, None] == keys[:, None, :]) & _near(distances, reach, causal)


def _near(distances: Array, reach: int | None, causal: bool) -> Array | bool:
    """`distances` count back from a query to a key."""
    return (reach is None or jnp.abs(distances) <= reach) & (not causal or distances >= 0)


def rotate(x: Heads, positions: Int[Array, "B L"], theta: float) -> Heads:
    """Rotary positions (Su et al. 2021), pairing feature i with i + H/2 as ModernBERT does."""
    pairs = x.shape[-1] // 2
    angles = positions[:, :, None, None] * theta ** (-jnp.arange(pairs) / pairs)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)  # the gradient of two slices would be two slow pads
    halves = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([half.astype(x.dtype) for half in halves], axis=-1)


def attend(
    query: Heads,
    key: Heads,
    value: Heads,
    segments: Int[Array, "B L"],
    reach: int | None,
    kernel: Kernel,
    rate: float = 0,
    seeds: UInt32[Array, "B L"] | None = None,
    causal: bool = False,
    key_segments: Int[Array, "B keys"] | None = None,  # where the keys are of another sequence
) -> Heads:
    assert kernel == "xla" or seeds is None or rate == 0, "a fused kernel could not replay our dropout"
    if kernel == "splash":
        from plm_jax.models import splash  # Pallas is slow to import

        return splash.attend(query, key, value, segments, reach, causal, key_segments)
    visible = visibility(segments, reach, causal, key_segments)
    if kernel == "cudnn":
        # The mask alone would do, but with `is_causal` cuDNN skips half of the blocks.
        mask = visible[:, None]
        return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=causal, implementation="cudnn")
    return _plain(query, key.transpose(0, 2, 1, 3), value.transpose(0, 2, 1, 3), visible, rate, seeds)


def attend_to_cache(
    query: Heads, keys: Cached, values: Cached, positions: Int[Array, "B L"], reach: int | None
) -> Heads:
    return _plain(
        query, keys, values, jnp.asarray(_near(positions[..., None] - jnp.arange(keys.shape[2]), reach, True))
    )


def _plain(
    query: Heads, key: Cached, value: Cached, visible: Array, rate: float = 0, seeds: Array | None = None
) -> Heads:
    query = (query * query.shape[-1] ** -0.5).transpose(0, 2, 1, 3)
    scores = _by_head("xqh,xkh->xqk", query, key).astype(jnp.float32)
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores, jnp.finfo(jnp.float32).min))
    if seeds is not None:
        weights = dropout(weights, rate, fold(seeds[:, None], jnp.arange(query.shape[1])[:, None]), "weights")
    return _by_head("xqk,xkh->xqh", weights.astype(value.dtype), value).transpose(0, 2, 1, 3)


def _by_head(formula: str, first: Float[Array, "B N ..."], second: Float[Array, "B N ..."]) -> Float[Array, "B N ..."]:
    """Rows and heads become one axis: XLA's CPU backend widens a product of transposed bfloat16 arrays to float32."""
    product = jnp.einsum(formula, jax.lax.collapse(first, 0, 2), jax.lax.collapse(second, 0, 2))
    return product.reshape(*first.shape[:2], *product.shape[1:])
