"""Pre-train and fine-tune language models in JAX. Each function imports what it needs, so importing costs nothing."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plm_jax import heap
from plm_jax.errors import TrainingError, UserError

if TYPE_CHECKING:
    from plm_jax.forecast import Plan
    from plm_jax.health import Findings
    from plm_jax.predict import Model

__all__ = [
    "TrainingError",
    "UserError",
    "build_graph",
    "doctor",
    "load",
    "plan",
    "prepare",
    "report",
    "self_train",
    "train",
]


def train(config: str | os.PathLike[str], /, **overrides: Any) -> Path:
    """Trains or resumes, and returns the run folder. Overrides are nested (`model={"size": "mini"}`) or dotted."""
    with _job():
        from plm_jax.config import load_config

        request = load_config(config, overrides)
        from plm_jax import seeds

        return seeds.train(request)


def self_train(config: str | os.PathLike[str], /, **overrides: Any) -> Path:
    """Trains teachers and students, or resumes that. The folder that it returns holds `verdict.txt`, and is a model."""
    with _job():
        from plm_jax.config import load_config
        from plm_jax.selftrain.settings import SelfTraining

        request = load_config(config, overrides, SelfTraining)
        from plm_jax.selftrain import pipeline

        return pipeline.self_train(request)


def prepare(config: str | os.PathLike[str], /, *, part: str | None = None, **overrides: Any) -> list[Path]:
    """Builds the tokenizer and the token stores, and returns the store of each source in `data.train`.

    A self-training config gives its sentence bank instead.
    With `part="3/16"` it is one task of a job array, and returns nothing unless it is the last to finish.
    """
    with _job(on_devices=False):
        from plm_jax.config import load_config
        from plm_jax.data.prepare import ArrayTask, LeftToOthers
        from plm_jax.selftrain.settings import SelfTraining

        request, task = load_config(config, overrides, SelfTraining), None if part is None else ArrayTask.parse(part)
        try:
            if isinstance(request.config, SelfTraining):
                heap.keep_freed_memory()
                from plm_jax.selftrain.building import open_bank

                return [open_bank(request.config, task)[0].folder]
            from plm_jax import run

            return run.prepare(request, task)
        except LeftToOthers:
            return []


def plan(
    config: str | os.PathLike[str], /, *, accelerator: str | None = None, count: int | None = None, **overrides: Any
) -> "Plan":
    """Parameters, tokens, memory, micro-batches and time, on this machine or on `count` chips of an accelerator."""
    with _job():
        from plm_jax.config import load_config

        request = load_config(config, overrides)
        from plm_jax.forecast import forecast

        return forecast(request, accelerator, count)


def build_graph(
    triples: str | os.PathLike[str],
    entities: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    /,
    *,
    min_words: int = 5,
    held_out: int = 5000,
    seed: int = 0,
    **overrides: Any,
) -> dict[str, int]:
    """Writes a data set for `kepler`, split transductively and inductively, and counts what it kept and dropped."""
    from plm_jax.bucket import locate, name_of
    from plm_jax.config import flatten, nest
    from plm_jax.data import graph_builder
    from plm_jax.settings import Data, parse

    reading = nest(dict(flatten(overrides))).get("data", {})
    if odd := {key for key, _ in flatten(overrides)} - {"data.encoding", "data.format", "data.sheet"}:
        raise UserError(f"Of the settings, this takes data.encoding, data.format and data.sheet, and not {min(odd)}.")
    data = parse(Data, reading | {"train": name_of(triples), "entities": name_of(entities)}, "data.")
    return graph_builder.build_graph(data, locate(folder), min_words, held_out, seed % 2**32)


def report(*runs: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Writes one page on these runs, by default to `report.html`, and returns its path."""
    from plm_jax.reports import page

    return page.report(runs, out)


def doctor() -> "Findings":
    """Versions, hosts and devices, and a check of the attention kernel."""
    with _job():
        from plm_jax.health import examine

        return examine()


def load(model: str | os.PathLike[str], /, **overrides: Any) -> "Model":
    """Opens a run folder, one checkpoint in it, a Hugging Face folder or a hub name."""
    with _job():
        from plm_jax.predict import Model

        return Model(model, overrides)


def _job(*, on_devices: bool = True) -> AbstractContextManager[None]:
    """What comes before any use of JAX."""
    if on_devices:
        heap.keep_freed_memory()
    from plm_jax import hosts

    return hosts.together()
