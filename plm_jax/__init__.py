"""Pre-train and fine-tune language models in JAX. Each function imports what it needs, so importing costs nothing."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plm_jax import heap
from plm_jax.errors import TrainingError, UserError

if TYPE_CHECKING:
    from plm_jax.predict import Model

__all__ = ["TrainingError", "UserError", "load", "prepare", "train"]


def train(config: str | os.PathLike[str], /, **overrides: Any) -> Path:
    """Trains or resumes, and returns the run folder. Overrides are nested (`model={"size": "mini"}`) or dotted."""
    heap.keep_freed_memory()
    from plm_jax.config import load_config

    request = load_config(config, overrides)
    from plm_jax import seeds

    return seeds.train(request)


def prepare(config: str | os.PathLike[str], /, **overrides: Any) -> list[Path]:
    """Builds the tokenizer and the token stores, and returns the store of each source in `data.train`."""
    from plm_jax.config import load_config

    request = load_config(config, overrides)
    from plm_jax import run

    return run.prepare(request)


def load(model: str | os.PathLike[str], /, **overrides: Any) -> "Model":
    """Opens a run folder, one checkpoint in it, a Hugging Face folder or a hub name."""
    heap.keep_freed_memory()
    from plm_jax.predict import Model

    return Model(model, overrides)
