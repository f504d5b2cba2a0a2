"""Output layers that several objectives share."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from plm_jax.models.architecture import Architecture
from plm_jax.models.layers import Dense, gelu
from plm_jax.models.softmax import logits_of, summed_cross_entropy
from plm_jax.models.transformer import Compute, Ids, Vectors, members, norm


def _transformed(x: Array, width: int, arch: Architecture, compute: Compute) -> Array:
    return norm(arch, compute, "norm")(gelu(Dense(width, arch.bias, name="dense")(x)))


def segment_means(x: Vectors, segments: Ids, count: int) -> Float[Array, "B count D"]:
    own = members(segments, count).astype(x.dtype)
    sums = jnp.einsum("bkl,bld->bkd", own, x, preferred_element_type=jnp.float32)
    return (sums / own.sum(axis=-1, keepdims=True, dtype=jnp.float32).clip(1)).astype(x.dtype)


class Transform(nn.Module):
    """Dense, GELU and norm: what stands before every output layer of ModernBERT."""

    arch: Architecture
    compute: Compute

    @nn.compact
    def __call__(self, x: Float[Array, "B K D"]) -> Float[Array, "B K D"]:
        return _transformed(x, self.arch.width, self.arch, self.compute)


class TokenScores(NamedTuple):
    """Logits that are not yet multiplied out, since a loss never needs all of them at once."""

    hidden: Float[Array, "B K D"]
    words: Float[Array, "V D"]
    bias: Float[Array, " V"]

    def logits(self) -> Float[Array, "B K V"]:
        return logits_of(jax.lax.collapse(self.hidden, 0, -1), self.words, self.bias).reshape(
            *self.hidden.shape[:-1], -1
        )

    def summed_loss(self, targets: Int[Array, "B K"], used: Bool[Array, "B K"]) -> Float[Array, ""]:
        hidden, weights = jax.lax.collapse(self.hidden, 0, -1), used.ravel().astype(jnp.float32)
        return summed_cross_entropy(hidden, self.words, self.bias, targets.ravel(), weights)


class TokenHead(nn.Module):
    """Dense, GELU and norm, then the word table itself with a bias of its own."""

    arch: Architecture
    compute: Compute

    @nn.compact
    def __call__(self, x: Float[Array, "B K D"], words: Float[Array, "V D"]) -> TokenScores:
        hidden = _transformed(x, words.shape[1], self.arch, self.compute)
        return TokenScores(hidden, words, self.param("bias", nn.initializers.zeros, (words.shape[0],)))


class DiscriminatorHead(nn.Module):
    """ELECTRA's: for each token, the log odds that it was replaced."""

    @nn.compact
    def __call__(self, x: Vectors) -> Float[Array, "B L"]:
        return Dense(1, True, name="out")(gelu(Dense(x.shape[-1], True, name="dense")(x)).astype(jnp.float32))[..., 0]
