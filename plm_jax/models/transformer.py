"""The one transformer. Its classic setting is BERT's and RoBERTa's; its modern one has ModernBERT's layout; with
`causal` it is a decoder, which may attend to an encoder's `memory`.

Rows are packed: `segments` numbers the documents of a row from 1, with 0 for padding. `seeds` holds a seed for each
token and turns dropout on; without it the network is deterministic.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from plm_jax.hashing import fold
from plm_jax.models.architecture import Architecture
from plm_jax.models.attention import Kernel, attend, attend_to_cache, rotate
from plm_jax.models.layers import INIT, Dense, dropout, gelu

Ids = Int[Array, "B L"]
Seeds = UInt32[Array, "B L"]
Vectors = Float[Array, "B L D"]
Picked = Int[Array, "B K"]


@dataclasses.dataclass(frozen=True)
class Compute:
    """How this machine runs a network. It changes speed and rounding, never the experiment."""

    dtype: str = "float32"
    attention: Kernel = "xla"
    remat: bool = False  # the backward pass computes each layer again, and so keeps only its input


class Memory(NamedTuple):
    """An encoder's output. A decoder's token sees the segment that has the number of its own."""

    vectors: Vectors
    segments: Ids


def norm(arch: Architecture, compute: Compute, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(arch.norm_eps, dtype=compute.dtype, use_bias=arch.bias, name=name)


def positions_within(segments: Ids) -> Ids:
    """Counts from 0 at the start of each segment."""
    index = jnp.arange(segments.shape[1])
    return index - jax.lax.cummax(jnp.where(segments != jnp.roll(segments, 1, axis=1), index, 0), axis=1)


def continues(segments: Ids) -> Bool[Array, "B L"]:
    """Where the next token is of the same document."""
    return (segments > 0) & (segments == jnp.pad(segments[:, 1:], ((0, 0), (0, 1))))


def members(segments: Ids, count: int) -> Bool[Array, "B count L"]:
    """Which tokens belong to each of a row's first segments."""
    return segments[:, None] == jnp.arange(1, count + 1)[:, None]


def pick(x: Array, picked: Picked) -> Array:
    return jax.vmap(lambda row, where: row[where])(x, picked)


class Embeddings(nn.Module):
    arch: Architecture
    compute: Compute

    def setup(self) -> None:
        arch = self.arch
        self.words = nn.Embed(arch.vocab_size, arch.table_width, embedding_init=INIT)
        self.positions = nn.Embed(arch.position_offset + arch.max_positions, arch.table_width, embedding_init=INIT)
        self.types = nn.Embed(arch.token_types, arch.table_width, embedding_init=INIT)
        self.norm = norm(arch, self.compute, "norm")

    def __call__(
        self, ids: Ids, positions: Ids, types: Ids | None, seeds: Seeds | None, words: Vectors | None = None
    ) -> Vectors:
        x = self.words(ids) if words is None else words
        if self.arch.positions == "learned":
            x += self.positions(self.arch.position_offset + positions)
        if self.arch.token_types:
            x += self.types.embedding[0] if types is None or self.arch.token_types == 1 else self.types(types)
        x = self.norm(x) if self.arch.embedding_norm else x.astype(self.compute.dtype)
        return dropout(x, self.arch.dropout, seeds, "embeddings")


class Attention(nn.Module):
    arch: Architecture
    compute: Compute
    layer: int

    @nn.compact
    def __call__(
        self,
        x: Vectors,
        segments: Ids,
        positions: Ids,
        seeds: Seeds | None,
        picked: Picked | None,
        memory: Memory | None = None,
    ) -> Array:
        arch, (source, key_segments) = self.arch, memory or (x, None)
        query, key, value = (
            Dense(arch.width, arch.bias, name=name)(own).reshape(*own.shape[:2], arch.heads, -1)
            for name, own in (("query", x), ("key", source), ("value", source))
        )
        reach, causal = (None, False) if memory else (arch.reach(self.layer), arch.causal)
        if arch.positions == "rotary" and not memory:
            theta = arch.local_rope_theta if reach and arch.local_rope_theta else arch.rope_theta
            query, key = rotate(query, positions, theta), rotate(key, positions, theta)
        if self.has_variable("cache", "keys"):
            keys, values = (self._cached(name, new, positions) for name, new in (("keys", key), ("values", value)))
            mixed = attend_to_cache(query, keys, values, positions, reach)
        else:
            kernel, rate = self.compute.attention, arch.attention_dropout
            mixed = attend(query, key, value, segments, reach, kernel, rate, seeds, causal, key_segments)
        mixed = mixed.reshape(x.shape)
        return Dense(arch.width, arch.bias, name="out")(mixed if picked is None else pick(mixed, picked))

    def _cached(self, name: str, new: Array, positions: Ids) -> Array:
        whole: Array = self.get_variable("cache", name)
        whole = jax.lax.dynamic_update_slice_in_dim(whole, new.transpose(0, 2, 1, 3), positions[0, 0], axis=2)
        self.put_variable("cache", name, whole)
        return whole


