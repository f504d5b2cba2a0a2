"""A trained model, ready to use."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.errors import ScopeCollectionNotFound, ScopeParamNotFoundError
from flax.traverse_util import unflatten_dict

from plm_jax import hardware
from plm_jax.config import flatten, nest
from plm_jax.data.corpus import Corpus, open_corpus
from plm_jax.data.tokenizer import SPELLINGS
from plm_jax.errors import UserError
from plm_jax.evaluate import Evaluator
from plm_jax.export import export
from plm_jax.models.transformer import Compute
from plm_jax.objective import Objective, resolve
from plm_jax.saved import open_saved
from plm_jax.settings import Config, Data, Reading, parse
from plm_jax.sharding import make_mesh, shardings, with_placement

# The space before a mask goes with it, since a piece holds its own leading space.
_MASK = re.compile(" ?(?:" + "|".join(map(re.escape, SPELLINGS["mask"])) + ")", re.IGNORECASE)
_USE_KEYS = ("seq_len", "objective.name", "hardware.", *(f"data.{name}" for name in Reading.model_fields))


class Model:
    def __init__(self, model: str | os.PathLike[str], overrides: Mapping[str, Any]) -> None:
        given = dict(flatten(overrides))
        use = parse(Config, nest(given))
        if fixed := [key for key in given if not key.startswith(_USE_KEYS)]:
            raise UserError(f"{fixed[0]} was fixed by training. Only {', '.join(_USE_KEYS)} can be set here.")
        hardware.cache_compiled_programs()
        self._saved = open_saved(model)
        self.tokenizer = self._saved.tokenizer
        own = {"data", "hardware", "phases", *use.model_fields_set}
        self.config = self._saved.config.model_copy(update={name: getattr(use, name) for name in own})
        self._saved.arch.check_length(self.config.seq_len)
        self._mesh = make_mesh(use.hardware.fsdp)

    @functools.cached_property
    def params(self) -> Any:
        weights = unflatten_dict(self._saved.weights(), sep="/")
        return jax.device_put(weights, shardings(with_placement(weights, self._mesh)))

    def objective(self, compute: Compute | None = None) -> Objective:
        """The Flax module that `params` belong to."""
        kind, settings = resolve(self.config.objective)
        return kind(settings, self._saved.arch, self.tokenizer.vocabulary, compute or Compute())

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that transformers' Auto classes load."""
        export(self._saved, Path(folder).expanduser())

    def evaluate(self, text: str | os.PathLike[str] | None = None) -> dict[str, float]:
        """The loss and metrics on the run's own held-out text, or on a file, folder, glob or `tfds:name`."""
        config, saved = self.config, self._saved
        if text is not None:
            data = parse(Data, config.data.model_dump() | {"eval": os.fspath(text)}, "data.")
            corpus = open_corpus(data, self.tokenizer)
        else:
            corpus = saved.run.corpus() if saved.run else Corpus(self.tokenizer, [])
        if not corpus.held_out:
            raise UserError(f"{text or saved.name} has no held-out text. Name a file to evaluate on.")
        compute = hardware.choose_compute(config, saved.arch, train=False)
        split = hardware.choose_split(config, saved.arch, compute, config.batch_size)
        with self._needing_heads():
            return Evaluator(self.objective(compute), corpus, config, split, self._mesh)(self.params)

    @contextlib.contextmanager
    def _needing_heads(self) -> Iterator[None]:
        try:
            yield
        except (ScopeParamNotFoundError, ScopeCollectionNotFound) as error:
            head = str(error).split('"/')[1].split('"')[0].split("/")[0]
            raise UserError(
                f"{self._saved.name} has no {head}. Train one first, with init={self._saved.name}."
            ) from None

    def fill_mask(self, text: str, top: int = 5) -> list[list[dict[str, Any]]]:
        """For each [MASK] in the text, the likeliest tokens as `token`, `id` and `score` (its probability)."""
        vocabulary, objective = self.tokenizer.vocabulary, self.objective()
        if not hasattr(objective, "token_logits"):
            raise UserError(f"{self._saved.name} was not trained to fill masks.")
        if top < 1:
            raise UserError(f"top must be 1 or more, not {top}.")
        stretches = _MASK.split(" ".join(text.split()))
        if len(stretches) == 1:
            raise UserError("The text has no [MASK]. Write one where a token is missing, and quote the text.")
        ids = np.array([[vocabulary.cls, *self.tokenizer.encode_between_masks(stretches), vocabulary.sep]], np.int32)
        if ids.shape[1] > (limit := self._saved.arch.max_positions):
            raise UserError(f"The text has {ids.shape[1]:,} tokens, and the model takes {limit:,}. Shorten it.")
        picked = np.flatnonzero(ids == vocabulary.mask)[None]

        # Lengths are rounded up, so that few shapes are ever compiled.
        padding = (0, 0), (0, min(limit, max(32, 1 << (ids.shape[1] - 1).bit_length())) - ids.shape[1])
        padded = np.pad(ids, padding, constant_values=vocabulary.pad), np.pad(np.ones_like(ids), padding)
        with self._needing_heads():
            scores = np.array(_probabilities(objective, self.params, *padded, picked))[0, :, : vocabulary.size]
        scores[:, vocabulary.special] = -1
        best = np.argsort(-scores, axis=1)[:, : min(top, vocabulary.size - len(vocabulary.special))].tolist()
        return [
            [
                {"token": self.tokenizer.decode([index]).strip(), "id": index, "score": float(row[index])}
                for index in ids
            ]
            for row, ids in zip(scores, best, strict=True)
        ]


@functools.partial(jax.jit, static_argnums=0)
def _probabilities(objective: Objective, params: Any, *inputs: np.ndarray) -> jax.Array:
    logits: Any = objective.apply({"params": params}, *inputs, method="token_logits")
    return jax.nn.softmax(logits)
