"""From a user's triples and texts to a data set made as Wikidata5M was: aligned, and split in two ways."""

import array
import collections
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.sparse

from plm_jax.data.fields import read_fields
from plm_jax.data.graph import DESCRIBED, TRIPLE, Coding, Triples, add_relation, distinct
from plm_jax.data.segment import word_ranges
from plm_jax.errors import UserError
from plm_jax.files import atomically, require_new
from plm_jax.hashing import fold, root
from plm_jax.settings import Data

_MOST_SHARE = 0.05  # of the triples, in each held-out file
_NEIGHBOURHOOD = 16  # entities that leave the graph together
_HUBS = 99  # the percentile of triples to an entity beyond which it stays, since it would take too many along

Split = dict[str, Triples]


def build_graph(data: Data, target: Path, min_words: int, held_out: int, seed: int) -> dict[str, int]:
    """Reads `data.train` and `data.entities`. It returns how many there are of what, kept and dropped."""
    require_new(target)
    if held_out < 1 or min_words < 1:
        raise UserError("--held-out and --min-words must be 1 or more.")
    counts: collections.Counter[str] = collections.Counter()
    entities = {name: number for number, (name, _) in enumerate(_usable(data, min_words, counts))}
    relations: dict[str, int] = {}
    triples = _aligned(data, entities, relations, counts)
    names, linked = list(entities), np.bincount(triples[:, ::2].ravel(), minlength=len(entities)) > 0
    counts.update({"entities without a triple": int((~linked).sum()), "entities": int(linked.sum())})
    counts.update({"relations": len(relations), "triples": len(triples)})
    size = max(1, min(held_out, int(_MOST_SHARE * len(triples))))
    triples = triples[fold(root(seed), np.arange(len(triples))).argsort()]

    with atomically(target) as folder:
        folder.mkdir()
        with (folder / "entities.tsv").open("w", encoding="utf-8") as file:
            described = _usable(data, min_words, collections.Counter())
            file.writelines(f"{name}\t{text}\n" for name, text in described if linked[entities[name]])
        for kind, split in ("transductive", _transductive), ("inductive", _inductive):
            for part, own in split(triples, len(names), size).items():
                if not len(own):
                    raise UserError(
                        f"{data.train[0].path} is too small or too sparse for an {kind} split. Add triples."
                    )
                counts[f"{kind}_{part}"] = len(own)
                _write(folder / f"{kind}_{part}.tsv", own, names, list(relations))
    return dict(counts)


def _usable(data: Data, min_words: int, counts: collections.Counter[str]) -> Iterator[tuple[str, str]]:
    """Of each entity, the first description that is long enough."""
    seen = set()
    for source in data.sources("entities"):
        for _, (name, text) in read_fields(source, DESCRIBED, least=1):
            words = text.split()
            if len(words) < min_words and sum(text[start].isalnum() for start, _ in word_ranges(text)) < min_words:
                counts["descriptions too short"] += 1
            elif name in seen or not name:
                counts["descriptions with a repeated or empty id"] += 1
            else:
                seen.add(name)
                yield name, " ".join(words)


def _aligned(data: Data, entities: dict[str, int], relations: dict[str, int], counts: collections.Counter) -> Triples:
    found = array.array("i")
    for source in data.sources("train"):
        for place, (head, relation, tail) in read_fields(source, TRIPLE, ends_in_text=False):
            if head not in entities or tail not in entities:
                counts["triples without a description"] += 1
                continue
            if relation not in relations:
                add_relation(relation, relations, place)
            found.extend((entities[head], relations[relation], entities[tail]))
    if not found:
        raise UserError(
            f"No triple of {data.train[0].path} has a usable description of both its entities in "
            f"{data.entities[0].path}. Check that the ids agree, and --min-words."
        )
    coding = Coding(len(relations))
    coding.check(len(entities))
    keys = distinct(coding.keys(np.frombuffer(found, np.int32).reshape(-1, 3)))
    counts["triples repeated"] = len(found) // 3 - len(keys)
    return coding.triples(keys).astype(np.int32)


def _transductive(triples: Triples, entities: int, size: int) -> Split:
    """Every entity and relation of a held-out triple keeps one in training."""
    by_entity, by_relation = np.bincount(triples[:, ::2].ravel()), np.bincount(triples[:, 1])
    held: list[int] = []
    for index, (head, relation, tail) in enumerate(triples[: 100 * size].tolist()):
        if len(held) < 2 * size and min(by_entity[head], by_entity[tail], by_relation[relation]) > 1 + (head == tail):
            np.subtract.at(by_entity, [head, tail], 1)
            by_relation[relation] -= 1
            held.append(index)
    return {"train": np.delete(triples, held, axis=0), "valid": triples[held[::2]], "test": triples[held[1::2]]}


def _inductive(triples: Triples, entities: int, size: int) -> Split:
    """The three share no entity. Small neighbourhoods leave the graph, and the triples that tie them to it are lost."""
    heads, tails = triples[:, 0], triples[:, 2]
    links = scipy.sparse.csr_array((np.ones(len(heads), np.int16), (heads, tails)), shape=(entities, entities))
    links += links.T
    degrees = np.diff(links.indptr)
    free, parts = degrees <= np.percentile(degrees[degrees > 0], _HUBS), np.zeros(entities, np.int8)
    starts = iter(heads)
    for part in 1, 2:
        inside = 0
        while inside < size and (start := next(starts, None)) is not None:
            group, room = [start] * bool(free[start]), min(_NEIGHBOURHOOD, size + 1)
            for entity in group:
                free[entity], parts[entity] = False, part
                neighbours = links.indices[own := slice(*links.indptr[entity : entity + 2])]
                inside += int(links.data[own][parts[neighbours] == part].sum())
                group += [each for each in neighbours[free[neighbours]] if each not in group][: room - len(group)]
    train, *held = (triples[(parts[heads] == part) & (parts[tails] == part)] for part in range(3))
    valid, test = (part[np.isin(part[:, 1], np.flatnonzero(np.bincount(train[:, 1])))] for part in held)
    return {"train": train, "valid": valid, "test": test}


def _write(path: Path, triples: Triples, entities: list[str], relations: list[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for start in range(0, len(triples), 100_000):
            rows = triples[start : start + 100_000].tolist()
            file.writelines(
                f"{entities[head]}\t{relations[relation]}\t{entities[tail]}\n" for head, relation, tail in rows
            )
