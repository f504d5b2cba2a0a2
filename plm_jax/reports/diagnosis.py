"""What is wrong with a run, and what to change."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from plm_jax.reports.history import History

_TOKEN_TERMS = "mlm", "lm", "forward"  # whose losses compare with the unigram loss
_STUCK = 0.93  # of the unigram loss
_DIVERGING, _OVERFITTING = 1.2, 1.05  # times the lowest loss
_NOISE = 0.1  # a loss near 0 doubles without meaning anything
_STARVED = _TRUNCATED = 0.2
_WINDOWS, _FEWEST_LINES = 10, 3  # of the log; and lines in a window


class Finding(NamedTuple):
    title: str
    advice: str


def diagnose(run: History) -> list[Finding]:
    return [
        finding for check in (_stuck, _guessing, _diverging, _overfitting, _starved, _cut) for finding in check(run)
    ]


def _stuck(run: History) -> Iterator[Finding]:
    loss = next((run.held_out[name] for name in _TOKEN_TERMS if name in run.held_out), None)
    if loss and (unigram := run.record.unigram_loss) and loss > _STUCK * unigram:
        classic = "The classic encoder sits there for thousands of steps, and the preset fast does not. "
        yield Finding(
            "Stuck at the unigram loss",
            f"The held-out loss is {loss:.2f}, and guessing by token frequency alone gives {unigram:.2f}, so the model "
            f"makes little use of context. {classic * (run.record.arch.style == 'classic')}Train for more steps. If "
            "the curve stays flat, lower optimizer.lr or lengthen optimizer.warmup.",
        )


def _guessing(run: History) -> Iterator[Finding]:
    if counts := run.samples.get("confusion", {}).get("counts"):
        commonest, total = max(map(sum, counts)), sum(map(sum, counts))
        if run.samples["confusion"]["right"] <= commonest < total and not run.samples["confusion"]["merged"]:
            yield Finding(
                "No better than the commonest label",
                f"Always giving that label would be right {commonest / total:.0%} of the time. Check that data.text "
                "and data.label name the right columns. Then try more epochs, or another optimizer.lr.",
            )


def _diverging(run: History) -> Iterator[Finding]:
    losses = run.values("loss")
    size = max(_FEWEST_LINES, len(losses) // _WINDOWS)
    means = [statistics.fmean(losses[end - size : end]) for end in range(len(losses), size - 1, -size)]
    if means and means[0] > _DIVERGING * min(means) + _NOISE:
        yield Finding(
            "Diverging",
            f"The training loss rose from {min(means):.3g} to {means[0]:.3g}. Lower optimizer.lr, which is "
            f"{run.record.config.optimizer.lr:.2g}, to a third, or lengthen optimizer.warmup or set optimizer.clip=1.",
        )


def _overfitting(run: History) -> Iterator[Finding]:
    """A task's held-out loss often rises while its score still improves. That is no fault."""
    held_out, trained = run.curves.get("eval/loss", []), run.curves.get("loss", [])
    if len(held_out) < 2 or run.best_step == held_out[-1][0]:
        return
    step, lowest = min(held_out, key=lambda point: point[1])
    before, after = ([loss for at, loss in trained if (at > step) == later] for later in (False, True))
    is_learning = before and after and statistics.fmean(after[-_WINDOWS:]) < statistics.fmean(before[-_WINDOWS:])
    if is_learning and held_out[-1][1] > _OVERFITTING * lowest + _NOISE / 10:
        kept = f" The best checkpoint, of step {run.best_step:,}, is the one in use." if run.best_step else ""
        yield Finding(
            "Overfitting",
            f"The held-out loss was lowest at step {step:,}, {lowest:.3g}, and is now {held_out[-1][1]:.3g}, while the "
            f"training loss fell. Add data, train for fewer steps, or raise model.dropout.{kept}",
        )


def _starved(run: History) -> Iterator[Finding]:
    waits = run.values("input_wait")
    if len(waits) >= _WINDOWS and (share := statistics.median(waits)) > _STARVED:
        yield Finding(
            "Starved of input",
            f"Training waited for batches {share:.0%} of the time. Keep the token store on a local disk (data.store), "
            "and leave the host some free cores.",
        )


def _cut(run: History) -> Iterator[Finding]:
    if run.record.truncated > _TRUNCATED:
        yield Finding(
            "Heavy truncation",
            f"{run.record.truncated:.0%} of the training examples lost their ends to seq_len="
            f"{run.record.config.seq_len}. Raise seq_len; this model takes up to {run.record.arch.max_positions}.",
        )
