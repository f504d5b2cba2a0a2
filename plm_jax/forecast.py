"""What a config would take on a machine, without training it."""

import dataclasses
import functools
import math

import jax

from plm_jax import budget
from plm_jax.config import Request
from plm_jax.data.batches import Split
from plm_jax.data.corpus import Corpus
from plm_jax.data.tokenizer import Vocabulary
from plm_jax.data.word_tokenizer import BYTES
from plm_jax.errors import UserError
from plm_jax.experiment import set_up
from plm_jax.kernels import choose_compute
from plm_jax.machine import UTILIZATION, Machine, named_machine, this_machine
from plm_jax.memory import Footprint
from plm_jax.models.architecture import Architecture
from plm_jax.models.transformer import Compute
from plm_jax.objective import Objective, resolve
from plm_jax.origin import settle
from plm_jax.settings import Config
from plm_jax.step import initial_params
from plm_jax.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class PhasePlan:
    steps: int
    rows: int  # in a step
    row_tokens: int
    rows_per_device: int  # in a micro-batch
    micro_batches: int
    activation_bytes: float  # on each device
    flops: float  # of a step


@dataclasses.dataclass(frozen=True)
class Plan:
    parameters: int
    machine: Machine
    compute: Compute
    fsdp: int
    state_bytes: float  # on each device
    phases: list[PhasePlan]
    peak_flops: float

    @property
    def tokens(self) -> int:
        return sum(phase.steps * phase.rows * phase.row_tokens for phase in self.phases)

    @property
    def memory_bytes(self) -> float:
        return self.state_bytes + max(phase.activation_bytes for phase in self.phases)

    @property
    def seconds(self) -> float:
        """Devices that get filler rows take as long as the others."""
        slots = (each.rows_per_device * each.micro_batches * self.machine.devices / each.rows for each in self.phases)
        flops = sum(phase.steps * phase.flops * padding for phase, padding in zip(self.phases, slots, strict=True))
        return flops / (self.peak_flops * UTILIZATION[self.machine.platform])

    def __str__(self) -> str:
        machine, steps = self.machine, sum(phase.steps for phase in self.phases)
        peak = "stated" if machine.stated_flops else "measured"
        lines = [
            f"Parameters    {self.parameters:,}",
            f"Tokens        {self.tokens:,} in {steps:,} steps, padding included",
            f"Hardware      {machine.describe(self.compute, self.fsdp)}",
            f"Memory        about {self.memory_bytes / 1e9:,.1f} of {machine.memory / 1e9:,.1f} GB per device, "
            f"of which {self.state_bytes / 1e9:,.1f} is weights, gradients and optimizer",
            *(
                f"Micro-batches {phase.micro_batches:,} to a step, of {phase.rows_per_device:,} x {phase.row_tokens:,} "
                f"tokens per device, for {phase.steps:,} steps of {phase.rows:,} rows"
                for phase in self.phases
            ),
            f"Time          about {_duration(self.seconds)}, {_duration(self.seconds / steps)} a step, if it reaches "
            f"{UTILIZATION[machine.platform]:.0%} of the {peak} peak of {self.peak_flops / 1e12:,.2f} TFLOP/s",
        ]
        return "\n".join(lines)


def forecast(request: Request, accelerator: str | None, count: int | None) -> Plan:
    if count is not None and not accelerator:
        raise UserError("--count needs --accelerator, such as --accelerator h100 --count 8.")
    machine = named_machine(accelerator, 1 if count is None else count) if accelerator else this_machine()
    sizes = _from_data if request.config.data.train else _from_settings
    config, objective, parameters, shapes = sizes(request, machine)
    compute = choose_compute(config, objective.arch, machine, train=True, trial=False)
    footprint = Footprint(objective.bulk, compute, machine, config.hardware)
    footprint = footprint.for_training(*max((tokens, rows) for _, rows, tokens in shapes))
    phases = []
    for steps, rows, tokens in shapes:
        each = footprint.micro_batch(tokens, rows)
        micro_batches, flops = math.ceil(rows / (each * machine.devices)), rows * tokens * objective.flops(tokens)
        phases.append(PhasePlan(steps, rows, tokens, each, micro_batches, each * footprint.row(tokens), flops))
    peak = machine.peak_flops(compute.dtype)
    return Plan(parameters, machine, footprint.compute, footprint.fsdp, footprint.state, phases, peak)


_Sizes = tuple[Config, Objective, int, list[tuple[int, int, int]]]  # parameters; each phase's steps, rows and length


def _from_data(request: Request, machine: Machine) -> _Sizes:
    experiment = set_up(request)
    if experiment.config.time:
        experiment = budget.fitted(request, experiment, machine, timed=False)
    config, stretches = experiment.config, experiment.stretches()
    shapes = [(len(each.steps), each.rows, each.row_tokens) for each in stretches]
    example = stretches[0].batches.shuffled(1, Split())
    params = jax.eval_shape(functools.partial(initial_params, experiment.objective, 0), example)
    return config, experiment.objective, sum(leaf.size for leaf in jax.tree.leaves(params)), shapes


def _from_settings(request: Request, machine: Machine) -> _Sizes:
    """The vocabulary is as large as the config allows, and every example fills a row."""
    config, origin, tokenizer = settle(request, None)
    kind, settings = resolve(config.objective)
    if issubclass(kind, Task) or kind.reads is not Corpus or not (config.steps or config.time):
        raise UserError("The size of this run follows from its data. Give data.train.")
    size = tokenizer.vocabulary.size if tokenizer else config.tokenizer.vocab_size + BYTES * config.tokenizer.words
    arch = origin.architecture(config, size) if origin else Architecture.of(config.model, size, config.seq_len)
    objective = kind(settings, arch, Vocabulary(size, 0, 0, 0, 0, None, ()), Compute())
    if config.time:
        config, objective = budget.shaped(dataclasses.replace(request, config=config), objective, machine)
    assert config.steps
    phases = zip(config.all_phases(), config.phase_steps(config.steps), strict=True)
    shapes = [(len(steps), own.batch_size, own.seq_len) for (_, own), steps in phases if steps]
    return config, objective, objective.parameters(), shapes


def _duration(seconds: float) -> str:
    units = ("years", 365.25 * 86_400), ("days", 86_400), ("hours", 3600), ("minutes", 60)
    name, size = next(((name, size) for name, size in units if seconds >= 2 * size), ("seconds", 1))
    return f"{float(f'{seconds / size:.2g}'):,g} {name}"
