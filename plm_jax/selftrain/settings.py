"""What a self-training config has beyond that of its task."""

import math
from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

from plm_jax.settings import Config, Data, Format, Reading, Settings, Source

_USUAL_MOST = 20_000  # pseudo-labels
Count = Annotated[int, Field(ge=1, le=10_000_000)]
Paths = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    pydantic.BeforeValidator(
        lambda value: list(map(str, value)) if isinstance(value, list | tuple) else [value] * bool(value)
    ),
]


class SelfTrainingData(Data):
    bank: Paths = ()  # for `plm self-train`: unlabelled text, or a finished bank
    test: Paths = ()  # for `plm self-train`: labelled files that are scored, and decide nothing
    per_class: PositiveInt | None = None  # for `plm self-train`: each seed draws only so many examples of each class

    def source(self, path: str) -> Source:
        return Source(path=path, **self.model_dump(include=set(Reading.model_fields)))


class BankSettings(Settings):
    """A bank is read by these, since the labelled file's format, encoding and columns say nothing of it."""

    encoder: str | None = None  # the sentence encoder; derived if unset
    split: bool = True  # documents into sentences
    format: Format = "auto"  # as `data.format`
    encoding: str = "utf-8"  # as `data.encoding`
    text: str | None = None  # as `data.text`
    language: str = "en"  # as `data.language`

    @pydantic.model_validator(mode="after")
    def _readable(self) -> Self:
        self.source("?")
        return self

    def source(self, path: str) -> Source:
        return Source(path=path, **self.model_dump(include=set(Reading.model_fields)))


class SelectSettings(Settings):
    queries: Literal["label-average", "all-average", "per-sentence", "random"] = "per-sentence"  # `random` is a control
    count: Count | None = None  # of pseudo-labels
    ratio: PositiveFloat = 100  # or their number for each labelled example, up to 20,000 in all
    candidates: Count | None = None  # sentences that the teacher labels
    keep: Annotated[float, Field(ge=0.001, le=1)] = 2 / 3  # or the share of them that is kept
    # retrieves so many times the candidates, and keeps those worded most like the task's
    sift: Annotated[int, Field(ge=1, le=1000)] = 20
    blend: bool = True  # the teacher with a linear classifier on the sentence vectors

    @pydantic.model_validator(mode="after")
    def _enough(self) -> Self:
        if self.count and self.candidates and self.candidates < self.count:
            raise ValueError("select.count is taken from select.candidates, and so cannot be more")
        return self

    def count_for(self, labelled: int) -> int:
        usual = self.keep * self.candidates if self.candidates else min(self.ratio * labelled, _USUAL_MOST)
        return self.count or math.ceil(round(usual, 6))

    def candidates_for(self, labelled: int) -> int:
        return self.candidates or round(self.count_for(labelled) / self.keep)


class StudentSettings(Settings):
    init: str | None = None  # its starting model; the teacher's if unset
    layers: PositiveInt | None = None  # how many of that model's lowest it keeps
    labels: Literal["soft", "hard"] = "soft"  # the teacher's probabilities, or its choices
    # the labelled examples are repeated up to this share of its data; 0 leaves them out
    real_share: Annotated[float, Field(ge=0, le=0.9)] = 0.3
    epochs: PositiveFloat | None = None  # as for any task if unset
    lr: PositiveFloat | None = None  # as for any task, or the teacher's if you set that


class SelfTraining(Config):
    data: SelfTrainingData = SelfTrainingData()
    bank: BankSettings = BankSettings()
    select: SelectSettings = SelectSettings()
    student: StudentSettings = StudentSettings()
