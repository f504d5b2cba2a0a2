"""Fitting a run into its devices' memory: how far the state is split, rematerialization, and micro-batches."""

import dataclasses
import math

import numpy as np

from plm_jax.data.word_tokenizer import WORD_LENGTH
from plm_jax.errors import UserError
from plm_jax.machine import Machine
from plm_jax.models.architecture import Architecture
from plm_jax.models.transformer import Compute
from plm_jax.settings import HardwareSettings

_USABLE = 0.7  # of a device's memory, since these estimates are rough
_STATE_SHARE = 0.2  # of it; a larger state is split
_CPU_TOKENS = 4096  # in a micro-batch; more gains no speed on a CPU
_CPU_BYTES = 3e9
_CHUNKED_LOGITS = 16_384  # for each token, where the loss is sampled or takes a few tokens at a time
_FEWEST_TOKENS = 2048  # in a micro-batch; with fewer, an accelerator loses more time than rematerializing takes
_SPLIT_BYTES, _WHOLE_BYTES = 16, 6  # for each parameter: weights, moments and sums; one gradient and the compute copy


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Bytes on each device."""

    arch: Architecture
    compute: Compute
    machine: Machine
    settings: HardwareSettings

    @property
    def fsdp(self) -> int:
        devices, fsdp = self.machine.devices, self.settings.fsdp
        if fsdp and devices % fsdp:
            raise UserError(f"hardware.fsdp={fsdp} does not divide the number of devices, which is {devices}.")
        least = _SPLIT_BYTES * self.arch.parameters / (_STATE_SHARE * self.machine.memory)
        ways = [ways for ways in range(1, devices + 1) if devices % ways == 0 == self.arch.width % ways]
        return fsdp or next((each for each in ways if each >= least), ways[-1])

    @property
    def state(self) -> float:
        return self.arch.parameters * (_SPLIT_BYTES / self.fsdp + _WHOLE_BYTES)

    def row(self, tokens: int) -> float:
        """What the backward pass keeps. With rematerialization that is each layer's input, and one whole layer."""
        arch, compute = self.arch, self.compute
        scores = 3 * arch.heads * tokens if compute.attention == "xla" else 0
        layer = 20 * arch.width + 5 * arch.mlp_width + scores
        layers = arch.layers * arch.width + 2 * layer if compute.remat else arch.layers * layer
        if arch.bilm:
            layers = 4 * WORD_LENGTH * arch.bilm.features + arch.layers * 30 * arch.mlp_width
        logits = arch.vocab_size if arch.network == "an encoder" else min(arch.vocab_size, _CHUNKED_LOGITS)
        return tokens * (layers + 2 * logits) * np.dtype(compute.dtype).itemsize

    def _rows_in_memory(self, tokens: int) -> int:
        return int((_USABLE * self.machine.memory - self.state) / self.row(tokens))

    def for_training(self, tokens: int, rows: int) -> "Footprint":
        """With rematerialization if it is needed. `rows` are those of a step, and `tokens` those of the longest row."""
        fewest = 1 if self.machine.platform == "cpu" else math.ceil(_FEWEST_TOKENS / tokens)
        wanted = min(self.settings.micro_batch or fewest, math.ceil(rows / self.machine.devices))
        remat = self._rows_in_memory(tokens) < wanted if self.settings.remat is None else self.settings.remat
        chosen = dataclasses.replace(self, compute=dataclasses.replace(self.compute, remat=remat))
        if not self.settings.micro_batch and (needed := chosen.state + chosen.row(tokens)) > self.machine.memory:
            raise UserError(
                f"One row of {tokens:,} tokens and the model's state need about {needed / 1e9:,.1f} GB on each device, "
                f"and a device has {self.machine.memory / 1e9:,.1f}. Choose a smaller model or seq_len, or more "
                "devices. To try all the same, set hardware.micro_batch=1."
            )
        return chosen

    def micro_batch(self, tokens: int, rows: int) -> int:
        """Rows to a device at a time, such that the `rows` of a step make even micro-batches."""
        limit = self._rows_in_memory(tokens)
        if self.machine.platform == "cpu":
            limit = min(limit, _CPU_TOKENS // tokens, int(_CPU_BYTES / self.row(tokens)))
        each = rows / self.machine.devices
        return math.ceil(each / math.ceil(each / (self.settings.micro_batch or max(1, limit))))
