"""A class, or any number of classes, for a text or a pair of texts."""

import collections
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import optax
from jax.nn import log_softmax, one_hot
from jaxtyping import Array

from plm_jax.console import say
from plm_jax.data.cells import as_list
from plm_jax.data.columns import Needs
from plm_jax.data.records import Record
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.errors import UserError
from plm_jax.objective import Term, Terms, register
from plm_jax.settings import Settings
from plm_jax.tasks.labels import (
    NO,
    POSITIVE,
    YES,
    LabelNames,
    Labels,
    find_labels,
    key,
    label_name,
    scored_labels,
    tally,
)
from plm_jax.tasks.pieces import Piece
from plm_jax.tasks.task import (
    Comparison,
    DeviceFields,
    Prediction,
    Section,
    Task,
    TaskSettings,
    softmax,
    whole_text,
    with_label,
)

_COLUMNS = (
    "label labels",
    "goldlabel class classes category categories target sentiment intent quality isduplicate y 标签 类别 分类",
    "topic topics tag tags polarity emotion",
    "情感 情感倾向 情绪 意图 类型",
)
_SEPARATORS = re.compile(r"\s*[,;|，；、]\s*")


class ClassifySettings(TaskSettings):
    labels: LabelNames | None = None  # in order; found if unset
    multi_label: bool | None = None  # any number of labels to a text; found if unset
    pair: bool | None = None  # whether an example is two texts; found if unset
    symmetric: bool = False  # a decoder then reads a pair in both orders
    soft_labels: bool = False  # learns from a record's `scores`, where it has them
    metric: Literal["accuracy", "f1", "macro_f1", "mcc", "loss"] | None = None  # chooses the best checkpoint


