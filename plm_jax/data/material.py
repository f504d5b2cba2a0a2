"""What the engine needs of a run's data, whatever its kind."""

import abc
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

from plm_jax.data.columns import Columns
from plm_jax.data.prepare import ArrayTask
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.errors import UserError
from plm_jax.settings import Data, TokenizerSettings

KEPT = "held_out"  # in a run folder
COLUMN_KEYS = "text", "text_pair", "choices", "label"
_FILE_KEYS = "general", "replay", "entities", "relations", "captions"


class Material(abc.ABC):
    tokenizer: Tokenizer

    keys: ClassVar[tuple[str, ...]] = ()  # under `data`, those of the optional ones that it reads

    @classmethod
    def check_keys(cls, data: Data, among: Sequence[str] = (*COLUMN_KEYS, *_FILE_KEYS)) -> None:
        for key in among:
            if getattr(data, key) and key not in cls.keys:
                raise UserError(f"This objective takes no data.{key}. Leave it out, or choose another preset.")

    @classmethod
    def open(cls, data: Data, tokenizer: Tokenizer | TokenizerSettings, task: ArrayTask | None = None) -> Self:
        """Given settings, it trains the tokenizer too."""
        raise NotImplementedError

    @classmethod
    def kept_in(cls, run: Path, tokenizer: Tokenizer) -> Self:
        """What `save_held_out` left there."""
        raise NotImplementedError

    @classmethod
    def to_evaluate(cls, run: Path | None, data: Data, tokenizer: Tokenizer) -> Self | None:
        """`data.eval`, or else what the run held out."""
        return cls.open(data, tokenizer) if data.eval else cls.kept_in(run, tokenizer) if run else None

    def held_out_parts(self) -> dict[str, Self]:
        """What there is to evaluate on, by how the names of its figures begin."""
        raise NotImplementedError

    @property
    def columns(self) -> Columns:
        return {}

    @property
    def stores(self) -> list[Path]:
        return []

    def unigram_loss(self) -> float | None:
        return None

    @abc.abstractmethod
    def identity(self) -> dict[str, object]:
        """What decides the batches, whatever the files are called and wherever they lie."""

    @abc.abstractmethod
    def save_held_out(self, folder: Path) -> None: ...

    @abc.abstractmethod
    def describe(self) -> str: ...
