"""ELMo's network (Peters et al. 2018): words from their characters, then a stack of LSTMs in each direction.

The state is zero wherever a segment begins, so nothing carries over between texts or calls.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from plm_jax.data.word_tokenizer import CHARACTERS
from plm_jax.hashing import fold
from plm_jax.models.architecture import Architecture, BiLmShape
from plm_jax.models.layers import Dense, dropout
from plm_jax.models.transformer import Compute, Ids, Seeds, Vectors

_PLACES = 8, 13, 24  # windows that a chunk of words may stop at
_WORDS_AT_ONCE = 256
Spellings = Int[Array, "B L C"]
Layers = Float[Array, "layers B L D"]
_BY_FAN_IN, _GLOROT = nn.initializers.variance_scaling(1, "fan_in", "normal"), nn.initializers.glorot_uniform()


def _within(limit: float) -> nn.initializers.Initializer:
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(key, shape, dtype, -limit, limit)


class Filters(nn.Module):
    """A kernel as [characters seen x their width, count], and its bias."""

    @nn.compact
    def __call__(self, inputs: int, count: int) -> tuple[Array, Array]:
        return self.param("kernel", _within(0.05), (inputs, count)), self.param("bias", nn.initializers.zeros, (count,))


def strongest_responses(
    spellings: Int[Array, "T C"], table: Array, kernel: Float[Array, "window F"], sizes: np.ndarray
) -> Float[Array, "T F"]:
    """Of each filter along a word, filler included. `kernel` is zero beyond each filter's size.

    All windows past a word's end are alike, and one of them is enough. So words are sorted by length, and each chunk
    looks only as far as its longest word needs: a quarter of the work, for English.
    """
    widest, length = int(sizes.max()), spellings.shape[1]

    def look(places: int, words: Array, table: Array, kernel: Array) -> Array:
        characters = table[jnp.pad(words, ((0, 0), (0, widest)))[:, : places + widest - 1].T]
        windows = jnp.concatenate([characters[start : start + places] for start in range(widest)], axis=-1)
        responses = (windows.astype(dtype).reshape(-1, len(kernel)) @ kernel.astype(dtype)).reshape(
            places, len(words), -1
        )
        inside = np.arange(places)[:, None, None] + sizes <= length
        return (responses if inside.all() else jnp.where(inside, responses, -jnp.inf)).max(axis=0)

    def chunk(own: tuple[Array, Array]) -> Array:
        looks = [functools.partial(look, places) for places in (*_PLACES, length)]
        return jax.lax.switch((own[1].max() >= jnp.array(_PLACES)).sum(), looks, own[0], table, wide)

    dtype, wide = kernel.dtype, kernel.astype(jnp.float32)  # gradients are summed over chunks in float32
    lengths = ((spellings != spellings[:, -1:]) * jnp.arange(1, length + 1)).max(axis=1)
    order, words = jnp.argsort(lengths), min(_WORDS_AT_ONCE, len(spellings))
    chunks = jnp.pad(order, (0, -len(order) % words), mode="edge").reshape(-1, words)
    responses = jax.lax.map(jax.checkpoint(chunk), (spellings[chunks], lengths[chunks]))
    return responses.reshape(-1, len(sizes))[jnp.argsort(order)]


class WordEncoder(nn.Module):
    shape: BiLmShape
    width: int
    compute: Compute

    @nn.compact
    def __call__(self, spellings: Spellings) -> Vectors:
        shape = self.shape
        table = nn.Embed(CHARACTERS, shape.character_width, embedding_init=_within(1), name="characters").embedding
        sizes, width = np.repeat(*np.array(shape.filters).T), shape.character_width
        parts = [Filters(name=f"filters_{n}")(size * width, count) for n, (size, count) in enumerate(shape.filters)]
        kernel = jnp.hstack([jnp.pad(own, ((0, sizes.max() * width - len(own)), (0, 0))) for own, _ in parts])
        x = strongest_responses(
            spellings.reshape(-1, spellings.shape[-1]), table, kernel.astype(self.compute.dtype), sizes
        )
        x = getattr(jax.nn, shape.activation)(x + jnp.hstack([bias for _, bias in parts])).astype(x.dtype)
        for number in range(shape.highways):
            gate = Dense(shape.features, True, _BY_FAN_IN, nn.initializers.constant(-2), name=f"gate_{number}")(x)
            change = jax.nn.relu(Dense(shape.features, True, _BY_FAN_IN, name=f"transform_{number}")(x))
            x += jax.nn.sigmoid(gate) * (change - x)
        if shape.features != self.width:
            x = Dense(self.width, True, _BY_FAN_IN, name="projection")(x)
        return x.reshape(*spellings.shape[:-1], self.width)


def _clipped(x: Array, limit: float | None) -> Array:
    return x if limit is None else jnp.clip(x, -limit, limit)


def _cell(gates: Array, cell: Array, limit: float | None) -> tuple[Array, Array]:
    """The new cell, and what it shows. The gates' order and the added 1 are TensorFlow's."""
    taken, candidate, kept, shown = jnp.split(gates.astype(jnp.float32), 4, axis=-1)
    cell = _clipped(jax.nn.sigmoid(kept + 1) * cell + jax.nn.sigmoid(taken) * jnp.tanh(candidate), limit)
    return cell, (jax.nn.sigmoid(shown) * jnp.tanh(cell)).astype(gates.dtype)


def _forward(shape: BiLmShape, inputs: Array, recurrent: Array, out: Array, going: Array) -> tuple[Array, tuple]:
    def step(state: tuple[Array, Array], own: tuple[Array, Array]) -> tuple:
        cell, output = (jnp.where(own[1], part, 0) for part in state)
        gates = own[0] + output @ recurrent
        new_cell, shown = _cell(gates, cell, shape.cell_clip)
        new_output = _clipped(shown @ out, shape.output_clip)
        return (new_cell, new_output), (new_output, gates, cell, shown)

    rows = inputs.shape[1]
    zeros = jnp.zeros((rows, len(out)), jnp.float32), jnp.zeros((rows, len(recurrent)), inputs.dtype)
    kept: tuple = jax.lax.scan(step, zeros, (inputs, going))[1]
    return kept[0], (*kept, recurrent, out, going)


def _backward(shape: BiLmShape, kept: tuple, by_outputs: Array) -> tuple:
    """Autodiff would add to each matrix's gradient at every word. Here each is one large product, after the loop."""
    outputs, gates, cells, shown, recurrent, out, going = kept
    recurrent_back, out_back = recurrent.T, out.T

    def step(later: tuple[Array, Array], own: tuple) -> tuple:
        by_output, output, gates, cell, going = own
        by_output = jnp.where(jnp.abs(output) < (shape.output_clip or jnp.inf), by_output + later[1], 0)
        through_cell = jax.vjp(lambda gates, cell: _cell(gates, cell, shape.cell_clip), gates, cell)[1]
        by_gates, by_cell = through_cell((later[0], by_output @ out_back))
        return (jnp.where(going, by_cell, 0), jnp.where(going, by_gates @ recurrent_back, 0)), (by_gates, by_output)

    by_gates: Array
    zeros = jnp.zeros_like(cells[0]), jnp.zeros_like(outputs[0])
    by_gates, by_outputs = jax.lax.scan(step, zeros, (by_outputs, outputs, gates, cells, going), reverse=True)[1]
    earlier = jnp.where(going, jnp.roll(outputs, 1, axis=0).at[0].set(0), 0)
    return by_gates, jnp.einsum("lbp,lbg->pg", earlier, by_gates), jnp.einsum("lbc,lbp->cp", shown, by_outputs), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def recur(
    shape: BiLmShape, inputs: Float[Array, "L B gates"], recurrent: Array, out: Array, going: Bool[Array, "L B 1"]
) -> Float[Array, "L B P"]:
    """An LSTM with a projection. `going` says where the state carries on from the word before."""
    return _forward(shape, inputs, recurrent, out, going)[0]


