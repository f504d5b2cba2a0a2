"""From a config to a finished run: the corpus, the objective, the first state, and then the loop."""

import contextlib
import dataclasses
import math
from pathlib import Path

import jax

from plm_jax import hardware
from plm_jax.checkpoint import Saver, restore
from plm_jax.config import Request
from plm_jax.console import say
from plm_jax.data.batches import Batches, Split, Stream
from plm_jax.data.corpus import Corpus, open_corpus
from plm_jax.errors import UserError
from plm_jax.evaluate import Evaluator
from plm_jax.folder import Record, RunFolder
from plm_jax.loop import Loop
from plm_jax.metrics import MetricsLog
from plm_jax.models.architecture import Architecture
from plm_jax.models.transformer import Compute
from plm_jax.objective import Objective, resolve
from plm_jax.optim import optimizer
from plm_jax.origin import Origin, place_in_history, settle
from plm_jax.settings import Config
from plm_jax.sharding import make_mesh, put_batch
from plm_jax.step import State, Trainer


@dataclasses.dataclass(frozen=True)
class Experiment:
    """All that a config means on any machine."""

    config: Config
    origin: Origin | None
    corpus: Corpus
    objective: Objective
    streams: dict[str, Stream]

    @property
    def steps_per_epoch(self) -> float:
        first = next(iter(self.streams.values()))
        return sum(first.sizes) / first.batch_size

    @property
    def steps(self) -> int:
        return self.config.steps or math.ceil((self.config.epochs or 0) * self.steps_per_epoch)


@dataclasses.dataclass(frozen=True)
class Engine:
    """An experiment laid out on this machine."""

    objective: Objective
    split: Split
    batches: Batches
    trainer: Trainer


def set_up(request: Request, folder: RunFolder | None = None) -> Experiment:
    config, origin, tokenizer = settle(request, folder)
    corpus = open_corpus(config.data, tokenizer or config.tokenizer)
    say(corpus.describe())
    vocabulary = corpus.tokenizer.vocabulary
    if origin:
        arch = origin.record.arch.with_dropout(config.model)
    else:
        arch = Architecture.of(config.model, vocabulary.size, config.seq_len)
    kind, settings = resolve(config.objective)
    objective = kind(settings, arch, vocabulary, Compute())
    streams = objective.streams(corpus, config.seq_len, config.batch_size, train=True)
    return Experiment(config, origin, corpus, objective, streams)


def build_engine(experiment: Experiment) -> Engine:
    config, arch = experiment.config, experiment.objective.arch
    mesh = make_mesh(config.hardware.fsdp)
    compute = hardware.choose_compute(config.hardware, arch, config.seq_len, train=True)
    split = hardware.choose_split(config.hardware, arch, compute, config.seq_len, config.batch_size)
    objective = experiment.objective.clone(compute=compute)
    batches = Batches(experiment.streams, config.seed, split)
    trainer = Trainer(objective, optimizer(config.optimizer, compute.dtype), mesh, put_batch(batches.shuffled(1), mesh))
    return Engine(objective, split, batches, trainer)


def prepare(request: Request) -> list[Path]:
    return [store.folder for _, store in set_up(request).corpus.train]


def train(request: Request) -> Path:
    if not (request.config.steps or request.config.epochs):
        raise UserError("Say how long to train, with steps= or epochs=.")
    hardware.configure_runtime()
    folder = RunFolder(Path(request.config.out).expanduser())
    with folder.claimed():
        experiment = set_up(request, folder)
        config, corpus, steps = experiment.config, experiment.corpus, experiment.steps
        record = Record(config, experiment.objective.arch, corpus.identity(), steps, corpus.unigram_loss())
        start, record = place_in_history(experiment.origin, record)
        if start == steps:
            say(f"{folder.path} has finished its {steps:,} steps. Give more steps to extend it.")
            return folder.path

        engine = build_engine(experiment)
        say(_describe(experiment, engine, start))
        state = _first_state(engine.trainer, config.seed, experiment.origin, start)
        evaluate = None
        if corpus.held_out:
            evaluate = Evaluator(engine.objective, corpus, config, engine.split, engine.trainer.mesh)
        folder.write(record, corpus)
        with (
            contextlib.closing(MetricsLog(folder.path, folder.last_step())) as log,
            contextlib.closing(Saver(folder.checkpoints, config.checkpoint, record.finished)) as saver,
        ):
            Loop(config, steps, engine.trainer, engine.batches, evaluate, saver, log).run(state, start)
    say(f"Finished. The model is in {folder.path}.")
    return folder.path


def _first_state(trainer: Trainer, seed: int, origin: Origin | None, start: int) -> State:
    if origin and start:
        return restore(origin.checkpoint, trainer.shapes)
    state = trainer.initial_state(seed)
    if origin:
        state["params"] = restore(origin.checkpoint, {"params": trainer.shapes["params"]})["params"]
    return state


def _describe(experiment: Experiment, engine: Engine, start: int) -> str:
    config, arch, compute, split = experiment.config, engine.objective.arch, engine.objective.compute, engine.split
    parameters = sum(leaf.size for leaf in jax.tree.leaves(engine.trainer.shapes["params"]))
    rows = split.rows(config.batch_size).shape[1] * split.hosts // split.devices
    return (
        f"Model         {parameters:,} parameters, {arch.layers} layers of width {arch.width}\n"
        f"Schedule      steps {start + 1:,} to {experiment.steps:,}, each {config.batch_size:,} x {config.seq_len} "
        f"tokens; {experiment.steps / experiment.steps_per_epoch:,.2f} epochs\n"
        f"Hardware      {split.devices} x {jax.devices()[0].device_kind}, {compute.dtype}, {compute.attention} "
        f"attention; a device takes {rows} rows at a time, {split.micro_batches} x a step"
    )
