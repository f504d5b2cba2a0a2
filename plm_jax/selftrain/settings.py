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
    bank: Paths = ()
    test: Paths = ()
    per_class: PositiveInt | None = None

    def source(self, path: str) -> Source:
        return Source(path=path, **self.model_dump(include=set(Reading.model_fields)))


class BankSettings(Settings):
    """A bank is read by these, since the labelled file's format, encoding and columns say nothing of it."""

    encoder: str | None = None
    split: bool = True
    format: Format = "auto"
    encoding: str = "utf-8"
    text: str | None = None
    language: str = "en"

    @pydantic.model_validator(mode="after")
    def _readable(self) -> Self:
        self.source("?")
        return self

    def source(self, path: str) -> Source:
        return Source(path=path, **self.model_dump(include=set(Reading.model_fields)))


class SelectSettings(Settings):
    queries: Literal["label-average", "all-average", "per-sentence", "random"] = "per-sentence"
    count: Count | None = None
    ratio: PositiveFloat = 100
    candidates: Count | None = None
    keep: Annotated[float, Field(ge=0.001, le=1)] = 2 / 3
    sift: Annotated[int, Field(ge=1, le=1000)] = 20
    blend: bool = True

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
    init: str | None = None
    layers: PositiveInt | None = None
    labels: Literal["soft", "hard"] = "soft"
    real_share: Annotated[float, Field(ge=0, le=0.9)] = 0.3
    epochs: PositiveFloat | None = None
    lr: PositiveFloat | None = None


class SelfTraining(Config):
    data: SelfTrainingData = SelfTrainingData()
    bank: BankSettings = BankSettings()
    select: SelectSettings = SelectSettings()
    student: StudentSettings = StudentSettings()
