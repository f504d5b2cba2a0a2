"""The training loop. It knows no objective."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from plm_jax import heap, hosts
from plm_jax.checkpoint import Saver
from plm_jax.console import progress, say
from plm_jax.data.batches import Batches, Split, prefetched
from plm_jax.errors import TrainingError
from plm_jax.metrics import MetricsLog, as_held_out, listed
from plm_jax.objective import Batch, summarize
from plm_jax.optim import learning_rate
from plm_jax.settings import Config
from plm_jax.sharding import on_any_host, put_batch
from plm_jax.step import Outcome, State, Trainer

_PROFILED_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Phase:
    """Steps that share one shape. All phases of a run share the optimizer and the schedule."""

    config: Config
    steps: range
    batches: Batches
    split: Split
    evaluate: Callable[[Any], dict[str, float]]
    flops: float  # for each token


@dataclasses.dataclass
class Loop:
    config: Config
    steps: int
    trainer: Trainer
    saver: Saver
    log: MetricsLog
    peak_flops: float

    def run(self, state: State, start: int, phases: Sequence[Phase], stop: threading.Event) -> None:
        """Trains from step `start` + 1 to the end. Once any host sets `stop`, it saves and raises KeyboardInterrupt."""
        config, steps = self.config, range(start + 1, self.steps + 1)

        def fetch(step: int) -> tuple[Phase, Batch]:
            phase = next(phase for phase in phases if step in phase.steps)
            return phase, put_batch(phase.batches.shuffled(step, phase.split), self.trainer.mesh)

        meter = _Meter()
        unread: list[tuple[int, Phase, Outcome]] = []
        with contextlib.ExitStack() as profile, progress("Training", self.steps, start) as advance:
            for step, (phase, batch) in zip(steps, meter.waiting_for(prefetched(fetch, steps)), strict=True):
                rate, done = np.float32(self._rate(step)), np.float32((step - 1) / self.steps)
                self._profile(step, state, profile)
                vote = on_any_host(stop.is_set(), self.trainer.mesh)
                state, outcome = self.trainer.step(state, batch, rate, done)
                unread.append((step, phase, outcome))

                stopping, last = bool(vote), step == self.steps
                evaluating = last or step % config.eval.every == 0
                saving = last or stopping or _falls_on(step, config.checkpoint.every, config.checkpoint.keep_every)
                score = None
                # A step's figures are read once the next step is under way, so that the device never waits.
                while len(unread) > (0 if evaluating or saving else 1):
                    read, own_phase, outcome = unread.pop(0)
                    figures = self._figures(read, own_phase, outcome, meter)
                    speed = f"{meter.rate:,.0f} tokens/s  MFU {figures['mfu']:.0%}"
                    advance(read, f"step {read:,}  loss {figures['loss']:.3f}  {speed}")
                    if read == step and evaluating:
                        held_out = self.held_out_figures(step, phase, state)
                        figures, score = figures | as_held_out(held_out), self.trainer.objective.rank(held_out)
                        meter.restart()
                    if read == 1 or read % config.log.every == 0 or (read == step and evaluating):
                        self.log.write(read, figures)
                heap.release_gaps()
                self.saver.check()

                if saving or self.saver.is_best(score):
                    if not _all_finite(state):
                        raise self._diverged(step, "the weights are")
                    self.log.send()
                    self.saver.save(step, state, score)
                if stopping and not last:
                    say(f"Saving step {step:,} and stopping. The same command resumes.")
                    raise KeyboardInterrupt

    def _profile(self, step: int, state: State, profile: contextlib.ExitStack) -> None:
        first = self.config.log.profile
        if first and step in (first, first + _PROFILED_STEPS) and hosts.is_lead():
            jax.block_until_ready(state)
            profile.close()
            if step == first:
                profile.enter_context(jax.profiler.trace(self.log.events_folder))

    def _rate(self, step: int) -> float:
        return learning_rate(self.config.optimizer, step, self.steps)

    def _figures(self, step: int, phase: Phase, outcome: Outcome, meter: "_Meter") -> dict[str, float]:
        outcome = jax.device_get(outcome)
        meter.add(int(outcome["tokens"]))
        figures = summarize(outcome["terms"]) | {"grad_norm": float(outcome["grad_norm"])}
        if not math.isfinite(figures["loss"] + figures["grad_norm"]):
            raise self._diverged(step, "the loss or its gradient is")
        speed = {
            "tokens_per_second": round(meter.rate, 1),
            "mfu": float(f"{meter.rate * phase.flops / self.peak_flops:.3g}"),
            "input_wait": round(meter.input_wait, 3),
        }
        return figures | {"lr": self._rate(step)} | speed

    def held_out_figures(self, step: int, phase: Phase, state: State) -> dict[str, float]:
        figures = phase.evaluate(state["params"])
        if not math.isfinite(figures.get("loss", 0)):
            raise self._diverged(step, "the held-out loss is")
        if figures:
            say(f"Step {step:,}, held out: {listed(figures)}")
        return figures

    def _diverged(self, step: int, what: str) -> TrainingError:
        return TrainingError(
            f"At step {step:,} {what} not finite, so the run stopped and that step was not saved. Lower optimizer.lr "
            "or set optimizer.clip, and give a new out=. Pre-training can go on from its last checkpoint, with "
            f"branch={self.config.out} in place of any init=."
        )


class _Meter:
    """Tokens a second, padding left out, and the share of time spent waiting for batches, over the last second."""

    def __init__(self) -> None:
        self.rate = self.input_wait = 0.0
        self.restart()

    def restart(self) -> None:
        self._since, self._tokens, self._waited = time.perf_counter(), 0, 0.0

    def waiting_for[Item](self, items: Iterator[Item]) -> Iterator[Item]:
        asked = time.perf_counter()
        for item in items:
            self._waited += time.perf_counter() - asked
            yield item
            asked = time.perf_counter()

    def add(self, tokens: int) -> None:
        self._tokens += tokens
        seconds = time.perf_counter() - self._since
        if seconds > 1 or not self.rate:
            self.rate, self.input_wait = self._tokens / seconds, self._waited / seconds
            self.restart()


def _falls_on(step: int, *periods: int | None) -> bool:
    return any(period and step % period == 0 for period in periods)


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
