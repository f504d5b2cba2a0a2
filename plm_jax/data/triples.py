"""Triples as a network's input: the descriptions of their entities and of negatives, and texts to mask."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool

from plm_jax.data.batches import Fields, Picks
from plm_jax.data.graph import Graph, Triples
from plm_jax.data.packing import Example, Lanes
from plm_jax.data.rows import Rows
from plm_jax.data.tokenizer import Tokens, Vocabulary
from plm_jax.errors import UserError
from plm_jax.hashing import Bits, fold, uniform

RELATION_TOKENS = 64
_DRAWS = 8  # for a negative; on a tiny graph every entity may be a true answer
_SHORTEST_LANE = 64
_ROW_TRIPLES = 8  # at least; with fewer, the gap at the end of a row would count
_SLACK = 1.12  # for gaps in the lanes, and for chance

Variant = Literal["table", "described", "conditioned"]


def framed(vocabulary: Vocabulary, seq_len: int, text: Tokens, relation: Tokens | None = None) -> list[int]:
    """A long description is cut, and never the relation's after it."""
    after = [] if relation is None else [vocabulary.sep] * vocabulary.pair_separators
    after += [] if relation is None else relation[: min(RELATION_TOKENS, (seq_len - 4) // 2)].tolist()
    return [vocabulary.cls, *text[: seq_len - 2 - len(after)].tolist(), *after, vocabulary.sep]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """An example's parts are its heads, its tails, drawn heads, drawn tails, what the variant adds, and masked texts.

    `described` adds each triple's relation, and `conditioned` the heads and then the tails with their relations.
    """

    variant: Variant
    group: int
    negatives: int
    text_share: float

    @property
    def entities(self) -> int:
        return 2 * (self.group + self.negatives)

    @property
    def texts(self) -> int:
        """Before the masked ones."""
        return self.entities + self.group * {"table": 0, "described": 1, "conditioned": 2}[self.variant]

    @property
    def masked_texts(self) -> int:
        """At most."""
        return math.ceil(self.group * self.text_share)


class Groups:
    """Neighbours in the global batch form a group, which is one example. Its facts have an entry for each triple:
    `relations`; `true`, unless it is filler; and `false`, [2, entities]: its negatives as head and as tail.
    """

    def __init__(self, graph: Graph, recipe: Recipe, seq_len: int, *, train: bool) -> None:
        if seq_len < 8:
            raise UserError(f"seq_len={seq_len} has no room for a description. Raise it.")
        self._graph, self._recipe, self._seq_len, self._train = graph, recipe, seq_len, train
        self._framed = functools.partial(framed, graph.tokenizer.vocabulary, seq_len)
        self._rows = Rows(graph.general, seq_len, "full-sentences", train=True) if graph.general and train else None
        self.layout = self._layout()

    def _layout(self) -> Lanes:
        graph, recipe, seq_len = self._graph, self._recipe, self._seq_len
        lengths = (graph.lengths() + 2).clip(max=seq_len)
        relations = np.array(
            [min(len(graph.relation_text(n)), RELATION_TOKENS) + 2 for n in range(len(graph.relations))]
        )
        longest = seq_len if self._rows else min(seq_len, int(lengths.max() + relations.max()))
        added = {
            "table": 0,
            "described": relations.mean(),
            "conditioned": 2 * min(seq_len, lengths.mean() + relations.mean()),
        }
        masked = recipe.text_share * (seq_len if self._rows else lengths.mean())
        usual = _SLACK * (recipe.entities * lengths.mean() + recipe.group * (added[recipe.variant] + masked))

        lane = 8 * math.ceil(max(longest, _SHORTEST_LANE) / 8)
        fewest = math.ceil((recipe.texts + recipe.masked_texts) / (lane // longest))  # lanes that hold any example
        examples = max(math.ceil(fewest * lane / usual), _ROW_TRIPLES // recipe.group)
        tokens = {"ids": np.int32(graph.tokenizer.vocabulary.pad), "parts": np.int16(0)}
        shapes = {"relations": ("i4", ()), "true": (bool, ()), "false": (bool, (2, recipe.entities))}
        facts = {name: np.dtype((kind, (recipe.group, *shape))) for name, (kind, shape) in shapes.items()}
        per_row = examples * (2 if recipe.group == 1 else 1)  # the tokens of a group vary little
        return Lanes(lane * math.ceil(examples * usual / lane), per_row, tokens, facts, lane=lane)

    def draw(self, picks: Picks) -> list[Example]:
        size, count = self._recipe.group, len(picks.example)
        places = np.arange(math.ceil(count / size) * size).reshape(-1, size)
        triples = self._graph.coding.triples(
            self._graph.keys_of(train=self._train)[picks.example[places % max(count, 1)]]
        )
        seeds, true = picks.seeds[::size], places < count
        entities, false = self._negatives(triples, true, seeds)
        facts = zip(seeds, triples[..., 1], true, false, strict=True)
        named = (dict(zip(("seeds", "relations", "true", "false"), own, strict=True)) for own in facts)
        return list(map(self._example, entities.tolist(), named))

    def _negatives(self, triples: Triples, true: Bool[np.ndarray, "K G"], seeds: Bits) -> tuple[np.ndarray, np.ndarray]:
        """Each group's entities, and which of them count against each triple. None that makes a known triple does."""
        size, count, seen = self._recipe.group, self._recipe.negatives, self._graph.arrays["seen"]
        drawn = seen[fold(seeds[:, None], "negatives", np.arange(2 * count * _DRAWS)) % len(seen)]
        drawn = drawn.reshape(len(seeds), 2, count * _DRAWS)
        fits = self._are_false(triples[:, 0], drawn).reshape(-1, _DRAWS)
        drawn = drawn.reshape(-1, _DRAWS)[np.arange(len(fits)), fits.argmax(axis=1)].reshape(len(seeds), 2 * count)
        entities = np.concatenate([triples[..., 0], triples[..., 2], drawn], axis=1)

        owners = np.tile(np.arange(size), 2)
        of_others = (owners != np.arange(size)[:, None, None]) & true[:, None, None, owners]
        for_side = np.broadcast_to(np.repeat(np.eye(2, dtype=bool), count, axis=1), (*true.shape, 2, 2 * count))
        offered = np.concatenate([of_others.repeat(2, axis=2), for_side], axis=-1) & true[..., None, None]
        return entities, offered & self._are_false(triples, entities[:, None, None].repeat(2, axis=2))

    def _are_false(self, triples: Triples, entities: np.ndarray) -> Bool[np.ndarray, "... 2 N"]:
        """With each of `entities[..., 0, :]` for its head, and each of `entities[..., 1, :]` for its tail."""
        is_replaced = np.array([[1, 0, 0], [0, 0, 1]], bool)[:, None]
        changed = np.where(is_replaced, entities[..., None], triples[..., None, None, :])
        return ~self._graph.is_known(changed, train=self._train)

    def _example(self, entities: list[int], facts: dict[str, Any]) -> Example:
        recipe, descriptions = self._recipe, list(map(self._graph.description, entities))
        texts = list(map(self._framed, descriptions))
        relations = [] if recipe.variant == "table" else list(map(self._graph.relation_text, facts["relations"]))
        if recipe.variant == "described":
            texts += [self._framed(relation[:RELATION_TOKENS]) for relation in relations]
        else:
            texts += map(self._framed, descriptions, relations * 2)
        coin, *dice = fold(np.array([facts["seeds"]]), "texts", np.arange(1 + recipe.masked_texts))[:, None]
        masked = list(map(self._masked_text, dice[: int(recipe.group * recipe.text_share + float(uniform(coin)[0]))]))
        parts = (*map(len, texts), *(length for length, _ in masked))

        def read() -> Fields:
            ids = np.concatenate([*texts, *(own() for _, own in masked)])
            return {"ids": ids, "parts": np.repeat(np.arange(len(parts)), parts)}

        return Example(sum(parts), read, facts, parts)

    def _masked_text(self, die: Bits) -> tuple[int, Callable[[], Any]]:
        """Its length and its reader: a row of general text, or else the description of any entity of training."""
        if rows := self._rows:
            edges = np.cumsum(rows.mix.weights)
            source = edges[:-1].searchsorted(uniform(fold(die, "source")) * edges[-1])
            picks = Picks(source, die % np.array(rows.mix.sizes)[source], np.zeros(1, int), die)
            return self._seq_len, lambda: rows.build(picks)["ids"][0]
        seen = self._graph.arrays["seen"]
        ids = self._framed(self._graph.description(seen[die[0] % len(seen)]))
        return len(ids), lambda: ids
