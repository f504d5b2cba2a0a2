"""From a config to a finished run: the corpus, the objective, the first state, and then the loop."""

import contextlib
import dataclasses
import math
from pathlib import Path

import jax
from flax.traverse_util import flatten_dict

from plm_jax import hardware
from plm_jax.checkpoint import Saver, restore
from plm_jax.config import Request
from plm_jax.console import say
from plm_jax.data.batches import Batches, Stream
from plm_jax.data.corpus import Corpus, open_corpus
from plm_jax.errors import UserError
from plm_jax.evaluate import Evaluator
from plm_jax.folder import Record, RunFolder
from plm_jax.loop import Loop, Phase
from plm_jax.metrics import MetricsLog
from plm_jax.models.architecture import Architecture
from plm_jax.models.transformer import Compute
from plm_jax.objective import Objective, resolve
from plm_jax.optim import optimizer
from plm_jax.origin import Origin, place_in_history, settle
from plm_jax.settings import Config
from plm_jax.sharding import make_mesh, put_batch
from plm_jax.step import State, Trainer
from plm_jax.transfer import Weights, fit


@dataclasses.dataclass(frozen=True)
class Experiment:
    """All that a config means on any machine."""

    config: Config
    origin: Origin | None
    corpus: Corpus
    objective: Objective
    streams: list[dict[str, Stream]]  # for each of the config's `all_phases`

    @property
    def data_seed(self) -> int:
        return (self.config.seed + (self.origin.stage(self.config) if self.origin else 0) * 0x9E3779B9) % 2**32

    @property
    def epochs_per_step(self) -> float:
        firsts = [next(iter(streams.values())) for streams in self.streams]
        shares = [share for share, _ in self.config.all_phases()]
        return sum(share * first.batch_size / first.mix.epoch for share, first in zip(shares, firsts, strict=True))

    @property
    def steps(self) -> int:
        return self.config.steps or math.ceil(round((self.config.epochs or 0) / self.epochs_per_step, 6)) or 1


def set_up(request: Request, folder: RunFolder | None = None) -> Experiment:
    config, origin, tokenizer = settle(request, folder)
    corpus = open_corpus(config.data, tokenizer or config.tokenizer)
    say(corpus.describe())
    vocabulary = corpus.tokenizer.vocabulary
    arch = origin.architecture(config) if origin else Architecture.of(config.model, vocabulary.size, config.seq_len)
    kind, settings = resolve(config.objective)
    objective = kind(settings, arch, vocabulary, Compute())
    streams = [objective.streams(corpus, own.seq_len, own.batch_size, train=True) for _, own in config.all_phases()]
    return Experiment(config, origin, corpus, objective, streams)


def lay_out(experiment: Experiment) -> tuple[Trainer, list[Phase]]:
    """Decides how this machine runs the experiment."""
    config, arch = experiment.config, experiment.objective.arch
    mesh = make_mesh(config.hardware.fsdp)
    compute = hardware.choose_compute(config, arch, train=True)
    objective = experiment.objective.clone(compute=compute)
    phases = []
    for (_, own), steps, streams in zip(
        config.all_phases(), config.phase_steps(experiment.steps), experiment.streams, strict=True
    ):
        batches = Batches(streams, experiment.data_seed)
        split = hardware.choose_split(own, arch, compute, batches.usual_rows())
        phases.append(Phase(own, steps, batches, split, Evaluator(objective, experiment.corpus, own, split, mesh)))
    example = put_batch(phases[0].batches.shuffled(1, phases[0].split), mesh)
    trainer = Trainer(objective, optimizer(config.optimizer, compute.dtype), mesh, example)
    return trainer, [phase for phase in phases if phase.steps]


def prepare(request: Request) -> list[Path]:
    return [store.folder for _, store in set_up(request).corpus.train]


def train(request: Request) -> Path:
    if not (request.config.steps or request.config.epochs):
        raise UserError("Say how long to train, with steps= or epochs=.")
    hardware.cache_compiled_programs()
    folder = RunFolder(Path(request.config.out).expanduser())
    with folder.claimed():
        experiment = set_up(request, folder)
        config, corpus, steps = experiment.config, experiment.corpus, experiment.steps
        record = Record(config, experiment.objective.arch, corpus.identity(), steps, corpus.unigram_loss())
        start, record = place_in_history(experiment.origin, record, request)
        if start == steps:
            say(f"{folder.path} has finished its {steps:,} steps. Give more steps to extend it.")
            return folder.path

        trainer, phases = lay_out(experiment)
        say(_describe(experiment, trainer, phases, start))
        state, carried = _first_state(trainer, config.seed, experiment.origin, start)
        folder.write(record, corpus, carried)
        with (
            contextlib.closing(MetricsLog(folder.path, folder.last_step())) as log,
            contextlib.closing(Saver(folder.checkpoints, config.checkpoint, record.kept)) as saver,
        ):
            Loop(config, steps, trainer, saver, log).run(state, start, phases)
        for name, (before, after) in log.before_and_after().items():
            say(f"{name}: {before:.3f} before, {after:.3f} after ({after - before:+.3f})")
    say(f"Finished. The model is in {folder.path}.")
    return folder.path


def _first_state(trainer: Trainer, seed: int, origin: Origin | None, start: int) -> tuple[State, Weights]:
    """With it, the inherited heads that this objective has no use for. They are kept for exports and later runs."""
    if origin is None:
        return trainer.initial_state(seed), {}
    if start and origin.model.run:
        return restore(origin.model.location, trainer.shapes), origin.model.run.carried()
    fitted = fit(origin.weights(), trainer.shapes["params"], origin.model.name)
    if fitted.fresh:
        say(f"{origin.model.name} has no {' or '.join(fitted.fresh)}, so that starts untrained.")
    return trainer.initial_state(seed, fitted.taken), fitted.unused


def _describe(experiment: Experiment, trainer: Trainer, phases: list[Phase], start: int) -> str:
    arch, compute = trainer.objective.arch, trainer.objective.compute
    parameters = sum(leaf.size for leaf in flatten_dict(trainer.shapes["params"]).values())
    lines = [
        f"Model         {parameters:,} parameters, {arch.layers} layers of width {arch.width}",
        f"Hardware      {jax.device_count()} x {jax.devices()[0].device_kind}, {compute.dtype}, "
        f"{compute.attention} attention",
        f"Schedule      {experiment.steps:,} steps, {experiment.steps * experiment.epochs_per_step:,.2f} epochs"
        + (f", going on from step {start:,}" if start else ""),
    ]
    for phase in phases:
        size, length = phase.config.batch_size, phase.config.seq_len
        lines.append(
            f"  to step {phase.steps[-1]:,}: batches of {size:,} x {length} tokens, "
            f"{phase.split.per_device(size)} rows to a device at a time"
        )
    return "\n".join(lines)
