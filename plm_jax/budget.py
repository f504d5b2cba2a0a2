"""From `time=` to a size, a batch and a number of steps. They are chosen once and saved, so resuming stays exact."""

import dataclasses
import math
import statistics
import time
from typing import Any

import jax
import numpy as np

from plm_jax import hosts
from plm_jax.config import Request
from plm_jax.console import say
from plm_jax.errors import UserError
from plm_jax.experiment import Experiment, lay_out, with_streams
from plm_jax.folder import RunFolder
from plm_jax.kernels import choose_compute
from plm_jax.loop import Phase
from plm_jax.machine import Machine
from plm_jax.models.architecture import SIZES, Architecture
from plm_jax.objective import Objective
from plm_jax.settings import Config
from plm_jax.sharding import put_batch
from plm_jax.step import State, Trainer

_TOKENS_PER_WEIGHT = 20  # Hoffmann et al. 2022, arXiv 2203.15556
_USEFUL_EPOCHS = 16  # later repeats add little (Muennighoff et al. 2023, arXiv 2305.16264)
_SHAPE_KEYS = {f"model.{key}" for key in ("size", "layers", "width", "heads", "mlp_width", "embedding_width")}
_FEWEST_STEPS = 10
_TRIAL_SECONDS, _TRIAL_STEPS = 2, 100


def recalled(request: Request, folder: RunFolder) -> Request:
    """For a run that has begun: what its time came to. More time extends it in proportion."""
    config = request.config
    if not (config.time and folder.last_step()):
        return request
    record = folder.record()
    if not record.seconds or config.time < record.seconds:
        raise UserError(
            f"{folder.path} began with {'a longer' if record.seconds else 'no'} time, and has {record.steps:,} steps. "
            f"Go on with plm train {folder.path / 'config.yaml'}, or choose another out=."
        )
    start = record.parent["step"] if record.config.branch and record.parent else 0
    steps = start + round((record.steps - start) * config.time / record.seconds)
    chosen = _with_shape(request, record.config.model.size, record.config.batch_size)
    return dataclasses.replace(request, config=_of_length(chosen, steps), typed=request.typed | {"steps"})


def shaped(
    request: Request, objective: Objective, machine: Machine, corpus_tokens: float = math.inf
) -> tuple[Config, Objective]:
    """With the size and the batch that suit the time, where the config leaves them open, and the expected steps."""
    config = request.config
    assert config.time
    dtype = choose_compute(config, objective.arch, machine, train=False, trial=False).dtype
    flops = config.time * hosts.on_lead(lambda: machine.expected_flops(dtype))

    def tokens(arch: Architecture) -> float:
        own = objective.clone(arch=arch)
        return flops / sum(share * own.flops(phase.seq_len) for share, phase in config.all_phases())

    def distance(arch: Architecture) -> float:
        useful = min(tokens(arch), _USEFUL_EPOCHS * corpus_tokens)
        return abs(math.log(useful / arch.layer_weights / _TOKENS_PER_WEIGHT))

    def architecture(size: str) -> Architecture:
        if config.init or config.branch:
            return objective.arch
        model = _with_shape(request, size, config.batch_size).model
        return Architecture.of(model, objective.arch.vocab_size, config.seq_len)

    ladder = {size: architecture(size) for size in SIZES}
    size = min(ladder, key=lambda size: distance(ladder[size]))
    total = tokens(ladder[size])
    rows = 2 ** round(math.log2(math.sqrt(total) / config.seq_len))  # as many tokens in a step as there are steps
    config = _with_shape(request, size, max(config.batch_size, rows, machine.devices))
    step_tokens = config.batch_size * sum(share * phase.seq_len for share, phase in config.all_phases())
    return _of_length(config, max(1, round(total / step_tokens))), objective.clone(arch=ladder[size])


def fitted(request: Request, experiment: Experiment, machine: Machine, *, timed: bool) -> Experiment:
    """With `timed`, the steps follow from a short trial on this machine, and not from an assumed speed."""
    config, seconds, began = experiment.config, experiment.config.time, time.monotonic()
    assert seconds
    corpus_tokens = config.batch_size * config.seq_len / experiment.epochs_per_step
    request = dataclasses.replace(request, config=config)
    config, objective = shaped(request, experiment.objective, machine, corpus_tokens)
    experiment = with_streams(config, experiment.origin, experiment.corpus, objective)
    steps: float = experiment.steps
    if timed and steps > 1:
        say("Timing a few steps, to fit the run to its time.")
        step, evaluation = _trial(experiment)
        left = seconds - 2 * (time.monotonic() - began)  # the run starts up, and evaluates at its end, as the trial did
        steps = min(hosts.exchange(left / (step + evaluation / config.eval.every)))
    if steps < _FEWEST_STEPS:
        raise UserError(
            f"In {seconds:,.0f} seconds this machine cannot start up and make {_FEWEST_STEPS} steps. Give more time, "
            "or a smaller model.size or batch_size."
        )
    start = experiment.origin.model.step if config.branch and experiment.origin else 0
    return dataclasses.replace(experiment, config=_of_length(config, start + int(steps)))


def _with_shape(request: Request, size: Any, batch_size: int) -> Config:
    """What the user gave, and what comes with weights, stays."""
    config, changes = request.config, {}
    if config.fit_to_time and not (config.init or config.branch):
        if request.typed.isdisjoint(_SHAPE_KEYS):
            changes["model"] = config.model.model_copy(update={"size": size})
        if "batch_size" not in request.typed:
            changes["batch_size"] = batch_size  # type: ignore[assignment]
    return config.model_copy(update=changes)


def _of_length(config: Config, steps: int) -> Config:
    return config.model_copy(update={"steps": steps, "time": None})


def _trial(experiment: Experiment) -> tuple[float, float]:
    """The seconds of an average step and of an evaluation, on weights that are then thrown away."""
    trainer, phases = lay_out(experiment)
    state, total = trainer.initial_state(0), 0.0
    for phase in phases:
        state, seconds = _step_seconds(trainer, state, phase)
        total += seconds * len(phase.steps) / experiment.steps
    if experiment.steps > experiment.config.eval.every:  # then its compiling must not count for each
        phases[-1].evaluate(state["params"])
    began = time.monotonic()
    phases[-1].evaluate(state["params"])
    return total, time.monotonic() - began


def _step_seconds(trainer: Trainer, state: State, phase: Phase) -> tuple[State, float]:
    """A batch is built while the step before it runs, as in the loop. The first step compiles."""
    ends: list[float] = []
    batch = put_batch(phase.batches.shuffled(1, phase.split), trainer.mesh)
    while len(ends) < 3 or hosts.on_lead(lambda: len(ends) < _TRIAL_STEPS and ends[-1] - ends[1] < _TRIAL_SECONDS):
        state, _ = trainer.step(state, batch, np.float32(0), np.float32(0))
        batch = put_batch(phase.batches.shuffled(len(ends) + 2, phase.split), trainer.mesh)
        jax.block_until_ready(state)
        ends.append(time.monotonic())
    return state, statistics.median_low(np.diff(ends).tolist())
