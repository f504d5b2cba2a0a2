"""Which of the labelled candidates a student learns from: each class's most confident, in the training set's ratio."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from plm_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Selection:
    chosen: list[int]  # by class, and the most confident first
    found: dict[str, int]
    quotas: dict[str, int]

    def describe(self) -> str:
        listed = ", ".join(f"{name} {count:,}" for name, count in list(self.found.items())[:20])
        text = f"Pseudo-labels {len(self.chosen):,} in all: {listed}" + ", ..." * (len(self.found) > 20)
        return "\n".join([text, *filter(None, [shortfall(self.found, self.quotas)])])


def shortfall(found: Mapping[str, int], quotas: Mapping[str, int]) -> str:
    short = [f"{name} has {found[name]:,} of {quota:,}" for name, quota in quotas.items() if found[name] < quota]
    if not short:
        return ""
    listed = ", ".join(short[:20]) + ", ..." * (len(short) > 20)
    return f"Short of their quotas: {listed}. A new job could have more select.candidates, or a larger bank."


def quotas_for(sizes: Mapping[str, int], count: int) -> dict[str, int]:
    """They add up to `count`: the largest remainders round up."""
    total = sum(sizes.values())
    shares = {name: divmod(size * count, total) for name, size in sizes.items()}
    left = count - sum(whole for whole, _ in shares.values())
    raised = set(sorted(shares, key=lambda name: -shares[name][1])[:left])
    return {name: whole + (name in raised) for name, (whole, _) in shares.items()}


def select(classes: Sequence[str], confidences: Float[np.ndarray, " N"], quotas: dict[str, int]) -> Selection:
    """One threshold for all would let the easy classes take over."""
    taken: dict[str, list[int]] = {name: [] for name in quotas}
    for index in np.argsort(-confidences, kind="stable").tolist():
        if (name := classes[index]) in taken and len(taken[name]) < quotas[name]:
            taken[name].append(index)
    if not any(taken.values()):
        raise UserError(
            f"Of {len(classes):,} candidates, the teacher gave none a class that has a quota. Raise select.candidates "
            "or select.count, or give a bank that is closer to the task."
        )
    chosen = [index for own in taken.values() for index in own]
    return Selection(chosen, {name: len(own) for name, own in taken.items()}, quotas)
