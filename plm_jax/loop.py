"""The training loop. It knows no objective."""

import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from plm_jax import heap
from plm_jax.checkpoint import Saver
from plm_jax.console import progress, say
from plm_jax.data.batches import Batches, Split, prefetched
from plm_jax.errors import TrainingError
from plm_jax.metrics import MetricsLog, as_held_out, listed
from plm_jax.objective import Batch, summarize
from plm_jax.optim import learning_rate
from plm_jax.settings import Config
from plm_jax.sharding import put_batch
from plm_jax.step import Outcome, State, Trainer


@dataclasses.dataclass(frozen=True)
class Phase:
    """Steps that share one shape. All phases of a run share the optimizer and the schedule."""

    config: Config
    steps: range
    batches: Batches
    split: Split
    evaluate: Callable[[Any], dict[str, float]]


@dataclasses.dataclass
class Loop:
    config: Config
    steps: int
    trainer: Trainer
    saver: Saver
    log: MetricsLog

    def run(self, state: State, start: int, phases: Sequence[Phase]) -> None:
        """Trains from step `start` + 1 to the end. After Ctrl-C or SIGTERM it saves and raises KeyboardInterrupt."""
        config, steps = self.config, range(start + 1, self.steps + 1)

        def fetch(step: int) -> tuple[Phase, Batch]:
            phase = next(phase for phase in phases if step in phase.steps)
            return phase, put_batch(phase.batches.shuffled(step, phase.split), self.trainer.mesh)

        meter = _Meter()
        unread: list[tuple[int, Outcome]] = []
        with _stop_requests() as stop, progress("Training", self.steps, start) as advance:
            for step, (phase, batch) in zip(steps, prefetched(fetch, steps), strict=True):
                rate, done = np.float32(self._rate(step)), np.float32((step - 1) / self.steps)
                state, outcome = self.trainer.step(state, batch, rate, done)
                unread.append((step, outcome))

                stopping, last = stop.is_set(), step == self.steps
                evaluating = last or step % config.eval.every == 0
                saving = last or stopping or _falls_on(step, config.checkpoint.every, config.checkpoint.keep_every)
                score = None
                # A step's figures are read once the next step is under way, so that the device never waits.
                while len(unread) > (0 if evaluating or saving else 1):
                    read, outcome = unread.pop(0)
                    figures = self._figures(read, outcome, meter)
                    advance(read, f"step {read:,}  loss {figures['loss']:.3f}  {meter.rate:,.0f} tokens/s")
                    if read == step and evaluating:
                        held_out = self.held_out_figures(step, phase, state)
                        figures, score = figures | as_held_out(held_out), self.trainer.objective.rank(held_out)
                        meter.restart()
                    if read == 1 or read % config.log.every == 0 or (read == step and evaluating):
                        self.log.write(read, figures)
                heap.release_gaps()

                if saving or self.saver.is_best(score):
                    if not _all_finite(state):
                        raise self._diverged(step, "the weights are")
                    self.saver.save(step, state, score)
                if stopping and not last:
                    say(f"Saving step {step:,} and stopping. The same command resumes.")
                    raise KeyboardInterrupt

    def _rate(self, step: int) -> float:
        return learning_rate(self.config.optimizer, step, self.steps)

    def _figures(self, step: int, outcome: Outcome, meter: "_Meter") -> dict[str, float]:
        outcome = jax.device_get(outcome)
        meter.add(int(outcome["tokens"]))
        figures = summarize(outcome["terms"]) | {"grad_norm": float(outcome["grad_norm"])}
        if not math.isfinite(figures["loss"] + figures["grad_norm"]):
            raise self._diverged(step, "the loss or its gradient is")
        return figures | {"lr": self._rate(step), "tokens_per_second": round(meter.rate, 1)}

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
    """Tokens a second, padding left out, over the last few seconds."""

    def __init__(self) -> None:
        self.rate = 0.0
        self.restart()

    def restart(self) -> None:
        self._since, self._tokens = time.perf_counter(), 0

    def add(self, tokens: int) -> None:
        self._tokens += tokens
        seconds = time.perf_counter() - self._since
        if seconds > 1 or not self.rate:
            self.rate = self._tokens / seconds
            self.restart()


def _falls_on(step: int, *periods: int | None) -> bool:
    return any(period and step % period == 0 for period in periods)


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event. A second acts as it usually would."""
    stop = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()  # Python allows handlers only there
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread}

    def put_back() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def request(*_: object) -> None:
        stop.set()
        put_back()

    for number in usual:
        signal.signal(number, request)
    try:
        yield stop
    finally:
        put_back()
