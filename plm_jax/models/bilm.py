"""ELMo's network (Peters et al. 2018): words from their characters, then a stack of LSTMs in each direction.

The state is zero wherever a segment begins, so nothing carries over between texts or calls.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from plm_jax.hashing import fold
from plm_jax.models.architecture import Architecture, BiLmShape
from plm_jax.models.layers import Dense, dropout
from plm_jax.models.transformer import Compute, Ids, Seeds, Vectors

CHARACTERS = 261
Spellings = Int[Array, "B L C"]
Layers = Float[Array, "layers B L D"]
_BY_FAN_IN, _GLOROT = nn.initializers.variance_scaling(1, "fan_in", "normal"), nn.initializers.glorot_uniform()


def _within(limit: float) -> nn.initializers.Initializer:
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(key, shape, dtype, -limit, limit)


class Filters(nn.Module):
    """The strongest response of each filter along a word, filler included."""

    size: int
    count: int

    @nn.compact
    def __call__(self, characters: Float[Array, "C T E"]) -> Float[Array, "T count"]:
        kernel = self.param("kernel", _within(0.05), (self.size * characters.shape[-1], self.count))
        bias = self.param("bias", nn.initializers.zeros, (self.count,))
        places = len(characters) - self.size + 1
        windows = jnp.concatenate([characters[start : start + places] for start in range(self.size)], axis=-1)
        responses = windows.reshape(-1, len(kernel)) @ kernel.astype(windows.dtype)
        return (responses.reshape(places, -1, self.count).max(axis=0) + bias).astype(windows.dtype)


class WordEncoder(nn.Module):
    shape: BiLmShape
    width: int
    compute: Compute

    @nn.compact
    def __call__(self, spellings: Spellings) -> Vectors:
        shape = self.shape
        table = nn.Embed(CHARACTERS, shape.character_width, embedding_init=_within(1), name="characters").embedding
        characters = table[spellings.reshape(-1, spellings.shape[-1]).T].astype(self.compute.dtype)
        parts = [Filters(*own, name=f"filters_{number}")(characters) for number, own in enumerate(shape.filters)]
        x = getattr(jax.nn, shape.activation)(jnp.concatenate(parts, axis=-1))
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
