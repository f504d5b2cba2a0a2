"""The labelled records of a self-training job: those to learn from, to choose by, and to report on."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from plm_jax.config import Request
from plm_jax.console import say
from plm_jax.data.columns import Columns
from plm_jax.data.dataset import describe_files, digest, hold_out, same_input
from plm_jax.data.records import Record
from plm_jax.data.segment import sentences
from plm_jax.errors import UserError
from plm_jax.objective import resolve
from plm_jax.selftrain.bank import sentence_key
from plm_jax.selftrain.settings import SelfTraining
from plm_jax.tasks.classify import Classify
from plm_jax.tasks.labels import Labels
from plm_jax.tasks.setup import read_files, read_labelled, records_of, with_chosen_share
from plm_jax.tasks.tag import Tag, without_prefixes

_FEW_SHOT_VALIDATION = 200  # as in the paper


@dataclasses.dataclass(frozen=True)
class Labelled:
    section: dict[str, Any]  # the config's `objective`, with what follows from the data
    train: list[Record]
    validation: list[Record]
    test: list[Record]
    columns: Columns  # of the training file

    def identity(self) -> dict[str, str]:
        return {name: digest(getattr(self, name)) for name in ("train", "validation", "test")}

    def class_of(self, label: str | list[str]) -> str:
        """A tagged sentence counts for the rarest kind of tag that it holds."""
        return min(self._kinds(label), key=lambda kind: (self._frequencies[kind], kind), default="")

    @functools.cached_property
    def _frequencies(self) -> collections.Counter[str]:
        return collections.Counter(kind for record in self.train for kind in self._kinds(record.label))

    def _kinds(self, label: str | list[str]) -> list[str]:
        labels, kinds = self._kind_of_label
        return [kinds[labels.index(name, "")] for name in ([label] if isinstance(label, str) else label)]

    @functools.cached_property
    def _kind_of_label(self) -> tuple[Labels, Sequence[str]]:
        names = self.section["labels"]
        return Labels(names), without_prefixes(names) if self.section["name"] == "tag" else names

    def by_class(self, records: Sequence[Record]) -> dict[str, list[Record]]:
        classes = collections.defaultdict(list)
        for record in records:
            classes[self.class_of(record.label)].append(record)
        return dict(sorted(classes.items()))

    def drawn(self, per_class: int | None, seed: int) -> list[Record]:
        """The training records of one seed. The file's order plays no part in a draw."""
        if per_class is None:
            return self.train

        def lot(record: Record) -> int:
            return xxhash.xxh3_64_intdigest(same_input(record).encode(), seed)

        return [record for own in self.by_class(self.train).values() for record in sorted(own, key=lot)[:per_class]]

    def barred(self, train: Sequence[Record], language: str, *, is_split: bool) -> Callable[[str], bool]:
        """Whether a bank's entry must not be retrieved. `language` and `is_split` are the bank's."""

        def keys(text: str) -> set[str]:
            lines = text.splitlines()
            return {*map(sentence_key, [text, *lines, *sentences("\n".join(lines), language)])} - {""}

        texts = (text for record in (*self.validation, *self.test) for text in (text_of(record), *record.parts))
        known = {key for text in texts for key in keys(text)} | {sentence_key(text_of(record)) for record in train}
        return lambda entry: sentence_key(entry) in known if is_split else not known.isdisjoint(keys(entry))


def text_of(record: Record) -> str:
    return record.text if isinstance(record.text, str) else " ".join(record.text)


def read_task(request: Request, config: SelfTraining, section: dict[str, Any]) -> Labelled:
    """Every fault that the files could show later shows here."""
    (kind, settings), data = resolve(section), config.data
    if kind not in (Classify, Tag):
        raise UserError(f"Self-training is for the tasks classify and tag, and not for {section['name']}.")
    assert issubclass(kind, Classify | Tag)
    train_files, evaluation_files = read_files(kind, settings, config)
    train, validation, columns = records_of(train_files), records_of(evaluation_files), train_files[0].table.columns
    if train[0].text_pair is not None:
        raise UserError(f"{train[0].where.file} holds pairs, and a bank has single texts. Name one with data.text.")
    needs = dataclasses.replace(kind.needs(settings), pair=False, remembered=columns)
    test_files = [read for path in data.test for read in read_labelled(kind, data.source(path), needs)]
    say(describe_files(train_files + evaluation_files + test_files))

    found = {key: value for key, value in kind.fit(settings, train, {}).items() if section[key] is None}
    if (section := section | found).get("multi_label"):
        raise UserError(f"{train[0].where.file} has several labels to a text, and self-training takes one.")
    if not validation:
        data = with_chosen_share(data, request.typed)
        if data.per_class and "data.held_out" not in request.typed:
            data = data.model_copy(update={"held_out": min(0.5, _FEW_SHOT_VALIDATION / len(train))})
        train, validation = hold_out(train, data, kind.stratum, kind.group)
    if not validation:
        raise UserError("Teacher and student are compared on validation data, and none is held out. Give data.eval.")

    test, labels = records_of(test_files) if test_files else [], Labels(section["labels"])
    for record in (*train, *validation, *test):
        for name in [record.label] if isinstance(record.label, str) else record.label:
            labels.index(name, record.where)
    say(f"Examples      {len(train):,} for training, {len(validation):,} for validation, {len(test):,} for the test")
    known = set(map(same_input, train))
    if seen := sum(same_input(record) in known for record in test):
        say(f"{seen:,} of the test's examples are among those for training too.")
    return Labelled(section, train, validation, test, {role: own for role, own in columns.items() if role != "id"})
