"""Steps of a config on its real data, for bench/table.py.

python bench/real_steps.py tokens|flops|idle PRESET KEY=VALUE...
"""

import itertools
import sys
import time
import types
from unittest import mock

from turns import serve

import plm_jax
from plm_jax import heap
from plm_jax.config import load_config, parse_overrides


def turns_of(unit, preset, overrides):
    """Two seconds of steps, with their batches built meanwhile. Padding does not count."""
    heap.keep_freed_memory()
    import numpy as np

    from plm_jax.data.batches import prefetched
    from plm_jax.experiment import lay_out, set_up
    from plm_jax.sharding import put_batch

    trainer, (phase, *_) = lay_out(set_up(load_config(preset, overrides)))
    state = trainer.initial_state(0)
    batches = prefetched(lambda step: put_batch(phase.batches.shuffled(step, phase.split), trainer.mesh), phase.steps)
    for turn in itertools.count():
        began, counts = time.perf_counter(), []
        while time.perf_counter() - began < 2 or len(counts) < (2 if turn else 8):
            state, outcome = trainer.step(state, next(batches), np.float32(1e-4), np.float32(0))
            counts.append(int(outcome["tokens"]))
        yield sum(counts) * (phase.flops if unit == "flops" else 1)


def idle(preset, overrides):
    """Prints the seconds of the whole loop when its steps do nothing: input, logs, checkpoints and the report."""
    heap.keep_freed_memory()
    from plm_jax.loop import Loop

    real_run, results = Loop.run, []

    def run(loop, state, *rest):
        real = loop.trainer

        def step(*arguments):
            if not results:
                results.extend([real.step(*arguments), time.perf_counter()])
            return results[0]

        loop.trainer = types.SimpleNamespace(step=step, mesh=real.mesh, objective=real.objective)
        real_run(loop, state, *rest)

    with mock.patch.object(Loop, "run", run):
        plm_jax.train(preset, **overrides)
    print(time.perf_counter() - results[1])


if __name__ == "__main__":
    unit, preset, *words = sys.argv[1:]
    if unit == "idle":
        idle(preset, parse_overrides(words))
    else:
        serve(turns_of(unit, preset, parse_overrides(words)))
