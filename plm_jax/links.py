"""Link prediction with a KEPLER model: filtered ranks, and completing triples. Candidates stream by in chunks."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from plm_jax.console import progress, say
from plm_jax.data.graph import Graph, Triples, among, unknown
from plm_jax.data.tables import Place
from plm_jax.data.triples import RELATION_TOKENS, framed
from plm_jax.errors import UserError
from plm_jax.inference import Inference
from plm_jax.objectives.kepler import KeplerSettings, distance
from plm_jax.sharding import everywhere
from plm_jax.tasks.pieces import Piece

_CHUNK = 8192  # entities that are encoded at once
_PAIRS = 2**24  # whose distances are held at once
_TIE = 1e-5  # rounding makes equal texts differ by less than this share of a distance
_SHOWN = 10
_HEAD, _TAIL = 0, 2

Vectors = Float[np.ndarray, "N D"]
Queries = Int[np.ndarray, "Q 3"]  # the given entity, the relation, and the place of the wanted one in a triple


@functools.partial(jax.jit, static_argnums=2)
def _distances(points: Any, candidates: Any, norm: str) -> Any:
    return jax.lax.map(lambda point: distance(point - candidates, norm), points, batch_size=8)


@dataclasses.dataclass(frozen=True)
class Links:
    graph: Graph
    settings: KeplerSettings
    inference: Inference  # that pools as the objective does
    params: Any
    seq_len: int

    def figures(self) -> dict[str, float]:
        """Of the held-out triples, in both directions. Ties count against the truth."""
        graph, held_out = self.graph, self.graph.keys_of(train=False)
        triples = graph.coding.triples(held_out)
        own = np.unique(triples[:, ::2])
        unseen = not among(own, graph.arrays["seen"]).any()
        inductive = self.settings.candidates == "evaluated" or (self.settings.candidates == "auto" and unseen)
        candidates = own if inductive else np.arange(graph.entities)
        which = "their own" if inductive else "all"
        say(f"Ranking {len(triples):,} triples among {which} {len(candidates):,} entities.")
        ranks = self.ranks(triples, candidates, [held_out] if inductive else graph.known(train=False))
        hits = {f"hits@{k}": float(np.mean(ranks <= k)) for k in (1, 3, 10)}
        return {"mr": float(ranks.mean()), "mrr": float(np.mean(1 / ranks)), **hits}

    def ranks(self, triples: Triples, candidates: np.ndarray, known: list[np.ndarray]) -> Int[np.ndarray, " 2T"]:
        """Of the tails and then of the heads, without the answers that `known` has, which include the true ones."""
        asked, truths = _both_ways(triples)
        queries, rows = np.unique(asked, axis=0, return_inverse=True)
        points = self._points(queries)
        bars = np.asarray(distance(points[rows] - self._entities(truths), self.settings.norm)) * (1 + _TIE)
        answering, answers = self._answers(queries, known)
        ranks = np.ones(len(rows), np.int64)
        for entities, distances in self._sweep(points, candidates, len(rows)):
            own = slice(*answers.searchsorted([entities[0], entities[-1] + 1]))
            distances[answering[own], entities.searchsorted(answers[own])] = np.inf
            ranks += (distances[rows] <= bars[:, None]).sum(axis=1)
        return ranks

    def _answers(self, queries: Queries, known: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a query's number and a known answer, by ascending answer. `queries` ascend too."""
        coding = self.graph.coding
        wanted, found = coding.keys(queries), []
        for keys in known:
            for start in range(0, len(keys), 2**20):
                asked, answers = _both_ways(coding.triples(keys[start : start + 2**20]))
                chosen = among(asked := coding.keys(asked), wanted)
                found.append(np.stack([wanted.searchsorted(asked[chosen]), answers[chosen]]))
        pairs = np.concatenate(found, axis=1)
        return tuple(pairs[:, pairs[1].argsort()])

    def complete(self, rows: Iterable[tuple[Place, list[str]]]) -> Iterator[dict[str, Any]]:
        """A row is head, relation and tail, one of them open; and perhaps a description of the given entity."""
        rows, names, count = list(rows), self.graph.names(), self.graph.entities
        if not rows:
            return
        numbers, relations = ({name: n for n, name in enumerate(own)} for own in (names, self.graph.relations))
        queries = np.array([_query(*row, numbers, relations) for row in rows])
        texts = {count + index: row[-1] for index, (_, row) in enumerate(rows) if row[-1]}
        described = queries.copy()
        described[[number - count for number in texts], 0] = list(texts)
        links = dataclasses.replace(self, graph=self.graph.describing(texts))
        best, distances = links._nearest(described, queries[:, 0], count)
        for (_, row), (given, relation, side), own, far in zip(rows, queries, best, distances, strict=True):
            triples = np.tile([given, relation, given], (len(own), 1))
            triples[:, side] = own
            known = self.graph.is_known(triples, train=False).tolist()
            scores = (self.settings.margin - far).round(4).tolist()
            shown = [
                {"entity": names[entity], "description": self.graph.opening(entity), "score": score, "known": is_known}
                for entity, score, is_known in zip(own, scores, known, strict=True)
                if entity != given
            ]
            row[side] = names[own[0]]
            yield dict(zip(("head", "relation", "tail"), row, strict=False)) | {"candidates": shown}

    def _nearest(self, queries: Queries, given: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The `given` entity is no answer, though TransE puts it first for every symmetric relation."""
        best, least = np.zeros((2, len(queries), 0), np.int64)
        for entities, distances in self._sweep(self._points(queries), np.arange(count), len(queries)):
            distances[given[:, None] == entities] = np.inf
            best, least = np.hstack([best, np.broadcast_to(entities, distances.shape)]), np.hstack([least, distances])
            order = least.argsort(axis=1, kind="stable")[:, :_SHOWN]
            best, least = (np.take_along_axis(array, order, axis=1) for array in (best, least))
        return best, least

    def _points(self, queries: Queries) -> Vectors:
        """Where the wanted entity should lie."""
        (given, relations, sides), variant = queries.T, self.settings.variant
        if variant == "described":
            texts = (self.graph.relation_text(n)[:RELATION_TOKENS] for n in range(len(self.graph.relations)))
            table = self._encoded(map(self._framed, texts))
        else:
            table = np.asarray(
                jax.device_put(self.params["relation_table"]["embedding"], everywhere(self.inference.mesh))
            )
        if variant == "conditioned":
            pairs = zip(map(self.graph.description, given), map(self.graph.relation_text, relations), strict=True)
            vectors = self._encoded(self._framed(*pair) for pair in pairs)
        else:
            vectors = self._entities(given)
        return vectors + np.where(sides == _TAIL, 1, -1).astype(np.float32)[:, None] * table[relations]

    def _sweep(self, points: Vectors, candidates: np.ndarray, rows: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        step = min(_CHUNK, 1 << max(4, (_PAIRS // rows).bit_length() - 1))
        with progress("Ranking", len(candidates)) as advance:
            for first in range(0, len(candidates), _CHUNK):
                vectors = self._entities(entities := candidates[first : first + _CHUNK])
                for own in (slice(start, start + step) for start in range(0, len(entities), step)):
                    yield entities[own], np.array(_distances(points, vectors[own], self.settings.norm))
                advance(first + len(entities), "")

    def _entities(self, numbers: np.ndarray) -> Vectors:
        distinct, places = np.unique(numbers, return_inverse=True)
        return self._encoded(self._framed(self.graph.description(number)) for number in distinct.tolist())[places]

    def _framed(self, *texts: np.ndarray) -> list[int]:
        return framed(self.graph.tokenizer.vocabulary, self.seq_len, *texts)

    def _encoded(self, texts: Iterable[list[int]]) -> Vectors:
        pieces = [[Piece({"ids": np.array(ids, np.int32), "types": np.zeros(len(ids), np.int8)}, {})] for ids in texts]
        return np.array(self.inference.run(self.params, pieces, lambda _: None)[0])[:, 0]


def _query(place: Place, row: list[str], entities: dict[str, int], relations: dict[str, int]) -> tuple[int, int, int]:
    """An entity that the graph lacks gets the first number beyond it."""
    head, relation, tail, text = row
    is_open = [name in ("", "?", "？") for name in (head, tail)]
    if sum(is_open) != 1:
        raise UserError(f"{place}: leave either the head or the tail open, with ? or an empty field.")
    given, side = (tail, _HEAD) if is_open[0] else (head, _TAIL)
    if relation not in relations or not (text or given in entities):
        is_entity = relation in relations
        raise unknown(place, given if is_entity else relation, is_entity, "a fourth field, its description")
    return entities.get(given, len(entities)), relations[relation], side


def _both_ways(triples: Triples) -> tuple[Queries, np.ndarray]:
    """The queries for the tails and then for the heads, and their answers."""
    queries = np.concatenate([triples, triples[:, ::-1]])
    answers, queries[:, 2] = queries[:, 2].copy(), np.repeat([_TAIL, _HEAD], len(triples))
    return queries, answers
