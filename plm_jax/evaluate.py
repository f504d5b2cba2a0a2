"""An objective's terms over held-out text. Every example counts once, with seeds that no run or machine changes."""

import dataclasses
import functools
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from plm_jax import heap
from plm_jax.console import progress
from plm_jax.data.batches import Batches, Split, prefetched
from plm_jax.data.material import Material
from plm_jax.hardware import jit
from plm_jax.objective import Batch, Objective, Terms, summarize
from plm_jax.settings import Config
from plm_jax.sharding import Peers, on_each_device, put_batch
from plm_jax.step import summed_over_micro_batches

_SEED = 0


class Evaluator:
    """Figures for a general corpus, if there is one, are named `general/...`."""

    def __init__(self, objective: Objective, corpus: Material, config: Config, split: Split, mesh: Mesh) -> None:
        rows = split.per_device(config.batch_size) * split.devices
        self._texts, crowd = {}, 1
        for prefix, part in corpus.held_out_parts().items():
            streams = objective.streams(part, config.seq_len, rows, train=False)
            crowd = min(stream.usual_per_row for stream in streams.values())
            streams = {name: dataclasses.replace(s, batch_size=s.batch_size * crowd) for name, s in streams.items()}
            self._texts[prefix] = Batches(streams, _SEED)
        self._split = dataclasses.replace(split, share=Fraction(1, crowd))
        self._mesh, self._derived = mesh, objective.derived

        def terms(params: Any, batch: Batch, peers: Peers) -> Any:
            apply = functools.partial(
                objective.apply, {"params": peers.whole(params)}, train=False, progress=jnp.ones(())
            )
            return peers.sum(summed_over_micro_batches(apply, batch, peers))

        self._terms = jit(functools.partial(on_each_device, terms, mesh))

    def __call__(self, params: Any) -> dict[str, float]:
        means = {prefix: summarize(self._sums(params, batches)) for prefix, batches in self._texts.items()}
        return {
            prefix + name: value for prefix, own in means.items() for name, value in (own | self._derived(own)).items()
        }

    def _sums(self, params: Any, batches: Batches) -> Terms:
        count = batches.once_through()
        placed = prefetched(lambda index: put_batch(batches.in_order(index, self._split), self._mesh), range(count))
        sums: Terms = {}
        with progress("Evaluating", count) as advance:
            for done, batch in enumerate(placed, 1):
                terms = jax.tree.map(np.float64, jax.device_get(self._terms(params, batch)))
                sums = optax.tree.add(sums, terms) if sums else terms
                heap.release_gaps()
                advance(done, "")
        return sums
