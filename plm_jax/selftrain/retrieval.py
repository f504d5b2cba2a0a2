"""Candidates for pseudo-labels: the bank's sentences that are nearest to the task's."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from plm_jax.data.tokenizer import Tokenizer
from plm_jax.selftrain.bank import Bank
from plm_jax.selftrain.index import Numbers, Vectors

_AT_ONCE = 10_000  # sentences read, or tokenized
_MOST_HITS = 3_000_000  # of all queries together, unless nearly so many are wanted
_DISCOUNT = 0.75  # of each count, since a word seen once says little of a task


def make_queries(kind: str, vectors: Vectors, classes: Sequence[str]) -> tuple[Vectors, Float[np.ndarray, " N"]]:
    """From the training texts' vectors: unit vectors, and the share of the candidates that each is to find."""
    groups: Any = {"all-average": [0] * len(classes), "label-average": classes, "per-sentence": range(len(classes))}
    _, members, sizes = np.unique(groups[kind], return_inverse=True, return_counts=True)
    queries = np.zeros((len(sizes), vectors.shape[1]), np.float32)
    np.add.at(queries, members, vectors)
    return queries / np.linalg.norm(queries, axis=1, keepdims=True).clip(1e-12), sizes / sizes.sum()


def nearest(bank: Bank, queries: Vectors, shares: Float[np.ndarray, " N"], wanted: int) -> Iterator[Numbers]:
    """Ever longer rankings, since hits overlap and some are barred. Queries take turns by their shares.

    Where many queries keep finding the same sentences, their mean goes on alone.
    """
    depth = math.ceil(1.5 * wanted * shares.max())
    while wanted < len(bank) and len(queries) * depth <= max(_MOST_HITS, 4 * wanted):
        hits = bank.search(queries, depth)
        turns = np.concatenate([(np.arange(len(own)) + 0.5) / share for own, share in zip(hits, shares, strict=True)])
        order = np.argsort(turns, kind="stable")
        yield np.concatenate(hits)[order[turns[order] <= depth / shares.max()]]
        if depth >= len(bank):
            break
        depth *= 2
    mean = shares[None].astype(np.float32) @ queries
    while (wanted := 2 * wanted) < len(bank):
        yield bank.search(mean / np.linalg.norm(mean).clip(1e-12), wanted)[0]
    yield bank.search(mean, len(bank))[0]


def at_random(bank: Bank, seed: int, wanted: int) -> Iterator[Numbers]:
    dice = np.random.default_rng(seed)
    while (wanted := 2 * wanted) < len(bank):
        yield dice.choice(len(bank), wanted, replace=False)
    yield dice.permutation(len(bank))


def retrieve(bank: Bank, rankings: Iterator[Numbers], wanted: int, is_barred: Callable[[str], bool]) -> dict[int, str]:
    """Distinct sentences by their numbers, best first. There are fewer than `wanted` only if the bank has no more."""
    found: dict[int, str] = {}
    seen: set[int] = set()
    for numbers in rankings:
        fresh = [number for number in dict.fromkeys(numbers.tolist()) if number not in seen]
        seen.update(fresh)
        for own in itertools.batched(fresh, _AT_ONCE):
            for number, text in zip(own, bank.sentences(np.array(own)), strict=True):
                if not is_barred(text):
                    found[number] = text
                if len(found) == wanted:
                    return found
    return found


def sift(pool: dict[int, str], task: Sequence[str], tokenizer: Tokenizer, wanted: int) -> dict[int, str]:
    """Those that are worded most like the task's texts, after Moore and Lewis 2010.

    Sentence vectors go by topic, and would answer a task of questions with statements on the same subjects.
    """

    def features(texts: Sequence[str]) -> Iterator[set[int]]:
        """Its tokens; and the first once more, as a negative number."""
        for start in range(0, len(texts), _AT_ONCE):
            for ids in tokenizer.encode_texts(texts[start : start + _AT_ONCE]):
                yield {*ids.tolist(), *(-1 - ids[:1]).tolist()}

    texts = list(pool.values())
    ours, all_ = (collections.Counter(each for own in features(side) for each in own) for side in (task, texts))
    scale = all_.total() / max(1, ours.total())
    odds = {each: math.log(0.5 + 0.5 * scale * max(0, ours[each] - _DISCOUNT) / (n + 1)) for each, n in all_.items()}
    likeness = np.array([math.fsum(map(odds.__getitem__, own)) / (len(own) + 2) for own in features(texts)])
    numbers = list(pool)
    return {numbers[index]: texts[index] for index in np.argsort(-likeness, kind="stable")[:wanted].tolist()}
