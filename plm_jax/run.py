"""From a config to a finished run: the corpus, the objective, the first state, and then the loop."""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import optax

from plm_jax import hardware
from plm_jax.checkpoint import Saver, restore, saved_steps
from plm_jax.config import Request, flatten
from plm_jax.console import say
from plm_jax.data.batches import Batches, Stream
from plm_jax.data.corpus import Corpus, open_corpus
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.errors import UserError
from plm_jax.evaluate import Evaluator
from plm_jax.folder import Record, RunFolder, differences, experiment, find_checkpoint
from plm_jax.loop import Loop
from plm_jax.metrics import MetricsLog
from plm_jax.models.architecture import Architecture
from plm_jax.models.transformer import Compute
from plm_jax.objective import Objective, resolve
from plm_jax.optim import optimizer
from plm_jax.settings import Config
from plm_jax.sharding import make_mesh, put_batch
from plm_jax.step import State, Trainer

_OWN_MODEL_KEYS = ("model.dropout", "model.attention_dropout")  # all others come with the weights


@dataclasses.dataclass(frozen=True)
class _Origin:
    """The checkpoint that a job starts from: the run's own last one, or that of `init` or `branch`."""

    run: RunFolder
    checkpoint: Path
    record: Record


def prepare(request: Request) -> list[Path]:
    config, origin = _settle(request, None)
    corpus = _open(config, origin)
    _objective(config, _architecture(config, origin, corpus), corpus, Compute()).streams(
        corpus, config.seq_len, config.batch_size, train=True
    )  # caches the row index
    return [store.folder for _, store in corpus.train]


def train(request: Request) -> Path:
    hardware.configure_runtime()
    folder = RunFolder(Path(request.config.out).expanduser())
    with folder.claimed():
        config, origin = _settle(request, folder)
        if not (config.steps or config.epochs):
            raise UserError("Say how long to train, with steps= or epochs=.")
        mesh = make_mesh(config.hardware.fsdp)
        corpus = _open(config, origin)
        arch = _architecture(config, origin, corpus)
        compute = hardware.choose_compute(config.hardware, arch, config.seq_len, train=True)
        split = hardware.choose_split(config.hardware, arch, compute, config.seq_len, config.batch_size)
        objective = _objective(config, arch, corpus, compute)
        streams = objective.streams(corpus, config.seq_len, config.batch_size, train=True)
        steps = config.steps or math.ceil((config.epochs or 0) * _steps_per_epoch(streams))

        start, record = _place_in_history(folder, origin, config, arch, corpus, steps)
        if start == steps:
            say(f"{folder.path} has finished its {steps:,} steps. Give more steps to extend it.")
            return folder.path
        batches = Batches(streams, config.seed, split)
        trainer = Trainer(
            objective, optimizer(config.optimizer, compute.dtype), mesh, put_batch(batches.shuffled(1), mesh)
        )
        say(
            f"Model         {optax.tree.size(trainer.shapes['params']):,} parameters, {arch.layers} layers of {arch.width}\n"
            f"Schedule      {steps:,} steps of {config.batch_size:,} x {config.seq_len} tokens, "
            f"{steps / _steps_per_epoch(streams):,.2f} epochs"
            + (f", going on from step {start:,}\n" if start else "\n")
            + f"Hardware      {split.devices} x {jax.devices()[0].device_kind}, {compute.dtype}, {compute.attention} attention, "
            f"{split.micro_batches} x {split.rows(config.batch_size).shape[1] * split.hosts // split.devices} rows a device"
        )
        state = _first_state(trainer, config.seed, origin, start)
        evaluate = (
            Evaluator(objective, corpus, config.seq_len, config.batch_size, split, mesh) if corpus.held_out else None
        )
        folder.write(record, corpus)
        with (
            contextlib.closing(MetricsLog(folder.path, folder.last_step())) as log,
            contextlib.closing(Saver(folder.checkpoints, config.checkpoint, record.finished)) as saver,
        ):
            Loop(config, steps, trainer, batches, evaluate, saver, log).run(state, start)
    say(f"Finished. The model is in {folder.path}.")
    return folder.path


