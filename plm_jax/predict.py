"""A trained model, ready to use."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from plm_jax import hardware
from plm_jax.checkpoint import restore, saved_shapes
from plm_jax.config import flatten, nest
from plm_jax.data.corpus import Corpus, open_corpus
from plm_jax.data.tokenizer import SPELLINGS
from plm_jax.errors import UserError
from plm_jax.evaluate import Evaluator
from plm_jax.folder import find_checkpoint
from plm_jax.models.transformer import Compute
from plm_jax.objective import Objective, resolve
from plm_jax.settings import Config, Data, Reading, parse
from plm_jax.sharding import make_mesh, with_placement

# The space before a mask goes with it, since a piece holds its own leading space.
_MASK = re.compile(" ?(?:" + "|".join(map(re.escape, SPELLINGS["mask"])) + ")", re.IGNORECASE)
_USE_KEYS = ("hardware.", *(f"data.{name}" for name in Reading.model_fields))


class Model:
    def __init__(self, model: str | os.PathLike[str], overrides: Mapping[str, Any]) -> None:
        hardware.configure_runtime()
        self._run, self._checkpoint = find_checkpoint(model)
        self._record = self._run.record()
        self.tokenizer = self._run.tokenizer()
        given = dict(flatten(overrides))
        self._use = parse(Config, nest(given))
        if fixed := [key for key in given if not key.startswith(_USE_KEYS)]:
            raise UserError(f"{fixed[0]} was fixed by training. Only {', '.join(_USE_KEYS)} can be set here.")
        self._mesh = make_mesh(self._use.hardware.fsdp)

    @property
    def config(self) -> Config:
        return self._record.config

    @functools.cached_property
    def params(self) -> Any:
        shapes = with_placement({"params": saved_shapes(self._checkpoint)["params"]}, self._mesh)
        return restore(self._checkpoint, shapes)["params"]

    def _objective(self, compute: Compute) -> Objective:
        kind, settings = resolve(self.config.objective)
        return kind(settings, self._record.arch, self.tokenizer.vocabulary, compute)

    def evaluate(self, text: str | os.PathLike[str] | None = None) -> dict[str, float]:
        """The loss and metrics on the run's own held-out text, or on a file, folder, glob or `tfds:name`."""
        if text is not None:
            data = parse(Data, self._use.data.model_dump() | {"eval": os.fspath(text)}, "data.")
            corpus = open_corpus(data, self.tokenizer)
        else:
            corpus = Corpus(self.tokenizer, self._run.held_out())
        if not corpus.held_out:
            raise UserError(f"{text or self._run.path} has no held-out text. Name a file to evaluate on.")
        settings, arch, config = self._use.hardware, self._record.arch, self.config
        compute = hardware.choose_compute(settings, arch, config.seq_len, train=False)
        split = hardware.choose_split(settings, arch, compute, config.seq_len, config.batch_size)
        return Evaluator(self._objective(compute), corpus, config, split, self._mesh)(self.params)

    def fill_mask(self, text: str, top: int = 5) -> list[list[dict[str, Any]]]:
        """For each [MASK] in the text, the likeliest tokens as `token`, `id` and `score` (its probability)."""
        vocabulary, objective = self.tokenizer.vocabulary, self._objective(Compute())
        if not hasattr(objective, "token_logits"):
            raise UserError(f"{self._run.path} was not trained to fill masks.")
        if top < 1:
            raise UserError(f"top must be 1 or more, not {top}.")
        first, *others = self.tokenizer.encode(_MASK.split(" " + " ".join(text.split())))
        if not others:
            raise UserError("The text has no [MASK]. Write one where a token is missing, and quote the text.")
        body = [index for part in others for index in (vocabulary.mask, *part)]
        ids = np.array([[vocabulary.cls, *first, *body, vocabulary.sep]], np.int32)
        if ids.shape[1] > (limit := self._record.arch.max_positions):
            raise UserError(f"The text has {ids.shape[1]:,} tokens, and the model takes {limit:,}. Shorten it.")
        picked = np.flatnonzero(ids == vocabulary.mask)[None]

        # Lengths are rounded up, so that few shapes are ever compiled.
        padding = (0, 0), (0, min(limit, max(32, 1 << (ids.shape[1] - 1).bit_length())) - ids.shape[1])
        padded = np.pad(ids, padding, constant_values=vocabulary.pad), np.pad(np.ones_like(ids), padding)
        scores = np.array(_probabilities(objective, self.params, *padded, picked))[0]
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
