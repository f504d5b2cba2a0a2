"""One update: the gradient of a global batch, summed over micro-batches, and the optimizer's move."""

import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from jaxtyping import Array

from plm_jax.hardware import jit
from plm_jax.objective import Batch, Objective, Terms
from plm_jax.sharding import ALONE, Peers, on_each_device, put_weight, shardings, with_placement


class State(TypedDict):
    params: Any
    optimizer: Any


class Outcome(TypedDict):
    terms: Terms
    grad_norm: Array
    tokens: Array


def micro_batch(batch: Batch, index: int = 0) -> Batch:
    return jax.tree.map(lambda array: array[index], batch)


def summed_over_micro_batches(function: Callable[[Batch], Any], batch: Batch, peers: Peers) -> Any:
    """Packing leaves the last micro-batches empty, in a number that varies from step to step. They are skipped."""
    if len(jax.tree.leaves(batch)[0]) == 1:
        return function(micro_batch(batch))
    function = jax.jit(function)  # so that it is traced once, for its shapes and for the loop
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, micro_batch(batch)))
    filled = jnp.stack([stream["segments"].any(axis=(1, 2)) for stream in batch.values()]).any(axis=0).sum()
    filled = peers.most(filled)  # devices that share a state gather it together
    return jax.lax.fori_loop(0, filled, lambda i, sums: optax.tree.add(sums, function(micro_batch(batch, i))), zeros)


def gradient(
    objective: Objective, params: Any, batch: Batch, progress: Array, peers: Peers = ALONE, frozen: bool = False
) -> tuple[Any, Terms]:
    """Each total is divided by its count in the whole batch, so neither micro-batches nor devices change anything."""

    @jax.jit
    def terms_of(params: Any, micro: Batch) -> Terms:
        return objective.apply({"params": peers.whole(params)}, micro, train=True, progress=progress)  # type: ignore[return-value]

    # Only the counts are kept, and they do not depend on the network, so this pass compiles without it.
    counts = summed_over_micro_batches(
        lambda micro: {name: term.count for name, term in terms_of(params, micro).items() if term.weight}, batch, peers
    )
    counts = peers.sum(counts)

    def loss(params: Any, micro: Batch) -> tuple[Array, Terms]:
        terms = terms_of(params | {"backbone": jax.lax.stop_gradient(params["backbone"])} if frozen else params, micro)
        parts = [terms[name].weight * terms[name].total / jnp.maximum(count, 1) for name, count in counts.items()]
        return jnp.stack(parts).sum(), terms

    grads, terms = summed_over_micro_batches(lambda micro: jax.grad(loss, has_aux=True)(params, micro), batch, peers)
    return peers.sum_gradient(grads), peers.sum(terms)


def initial_params(objective: Objective, seed: Any, batch: Batch) -> Any:
    plain = objective.clone(compute=dataclasses.replace(objective.compute, attention="xla", remat=False))
    return plain.init(jax.random.key(seed), micro_batch(batch), train=True, progress=jnp.zeros(()))["params"]


class Trainer:
    """An objective and an optimizer on a mesh. `example` is any batch, for its shapes."""

    def __init__(
        self, objective: Objective, tx: optax.GradientTransformation, mesh: Mesh, example: Batch, frozen: bool = False
    ) -> None:
        self.objective, self._tx, self._example = objective, tx, example
        self.mesh, self._frozen = mesh, frozen
        self.shapes: State = with_placement(jax.eval_shape(self._initial, np.uint32(0), example, {}), mesh)
        self.step = jit(self._step, donate_argnums=0, out_shardings=(shardings(self.shapes), None))
        self._initialize = jax.jit(self._initial, donate_argnums=2, out_shardings=shardings(self.shapes))

    def compile(self) -> Future[Any]:
        """Starts compiling the step. XLA leaves Python free meanwhile, to read weights and fill the run folder."""
        lowered = self.step.lower(self.shapes, self._example, np.float32(0), np.float32(0))
        return ThreadPoolExecutor(1, "compile").submit(lowered.compile)

    def initial_state(self, seed: int, given: Mapping[str, Any] | None = None) -> State:
        """Made in place on the mesh, so no device holds more than its share. Parameters not `given` are random."""
        placed = {name: put_weight(array, self.mesh) for name, array in (given or {}).items()}
        return self._initialize(np.uint32(seed), self._example, placed)

    def _initial(self, seed: Array, batch: Batch, given: dict[str, Array]) -> State:
        params = unflatten_dict(flatten_dict(initial_params(self.objective, seed, batch), sep="/") | given, sep="/")
        return {"params": params, "optimizer": self._tx.init(params)}

    def _step(self, state: State, batch: Batch, lr: Array, progress: Array) -> tuple[State, Outcome]:
        def own(params: Any, batch: Batch, peers: Peers) -> tuple[Any, Terms]:
            return gradient(self.objective, params, batch, progress, peers, self._frozen)

        grads, terms = on_each_device(own, self.mesh, state["params"], batch, gradient=True)
        with jax.named_scope("optimizer"):
            direction, optimizer = self._tx.update(grads, state["optimizer"], state["params"])
            params = optax.tree.add_scale(state["params"], -lr, direction)
        tokens = jnp.stack([jnp.count_nonzero(stream["segments"]) for stream in batch.values()]).sum()
        outcome: Outcome = {"terms": terms, "grad_norm": optax.tree.norm(grads), "tokens": tokens}
        return {"params": params, "optimizer": optimizer}, outcome
