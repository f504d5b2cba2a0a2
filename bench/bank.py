"""Times a large sentence bank's search, and measures its recall against brute force.

    python bench/bank.py BANK SCRATCH [--vectors 5000000]

BANK is a real bank, from `plm prepare sentaugment`. The large one is constructed from it, in SCRATCH: each vector is
one of its vectors plus 0.7 times another. The queries are real vectors that took no part in that.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from plm_jax.files import write_record
from plm_jax.selftrain.bank import MANIFEST, Bank, plan_blocks, write_shard

QUERIES, HITS, SHARD = 200, 100, 40_000


def build(real, folder, count):
    """Returns the queries, each one's true neighbours, and the seconds that indexing took."""
    dice, source = np.random.default_rng(0), Bank(real)
    queries, pool = np.split(source.vectors(dice.permutation(len(source))), [QUERIES])
    shards, best, cosines = {}, np.zeros((QUERIES, 0), int), np.zeros((QUERIES, 0))
    for start in range(0, count, SHARD):
        first, second = pool[dice.integers(len(pool), size=(2, size := min(SHARD, count - start)))]
        mixed = first + 0.7 * second
        vectors = (mixed / np.linalg.norm(mixed, axis=1, keepdims=True)).astype("f2").astype("f4")
        write_shard(folder / f"shard-{start}", [""] * size, vectors)
        shards[f"shard-{start}"] = size
        cosines = np.hstack([cosines, queries @ vectors.T])
        best = np.hstack([best, np.broadcast_to(start + np.arange(size), (QUERIES, size))])
        top = np.argpartition(-cosines, HITS, axis=1)[:, :HITS]
        best, cosines = (np.take_along_axis(array, top, axis=1) for array in (best, cosines))
    write_record(folder / MANIFEST, {"width": pool.shape[1], "blocks": plan_blocks(shards)})
    bank, began = Bank(folder), time.perf_counter()
    for block in bank.missing_indexes():
        bank.write_index(block)
    return queries, best, {"indexing seconds": round(time.perf_counter() - began), "indexing GB": peak()}


def search(folder, queries, truth):
    bank, seconds, recalls = Bank(folder), [], []
    for query, true in zip(queries, truth, strict=True):
        began = time.perf_counter()
        (hits,) = bank.search(query[None], HITS)
        bank.sentences(hits)
        seconds.append(time.perf_counter() - began)
        recalls.append(len(np.intersect1d(hits, true)) / HITS)
    times = {"median ms": statistics.median(seconds), "95th percentile ms": statistics.quantiles(seconds, n=20)[-1]}
    figures = {name: round(1000 * value, 1) for name, value in times.items()}
    return figures | {f"recall@{HITS}": round(statistics.mean(recalls), 3), "searching GB": peak()}


def peak():
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 2)


def alone(function, *arguments):
    """In a process of its own, whose memory is then that step's alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bank", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--vectors", type=int, default=5_000_000)
    options = parser.parse_args()
    options.scratch.mkdir()
    queries, truth, figures = alone(build, options.bank, options.scratch, options.vectors)
    figures |= alone(search, options.scratch, queries, truth)
    for name, pattern in ("index GB", "*.faiss"), ("vectors GB", "*/vectors"):
        figures[name] = round(sum(path.stat().st_size for path in options.scratch.glob(pattern)) / 1e9, 2)
    print(json.dumps(figures))
