"""A knowledge graph whose entities have descriptions. docs/graphs.md describes its files."""

import array
import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from jaxtyping import Bool, Int

from plm_jax.console import say
from plm_jax.data.arrays import RECORD, Arrays, Writer, prepared
from plm_jax.data.corpus import Corpus, open_corpus
from plm_jax.data.fields import read_fields
from plm_jax.data.material import KEPT, Material
from plm_jax.data.prepare import ArrayTask
from plm_jax.data.tables import Place
from plm_jax.data.tokenizer import Tokenizer, Tokens
from plm_jax.errors import UserError
from plm_jax.files import fetched
from plm_jax.hashing import fold
from plm_jax.settings import Data, Source, TokenizerSettings

TRIPLE = (
    "head headid subject source h entity1 头实体 实体1",
    "relation relationid predicate property rel r 关系",
    "tail tailid object target t entity2 尾实体 实体2",
)
DESCRIBED = "id qid pid entity entityid relation relationid name 实体", "description text desc definition abstract 描述"
MOST_RELATIONS = 100_000
_OPENING_TOKENS = 16
_TRIPLE_BYTES = 200  # what one counts against `data.held_out_mb`

Triples = Int[np.ndarray, "... 3"]  # head, relation and tail


@dataclasses.dataclass(frozen=True)
class Coding:
    """A triple as one number, so that a set of them is a sorted array."""

    relations: int

    @property
    def entities(self) -> int:
        """The most that there can be."""
        return math.isqrt((2**63 - 1) // self.relations)

    def check(self, entities: int) -> None:
        if entities > self.entities:
            raise UserError(
                f"With {self.relations:,} relations a graph can have {self.entities:,} entities. Use fewer."
            )

    def keys(self, triples: Triples) -> np.ndarray:
        return (triples[..., 0].astype(np.int64) * self.relations + triples[..., 1]) * self.entities + triples[..., 2]

    def triples(self, keys: np.ndarray) -> Triples:
        return np.stack(np.unravel_index(keys, (self.entities, self.relations, self.entities)), axis=-1)


def distinct(keys: np.ndarray) -> np.ndarray:
    """Sorts in place. `np.unique` would build a hash table of several times the size."""
    keys.sort()
    return keys[np.append(True, keys[1:] != keys[:-1])[: len(keys)]]


def among(keys: np.ndarray, ascending: np.ndarray) -> Bool[np.ndarray, "..."]:
    if not len(ascending):
        return np.zeros(keys.shape, bool)
    return ascending[ascending.searchsorted(keys).clip(max=len(ascending) - 1)] == keys


def read_descriptions(sources: Sequence[Source], numbers: dict[str, int]) -> Iterator[tuple[str, str]]:
    """Numbers each id as it comes."""
    for source in sources:
        for place, (name, text) in read_fields(source, DESCRIBED):
            if name in numbers or not (name and text):
                fault = f"{name[:40]!r} is described twice" if name in numbers else "the id or the description is empty"
                raise UserError(f"{place}: {fault}. Mend the row, or let plm build-graph drop such rows.")
            numbers[name] = len(numbers)
            yield name, " ".join(text.split())


def read_triples(
    sources: Sequence[Source], entities: dict[str, int], relations: dict[str, int], *, learning: bool
) -> Triples:
    """While `learning`, `relations` gains those that it lacks."""
    found = array.array("i")
    for source in sources:
        before = len(found)
        for place, (head, relation, tail) in read_fields(source, TRIPLE, ends_in_text=False):
            if relation not in relations and learning:
                add_relation(relation, relations, place)
            try:
                found.extend((entities[head], relations[relation], entities[tail]))
            except KeyError as error:
                is_entity = head not in entities or relation in relations
                raise unknown(place, error.args[0], is_entity, "plm build-graph to drop its triples") from None
        if len(found) == before:
            raise UserError(f"{source.path} holds no triples. Check the path.")
    return np.frombuffer(found, np.int32).reshape(-1, 3)


def add_relation(name: str, relations: dict[str, int], place: Place) -> None:
    if not name or len(relations) == MOST_RELATIONS:
        fault = f"there are over {MOST_RELATIONS:,} relations" if name else "the relation is empty"
        raise UserError(f"{place}: {fault}. A row is head, relation and tail, in that order.")
    relations[name] = len(relations)


def unknown(place: Place, name: str, is_entity: bool, remedy: str) -> UserError:
    if not is_entity:
        return UserError(f"{place}: no training triple has the relation {name[:40]!r}. Mend or remove the row.")
    return UserError(
        f"{place}: the entity {name[:40]!r} has no description. A row is head, relation and tail. Add the entity to "
        f"data.entities, or use {remedy}."
    )


def _write(data: Data, graph: Writer, _: Writer) -> None:
    """Its texts are the entities' and then the relations'. Relations are numbered in the order of their names."""
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}
    given = dict(read_descriptions(data.sources("relations"), {}))
    for _name, text in read_descriptions(data.sources("entities"), entities):
        graph.add_text(text)
    train, held_out = (
        read_triples(data.sources(key), entities, relations, learning=key == "train") for key in ("train", "eval")
    )
    graph.add("names", np.frombuffer("\0".join(entities).encode(), np.uint8))
    names, coding, count = sorted(relations), Coding(len(relations)), len(entities)
    entities.clear()
    coding.check(count)
    if missing := [name for name in names if data.relations and name not in given]:
        raise UserError(f"{data.relations[0].path} does not describe the relation {missing[0][:40]!r}. Add it.")
    for name in names:
        graph.add_text(given.get(name) or re.sub(r"[\W_]+", " ", name).strip())

    order = np.argsort([relations[name] for name in names]).astype(np.int32)
    for triples in train, held_out:
        triples[:, 1] = order[triples[:, 1]]
    train, held_out = (distinct(coding.keys(triples)) for triples in (train, held_out))
    if not data.eval:
        share = min(data.held_out, data.held_out_mb * 1e6 / _TRIPLE_BYTES / len(train))
        held_out = train[fold(train.astype(np.uint32), train >> 32) < share * 2**32]
    if not len(train := train[~among(train, held_out)]):
        raise UserError(f"{data.train[0].path} has no triples left to train on, beside the held-out ones.")
    seen = np.zeros(count, bool)
    seen[train % coding.entities] = seen[train // (coding.entities * coding.relations)] = True
    for name, values in {"train": train, "held_out": held_out, "seen": np.flatnonzero(seen).astype("<i4")}.items():
        graph.add(name, values)
    graph.facts = {"entities": count, "relations": names}


@dataclasses.dataclass(frozen=True)
class Graph(Material):
    """`train` and `held_out` are ascending keys of triples. `seen` are the entities that training triples have."""

    tokenizer: Tokenizer
    arrays: Arrays
    general: Corpus | None = None
    # When a model is used: descriptions by number that replace or follow the stored ones, their ids, and other triples.
    given: Mapping[int, Tokens] = dataclasses.field(default_factory=dict)
    added: Sequence[str] = ()
    asked: np.ndarray | None = None

    keys: ClassVar[tuple[str, ...]] = "entities", "relations", "general"

    @classmethod
    def open(cls, data: Data, tokenizer: Tokenizer | TokenizerSettings, task: ArrayTask | None = None) -> Self:
        if not data.entities:
            raise UserError(
                "Say where the entities' descriptions are: data.entities=FILE, with an id and a text a row."
            )
        general = None
        if data.general:
            general = open_corpus(data.model_copy(update={"train": data.general, "eval": (), "general": ()}), tokenizer)
        tokenizer, arrays, _ = prepared("graph", data, general.tokenizer if general else tokenizer, task, _write)
        return cls(tokenizer, arrays, general)

    @classmethod
    def to_evaluate(cls, run: Path | None, data: Data, tokenizer: Tokenizer) -> Self:
        if not run or not (run / KEPT / RECORD).exists():
            raise UserError(f"{run or 'This model'} holds no graph. Name the folder of a kepler run.")
        return cls(tokenizer, Arrays(fetched(run / KEPT)))._with_files(data)

    @property
    def relations(self) -> list[str]:
        return self.arrays.facts["relations"]

    @functools.cached_property
    def coding(self) -> Coding:
        return Coding(len(self.relations))

    @property
    def entities(self) -> int:
        return self.arrays.facts["entities"] + len(self.added)

    def names(self) -> list[str]:
        return [*self.arrays["names"].tobytes().decode().split("\0"), *self.added]

    def description(self, entity: int) -> Tokens:
        return self.given[entity] if entity in self.given else self.arrays.tokens(entity)

    def opening(self, entity: int) -> str:
        return self.tokenizer.decode_text(self.description(entity)[:_OPENING_TOKENS].tolist()).strip()

    def relation_text(self, relation: int) -> Tokens:
        return self.arrays.tokens(self.arrays.facts["entities"] + relation)

    def lengths(self) -> np.ndarray:
        """Of its texts, in tokens."""
        return np.append(np.diff(self.arrays["texts"]), np.fromiter(map(len, self.given.values()), int))

    def keys_of(self, *, train: bool) -> np.ndarray:
        return self.arrays["train"] if train else self.arrays["held_out"] if self.asked is None else self.asked

    def known(self, *, train: bool) -> list[np.ndarray]:
        """Training knows nothing of the held-out triples."""
        return [self.arrays["train"], *([] if train else [self.arrays["held_out"], self.keys_of(train=False)])]

    def is_known(self, triples: Triples, *, train: bool) -> Bool[np.ndarray, "..."]:
        return np.any([among(self.coding.keys(triples), keys) for keys in self.known(train=train)], axis=0)

    def describing(self, texts: Mapping[int, str]) -> Self:
        encoded = self.tokenizer.encode_texts(list(texts.values())) if texts else []
        return dataclasses.replace(self, given={**self.given, **dict(zip(texts, encoded, strict=True))})

    def _with_files(self, data: Data) -> Self:
        """With the entities of `data.entities` beside its own, and the triples of `data.eval` as the held-out ones."""
        if not (data.entities or data.eval):
            return self
        numbers = {name: number for number, name in enumerate(self.names())}
        texts = {
            numbers.setdefault(name, len(numbers)): text
            for name, text in read_descriptions(data.sources("entities"), {})
        }
        self.coding.check(len(numbers))
        relations = {name: number for number, name in enumerate(self.relations)}
        asked = distinct(self.coding.keys(read_triples(data.sources("eval"), numbers, relations, learning=False)))
        if (trained := among(asked, self.arrays["train"])).any():
            if trained.all():
                raise UserError(f"The model was trained on every triple of {data.eval[0].path}. Name held-out ones.")
            say(f"Left out, as the model was trained on them: {trained.sum():,} of the {len(asked):,} triples.")
            asked = asked[~trained]
        added = list(numbers)[self.entities :]
        return dataclasses.replace(self.describing(texts), added=added, asked=asked if data.eval else None)

    @property
    def stores(self) -> list[Path]:
        return [self.arrays.folder.parent]

    def held_out_parts(self) -> dict[str, Self]:
        return {"": self} if len(self.keys_of(train=False)) else {}

    def identity(self) -> dict[str, object]:
        graph = f"{len(self.arrays['train']):,} triples, digest {self.arrays.digest}"
        return {"graph": graph, "general": self.general and self.general.identity()}

    def save_held_out(self, folder: Path) -> None:
        """Ranking needs every entity and every known triple."""
        self.arrays.copy_to(folder / KEPT)

    def describe(self) -> str:
        arrays, entities = self.arrays, self.entities
        head, relation, tail = self.coding.triples(arrays["train"][len(arrays["train"]) // 2]).tolist()
        lines = [
            *([self.general.describe()] if self.general else []),
            f"Entities      {entities:,}, of which {len(arrays['seen']):,} are in training triples; "
            f"{arrays['texts'][entities] / entities:,.0f} tokens on average",
            f"Triples       {len(arrays['train']):,} for training and {len(arrays['held_out']):,} held out, "
            f"of {len(self.relations):,} relations",
            f"  sample      {self.opening(head)!r}, {self.relations[relation]!r}, {self.opening(tail)!r}",
        ]
        return "\n".join(lines)
