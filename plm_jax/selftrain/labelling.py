"""From a teacher and a bank to the records that a student learns from."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from plm_jax.console import say
from plm_jax.data.records import Record
from plm_jax.errors import UserError
from plm_jax.selftrain import blending, retrieval
from plm_jax.selftrain.bank import Bank
from plm_jax.selftrain.encoder import SentenceEncoder, for_bulk_work
from plm_jax.selftrain.index import Vectors
from plm_jax.selftrain.labelled import Labelled, text_of
from plm_jax.selftrain.selection import Selection, quotas_for, select
from plm_jax.selftrain.settings import SelfTraining
from plm_jax.tasks.labels import Labels

Row = dict[str, Any]  # `text`, `label` and `scores`
_MOST_EMBEDDED = 10_000  # training texts; a mean or a linear classifier would hardly move with more


@dataclasses.dataclass(frozen=True)
class Labeller:
    config: SelfTraining
    labelled: Labelled
    train: list[Record]  # this seed's
    seed: int
    bank: Bank
    encoder: SentenceEncoder

    def retrieve(self) -> dict[int, str]:
        """The candidates, by their numbers in the bank."""
        settings, bank = self.config.select, self.bank
        wanted = settings.candidates_for(len(self.train))
        if settings.queries == "random":
            pool = wanted
            rankings = retrieval.at_random(bank, self.seed, pool)
        else:
            pool = min(wanted * settings.sift, max(wanted, len(bank) // 2))  # all of it would make the queries idle
            records, vectors = self._embedded
            classes = [self.labelled.class_of(record.label) for record in records]
            rankings = retrieval.nearest(bank, *retrieval.make_queries(settings.queries, vectors, classes), pool)
        is_barred = self.labelled.barred(self.train, bank.facts["language"], is_split=bank.facts["split"])
        found = retrieval.retrieve(bank, rankings, pool, is_barred)
        if not found:
            raise UserError("Every sentence of data.bank is also in a labelled file. Give it other text.")
        if len(found) > wanted:
            found = retrieval.sift(found, list(map(text_of, self.train)), self.encoder.tokenizer, wanted)
        say(
            f"Retrieved     {len(found):,} sentences" + f", all that the bank has of {wanted:,}" * (len(found) < wanted)
        )
        return found

    def label(self, teacher: str, candidates: dict[int, str]) -> tuple[list[Row], Selection]:
        texts, validation = list(candidates.values()), self.labelled.validation
        if self.labelled.section["name"] == "tag":
            model = for_bulk_work(teacher, self.config.hardware, objective={"scores": True})
            rows = [{"text": p["tokens"], "label": p["tags"], "scores": p["scores"]} for p in model.predict_each(texts)]
        elif self.config.select.blend and len(validation) >= blending.FEWEST_EXAMPLES:
            rows = self._blended(teacher, candidates)
        else:
            rows = for_bulk_work(teacher, self.config.hardware).predict(texts)
        by_word = ([row["scores"]] if isinstance(row["scores"], dict) else row["scores"] for row in rows)
        confidences = np.array([np.mean([max(scores.values()) for scores in own] or 0) for own in by_word])
        sizes = {name: len(own) for name, own in self.labelled.by_class(self.train).items()}
        quotas = quotas_for(sizes, self.config.select.count_for(len(self.train)))
        selection = select([self.labelled.class_of(row["label"]) for row in rows], confidences, quotas)
        say(selection.describe())
        return [rows[index] for index in selection.chosen], selection

    def _blended(self, teacher: str, candidates: dict[int, str]) -> list[Row]:
        names, validation, (records, vectors) = (
            self.labelled.section["labels"],
            self.labelled.validation,
            self._embedded,
        )
        texts = list(map(text_of, validation))
        predictions = for_bulk_work(teacher, self.config.hardware).predict([*texts, *candidates.values()])
        judged = np.concatenate([self.encoder(texts), self.bank.vectors(np.array(list(candidates)))])
        scores, weights = blending.blend(
            np.array([list(each["scores"].values()) for each in predictions]),
            blending.linear_scores(vectors, self._targets(records), len(names), judged),
            self._targets(validation),
        )
        say(f"Blend         weight {weights[0]:.2f} for the teacher, {weights[2]:.2f} for the sentence vectors")
        return [
            {"text": text, "label": names[own.argmax()], "scores": dict(zip(names, own.round(6).tolist(), strict=True))}
            for text, own in zip(candidates.values(), scores, strict=True)
        ]

    def _targets(self, records: Sequence[Record]) -> blending.Targets:
        labels = Labels(self.labelled.section["labels"])
        return np.array([labels.index(self.labelled.class_of(record.label), record.where) for record in records])

    @functools.cached_property
    def _embedded(self) -> tuple[list[Record], Vectors]:
        """Every class gives the same share of its records."""
        dice, share = np.random.RandomState(self.seed), min(1, _MOST_EMBEDDED / len(self.train))
        records = [
            own[index]
            for own in self.labelled.by_class(self.train).values()
            for index in dice.permutation(len(own))[: max(1, round(share * len(own)))]
        ]
        return records, self.encoder(list(map(text_of, records)))
