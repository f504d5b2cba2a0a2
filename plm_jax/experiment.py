"""What a config means: its data, its objective and its batches; and how this machine runs that."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from plm_jax import hardware
from plm_jax.config import Request
from plm_jax.console import say
from plm_jax.data.batches import Batches, Split, Stream
from plm_jax.data.dataset import Dataset
from plm_jax.data.material import Material
from plm_jax.data.prepare import ArrayTask
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.errors import UserError
from plm_jax.evaluate import Evaluator
from plm_jax.folder import RunFolder
from plm_jax.inference import Inference, TaskEvaluator
from plm_jax.kernels import choose_compute
from plm_jax.loop import Phase
from plm_jax.machine import this_machine
from plm_jax.memory import Footprint
from plm_jax.models.architecture import Architecture
from plm_jax.models.transformer import Compute
from plm_jax.objective import Objective, resolve
from plm_jax.optim import optimizer
from plm_jax.origin import Origin, settle
from plm_jax.settings import Config
from plm_jax.sharding import make_mesh, put_batch
from plm_jax.step import Trainer
from plm_jax.tasks.setup import fitted_settings, open_dataset, with_chosen_share, with_defaults
from plm_jax.tasks.task import Task, count_truncated, describe


@dataclasses.dataclass(frozen=True)
class Experiment:
    """All that a config means on any machine."""

    config: Config
    origin: Origin | None
    corpus: Material
    arch: Architecture  # of the model that results; the objective's may have a smaller word table
    objective: Objective
    streams: list[dict[str, Stream]]  # for each of the config's `all_phases`
    truncated: float = 0  # the share of a task's training examples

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

    def stretches(self) -> list["Stretch"]:
        phases = zip(self.config.all_phases(), self.config.phase_steps(self.steps), self.streams, strict=True)
        stretches = []
        for (_, own), steps, streams in phases:
            batches = Batches(streams, self.data_seed)
            stretches.append(Stretch(own, steps, batches.usual_rows(steps), batches.row_tokens(own.seq_len), batches))
        return [stretch for stretch in stretches if stretch.steps]


@dataclasses.dataclass(frozen=True)
class Stretch:
    """A phase, before it is laid out on a machine."""

    config: Config
    steps: range
    rows: int  # that a step usually has
    row_tokens: int
    batches: Batches


def set_up(request: Request, folder: RunFolder | None = None, task: ArrayTask | None = None) -> Experiment:
    if not request.config.data.train:
        raise UserError("Say what to train on: data.train=FILE, FOLDER, 'GLOB' or tfds:NAME.")
    config, origin, tokenizer = settle(request, folder)
    kind, settings = resolve(config.objective)

    def architecture(tokenizer: Tokenizer) -> Architecture:
        size = tokenizer.vocabulary.size
        arch = origin.architecture(config, size) if origin else Architecture.of(config.model, size, config.seq_len)
        kind.check(arch, tokenizer.vocabulary)
        return arch

    if issubclass(kind, Task):
        if tokenizer is None:
            raise UserError("Say which model to fine-tune, with init=. From random weights, give tokenizer.path.")
        return set_up_task(dataclasses.replace(request, config=config), origin, tokenizer, architecture(tokenizer))
    kind.reads.check_keys(config.data)
    corpus = kind.reads.open(config.data, tokenizer or config.tokenizer, task)
    say(corpus.describe())
    asked, settings = settings, kind.fitted(settings, corpus)
    for key, value in asked:
        if f"objective.{key}" in request.typed and value not in (None, getattr(settings, key)):
            raise UserError(f"objective.{key} follows from the data, which gives another value. Leave it out.")
    config = config.model_copy(update={"objective": config.objective | settings.model_dump(mode="json")})
    objective = kind(settings, architecture(corpus.tokenizer), corpus.tokenizer.vocabulary, Compute())
    return with_streams(config, origin, corpus, objective)


def with_streams(config: Config, origin: Origin | None, corpus: Material, objective: Objective) -> Experiment:
    streams = [objective.streams(corpus, own.seq_len, own.batch_size, train=True) for _, own in config.all_phases()]
    return Experiment(config, origin, corpus, objective.arch, objective, streams)


def set_up_task(request: Request, origin: Origin | None, tokenizer: Tokenizer, arch: Architecture) -> Experiment:
    """The config gains what follows from the data, such as the labels."""
    config = request.config
    kind, settings = resolve(config.objective)
    assert issubclass(kind, Task)
    config = config.model_copy(update={"data": with_chosen_share(config.data, request.typed)})
    dataset = open_dataset(kind, settings, config, tokenizer)
    say(dataset.describe())
    earlier = origin.model.config.objective if origin else {}
    settings = fitted_settings(kind, settings, dataset, config, arch, earlier)
    task = kind(settings, arch, tokenizer.vocabulary, Compute())
    train, held_out = (
        task.pieces(own, tokenizer, config.seq_len) if own else [] for own in (dataset.train, dataset.held_out)
    )
    for title, encoded in ("Training", train), ("Held out", held_out):
        if encoded:
            say(f"{title:<14}{describe(task, encoded, config.seq_len)}")
    if not any(own[0].usable for own in train):
        raise UserError(f"{dataset.train[0].where}: no answer is in its context, here or further on. Check data.label.")
    task = task.narrowed(train + held_out) if config.init else task
    streams = task.streams(train, config.seq_len, config.batch_size, train=True)
    config = with_defaults(config, request.origins, arch, streams["examples"].mix.epoch)
    config = config.model_copy(update={"objective": config.objective | settings.model_dump(mode="json")})
    return Experiment(config, origin, dataset, arch, task, [streams], count_truncated(train) / len(train))


def lay_out(experiment: Experiment, mesh: Mesh | None = None) -> tuple[Trainer, list[Phase]]:
    """Decides how this machine runs the experiment."""
    config, arch, stretches = experiment.config, experiment.objective.arch, experiment.stretches()
    machine = this_machine()
    compute = choose_compute(config, arch, machine, train=True)
    footprint = Footprint(experiment.objective.bulk, compute, machine, config.hardware)
    footprint = footprint.for_training(*max((stretch.row_tokens, stretch.rows) for stretch in stretches))
    mesh, objective = mesh or make_mesh(footprint.fsdp), experiment.objective.clone(compute=footprint.compute)
    phases = []
    for each in stretches:
        split = hardware.split(footprint.micro_batch(each.row_tokens, each.rows), each.config.batch_size)
        evaluate = _evaluator(objective, experiment.corpus, each.config, split, mesh)
        phases.append(Phase(each.config, each.steps, each.batches, split, evaluate, objective.flops(each.row_tokens)))
    example = put_batch(phases[0].batches.shuffled(1, phases[0].split), mesh)
    rule = optimizer(config.optimizer, footprint.compute.dtype, arch.layers)
    trainer = Trainer(objective, rule, mesh, example, config.optimizer.frozen)
    if config.optimizer.frozen and len(trainer.shapes["params"]) == 1:
        raise UserError("This objective has no head, so with optimizer.frozen nothing would be trained.")
    return trainer, phases


def _evaluator(
    objective: Objective, corpus: Material, config: Config, split: Split, mesh: Mesh
) -> Callable[[Any], dict[str, float]]:
    if not isinstance(corpus, Dataset):
        return Evaluator(objective, corpus, config, split, mesh)
    assert isinstance(objective, Task)
    return TaskEvaluator(Inference(objective, corpus.tokenizer, config, mesh), corpus.held_out)
