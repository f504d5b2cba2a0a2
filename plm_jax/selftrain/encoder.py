"""The sentence encoder by which a bank is embedded and searched."""

import functools
from collections.abc import Sequence

import numpy as np
import xxhash

from plm_jax.bucket import locate, name_of
from plm_jax.machine import this_machine
from plm_jax.predict import Model
from plm_jax.saved import open_saved
from plm_jax.selftrain.index import Vectors
from plm_jax.selftrain.settings import SelfTraining
from plm_jax.settings import HardwareSettings

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
OWN_RECORDS = {"data.text": "text"}  # a run remembers the columns of the user's file


def usual_encoder(config: SelfTraining) -> str:
    """An encoder that only learned to fill masks retrieves poorly, so `init` serves only if it embeds sentences."""
    is_english = config.data.language == config.bank.language == "en"
    if not config.init:
        return ENGLISH if is_english else MULTILINGUAL
    saved = open_saved(config.init)
    if saved.pooling()[0]:
        return config.init
    pieces = saved.tokenizer.surfaces
    return ENGLISH if is_english and sum(map(bytes.isascii, pieces)) > 0.9 * len(pieces) else MULTILINGUAL


def for_bulk_work(name: str, hardware: HardwareSettings, **overrides: object) -> Model:
    """In the precision of training: the third digit of a cosine or a pseudo-label decides nothing."""
    precision = hardware.dtype(this_machine().dtype)
    return Model(name, {"hardware": {"precision": precision, "fsdp": hardware.fsdp}} | OWN_RECORDS | overrides)


class SentenceEncoder:
    def __init__(self, name: str, hardware: HardwareSettings) -> None:
        self._saved, self._hardware = open_saved(name), hardware
        self.name = name_of(path.absolute()) if (path := locate(name)).exists() else name
        self.width, self.tokenizer = self._saved.arch.width, self._saved.tokenizer

    @functools.cached_property
    def digest(self) -> str:
        """Of all that decides the vectors, wherever the model lies."""
        digest = xxhash.xxh3_64(repr((self._saved.tokenizer.digest, self._saved.pooling())).encode())
        for name, array in sorted(self._saved.weights().items()):
            if name.startswith("backbone/"):
                digest.update(np.ascontiguousarray(array))
        return digest.hexdigest()

    @functools.cached_property
    def _model(self) -> Model:
        return for_bulk_work(self.name, self._hardware)

    def __call__(self, texts: Sequence[str]) -> Vectors:
        return self._model.embed(texts, normalize=True)
