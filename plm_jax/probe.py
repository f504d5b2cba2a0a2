"""Downstream quality while pre-training: at each evaluation a copy of the encoder is fine-tuned briefly, and scored."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from plm_jax import heap
from plm_jax.config import Request, load_config
from plm_jax.console import progress, say
from plm_jax.data.dataset import hold_out
from plm_jax.errors import UserError
from plm_jax.experiment import Experiment, lay_out, set_up_task
from plm_jax.loop import Phase
from plm_jax.objective import resolve
from plm_jax.optim import learning_rate
from plm_jax.settings import Config, ProbeSettings, keys_under
from plm_jax.sharding import put_batch
from plm_jax.tasks.setup import read_files, records_of
from plm_jax.tasks.task import Task


def _request(config: Config) -> Request | None:
    probe = config.probe
    if not probe.model_dump(exclude_defaults=True):
        return None
    data = probe.model_dump(exclude={"task", "steps"}, exclude_defaults=True)
    if issubclass(resolve({"name": config.objective.get("name", "mlm")})[0], Task):
        raise UserError("A probe is for pre-training. Leave out the probe settings.")
    request = load_config(probe.task, {"data": data, "init": None, "steps": probe.steps})
    if not request.config.data.train:
        raise UserError("Say which labelled file to probe with: probe.train=FILE.")
    own = {"seq_len": min(request.config.seq_len, config.seq_len), "hardware": config.hardware}
    return dataclasses.replace(request, config=request.config.model_copy(update=own))


def check_probe(config: Config) -> None:
    """A fault in its files should not wait until the corpus is tokenized."""
    if request := _request(config):
        kind, settings = resolve(request.config.objective)
        if not issubclass(kind, Task):
            raise UserError(f"probe.task={config.probe.task} is not a task. Name one, such as classify or tag.")
        with keys_under("probe", ProbeSettings):
            train, evaluation = read_files(kind, settings, request.config)
            kind.fit(settings, records := records_of(train), {})
            if not evaluation and not hold_out(records, request.config.data, kind.stratum, kind.group)[1]:
                raise UserError(f"{records[0].where.file} is too small to hold any of it out. Give data.eval.")


def with_probe(experiment: Experiment, phases: list[Phase], mesh: Mesh) -> list[Phase]:
    """Their evaluations gain the figures `probe/...`. Training itself is left exactly as it was."""
    if (request := _request(experiment.config)) is None:
        return phases
    say("For the probe:")
    task = set_up_task(request, None, experiment.corpus.tokenizer, experiment.arch)
    trainer, (own,) = lay_out(task, mesh)

    def probe(params: Any) -> dict[str, float]:
        copy = {
            name: jnp.copy(array) for name, array in flatten_dict({"backbone": params["backbone"]}, sep="/").items()
        }
        state = trainer.initial_state(task.config.seed, copy)
        with progress("Probing", task.steps) as advance:
            for step in own.steps:
                batch = put_batch(own.batches.shuffled(step, own.split), trainer.mesh)
                rate, done = learning_rate(task.config.optimizer, step, task.steps), (step - 1) / task.steps
                state, outcome = trainer.step(state, batch, np.float32(rate), np.float32(done))
                outcome["grad_norm"].block_until_ready()
                heap.release_gaps()
                advance(step, "")
        return {f"probe/{name}": value for name, value in own.evaluate(state["params"]).items() if np.isfinite(value)}

    def both(evaluate: Callable[[Any], dict[str, float]]) -> Callable[[Any], dict[str, float]]:
        return lambda params: evaluate(params) | probe(params)

    return [dataclasses.replace(phase, evaluate=both(phase.evaluate)) for phase in phases]
