"""Running independent jobs on all cores."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import joblib

from plm_jax.console import progress


def in_parallel[Result](
    title: str, function: Callable[..., Result], jobs: Sequence[tuple[Any, ...]]
) -> Iterator[Result]:
    """Results come in order. joblib's workers, unlike multiprocessing's, do not run the user's script again."""
    with joblib.parallel_config("loky", idle_worker_timeout=10):  # they should not hold memory through training
        pool = joblib.Parallel(joblib.cpu_count() if len(jobs) > 1 else 1, return_as="generator", batch_size=1)
    with progress(title, len(jobs)) as advance:
        for done, result in enumerate(pool(joblib.delayed(function)(*job) for job in jobs), 1):
            advance(done, "")
            yield result


def runs_of(sizes: Sequence[int], target: float) -> Iterator[slice]:
    """Splits items, in order, into runs whose sizes add up to `target` or a little more."""
    start = total = 0
    for index, size in enumerate(sizes):
        total += size
        if total >= target or index == len(sizes) - 1:
            yield slice(start, index + 1)
            start, total = index + 1, 0
