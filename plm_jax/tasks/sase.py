"""A sentence encoder from paraphrase pairs: SASE (Du et al. 2021, arXiv 2010.02194).

The loss of a pair (x, y) is max(0, margin - cos(x, y) + cos(x, y')), where y' is the text of another pair that is
nearest to x. Its rivals are the pairs of its own row, which no split of the batch ever parts.
"""

import dataclasses
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Bool, Float, UInt32

from plm_jax.console import say
from plm_jax.data.batches import Stream
from plm_jax.data.columns import PAIRS, Needs
from plm_jax.data.records import Record
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.errors import UserError
from plm_jax.models.heads import segment_means
from plm_jax.objective import Term, Terms, register
from plm_jax.settings import Settings
from plm_jax.tasks.labels import POSITIVE, key, label_name
from plm_jax.tasks.pieces import Piece, fitted, side_by_side, training_stream
from plm_jax.tasks.task import (
    DeviceFields,
    Prediction,
    Section,
    Task,
    TaskSettings,
    columns_as_rows,
    token_seeds,
    with_label,
)
from plm_jax.transfer import Weights

_COLUMNS = ("label labels score", "goldlabel quality isduplicate similarity similarityscore relatednessscore 标签")
_PAIRS = (*PAIRS, "anchor positive", "source target", "src tgt", "text paraphrase", "sentence paraphrase")
_HELD_OUT_GROUP = 32  # pairs


class SaseSettings(TaskSettings):
    margin: Annotated[float, pydantic.Field(gt=0, le=2)] = 0.4  # of the triplet loss
    negatives: Literal["semi-hard", "hardest"] = "semi-hard"  # which of a group's other texts is a pair's negative
    pooling: Literal["mean", "cls"] = "mean"  # a text's vector
    # of a side, among which a pair finds its negatives
    group_tokens: Annotated[int, pydantic.Field(ge=16, le=8192)] = 512
    positive: str | None = None  # the label of a paraphrase; found if unset
    at_least: float | None = None  # the least score of a paraphrase; found if unset
    metric: Literal["spearman", "pearson", "accuracy", "loss"] | None = None  # chooses the best checkpoint


def triplet_losses(
    vectors: Float[Array, "K 2 D"], texts: UInt32[Array, "K 2"], present: Bool[Array, " K"], settings: SaseSettings
) -> Float[Array, " K"]:
    """The mean over both directions. A pair that shares a text with this one is no rival."""
    others = present & ~(texts[:, None, :, None] == texts[None, :, None, :]).any(axis=(2, 3))
    rivals = others.repeat(2, axis=1)[:, None]
    cosines = vectors @ vectors.reshape(-1, vectors.shape[-1]).T
    partner = vectors.prod(axis=1).sum(axis=-1, keepdims=True)
    if settings.negatives == "semi-hard":
        # While rivals are nearer than partners, the loss falls fastest if all texts get one vector. So such a rival
        # counts only if there is no other (Schroff et al. 2015, arXiv 1503.03832).
        farthest = jnp.where(rivals, cosines, 4).min(axis=-1, keepdims=True)
        rivals &= (cosines < partner[..., None]) | (cosines == farthest)
    return jnp.maximum(0, settings.margin - partner + jnp.where(rivals, cosines, -4).max(axis=-1)).mean(axis=1)


