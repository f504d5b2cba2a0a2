"""From a config to a finished run: the experiment, the first state, and then the loop."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from plm_jax import budget, hardware, hosts
from plm_jax.bucket import locate
from plm_jax.checkpoint import Saver, restore
from plm_jax.config import Request
from plm_jax.console import optional, say
from plm_jax.data.columns import Columns
from plm_jax.data.dataset import Dataset
from plm_jax.data.prepare import ArrayTask
from plm_jax.errors import OutageError, TrainingError, UserError
from plm_jax.experiment import Experiment, lay_out, set_up
from plm_jax.folder import REPORT, Record, RunFolder
from plm_jax.loop import Loop, Phase
from plm_jax.machine import this_machine
from plm_jax.metrics import MetricsLog, as_held_out, held_out_figures, listed
from plm_jax.origin import place_in_history
from plm_jax.probe import check_probe, with_probe
from plm_jax.rates import with_fitted_rates
from plm_jax.reports.diagnosis import diagnose
from plm_jax.reports.history import History
from plm_jax.reports.page import write_page
from plm_jax.reports.samples import with_samples
from plm_jax.signals import stop_requests
from plm_jax.step import State, Trainer
from plm_jax.transfer import Weights, fit


def prepare(request: Request, task: ArrayTask | None) -> list[Path]:
    return set_up(request, task=task).corpus.stores


def train(request: Request, columns: Columns | None = None) -> Path:
    """`columns` are those of the user's own file, if a task's training file was made from one."""
    hardware.cache_compiled_programs()
    folder = RunFolder(locate(request.config.out))
    if (store := request.config.data.store) and f"{locate(store).absolute()}/".startswith(f"{folder.path.absolute()}/"):
        raise UserError(f"data.store={store} lies inside the run folder. Stores serve many runs, so keep it outside.")
    with folder.claimed() as check_claim:
        check_probe(request.config)
        seconds, request = request.config.time, budget.recalled(request, folder)
        experiment = set_up(request, folder)
        if experiment.config.time:
            experiment = budget.fitted(request, experiment, this_machine(), timed=True)
        corpus, steps = experiment.corpus, experiment.steps
        config = with_fitted_rates(experiment.config, request.typed, steps, experiment.arch.width)
        experiment = dataclasses.replace(experiment, config=config)
        columns = columns or corpus.columns
        record = Record(config, experiment.arch, corpus.identity(), steps, corpus.unigram_loss(), columns)
        record = dataclasses.replace(record, seconds=seconds, truncated=experiment.truncated)
        start, record = place_in_history(experiment.origin, record, request)
        facts = {"the text": record.data, "the tokenizer": corpus.tokenizer.digest, "the last checkpoint": start}
        hosts.require_same(facts, "Give all hosts the same files.")
        if start == steps:
            say(f"{folder.path} has finished its {steps:,} steps. Give more steps to extend it.")
            hosts.on_lead(lambda: None if (folder.path / REPORT).exists() else _report(folder, check_claim))
            return folder.path

        trainer, phases = lay_out(experiment)
        phases = with_probe(experiment, with_samples(experiment, phases, trainer.mesh, folder), trainer.mesh)
        say(_describe(experiment, trainer, phases, start))
        with hardware.explaining_exhaustion(phases[-1].split.per_device(config.batch_size)):
            _run(experiment, record, folder, check_claim, trainer, phases, start)
    if best := folder.best_step():
        say(f"The best checkpoint, which will be used, is step {best:,}: {listed(held_out_figures(folder.path, best))}")
    say(f"Finished. The model is in {folder.path}, with its {REPORT}.")
    return folder.path


def _report(folder: RunFolder, check_claim: Callable[[], None]) -> None:
    with optional("The report"):
        check_claim()
        write_page([history := History.of(folder, folder.path.absolute().name)], folder.path / REPORT)
        for finding in diagnose(history):
            say(f"{finding.title}. {finding.advice}")


@contextlib.contextmanager
def _reporting(folder: RunFolder, check_claim: Callable[[], None]) -> Iterator[None]:
    """A run that stops early gets its report too, unless other hosts are waiting to leave."""
    try:
        yield
    except (KeyboardInterrupt, TrainingError) as error:
        if hosts.count() == 1 and not isinstance(error, OutageError):
            _report(folder, check_claim)
        raise
    hosts.on_lead(lambda: _report(folder, check_claim))


def _run(
    experiment: Experiment,
    record: Record,
    folder: RunFolder,
    check_claim: Callable[[], None],
    trainer: Trainer,
    phases: list[Phase],
    start: int,
) -> None:
    config, corpus = experiment.config, experiment.corpus
    peak_flops = this_machine().peak_flops(trainer.objective.compute.dtype)  # any timing comes before other work
    compiling = trainer.compile()
    state, carried = _first_state(experiment, trainer, start)
    check_claim()
    hosts.on_lead(lambda: folder.write(record, corpus, carried))
    with contextlib.ExitStack() as stack:
        stopping = stack.enter_context(contextlib.ExitStack())  # it lasts until the last save is complete
        stack.enter_context(_reporting(folder, check_claim))
        log = stack.enter_context(contextlib.closing(MetricsLog(folder.path, folder.last_step(), check_claim)))
        saver = stack.enter_context(Saver(folder.checkpoints, config.checkpoint, record.kept))
        loop = Loop(config, experiment.steps, trainer, saver, log, peak_flops)
        if config.init and not start and not isinstance(corpus, Dataset):  # at the length of the figures that follow
            log.write(0, as_held_out(loop.held_out_figures(0, phases[-1], state)))
        compiling.result()
        loop.run(state, start, phases, stopping.enter_context(stop_requests()))
        for name, (before, after) in log.before_and_after().items():
            say(f"{name}: {before:.3f} before, {after:.3f} after ({after - before:+.3f})")


def _first_state(experiment: Experiment, trainer: Trainer, start: int) -> tuple[State, Weights]:
    """With it, the inherited heads that this objective has no use for. They are kept for exports and later runs."""
    config, origin = experiment.config, experiment.origin
    if origin is None:
        return trainer.initial_state(config.seed), {}
    if start and origin.model.run:
        return restore(origin.model.location, trainer.shapes), origin.model.run.carried()
    weights = trainer.objective.inherit(
        origin.weights(trainer.mesh), origin.model.config.objective, config.objective["name"]
    )
    weights |= trainer.objective.adopt(origin.companion_weights())
    fitted = fit(weights, trainer.shapes["params"], origin.model.name)
    if fitted.fresh:
        say(f"{origin.model.name} has no {' or '.join(fitted.fresh)}, so that starts untrained.")
    return trainer.initial_state(config.seed, fitted.taken), fitted.unused


def _describe(experiment: Experiment, trainer: Trainer, phases: list[Phase], start: int) -> str:
    arch, compute = trainer.objective.arch, trainer.objective.compute
    parameters = sum(leaf.size for leaf in jax.tree.leaves(trainer.shapes["params"]))
    lines = [
        f"Model         {parameters:,} parameters, {arch.layers} layers of width {arch.width}",
        f"Hardware      {this_machine().describe(compute, trainer.mesh.shape['fsdp'])}"
        + f", on {hosts.count()} hosts" * (hosts.count() > 1),
        f"Schedule      {experiment.steps:,} steps, {experiment.steps * experiment.epochs_per_step:,.2f} epochs, "
        f"peak rate {experiment.config.optimizer.lr:.2g}" + (f", going on from step {start:,}" if start else ""),
    ]
    for phase in phases:
        size, length = phase.config.batch_size, phase.batches.row_tokens(phase.config.seq_len)
        lines.append(
            f"  to step {phase.steps[-1]:,}: batches of {size:,}, "
            f"{phase.split.per_device(size)} rows of {length} tokens to a device at a time"
        )
    return "\n".join(lines)
