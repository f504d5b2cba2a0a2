"""A number for a text or a pair. The network learns it in standard units, so the rate suits prices and scores alike."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import pydantic
from jaxtyping import Array

from plm_jax.data.cells import as_number
from plm_jax.data.columns import Needs
from plm_jax.data.records import Record
from plm_jax.errors import UserError
from plm_jax.objective import Term, Terms, register
from plm_jax.settings import Settings
from plm_jax.tasks.pieces import Piece
from plm_jax.tasks.task import (
    Comparison,
    DeviceFields,
    Head,
    Prediction,
    Section,
    Task,
    TaskSettings,
    whole_text,
    with_label,
)
from plm_jax.transfer import Weights

_COLUMNS = ("label labels score", "value target rating stars similarity similarityscore relatednessscore y 分数 评分")


class RegressSettings(TaskSettings):
    mean: float | None = None  # values are learned as distances from this; found if unset
    scale: pydantic.PositiveFloat | None = None  # the unit of those distances; found if unset
    pair: bool | None = None  # whether an example is two texts; found if unset
    symmetric: bool = True  # a decoder then reads a pair in both orders
    metric: Literal["pearson", "spearman", "rmse", "loss"] = "loss"  # chooses the best checkpoint


@register("regress")
class Regress(Task):
    Settings: ClassVar[type[Settings]] = RegressSettings
    exported_as: ClassVar[str] = "ForSequenceClassification"
    reads_speakers: ClassVar[bool] = True

    @classmethod
    def needs(cls, settings: Any) -> Needs:
        return Needs(_COLUMNS, pair=settings.pair, is_label=lambda cell: bool(re.fullmatch(r"[-+]?\d[\d.,]*", cell)))

    @classmethod
    def parse(cls, record: Record, *, labelled: bool) -> Record:
        return with_label(record, as_number(record.label, record.where)) if labelled else record

    @classmethod
    def fit(cls, settings: Any, records: Sequence[Record], earlier: Section) -> dict[str, Any]:
        values = np.array([record.label for record in records])
        if values.min() == values.max():
            raise UserError(f"{records[0].where.file} has only the value {values[0]:g}. Check data.label.")
        top, rest = records[int(values.argmax())].where, np.delete(values, values.argmax())
        is_last = all(each.where.number <= top.number for each in records if each.where.file == top.file)
        if is_last and len(rest) > 2 and values.max() > rest.max() and np.isclose(values.max(), rest.sum()):
            raise UserError(f"{top}: this is the total of the rows above. Remove it.")
        return {"mean": float(values.mean()), "scale": float(values.std()), "pair": records[0].text_pair is not None}

    def targets(self, records: Sequence[Record]) -> np.ndarray:
        return ((np.array([each.label for each in records]) - self.settings.mean) / self.settings.scale).astype("f4")

    def terms(self, logits: Array, fields: DeviceFields) -> Terms:
        return {"regress": Term.over((logits[..., 0] - fields["targets"]) ** 2, fields["present"])}

    def predict(
        self, records: Sequence[Record], pieces: list[list[Piece]], outputs: list[list[np.ndarray]]
    ) -> list[Prediction]:
        return [{"value": self.settings.mean + self.settings.scale * float(own[0][0])} for own in outputs]

    def compare(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Iterator[Comparison]:
        for record, value in zip(records, (prediction["value"] for prediction in predictions), strict=True):
            yield Comparison(abs(record.label - value), [(whole_text(record), f"{record.label:g}", f"{value:.4g}")])

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> dict[str, float]:
        from scipy import stats

        gold, found = np.array([(r.label, p["value"]) for r, p in zip(records, predictions, strict=True)]).T
        varies = np.ptp(gold) > 0 and np.ptp(found) > 0
        return {
            "pearson": float(stats.pearsonr(gold, found).statistic) if varies else 0.0,
            "spearman": float(stats.spearmanr(gold, found).statistic) if varies else 0.0,
            "rmse": float(np.sqrt(np.mean((gold - found) ** 2))),
        }

    def inherited_classifier(self, kernel: np.ndarray, bias: np.ndarray, earlier: Section) -> Head | None:
        """It gives the same values in the new units, unless those are far from the data's."""
        factor = np.float32(earlier["scale"] / self.settings.scale)
        kernel, bias = (
            kernel * factor,
            bias * factor + np.float32((earlier["mean"] - self.settings.mean) / self.settings.scale),
        )
        return (kernel, bias) if np.linalg.norm(kernel) + abs(bias[0]) < 10 else None

    def exported(self, weights: Weights) -> tuple[Weights, dict[str, Any]]:
        """The output layer takes the units over."""
        (weights, section), scale = super().exported(weights), np.float32(self.settings.scale)
        bias = weights["classifier/bias"] * scale + np.float32(self.settings.mean)
        weights |= {"classifier/kernel": weights["classifier/kernel"] * scale, "classifier/bias": bias}
        return weights, section | {"mean": 0, "scale": 1}
