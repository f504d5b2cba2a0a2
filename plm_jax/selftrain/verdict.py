"""Whether self-training helped: the models' figures over seeds, in numbers and in words."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from scipy import stats

from plm_jax.selftrain.selection import shortfall

Seeds = Mapping[str, Mapping[str, Any]]  # by folder, then by model: its `parameters`, `validation` and `test`
MODELS = ("teacher", "baseline", "student")
_FEWEST_EXAMPLES = 50  # below that, one example is two points


def summarize(seeds: Seeds, metric: str) -> dict[str, Any]:
    """`best` is the folder to serve: the best seed of the model that is better on average. No test score enters."""
    first = next(iter(seeds.values()))
    models = [name for name in MODELS if name in first]
    parts = [part for part in ("validation", "test") if first["teacher"][part]]
    scores = {m: {part: [seed[m][part][metric] for seed in seeds.values()] for part in parts} for m in models}
    rivals = [name for name in models if first[name]["parameters"] <= first["student"]["parameters"]]
    served = max(rivals, key=lambda name: _sign(metric) * round(statistics.mean(scores[name]["validation"]), 9))
    best = max(seeds, key=lambda name: _sign(metric) * seeds[name][served]["validation"][metric])
    return {"metric": metric, "scores": scores, "served": served, "best": f"{best}/{served}"}


def in_words(summary: Mapping[str, Any], seeds: Seeds, sizes: Mapping[str, int]) -> str:
    metric, scores = summary["metric"], summary["scores"]
    part = "test" if "test" in scores["teacher"] else "validation"
    unit, digits = (1, 3) if metric == "loss" else (100, 1)

    def shown(values: list[float]) -> str:
        spread = f" ± {unit * statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
        return f"{unit * statistics.mean(values):.{digits}f}{spread}"

    rival = "baseline" if "baseline" in scores else "teacher"
    student, before = scores["student"][part], scores[rival][part]
    gains = [_sign(metric) * (new - old) for new, old in zip(student, before, strict=True)]
    who = "the teacher" if rival == "teacher" else "the same model trained on the labels alone"
    lines = [
        f"{_finding(gains, sizes[part])} The student's {part} {metric} is {shown(student)}, against {shown(before)} "
        f"for {who}: {unit * (statistics.mean(student) - statistics.mean(before)):+.{digits}f}, and better in "
        f"{sum(gain > 0 for gain in gains)} of {len(gains)} seeds."
    ]
    gap = _sign(metric) * (statistics.mean(scores["teacher"][part]) - statistics.mean(before))
    if gap > 0:
        lines.append(f"That closes {statistics.mean(gains) / gap:.0%} of the gap to the teacher.")
    lines += ["", f"{metric:<10}" + "".join(f"{f'{name} ({sizes[name]:,})':>22}" for name in scores["teacher"])]
    lines += [f"{name:<10}" + "".join(f"{shown(v):>22}" for v in own.values()) for name, own in scores.items()] + [""]
    if part == "validation":
        lines.append(
            "Validation data also chose the checkpoints, which flatters all scores. For fair ones, give data.test."
        )
    for name, seed in seeds.items():
        if short := shortfall(**seed["pseudo_labels"]):
            lines.append(f"{name}: {short}")
    among = " of the models that are no larger than the student" * (
        summary["served"] != "teacher" and rival != "teacher"
    )
    lines.append(f"This folder serves {summary['best']}: the {summary['served']} is the best on validation{among}.")
    return "\n".join(lines)


def _finding(gains: list[float], examples: int) -> str:
    if examples < _FEWEST_EXAMPLES:
        return f"{examples} examples are too few to tell whether self-training helped."
    if len(gains) == 1:
        return "One seed cannot tell a gain from chance; seeds=3 can."
    mean, error = statistics.mean(gains), statistics.stdev(gains) / math.sqrt(len(gains))
    if abs(mean) <= stats.t.ppf(0.95, len(gains) - 1) * max(error, 1 / examples):
        return "Self-training made no clear difference."
    return "Self-training helped." if mean > 0 else "Self-training did harm."


def _sign(metric: str) -> int:
    return -1 if metric == "loss" else 1
