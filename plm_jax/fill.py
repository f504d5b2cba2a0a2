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
    ids = np.array([vocabulary.cls, *tokenizer.encode_between_masks(stretches), vocabulary.sep], np.int32)
    if len(ids) > (limit := objective.arch.max_positions):
        raise UserError(f"The text has {len(ids):,} tokens, and the model takes {limit:,}. Shorten it.")
    scores = token_scores(objective, params, mesh, ids, np.flatnonzero(ids == vocabulary.mask))
    best = np.argsort(-scores, axis=1)[:, : min(top, vocabulary.size - len(vocabulary.special))].tolist()
    return [
        [{"token": tokenizer.decode([index]).strip(), "id": index, "score": float(row[index])} for index in ids]
        for row, ids in zip(scores, best, strict=True)
    ]


def token_scores(objective: Objective, params: Any, mesh: Mesh, ids: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Each token's probability at those places, and -1 for the special ones. Few shapes are ever compiled."""
    vocabulary = objective.vocabulary
    padding = 0, min(objective.arch.max_positions, max(64, 1 << (len(ids) - 1).bit_length())) - len(ids)
    row = np.pad(ids, padding, constant_values=vocabulary.pad), np.pad(np.ones_like(ids), padding)
    inputs = (array[None] for array in (*row, np.pad(places, (0, -len(places) % 16))))
    probabilities = jax.jit(_probabilities, static_argnums=0, out_shardings=everywhere(mesh))
    scores = np.array(probabilities(objective, params, *inputs))[0, : len(places), : vocabulary.size]
    scores[:, vocabulary.special] = -1
    return scores


def _probabilities(objective: Objective, params: Any, *inputs: np.ndarray) -> jax.Array:
    logits: Any = objective.apply({"params": params}, *inputs, method="token_logits")
    return jax.nn.softmax(logits)
