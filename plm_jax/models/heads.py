"""Output layers that several objectives share."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from plm_jax.models.architecture import Architecture
from plm_jax.models.layers import Dense, gelu
from plm_jax.models.softmax import logits_of
from plm_jax.models.transformer import Compute, Ids, Vectors, norm


def _transformed(x: Array, width: int, arch: Architecture, compute: Compute) -> Array:
    return norm(arch, compute, "norm")(gelu(Dense(width, arch.bias, name="dense")(x)))


def segment_means(x: Vectors, segments: Ids, count: int) -> Float[Array, "B count D"]:
    members = (segments[:, None] == jnp.arange(1, count + 1)[:, None]).astype(x.dtype)
    sums = jnp.einsum("bkl,bld->bkd", members, x, preferred_element_type=jnp.float32)
    return (sums / members.sum(axis=-1, keepdims=True, dtype=jnp.float32).clip(1)).astype(x.dtype)


class Transform(nn.Module):
    """Dense, GELU and norm: what stands before every output layer of ModernBERT."""

    arch: Architecture
    compute: Compute

    @nn.compact
    def __call__(self, x: Float[Array, "B K D"]) -> Float[Array, "B K D"]:
        return _transformed(x, self.arch.width, self.arch, self.compute)


class TokenHead(nn.Module):
    """Dense, GELU and norm, then the word table itself with a bias of its own."""

    arch: Architecture
    compute: Compute

    @nn.compact
    def __call__(self, x: Float[Array, "B K D"], words: Float[Array, "V D"]) -> Float[Array, "B K V"]:
        hidden = _transformed(x, words.shape[1], self.arch, self.compute)
        bias = self.param("bias", nn.initializers.zeros, (words.shape[0],))
        return logits_of(hidden.reshape(-1, words.shape[1]), words, bias).reshape(*x.shape[:-1], -1)


class DiscriminatorHead(nn.Module):
    """ELECTRA's: for each token, the log odds that it was replaced."""

    @nn.compact
    def __call__(self, x: Vectors) -> Float[Array, "B L"]:
        return Dense(1, True, name="out")(gelu(Dense(x.shape[-1], True, name="dense")(x)).astype(jnp.float32))[..., 0]
