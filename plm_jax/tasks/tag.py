"""A tag for each word, read from its first token. A long text is split between words, so that no word goes without."""

import dataclasses
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import optax
from jax.nn import log_softmax
from jaxtyping import Array

from plm_jax.console import say
from plm_jax.data.cells import as_list, as_text
from plm_jax.data.columns import Needs
from plm_jax.data.records import Record
from plm_jax.data.segment import word_ranges
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.errors import UserError
from plm_jax.objective import Term, Terms, register
from plm_jax.settings import Settings
from plm_jax.tasks.labels import LabelNames, Labels, find_labels, label_name, scored_labels, tally
from plm_jax.tasks.pieces import Piece, framed, room
from plm_jax.tasks.task import Comparison, DeviceFields, Prediction, Section, Task, TaskSettings, softmax

_COLUMNS = ("label labels tag tags nertags nertag ner 标签", "upos pos postags")
_WORDS = ("tokens words token word form", "text", "sentence 文本")
_ENTITY_TAG = re.compile(r"([BIESMLU])(?:[-_](.+))?|O", re.IGNORECASE)
_PREFIXES = {"M": "I", "L": "E", "U": "S"}  # BMES and BILOU, in the letters that seqeval reads


class TagSettings(TaskSettings):
    labels: LabelNames | None = None  # in order; found if unset
    soft_labels: bool = False  # learns from a record's `scores`, where it has them
    scores: bool = False  # predictions then have each word's probabilities
    metric: Literal["f1", "accuracy", "loss"] | None = None  # chooses the best checkpoint


