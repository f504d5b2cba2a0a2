"""The best of several choices. Each is paired with the text and scored alone, as in BERT on SWAG.

An example's choices lie side by side on a last axis, so packing never parts them.
"""

import dataclasses
import itertools
import string
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from plm_jax.data.cells import as_list, as_text
from plm_jax.data.columns import TEXTS, Needs
from plm_jax.data.records import Record
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.errors import UserError
from plm_jax.models.transformer import pick
from plm_jax.objective import Term, Terms, register
from plm_jax.settings import Settings
from plm_jax.tasks.labels import key, label_name
from plm_jax.tasks.pieces import Piece, fitted, side_by_side
from plm_jax.tasks.task import (
    Comparison,
    DeviceFields,
    Prediction,
    Section,
    Task,
    TaskSettings,
    columns_as_rows,
    softmax,
    whole_text,
)

_COLUMNS = ("label answer answerkey answerrightending correct 答案",)
_JOINED = ("premise question", "context question", "article question", "passage question", "startphrase", "sent1 sent2")


class ChoiceSettings(TaskSettings):
    # what labels count from, or that they are the choice's text; found if unset
    numbering: Literal["0", "1", "A", "text"] | None = None
    metric: Literal["accuracy", "loss"] = "accuracy"  # chooses the best checkpoint


@register("choice")
class Choice(Task):
    Settings: ClassVar[type[Settings]] = ChoiceSettings
    exported_as: ClassVar[str] = "ForMultipleChoice"

    @classmethod
    def needs(cls, settings: Any) -> Needs:
        return Needs(
            _COLUMNS,
            (*TEXTS, "context premise story ctx goal"),
            (),
            joined=_JOINED,
            pair=False,
            choices=True,
            is_label=lambda cell: len(cell) == 1,
        )

    @classmethod
    def parse(cls, record: Record, *, labelled: bool) -> Record:
        where, cells = record.where, record.choices
        if len(cells) == 1:
            (cell,) = cells
            if isinstance(cell, dict):  # lists of texts and of letters, or texts by letter
                cell = cell.get("text") or [cell[letter] for letter in sorted(cell)]
            cells = as_list(cell) or cells
        choices = [as_text(cell, where) for cell in cells]
        while choices and not choices[-1].strip():  # a table is as wide as its longest question
            choices.pop()
        if len(choices) < 2:
            raise UserError(f"{where}: fewer than two choices. Give a list of them, or their columns in data.choices.")
        return dataclasses.replace(record, choices=choices, label=label_name(record.label, where) if labelled else None)

    @classmethod
    def fit(cls, settings: Any, records: Sequence[Record], earlier: Section) -> dict[str, Any]:
        if (numbering := settings.numbering or _numbering(records)) is None:
            raise UserError(
                f"{records[0].where.file}: the labels may count the choices from 0 or from 1. Say which, with "
                "objective.numbering."
            )
        for record in records:
            _position(record, numbering)
        return {"numbering": numbering}

    @classmethod
    def stratum(cls, record: Record) -> Any:
        return key(record.label) if len(record.label) == 1 else ""

    def targets(self, records: Sequence[Record]) -> np.ndarray:
        """Another file may have another numbering. The model's own holds wherever it fits."""
        numbering = self.settings.numbering or "0"
        if any(key(record.label) not in _names(record, numbering) for record in records):
            numbering = _numbering(records) or numbering
        return np.array([_position(record, numbering) for record in records], np.int32)

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer, seq_len: int) -> list[list[Piece]]:
        texts = tokenizer.encode_texts([record.text for record in records])
        choices = iter(tokenizer.encode_texts([choice for record in records for choice in record.choices]))
        targets = None if records[0].label is None else self.targets(records)
        most, pieces = max(len(record.choices) for record in records), []
        for number, (record, text) in enumerate(zip(records, texts, strict=True)):
            pairs = [
                fitted(self.vocabulary, seq_len, text, ids) for ids in itertools.islice(choices, len(record.choices))
            ]
            pieces.append([side_by_side(pairs, most, {} if targets is None else {"targets": targets[number]})])
        return pieces

    def logits(self, fields: DeviceFields, *, train: bool, aside: Terms | None = None) -> Float[Array, "B K choices"]:
        rows, _, choices = fields["ids"].shape
        logits = super().logits(columns_as_rows(fields), train=train, aside=aside)
        logits = logits.reshape(rows, choices, -1).swapaxes(1, 2)
        return jnp.where(pick(fields["used"], fields["starts"]), logits, -1e9)

    def terms(self, logits: Array, fields: DeviceFields) -> Terms:
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, fields["targets"])
        return {"choice": Term.over(losses, fields["present"])}

    def predict(
        self, records: Sequence[Record], pieces: list[list[Piece]], outputs: list[list[np.ndarray]]
    ) -> list[Prediction]:
        numbering, predictions = self.settings.numbering or "0", []
        for record, (logits,) in zip(records, outputs, strict=True):
            scores = softmax(logits[: len(record.choices)], axis=0)
            best = int(scores.argmax())
            labels = {"0": str(best), "1": str(best + 1), "A": chr(ord("A") + best), "text": record.choices[best]}
            predictions.append(
                {"label": labels[numbering], "choice": record.choices[best], "scores": scores.round(6).tolist()}
            )
        return predictions

    def compare(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Iterator[Comparison]:
        for record, prediction, target in zip(records, predictions, self.targets(records).tolist(), strict=True):
            error = max(prediction["scores"]) - prediction["scores"][target]
            yield Comparison(error, [(whole_text(record), record.choices[target], prediction["choice"])])

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> dict[str, float]:
        found = [np.argmax(prediction["scores"]) for prediction in predictions]
        return {"accuracy": float(np.mean(self.targets(records) == found))}


def _numbering(records: Sequence[Record]) -> str | None:
    """How these labels name a choice: by its text, by letter, or counting from 0 or from 1. None if unclear."""
    labels = [(key(record.label), [key(choice.strip()) for choice in record.choices]) for record in records]
    numbers = [(int(label), len(choices)) for label, choices in labels if label.isdecimal()]
    could_count = len(numbers) == len(labels) and all(number <= choices for number, choices in numbers)
    if not could_count and sum(label in choices for label, choices in labels) > 0.9 * len(labels):
        return "text"
    if len(numbers) < len(labels) / 2:
        return "A"
    zeros, lasts = sum(number == 0 for number, _ in numbers), sum(number == choices for number, choices in numbers)
    return "0" if zeros > lasts else "1" if lasts else None


def _names(record: Record, numbering: str) -> list[str]:
    if numbering == "text":
        return [key(choice.strip()) for choice in record.choices]
    if numbering == "A" and not record.label.isdecimal():  # files with letters have the odd question with digits
        return list(string.ascii_lowercase[: len(record.choices)])
    return [str(index + (numbering != "0")) for index in range(len(record.choices))]


def _position(record: Record, numbering: str) -> int:
    if (label := key(record.label)) not in (names := _names(record, numbering)):
        raise UserError(f"{record.where}: the label {record.label[:40]!r} is none of {names}, which name its choices.")
    return names.index(label)
