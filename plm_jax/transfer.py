"""Fitting saved weights to the parameters that an objective has."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from plm_jax.data.tokenizer import Tokens
from plm_jax.errors import UserError

Weights = dict[str, np.ndarray]  # flat, keyed by paths such as `pooler/kernel`

LAYERS = "backbone/transformer/"  # most of a large model, and what no new run edits
WORD_TABLE, WORD_BIAS = "backbone/embeddings/words/embedding", "token_head/bias"
_ALL_WORDS, _OWN_IDS = "all_words/table", "all_words/own_ids"


@dataclasses.dataclass(frozen=True)
class Fit:
    taken: Weights
    fresh: list[str]  # heads that the objective has and the weights lack
    unused: Weights  # heads that the weights have and the objective lacks


def subtrees(names: Iterable[str]) -> set[str]:
    return {name.partition("/")[0] for name in names}


def renamed(weights: Weights, names: Mapping[str, str]) -> Weights:
    """Those subtrees alone, under their new names."""
    parts = ((name.partition("/"), array) for name, array in weights.items())
    return {f"{names[subtree]}/{rest}": array for (subtree, _, rest), array in parts if subtree in names}


def without_unfit(weights: Weights, rows: Mapping[str, int | None]) -> Weights:
    """Without each subtree in which one of those arrays has another number of rows."""
    unfit = subtrees(name for name, count in rows.items() if name in weights and len(weights[name]) != count)
    return {name: array for name, array in weights.items() if not subtrees([name]) & unfit}


def fit(weights: Weights, shapes: Any, origin: str) -> Fit:
    """A subtree is taken whole or not at all, and `backbone` must be taken."""
    wanted = flatten_dict(shapes, sep="/")
    fresh = subtrees(wanted) - subtrees(weights) - {"backbone"}
    needed = {name: leaf.shape for name, leaf in wanted.items() if not subtrees([name]) & fresh}
    check_shapes({name: array.shape for name, array in weights.items()}, needed, origin)
    unused = {name: array for name, array in weights.items() if not subtrees([name]) & subtrees(needed)}
    return Fit({name: weights[name] for name in needed}, sorted(fresh), unused)


def check_shapes(found: dict[str, tuple[int, ...]], needed: dict[str, tuple[int, ...]], origin: str) -> None:
    if unfit := [name for name, shape in needed.items() if found.get(name) != shape]:
        listed = "; ".join(f"{name} is {found.get(name, 'missing')}, not {needed[name]}" for name in unfit[:5])
        raise UserError(f"{origin} does not fit its architecture in {len(unfit)} weights: {listed}.")


def with_first_layers(weights: Weights, count: int) -> Weights:
    kept = tuple(f"{LAYERS}layer_{number}/" for number in range(count))
    return {name: array for name, array in weights.items() if name.startswith(kept) or f"{LAYERS}layer_" not in name}


def with_some_words(weights: Weights, ids: np.ndarray) -> Weights:
    """The word table keeps these rows. The whole one becomes a head that nothing uses, and so stays in the run."""
    return weights | {WORD_TABLE: weights[WORD_TABLE][ids], _ALL_WORDS: weights[WORD_TABLE], _OWN_IDS: ids}


def with_all_words(weights: Weights) -> Weights:
    """Undoes `with_some_words`, with the rows as they are now."""
    if _ALL_WORDS not in weights:
        return weights
    weights = dict(weights)
    table = weights.pop(_ALL_WORDS).copy()
    table[weights.pop(_OWN_IDS)] = weights[WORD_TABLE]
    return weights | {WORD_TABLE: table}


def with_new_words(weights: Weights, first_id: int, pieces: Sequence[Tokens]) -> Weights:
    """Each new word starts as the mean of its pieces, or else at random. A table's spare rows are used first."""
    grown = {}
    for name in (WORD_TABLE, WORD_BIAS, "generator_head/bias") if pieces else ():
        if (table := weights.get(name)) is not None:
            rows = np.random.RandomState(0).normal(0, 0.02, (len(pieces), *table.shape[1:])).astype(table.dtype)
            for row, ids in enumerate(pieces):
                rows[row] = table[ids].mean(axis=0) if len(ids) else rows[row]
            grown[name] = np.concatenate([table[:first_id], rows, table[first_id + len(rows) :]])
    return weights | grown