@register("classify")
class Classify(Task):
    Settings: ClassVar[type[Settings]] = ClassifySettings
    exported_as: ClassVar[str] = "ForSequenceClassification"
    reads_speakers: ClassVar[bool] = True

    @classmethod
    def needs(cls, settings: Any) -> Needs:
        is_label = Labels(settings.labels or ()).__contains__
        return Needs(_COLUMNS, pair=settings.pair, scores=settings.soft_labels, is_label=is_label)

    @classmethod
    def parse(cls, record: Record, *, labelled: bool) -> Record:
        """The label becomes a name, which may be empty, or a list of names."""
        label, where = record.label, record.where
        if not labelled:
            return record
        if isinstance(label, dict):  # a column for each label
            marks = {name: key(str(value).strip()) for name, value in label.items() if value is not None}
            if odd := [name for name, mark in marks.items() if mark not in YES | NO]:
                raise UserError(f"{where}: {odd[0]} is {str(label[odd[0]])[:40]!r}. Columns of labels hold 0 or 1.")
            return with_label(record, [name for name, mark in marks.items() if mark in YES])
        if (names := as_list(label)) is not None:
            names = [label_name(name, where) for name in names]
            if len(names) > 2 and set(map(key, names)) <= YES | NO:  # a 0 or 1 for each label
                names = [str(index) for index, mark in enumerate(names) if key(mark) in YES]
            return with_label(record, names)
        return with_label(record, "" if label is None or not str(label).strip() else label_name(label, where))

    @classmethod
    def fit(cls, settings: Any, records: Sequence[Record], earlier: Section) -> dict[str, Any]:
        multi_label = _is_multi_label(records) if settings.multi_label is None else settings.multi_label
        if all(
            isinstance(each.label, list) and len(each.label) == 2 and {*map(key, each.label)} <= {"0", "1"}
            for each in records
        ):
            raise UserError(f"{records[0].where}: [0, 1] may list labels or mark them. Give the labels' names.")
        names = [name for record in records for name in _names(record, multi_label)]
        scored = scored_labels(records) if settings.soft_labels else []
        labels = settings.labels or find_labels(names + scored, earlier.get("labels"))
        if not settings.labels:
            _check_classes(labels, len(names), records[0].where.file)
        if multi_label and settings.metric == "mcc":
            raise UserError("objective.metric=mcc is not defined for several labels to a text. Choose f1.")
        say(f"Labels        {tally(names, labels)}" + "; any number to a text" * multi_label)
        if lone := [name for name, count in collections.Counter(map(key, names)).items() if count == 1]:
            say(f"  Only one example each, which may be a slip: {', '.join(map(repr, lone[:20]))}")
        pair = records[0].text_pair is not None
        return {
            "labels": labels,
            "multi_label": multi_label,
            "pair": pair,
            "metric": "f1" if multi_label else "accuracy",
        }

    @classmethod
    def stratum(cls, record: Record) -> Any:
        return key(record.label) if isinstance(record.label, str) else tuple(sorted(map(key, record.label)))

    @property
    def outputs(self) -> int:
        return len(self.settings.labels)

    def targets(self, records: Sequence[Record]) -> np.ndarray:
        """Each record's label numbers, filled up with -1."""
        labels, multi_label = Labels(self.settings.labels), self.settings.multi_label
        own = [sorted({labels.index(name, each.where) for name in _names(each, multi_label)}) for each in records]
        most = max(1, *map(len, own))
        return np.array([numbers + [-1] * (most - len(numbers)) for numbers in own], np.int32)

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer, seq_len: int) -> list[list[Piece]]:
        encoded, labels = super().encode(records, tokenizer, seq_len), Labels(self.settings.labels)
        if self.settings.soft_labels and records[0].label is not None:
            for record, (piece,) in zip(records, encoded, strict=True):
                scores = record.scores or dict.fromkeys(_names(record, self.settings.multi_label), 1)
                piece.facts["scores"] = labels.probabilities(scores, record.where, each=self.settings.multi_label)
        return encoded

    def terms(self, logits: Array, fields: DeviceFields) -> Terms:
        if self.settings.multi_label:
            wanted = fields.get("scores", one_hot(fields["targets"], self.outputs).sum(axis=-2))
            losses = optax.sigmoid_binary_cross_entropy(logits, wanted).mean(axis=-1)
        elif "scores" in fields:
            losses = optax.kl_divergence(log_softmax(logits), fields["scores"])
        else:
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, fields["targets"][..., 0])
        return {"classify": Term.over(losses, fields["present"])}

    def predict(
        self, records: Sequence[Record], pieces: list[list[Piece]], outputs: list[list[np.ndarray]]
    ) -> list[Prediction]:
        names, logits = self.settings.labels, np.array([own[0] for own in outputs], np.float64)
        scores = np.exp(-np.logaddexp(0, -logits)) if self.settings.multi_label else softmax(logits, axis=1)
        return [
            {"label": self._chosen(row), "scores": dict(zip(names, own.tolist(), strict=True))}
            for row, own in zip(logits, scores.round(6), strict=True)
        ]

    def _chosen(self, logits: np.ndarray) -> str | list[str]:
        names = self.settings.labels
        return [names[i] for i in np.flatnonzero(logits > 0)] if self.settings.multi_label else names[logits.argmax()]

    def figures(
        self, records: Sequence[Record], pieces: list[list[Piece]], outputs: list[list[np.ndarray]]
    ) -> dict[str, float]:
        """Without the scores, which for thousands of classes would take gigabytes."""
        return self.score(records, [{"label": self._chosen(own[0])} for own in outputs])

    def compare(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Iterator[Comparison]:
        names, is_multi = self.settings.labels, self.settings.multi_label
        for record, prediction, target in zip(records, predictions, self.targets(records).tolist(), strict=True):
            expected = [name for index, name in enumerate(names) if index in target] if is_multi else [names[target[0]]]
            found = prediction["label"] if is_multi else [prediction["label"]]
            error = sum(abs((name in expected) - prediction["scores"][name]) for name in {*expected} ^ {*found})
            pair = ", ".join(expected), ", ".join(found)
            yield Comparison(error, [(whole_text(record), *pair)], [] if is_multi else [pair])

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> dict[str, float]:
        from sklearn import metrics

        gold, names = self.targets(records), self.settings.labels
        found = self.targets([with_label(r, p["label"]) for r, p in zip(records, predictions, strict=True)])
        if self.settings.multi_label:
            gold, found = (np.array([np.isin(range(len(names)), row) for row in side]) for side in (gold, found))
            main: dict[str, Any] = {"average": "micro"}
            seen = np.flatnonzero((gold | found).any(axis=0)).tolist() or [0]
        else:
            gold, found = gold[:, 0], found[:, 0]
            positive = [index for index, name in enumerate(names) if key(name) in POSITIVE]
            main = {"pos_label": positive[0]} if (len(names), len(positive)) == (2, 1) else {"average": "macro"}
            seen = np.union1d(gold, found).tolist()
        figures = {
            "accuracy": metrics.accuracy_score(gold, found),
            "f1": metrics.f1_score(gold, found, zero_division=0, **main),
            "macro_f1": metrics.f1_score(gold, found, labels=seen, average="macro", zero_division=0),
        }
        if not self.settings.multi_label:
            figures["mcc"] = metrics.matthews_corrcoef(gold, found) if len(seen) > 1 else 0
        return {name: float(value) for name, value in figures.items()}


def _names(record: Record, multi_label: bool) -> list[str]:
    label = record.label
    if multi_label:
        return label if isinstance(label, list) else _parts(label)
    if isinstance(label, list) and len(label) != 1:
        raise UserError(f"{record.where}: {len(label)} labels, where one is needed. See objective.multi_label.")
    return label if isinstance(label, list) else [label_name(label, record.where)]


def _parts(label: str) -> list[str]:
    return list(filter(None, _SEPARATORS.split(label.removeprefix("[").removesuffix("]").strip())))


def _is_multi_label(records: Sequence[Record]) -> bool:
    """`a, b` is two labels if `a` or `b` is also found alone; `1,5` only if both are."""
    if any(isinstance(record.label, list) and len(record.label) != 1 for record in records):
        return True
    values = {key(record.label) for record in records if isinstance(record.label, str)}
    parts = [set(_parts(value)) for value in values]
    alone = {name for own in parts if len(own) == 1 for name in own}
    return any(own <= alone if all(map(str.isdecimal, own)) else own & alone for own in parts if len(own) > 1)


def _check_classes(labels: Sequence[str], examples: int, file: object) -> None:
    if len(labels) < 2:
        raise UserError(f"{file} has only the label {''.join(labels)!r}. Name the right column with data.label.")
    fractions = sum(bool(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", name)) for name in labels)
    if len(labels) > 0.8 * max(examples, 20) or fractions > max(10, math.ceil(len(labels) / 2)):
        raise UserError(
            f"{file} has {len(labels):,} labels for {examples:,} examples, such as {labels[-1][:40]!r}. Name the "
            "right column with data.label, use `regress` for numbers, or list them in objective.labels."
        )