@register("sase")
class Sase(Task):
    Settings: ClassVar[type[Settings]] = SaseSettings
    network = "an encoder"
    exported_as: ClassVar[str] = ""
    unusable: ClassVar[str] = "they are no paraphrases"

    @classmethod
    def needs(cls, settings: Any) -> Needs:
        return Needs(_COLUMNS, pairs=_PAIRS, pair=True, label_is_optional=True)

    @classmethod
    def parse(cls, record: Record, *, labelled: bool) -> Record:
        return with_label(record, None if record.label is None else label_name(record.label, record.where))

    @classmethod
    def fit(cls, settings: Any, records: Sequence[Record], earlier: Section) -> dict[str, Any]:
        labels = {key(record.label) for record in records if record.label is not None}
        found: dict[str, Any] = {}
        if labels and settings.positive is None and settings.at_least is None:
            numbers = set(map(_number, labels))
            # Corpora of entailment number their three classes in every order.
            if not any(map(math.isnan, numbers)) and numbers - {-1} != {0, 1, 2} and max(numbers) > 0:
                found = {"at_least": 0.8 * max(numbers)}
            elif len(named := labels & POSITIVE - {"1"}) == 1:
                found = {"positive": named.pop()}
            else:
                raise UserError(
                    f"{records[0].where.file} has the labels {', '.join(sorted(labels)[:10])}. Name the one that "
                    "marks a paraphrase with objective.positive."
                )
        own = settings.model_copy(update=found)
        if (count := sum(_is_paraphrase(record, own) for record in records)) < 2:
            raise UserError(f"{records[0].where.file} has under two paraphrases. Check objective.positive or at_least.")
        rule = f"label is {own.positive}" if own.positive else f"label is at least {own.at_least or 0:g}"
        say(f"Paraphrases   {count:,} of {len(records):,} pairs" + f": those whose {rule}" * bool(labels))
        return found

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer, seq_len: int) -> list[list[Piece]]:
        encoded = iter(tokenizer.encode_texts([text for record in records for text in (record.text, record.text_pair)]))
        pieces = []
        for record in records:
            both = [fitted(self.vocabulary, seq_len, next(encoded), None) for _ in range(2)]
            facts = {"texts": np.array([zlib.crc32(fields["ids"]) for fields, _ in both], np.uint32)}
            usable = _is_paraphrase(record, self.settings)
            pieces.append([dataclasses.replace(side_by_side(both, 2, facts), usable=usable)])
        return pieces

    def streams(self, corpus: list[list[Piece]], seq_len: int, batch_size: int, *, train: bool) -> dict[str, Stream]:
        if batch_size < 2:
            raise UserError("A pair's negatives come from its batch, so batch_size must be at least 2.")
        pieces = [piece for (piece,) in corpus if piece.usable]
        lengths = list(map(len, pieces))
        length = max(2 * max(lengths), min(self.settings.group_tokens, math.ceil(batch_size * np.mean(lengths) * 1.1)))
        shape = math.ceil(length / 8) * 8, math.ceil(2 * length / np.mean(lengths))
        return {"examples": training_stream(pieces, batch_size, self.arch.width, shape)}

    def logits(self, fields: DeviceFields, *, train: bool, aside: Terms | None = None) -> Float[Array, "B K 2 D"]:
        rows, slots = fields["starts"].shape
        own = columns_as_rows(fields)
        by_first = self.settings.pooling == "cls"
        x = self.vectors(own, token_seeds(own) if train else None, own["starts"] if by_first else None)
        x = x.astype(jnp.float32) if by_first else segment_means(x.astype(jnp.float32), own["segments"], slots)
        x *= ((x**2).sum(axis=-1, keepdims=True) + 1e-12) ** -0.5  # an empty slot's norm would have no gradient
        return x.reshape(rows, 2, slots, -1).swapaxes(1, 2)

    def terms(self, logits: Array, fields: DeviceFields) -> Terms:
        each_row = jnp.vectorize(triplet_losses, excluded={3}, signature="(k,2,d),(k,2),(k)->(k)")
        losses = each_row(logits, fields["texts"], fields["present"], self.settings)
        return {"triplet": Term.over(losses, fields["present"])}

    def predict(
        self, records: Sequence[Record], pieces: list[list[Piece]], outputs: list[list[np.ndarray]]
    ) -> list[Prediction]:
        return [{"value": round(float(both[0] @ both[1]), 6)} for (both,) in outputs]

    def figures(
        self, records: Sequence[Record], pieces: list[list[Piece]], outputs: list[list[np.ndarray]]
    ) -> dict[str, float]:
        """`accuracy` is how often a text's nearest second text, of all in its group, is its own partner."""
        from scipy import stats

        vectors = np.array(outputs)[:, 0]
        gold, usable = np.array([_number(r.label) for r in records]), np.array([piece.usable for (piece,) in pieces])
        if not usable.any():  # a file that is labelled otherwise than the training file
            usable = (gold == gold.max()) | [key(record.label) in POSITIVE for record in records] & np.isnan(gold)
        if not usable.any():
            raise UserError(f"{records[0].where.file} has no paraphrase to evaluate on. Label some as 1, others as 0.")
        kept, losses, hits = np.flatnonzero(usable), [], []
        texts = np.array([piece.facts["texts"] for (piece,) in pieces])
        for group in np.array_split(kept, math.ceil(len(kept) / _HELD_OUT_GROUP)):
            own: Any = vectors[group]
            losses += triplet_losses(own, jnp.array(texts[group]), jnp.ones(len(own), bool), self.settings).tolist()
            hits += (texts[group[(own[:, 0] @ own[:, 1].T).argmax(axis=1)], 1] == texts[group, 1]).tolist()
        figures = {"loss": float(np.mean(losses)), "accuracy": float(np.mean(hits))}
        cosines = vectors.prod(axis=1).sum(axis=1)
        if np.isnan(gold).any() or (self.settings.positive and len(set(gold)) <= 3):
            gold = usable.astype(float)
        if np.ptp(gold) > 0 and np.ptp(cosines) > 0:
            figures["pearson"] = float(stats.pearsonr(gold, cosines).statistic)
            figures["spearman"] = float(stats.spearmanr(gold, cosines).statistic)
        return figures

    def rank(self, figures: Mapping[str, float]) -> float | None:
        if self.settings.metric:
            return super().rank(figures)
        return figures.get("spearman", -figures["loss"] if figures else None)

    def exported(self, weights: Weights) -> tuple[Weights, dict[str, Any]]:
        return {name: array for name, array in weights.items() if name.startswith(("backbone/", "pooler/"))}, {}


def _number(label: str | None) -> float:
    return float(label.replace(",", ".")) if label and re.fullmatch(r"[-+]?\d*[.,]?\d+", label) else math.nan


def _is_paraphrase(record: Record, settings: SaseSettings) -> bool:
    if record.label is None:
        return True
    if settings.positive is not None:
        return key(record.label) == key(settings.positive)
    if settings.at_least is not None:
        return _number(record.label) >= settings.at_least
    return key(record.label) in POSITIVE or _number(record.label) >= 4  # a file that training never saw: 4 of 5
