"""The likeliest tokens for the masks in a text."""

import re
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from plm_jax.data.tokenizer import SPELLINGS, Tokenizer
from plm_jax.errors import UserError
from plm_jax.objective import Objective
from plm_jax.sharding import everywhere

# The space before a mask goes with it, since a piece holds its own leading space.
_MASK = re.compile(" ?(?:" + "|".join(map(re.escape, SPELLINGS["mask"])) + ")", re.IGNORECASE)


def fill_masks(
    objective: Objective, params: Any, mesh: Mesh, tokenizer: Tokenizer, text: str, top: int
) -> list[list[dict[str, Any]]]:
    vocabulary = tokenizer.vocabulary
    if top < 1:
        raise UserError(f"top must be 1 or more, not {top}.")
    stretches = _MASK.split(" ".join(text.split()))
    if len(stretches) == 1:
        raise UserError("The text has no [MASK]. Write one where a token is missing, and quote the text.")
    ids = np.array([[vocabulary.cls, *tokenizer.encode_between_masks(stretches), vocabulary.sep]], np.int32)
    if ids.shape[1] > (limit := objective.arch.max_positions):
        raise UserError(f"The text has {ids.shape[1]:,} tokens, and the model takes {limit:,}. Shorten it.")
    picked = np.flatnonzero(ids == vocabulary.mask)[None]

    # Lengths are rounded up, so that few shapes are ever compiled.
    padding = (0, 0), (0, min(limit, max(32, 1 << (ids.shape[1] - 1).bit_length())) - ids.shape[1])
    padded = np.pad(ids, padding, constant_values=vocabulary.pad), np.pad(np.ones_like(ids), padding)
    probabilities = jax.jit(_probabilities, static_argnums=0, out_shardings=everywhere(mesh))
    scores = np.array(probabilities(objective, params, *padded, picked))[0, :, : vocabulary.size]
    scores[:, vocabulary.special] = -1
    best = np.argsort(-scores, axis=1)[:, : min(top, vocabulary.size - len(vocabulary.special))].tolist()
    return [
        [{"token": tokenizer.decode([index]).strip(), "id": index, "score": float(row[index])} for index in ids]
        for row, ids in zip(scores, best, strict=True)
    ]


def _probabilities(objective: Objective, params: Any, *inputs: np.ndarray) -> jax.Array:
    logits: Any = objective.apply({"params": params}, *inputs, method="token_logits")
    return jax.nn.softmax(logits)