recur.defvjp(_forward, _backward)


class Kernel(nn.Module):
    @nn.compact
    def __call__(self, *shape: int) -> Array:
        return self.param("kernel", _GLOROT, shape)


class Stack(nn.Module):
    """One direction, over [L, B, ...]."""

    arch: Architecture

    @nn.compact
    def __call__(self, x: Array, segments: Array, seeds: Array | None) -> list[Array]:
        arch, width, outputs = self.arch, x.shape[-1], []
        assert arch.bilm
        going = (segments == jnp.roll(segments, 1, axis=0))[..., None]
        for layer in range(arch.layers):
            x = dropout(x, arch.dropout, None if seeds is None else fold(seeds, layer), str(self.name))
            inputs = Dense(4 * arch.mlp_width, True, _GLOROT, name=f"input_{layer}")(x)
            recurrent = Kernel(name=f"recurrent_{layer}")(width, 4 * arch.mlp_width).astype(x.dtype)
            out = Kernel(name=f"out_{layer}")(arch.mlp_width, width).astype(x.dtype)
            y = recur(arch.bilm, inputs, recurrent, out, going)
            outputs.append(x := y + x if arch.bilm.skip and layer else y)
        return outputs


class BiLm(nn.Module):
    """Every layer's vectors, forward beside backward. The first layer is the words' own, written twice."""

    arch: Architecture
    compute: Compute

    @nn.compact
    def __call__(self, spellings: Spellings, segments: Ids, *, seeds: Seeds | None = None) -> Layers:
        assert self.arch.bilm
        encoder = nn.remat(WordEncoder) if self.compute.remat else WordEncoder
        words = encoder(self.arch.bilm, self.arch.width // 2, self.compute, name="embeddings")(spellings.swapaxes(0, 1))
        inputs = words, segments.T, None if seeds is None else seeds.T
        forward = Stack(self.arch, name="forward")(*inputs)
        backward = Stack(self.arch, name="backward")(*jax.tree.map(lambda array: array[::-1], inputs))
        pairs = [(words, words), *((one, other[::-1]) for one, other in zip(forward, backward, strict=True))]
        return jnp.stack([jnp.concatenate(pair, axis=-1) for pair in pairs]).swapaxes(1, 2)


class Mix(nn.Module):
    """A task's own weighted sum of the layers, times a learned scale."""

    @nn.compact
    def __call__(self, layers: Layers) -> Vectors:
        weights = jax.nn.softmax(self.param("weights", nn.initializers.zeros, (len(layers),)))
        scale = self.param("scale", nn.initializers.ones, ())
        return ((scale * weights)[:, None, None, None] * layers).sum(axis=0).astype(layers.dtype)