def _settle(request: Request, folder: RunFolder | None) -> tuple[Config, _Origin | None]:
    """Fills in what the objective and an earlier run decide, and refuses all that can be refused without the text."""
    config = request.config
    _, settings = resolve(config.objective, request.origins)
    config = config.model_copy(
        update={"objective": {"name": "mlm"} | config.objective | settings.model_dump(mode="json")}
    )
    if not config.data.train:
        raise UserError("Say which text to train on: data.train=FILE, FOLDER, 'GLOB' or tfds:NAME.")

    resuming = folder is not None and folder.last_step() > 0
    model = folder.path if folder and resuming else config.init or config.branch
    if model is None:
        Architecture.of(config.model, config.tokenizer.vocab_size, config.seq_len).check_length(config.seq_len)
        return config, None
    run, checkpoint = find_checkpoint(model)
    origin = _Origin(run, checkpoint, run.record())
    if config.init or config.branch:
        config = _inherit(config, request.typed, origin)
    if resuming:
        run.refuse_other(experiment(origin.record.config), experiment(config))
    origin.record.arch.check_length(config.seq_len)
    return config, origin


def _inherit(config: Config, typed: frozenset[str], origin: _Origin) -> Config:
    """Weights bring their architecture and tokenizer. A preset's yield to them; a typed one that differs is a mistake."""
    theirs = origin.record.config
    fixed = [key for key in typed if key.startswith(("model.", "tokenizer.")) and key not in _OWN_MODEL_KEYS]
    fixed += ["optimizer.name", "objective.name"] if config.branch else []
    saved, asked = (
        {key: dict(flatten(side.model_dump())).get(key) for key in sorted(fixed)} for side in (theirs, config)
    )
    if lines := differences(saved, asked):
        raise UserError(f"These settings come with the weights in {origin.run.path}, and cannot change:\n{lines}")
    dropout = config.model.model_dump(include={key.removeprefix("model.") for key in _OWN_MODEL_KEYS})
    return config.model_copy(update={"model": theirs.model.model_copy(update=dropout), "tokenizer": theirs.tokenizer})


def _open(config: Config, origin: _Origin | None) -> Corpus:
    path = Path(config.tokenizer.path).expanduser() if config.tokenizer.path else None
    tokenizer = origin.run.tokenizer() if origin else Tokenizer.load(path) if path else None
    corpus = open_corpus(config.data, tokenizer or config.tokenizer)
    say(corpus.describe())
    return corpus


def _architecture(config: Config, origin: _Origin | None, corpus: Corpus) -> Architecture:
    if origin:
        return origin.record.arch.with_dropout(config.model)
    return Architecture.of(config.model, corpus.tokenizer.vocabulary.size, config.seq_len)


def _objective(config: Config, arch: Architecture, corpus: Corpus, compute: Compute) -> Objective:
    kind, settings = resolve(config.objective)
    return kind(settings, arch, corpus.tokenizer.vocabulary, compute)


def _steps_per_epoch(streams: dict[str, Stream]) -> float:
    first = next(iter(streams.values()))
    return sum(first.sizes) / first.batch_size


def _place_in_history(
    folder: RunFolder, origin: _Origin | None, config: Config, arch: Architecture, corpus: Corpus, steps: int
) -> tuple[int, Record]:
    """The step to go on from, and the record of the run as it will now be."""
    record = Record(config, arch, corpus.identity(), steps, [], None, corpus.unigram_loss())
    if origin is None:
        return 0, record
    saved, step = origin.record, int(origin.checkpoint.name)
    if not folder.last_step():
        if config.branch and steps <= step:
            raise UserError(f"{origin.checkpoint} is at step {step:,}, so the branch needs more steps than {steps:,}.")
        parent = {"run": str(origin.run.path), "step": step, "parent": saved.parent}
        return step if config.branch else 0, dataclasses.replace(record, parent=parent)

    # A run may grow longer. A shorter one would be another schedule, and is refused like any other change.
    folder.refuse_other(
        dict(flatten({"data": saved.data, "steps": saved.steps})),
        dict(flatten({"data": record.data, "steps": min(steps, saved.steps)})),
    )
    if steps > saved.steps:
        say(
            f"Extending the run from {saved.steps:,} to {steps:,} steps; from here the rate follows the longer schedule."
        )
    finished = [*saved.finished, step] if step == saved.steps else saved.finished
    return step, dataclasses.replace(record, parent=saved.parent, finished=finished)


def _first_state(trainer: Trainer, seed: int, origin: _Origin | None, start: int) -> State:
    if origin and start:
        return restore(origin.checkpoint, trainer.shapes)
    state = trainer.initial_state(seed)
    if origin:
        state["params"] = restore(origin.checkpoint, {"params": trainer.shapes["params"]})["params"]
    return state