def empty_cache(arch: Architecture, compute: Compute, length: int) -> dict[str, Any]:
    """An `Encoder`'s `cache` collection, for the keys and values of one text."""
    empty = jnp.zeros((1, arch.heads, length, arch.width // arch.heads), compute.dtype)
    return {"transformer": {f"layer_{n}": {"attention": {"keys": empty, "values": empty}} for n in range(arch.layers)}}


class Mlp(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(self, x: Vectors) -> Vectors:
        arch = self.arch
        hidden = gelu(Dense(arch.mlp_width, arch.bias, name="up")(x), arch.tanh_gelu)
        if arch.gated:
            hidden *= Dense(arch.mlp_width, arch.bias, name="gate")(x)
        return Dense(arch.width, arch.bias, name="down")(hidden)


class Block(nn.Module):
    arch: Architecture
    compute: Compute
    layer: int

    @nn.compact
    def __call__(
        self,
        x: Vectors,
        segments: Ids,
        positions: Ids,
        seeds: Seeds | None,
        picked: Picked | None,
        memory: Memory | None,
    ) -> Array:
        arch = self.arch
        seeds = None if seeds is None else fold(seeds, self.layer)

        def residual(name: str, x: Array, part: Callable[[Array], Array], picked: Picked | None) -> Array:
            normed = norm(arch, self.compute, f"{name}_norm")
            is_normed = not arch.pre_norm or (arch.embedding_norm and self.layer == 0 and name == "attention")
            change = part(x if is_normed else normed(x))
            x = (x if picked is None else pick(x, picked)) + dropout(change, arch.dropout, kept, name)
            return x if arch.pre_norm else normed(x)

        kept = seeds if seeds is None or picked is None else pick(seeds, picked)
        attention = Attention(arch, self.compute, self.layer, name="attention")
        x = residual("attention", x, lambda x: attention(x, segments, positions, seeds, picked), picked)
        if memory:
            assert picked is None
            cross = Attention(arch, self.compute, self.layer, name="cross")
            own = None if seeds is None else fold(seeds, "cross")
            x = residual("cross", x, lambda x: cross(x, segments, positions, own, None, memory), None)
        return residual("mlp", x, Mlp(arch, name="mlp"), None)


class Transformer(nn.Module):
    """With `picked`, returns only those positions, and the last layer does no more work than they need."""

    arch: Architecture
    compute: Compute

    @nn.compact
    def __call__(
        self,
        x: Vectors,
        segments: Ids,
        positions: Ids,
        seeds: Seeds | None,
        picked: Picked | None,
        memory: Memory | None,
    ) -> Array:
        kind = nn.remat(Block) if self.compute.remat else Block
        for layer in range(self.arch.layers):
            block = kind(self.arch, self.compute, layer, name=f"layer_{layer}")
            x = block(x, segments, positions, seeds, picked if layer == self.arch.layers - 1 else None, memory)
        return norm(self.arch, self.compute, "final_norm")(x) if self.arch.pre_norm else x


class Encoder(nn.Module):
    """Token ids in, vectors out. Objectives hold it as `backbone`."""

    arch: Architecture
    compute: Compute

    def setup(self) -> None:
        self.embeddings = Embeddings(self.arch, self.compute)
        self.embedding_projection = Dense(self.arch.width, self.arch.bias)
        self.transformer = Transformer(self.arch, self.compute)

    def __call__(
        self,
        ids: Ids,
        segments: Ids,
        *,
        types: Ids | None = None,
        seeds: Seeds | None = None,
        picked: Picked | None = None,
        positions: Ids | None = None,
        embeddings: Embeddings | None = None,  # another network's, in place of its own
        words: Vectors | None = None,  # in place of the word table's
        memory: Memory | None = None,
    ) -> Vectors:
        if positions is None:
            positions = positions_within(segments) * (segments > 0)  # padding may outrun the table of positions
        x = (embeddings or self.embeddings)(ids, positions, types, seeds, words)
        return self.on_vectors(x, segments, positions, seeds, picked, memory)

    def on_vectors(
        self,
        x: Vectors,
        segments: Ids,
        positions: Ids,
        seeds: Seeds | None,
        picked: Picked | None,
        memory: Memory | None = None,
    ) -> Vectors:
        x = self.embedding_projection(x) if self.arch.embedding_width else x
        return self.transformer(x, segments, positions, seeds, picked, memory)
