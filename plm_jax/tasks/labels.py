"""Label names. They are matched by name and never by order, whatever the case, and 1.0 is 1."""

import collections
import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic

from plm_jax.console import say
from plm_jax.data.cells import as_text
from plm_jax.data.records import Record
from plm_jax.errors import UserError

YES, NO = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n", ""}
POSITIVE = YES | {"+1", "pos", "positive", "equivalent", "duplicate", "paraphrase", "acceptable", "entailment", "spam"}
_NO_VALUE = {"", "NaN", "#N/A", "#DIV/0!", "#NAME?", "#REF!", "#VALUE!"}  # as pandas and spreadsheets write it


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names) or not names:
        raise ValueError("list each label once")
    return names


LabelNames = Annotated[tuple[str, ...], pydantic.AfterValidator(_distinct)]


def label_name(value: Any, where: object) -> str:
    if isinstance(value, list | dict):
        raise UserError(f"{where}: expected a label, found {str(value)[:40]}. Name the right column with data.label.")
    if (name := as_text(value, where).strip()) in _NO_VALUE:
        raise UserError(f"{where}: the label is {name or 'empty'}. Fill it in, or remove the record.")
    return name.lower() if isinstance(value, bool) else name


@functools.lru_cache(2**16)
def key(name: str) -> str:
    """transformers calls unnamed labels LABEL_0, LABEL_1 and so on."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"^(?:label_)?(-?\d+)(?:\.0*)?$|^(\w{3,})\.$", r"\1\2", folded)


def are_same(names: Iterable[str], others: Iterable[str]) -> bool:
    return sorted(map(key, names)) == sorted(map(key, others))


def find_labels(names: Iterable[str], earlier: Sequence[str] | None) -> tuple[str, ...]:
    """Each in its commonest spelling. A starting model with the same labels keeps its order, and so its head."""
    spellings = collections.defaultdict(list)
    for name, _ in collections.Counter(names).most_common():
        spellings[key(name)].append(name)
    for own in [own for own in spellings.values() if len(own) > 1][:5]:
        say(f"{' and '.join(map(repr, own))} are one label. To keep them apart, list all labels in objective.labels.")
    if earlier and are_same(earlier, spellings):
        return tuple(earlier)
    by_number = sorted(spellings, key=lambda name: (int(name) if re.fullmatch(r"-?\d{1,18}", name) else 0, name))
    return tuple(spellings[name][0] for name in by_number)


def scored_labels(records: Sequence[Record]) -> list[str]:
    """Those that soft labels name, once each. A label may have a probability and never be the likeliest."""
    scored = [record.scores for record in records if record.scores]
    if not scored:
        raise UserError(
            f"objective.soft_labels needs records with `scores`, as plm predict writes them in JSON Lines, and "
            f"{records[0].where.file} has none."
        )
    mappings = (each for scores in scored for each in (scores if isinstance(scores, list) else [scores]))
    return list({str(name): None for each in mappings if isinstance(each, dict) for name in each})


def tally(names: Iterable[str], labels: Sequence[str]) -> str:
    counts = collections.Counter(map(key, names))
    listed = ", ".join(f"{label} {counts[key(label)]:,}" for label in labels[:20])
    return f"{len(labels):,} in all: {listed}" + ", ..." * (len(labels) > 20)


class Labels:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._exact = {name: index for index, name in enumerate(names)}
        self._loose = {key(name): index for index, name in enumerate(names)}

    def __contains__(self, name: str) -> bool:
        return key(name) in self._loose

    def index(self, name: str, where: object) -> int:
        if (index := self._exact.get(name, self._loose.get(key(name)))) is None:
            listed = ", ".join(map(repr, self._names[:20])) + ", ..." * (len(self._names) > 20)
            raise UserError(
                f"{where}: the label {name[:40]!r} is not among the model's, which are {listed}. Mend it, or set "
                "objective.labels: in training to all labels, and later to your names for the model's, in its order."
            )
        return index

    def probabilities(self, scores: Any, where: object, *, each: bool = False) -> np.ndarray:
        """From a mapping, which may leave out unlikely labels. They add up to 1, unless `each` stands alone."""
        is_valid = isinstance(scores, dict) and all(isinstance(p, int | float) and 0 <= p <= 1 for p in scores.values())
        if not is_valid or not (each or 0.5 < sum(scores.values()) < 1.05):
            raise UserError(f"{where}: {str(scores)[:60]} does not give labels their probabilities. Mend `scores`.")
        found = np.zeros(len(self._names), np.float32)
        for name, probability in scores.items():
            found[self.index(str(name), where)] += probability
        return found if each else found / found.sum()
