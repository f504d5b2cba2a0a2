"""The small layers. Parameters and statistics are float32; products run in the input's type."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from plm_jax.hashing import fold

INIT = nn.initializers.normal(0.02)


class Dense(nn.Module):
    features: int
    bias: bool
    kernel_init: nn.initializers.Initializer = INIT
    bias_init: nn.initializers.Initializer = nn.initializers.zeros

    @nn.compact
    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        y = x.reshape(-1, x.shape[-1]) @ kernel.astype(x.dtype)
        if self.bias:
            # Narrowed after broadcasting: the product's kernel can add it, and its gradient is summed in float32.
            y += jnp.broadcast_to(self.param("bias", self.bias_init, (self.features,)), y.shape).astype(x.dtype)
        return y.reshape(*x.shape[:-1], self.features)


def gelu(x: Float[Array, "..."], by_tanh: bool = False) -> Float[Array, "..."]:
    """The exact form. Through `erf` it is twice as fast on a CPU as `jax.nn.gelu`, which goes through `erfc`."""
    wide = x.astype(jnp.float32)
    if by_tanh:  # GPT's approximation
        return jax.nn.gelu(wide).astype(x.dtype)
    return (0.5 * wide * (1 + jax.lax.erf(wide * math.sqrt(0.5)))).astype(x.dtype)


def dropout(x: Float[Array, "*tokens F"], rate: float, seeds: UInt32[Array, "*tokens"] | None, site: str) -> Array:
    """Each token's own seed decides what it loses, so neither packing nor splitting a batch changes the result."""
    if seeds is None or rate == 0:
        return x
    bits = fold(fold(seeds, site)[..., None], jnp.arange(x.shape[-1]))
    return jnp.where(bits >= np.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)