@register("tag")
class Tag(Task):
    Settings: ClassVar[type[Settings]] = TagSettings
    exported_as: ClassVar[str] = "ForTokenClassification"
    per_token: ClassVar[bool] = True

    @classmethod
    def needs(cls, settings: Any) -> Needs:
        is_label = Labels(settings.labels or ()).__contains__
        return Needs(_COLUMNS, _WORDS, (), pair=False, words=True, scores=settings.soft_labels, is_label=is_label)

    @classmethod
    def parse(cls, record: Record, *, labelled: bool) -> Record:
        """The text becomes a list of words, or stays a string if it is still to be split."""
        where, text, tags = record.where, record.text, None
        text = text if isinstance(text, str) else [as_text(word, where) for word in text]
        if labelled:
            listed = as_list(record.label)
            tags = [
                label_name(tag, where) for tag in (as_text(record.label, where).split() if listed is None else listed)
            ]
            if len(text) == 1 and len(tags) == len(text[0]):  # Chinese, with a tag for each character
                text = list(text[0])
            if len(tags) != len(text):
                raise UserError(f"{where}: {len(text):,} words and {len(tags):,} tags. Give each word one tag.")
            if record.scores and not (isinstance(record.scores, list) and len(record.scores) == len(text)):
                raise UserError(f"{where}: `scores` must be a list, with the tags' probabilities for each word.")
        return dataclasses.replace(record, text=text, label=tags)

    @classmethod
    def fit(cls, settings: Any, records: Sequence[Record], earlier: Section) -> dict[str, Any]:
        tags = [tag for record in records for tag in record.label]
        scored = scored_labels(records) if settings.soft_labels else []
        labels = settings.labels or find_labels(tags + scored, earlier.get("labels"))
        if len(labels) < 2 or (not settings.labels and len(labels) > max(100, len(tags) / 10)):
            raise UserError(
                f"{records[0].where.file} has {len(labels):,} different tags for {len(tags):,} words. Name the right "
                "column with data.label, or list the tags in objective.labels if they are meant."
            )
        if settings.metric == "f1" and not _marks_entities(labels):
            raise UserError("objective.metric=f1 needs tags that mark entities, such as B-PER. Choose accuracy.")
        say(f"Tags          {tally(tags, labels)}")
        return {"labels": labels, "metric": "f1" if _marks_entities(labels) else "accuracy"}

    @classmethod
    def stratum(cls, record: Record) -> Any:
        return len(set(record.label))

    @property
    def outputs(self) -> int:
        return len(self.settings.labels)

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer, seq_len: int) -> list[list[Piece]]:
        vocabulary, labels, free = (
            self.vocabulary,
            Labels(self.settings.labels),
            room(self.vocabulary, seq_len, pair=False),
        )
        sentences = [_words(record) for record in records]
        distinct = list({word: None for words in sentences for word in words})
        unknown = np.array([vocabulary.pad if vocabulary.unknown is None else vocabulary.unknown], np.int32)
        tokens = {
            w: ids if len(ids) else unknown for w, ids in zip(distinct, tokenizer.encode_words(distinct), strict=True)
        }

        def piece(record: Record, words: list[str], part: slice) -> Piece:
            own = [tokens[word][:free] for word in words[part]]
            fields = framed(vocabulary, np.concatenate([unknown[:0], *own]))
            firsts = np.cumsum([1, *map(len, own)])[:-1]
            if record.label is not None:
                fields["targets"] = np.zeros(len(fields["ids"]), np.int32)  # 0 where no word begins
                fields["targets"][firsts] = [1 + labels.index(tag, record.where) for tag in record.label[part]]
            if record.label is not None and self.settings.soft_labels:
                fields["scores"] = np.zeros((len(fields["ids"]), self.outputs), np.float32)
                for first, scores in zip(
                    firsts, (record.scores or [{tag: 1} for tag in record.label])[part], strict=True
                ):
                    fields["scores"][first] = labels.probabilities(scores, record.where)
            return Piece(fields, {}, any(len(tokens[word]) > free for word in words[part]), note=firsts)

        return [
            [piece(record, words, part) for part in _windows([min(len(tokens[word]), free) for word in words], free)]
            for record, words in zip(records, sentences, strict=True)
        ]

    def terms(self, logits: Array, fields: DeviceFields) -> Terms:
        if "scores" in fields:
            losses = optax.kl_divergence(log_softmax(logits), fields["scores"])
        else:
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, (fields["targets"] - 1).clip(0))
        return {"tag": Term.over(losses, fields["targets"] > 0)}

    def predict(
        self, records: Sequence[Record], pieces: list[list[Piece]], outputs: list[list[np.ndarray]]
    ) -> list[Prediction]:
        names, predictions = self.settings.labels, []
        marks_entities = _marks_entities(names)
        for record, windows, logits in zip(records, pieces, outputs, strict=True):
            by_word = np.concatenate([own[window.note] for window, own in zip(windows, logits, strict=True)])
            tags = [names[index] for index in by_word.argmax(axis=1).tolist()]
            prediction: Prediction = {"tokens": _words(record), "tags": tags}
            if self.settings.scores:
                rows = softmax(by_word, axis=1).round(4).tolist()
                prediction["scores"] = [{name: p for name, p in zip(names, row, strict=True) if p} for row in rows]
            predictions.append(prediction | ({"entities": _entities(record, tags)} if marks_entities else {}))
        return predictions

    def compare(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Iterator[Comparison]:
        for expected, prediction in zip(self._expected(records), predictions, strict=True):
            pairs = list(zip(expected, prediction["tags"], strict=True))
            marks = [(None, None) if one == other else (one, other) for one, other in pairs]
            parts = [(word, *mark) for word, mark in zip(prediction["tokens"], marks, strict=True)]
            yield Comparison(sum(one != other for one, other in pairs), parts, pairs)

    def _expected(self, records: Sequence[Record]) -> list[list[str]]:
        names, labels = self.settings.labels, Labels(self.settings.labels)
        return [[names[labels.index(tag, record.where)] for tag in record.label] for record in records]

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> dict[str, float]:
        from seqeval import metrics

        gold, found = self._expected(records), [prediction["tags"] for prediction in predictions]
        figures = {"accuracy": float(metrics.accuracy_score(gold, found)) if any(gold) else 0.0}
        if _marks_entities(self.settings.labels):
            gold, found = (list(map(_in_iobes_letters, side)) for side in (gold, found))
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # NumPy's, about seqeval's counts
                for name in "f1", "precision", "recall":
                    figures[name] = float(getattr(metrics, f"{name}_score")(gold, found, zero_division=0))
        return figures


def _words(record: Record) -> list[str]:
    text = record.text
    return [text[start:end] for start, end in word_ranges(text)] if isinstance(text, str) else text


def _windows(lengths: list[int], free: int) -> list[slice]:
    """Of about equal size, so that the last is no stub without context."""
    aim = sum(lengths) / max(1, math.ceil(sum(lengths) / free))
    starts, used = [0], 0
    for index, length in enumerate(lengths):
        if used >= aim or used + length > free:
            starts.append(index)
            used = 0
        used += length
    return list(map(slice, starts, [*starts[1:], len(lengths)]))


def _marks_entities(labels: Sequence[str]) -> bool:
    return all(map(_ENTITY_TAG.fullmatch, labels))


def without_prefixes(labels: Sequence[str]) -> Sequence[str]:
    """PER for both B-PER and I-PER."""
    return [name[2:] or "O" * (name.upper() == "O") for name in labels] if _marks_entities(labels) else labels


def _in_iobes_letters(tags: list[str]) -> list[str]:
    prefixes = (tag[0].upper() for tag in tags)
    return [
        _PREFIXES.get(prefix, prefix) + (tag[2:] and f"-{tag[2:]}") for prefix, tag in zip(prefixes, tags, strict=True)
    ]


def _entities(record: Record, tags: list[str]) -> list[dict[str, Any]]:
    """`start` and `end` count characters of a text, or the words of a list."""
    from seqeval.metrics.sequence_labeling import get_entities

    text = record.text
    ranges = word_ranges(text) if isinstance(text, str) else [(index, index + 1) for index in range(len(text))]
    entities = []
    for kind, first, last in get_entities(_in_iobes_letters(tags)):
        start, end = ranges[first][0], ranges[last][1]
        words = text[start:end] if isinstance(text, str) else " ".join(text[start:end])
        entities.append({"type": kind, "text": words, "start": start, "end": end})
    return entities
