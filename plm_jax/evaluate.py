"""An objective's terms over held-out text. Every example counts once, with seeds that no run or machine changes."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from plm_jax import heap
from plm_jax.console import progress
from plm_jax.data.batches import Batches, Split, prefetched
from plm_jax.data.corpus import Corpus
from plm_jax.hardware import jit
from plm_jax.objective import Batch, Objective, Terms, summarize
from plm_jax.settings import Config
from plm_jax.sharding import put_batch
from plm_jax.step import micro_batch

_SEED = 0


class Evaluator:
    def __init__(self, objective: Objective, corpus: Corpus, config: Config, split: Split, mesh: Mesh) -> None:
        rows = math.ceil(config.batch_size / split.micro_batches)
        streams = objective.streams(corpus, config.seq_len, rows, train=False)
        self._batches = Batches(streams, _SEED, dataclasses.replace(split, micro_batches=1))
        self._mesh = mesh

        def terms(params: Any, batch: Batch) -> Any:
            return objective.apply({"params": params}, micro_batch(batch), train=False, progress=jnp.ones(()))

        self._terms = jit(terms)

    def __call__(self, params: Any) -> dict[str, float]:
        count = self._batches.once_through()
        batches = prefetched(lambda index: put_batch(self._batches.in_order(index), self._mesh), range(count))
        sums: Terms | None = None
        with progress("Evaluating", count) as advance:
            for done, batch in enumerate(batches, 1):
                terms = jax.tree.map(np.float64, jax.device_get(self._terms(params, batch)))
                sums = terms if sums is None else optax.tree.add(sums, terms)
                heap.release_gaps()
                advance(done, "")
        return summarize(sums or {})
