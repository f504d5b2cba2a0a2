"""Optimizers and the learning-rate schedule."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from plm_jax.settings import OptimizerSettings

_MUON_MOMENTUM = 0.9
_ADAGRAD_START = 1 / 20**2  # ELMo's authors start at 1, with a loss that is 20 times ours
_NETWORKS = "backbone", "generator", "decoder"
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Jordan et al. 2024, five iterations


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """The rate of update `step`, counted from 1: a linear rise, a plateau, and a fall to 0 after the last."""
    warmup = max(1, round(settings.warmup * steps))
    plateau_end = max(warmup, steps - round(settings.decay * steps))
    left = min(1, (steps + 1 - step) / (steps + 1 - plateau_end))
    return settings.lr * min(
        step / warmup, left if settings.decay_shape == "linear" else math.sin(math.pi / 2 * left) ** 2
    )


def optimizer(settings: OptimizerSettings, dtype: str, layers: int) -> optax.GradientTransformation:
    """Gives the direction to descend in. The step multiplies it by the rate, so a new rate compiles nothing."""
    direction = optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps)
    if settings.name == "adagrad":
        direction = optax.scale_by_rss(_ADAGRAD_START, eps=0)
    if settings.name == "muon":
        muon = optax.chain(
            optax.trace(_MUON_MOMENTUM, nesterov=True),
            optax.stateless_with_tree_map(lambda u, weights: orthogonalize(u, dtype) + settings.muon_decay * weights),
            optax.scale(settings.muon_scale),
        )
        direction = optax.partition({"muon": muon, "adam": direction}, _rule_labels)
    rule = optax.chain(
        _clip(settings.clip) if settings.clip else optax.identity(),
        direction,
        optax.add_decayed_weights(settings.weight_decay, mask=_decayed),
        # LAMB (You et al. 2020). As in its authors' code, what is not decayed is not rescaled either.
        *([optax.masked(optax.scale_by_trust_ratio(), _decayed)] if settings.name == "lamb" else []),
        *([_layer_decay(settings.layer_decay, layers)] if settings.layer_decay < 1 else []),
    )
    if settings.frozen:
        return optax.partition({"frozen": optax.set_to_zero(), "head": rule}, _frozen_labels)
    return rule


def _frozen_labels(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: "frozen" if path[0].key == "backbone" else "head", params)


def _clip(most: float) -> optax.GradientTransformation:
    """As one factor it fuses into Adam. Optax's own writes every gradient out again, a tenth of a short step."""
    return optax.stateless(lambda grads, _: optax.tree.scale(jnp.minimum(1, most / optax.tree.norm(grads)), grads))


def _layer_decay(factor: float, layers: int) -> optax.GradientTransformation:
    """Heads take the full rate, the top layer `factor` of it, and so on down to the embeddings."""

    def scaled(path: Any, update: Array) -> Array:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        layer = re.match(r"backbone/transformer/layer_(\d+)", name)
        return update * factor ** (layers - int(layer[1]) if layer else (layers + 1) * name.startswith("backbone/emb"))

    return optax.stateless(lambda updates, _: jax.tree.map_with_path(scaled, updates))


def orthogonalize(update: Float[Array, "in out"], dtype: str) -> Float[Array, "in out"]:
    """Pushes every singular value towards 1. Unlike optax's, it runs in the compute type over float32 momentum."""
    a, b, c = _NEWTON_SCHULZ
    tall = update.shape[0] > update.shape[1]
    x = (update / (jnp.linalg.norm(update) + 1e-12)).astype(dtype)

    def iterate(_: int, x: Array) -> Array:
        gram = jnp.einsum("ki,kj->ij" if tall else "ik,jk->ij", x, x)  # a CPU would multiply `x.T` in float32
        factor = b * gram + c * (gram @ gram)
        return a * x + (x @ factor if tall else factor @ x)

    widening = max(1, update.shape[1] / update.shape[0])  # so that outputs move alike at any width
    return jax.lax.fori_loop(0, 5, iterate, x).astype(update.dtype) * math.sqrt(widening)


def _decayed(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[-1].key in ("kernel", "embedding"), params)


def _rule_labels(params: Any) -> Any:
    """Muon suits matrices between hidden spaces; tables, output layers, norms and biases stay with Adam."""
    return jax.tree.map_with_path(
        lambda path, _: "muon" if path[0].key in _NETWORKS and path[-1].key == "kernel" else "adam", params
    )
