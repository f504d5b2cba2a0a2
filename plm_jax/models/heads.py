"""Output layers that several objectives share."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from plm_jax.models.architecture import Architecture
from plm_jax.models.layers import Dense, gelu
from plm_jax.models.transformer import Compute, norm


class TokenHead(nn.Module):
    """Dense, GELU and norm, then the word table itself with a bias of its own."""

    arch: Architecture
    compute: Compute

    @nn.compact
    def __call__(self, x: Float[Array, "B K D"], words: Float[Array, "V D"]) -> Float[Array, "B K V"]:
        hidden = norm(self.arch, self.compute, "norm")(gelu(Dense(words.shape[1], self.arch.bias, name="dense")(x)))
        logits = jnp.einsum("td,vd->tv", hidden.reshape(-1, words.shape[1]), words.astype(hidden.dtype))
        bias = self.param("bias", nn.initializers.zeros, (words.shape[0],))
        return (logits.astype(jnp.float32) + bias).reshape(*x.shape[:-1], -1)
