"""Checkpoints, through Orbax. A step's folder gets its name once complete; in a bucket, a last file marks that."""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from orbax.checkpoint import checkpoint_managers as policies

from plm_jax import hosts
from plm_jax.bucket import concurrently, for_orbax, is_outage, is_remote
from plm_jax.errors import TrainingError, UserError
from plm_jax.settings import CheckpointSettings
from plm_jax.sharding import with_placement
from plm_jax.transfer import LAYERS, Weights, check_shapes

_ORBAX_LOG = logging.getLogger("absl")
_ORBAX_LOG.setLevel(logging.CRITICAL)  # it tells each failure at length, which Orbax then raises
_COMPLETE = "commit_success.txt"


def saved_steps(folder: Path) -> list[int]:
    steps = [path for path in folder.glob("*") if path.name.isdigit()]
    if is_remote(folder):
        steps = list(itertools.compress(steps, concurrently(lambda step: (step / _COMPLETE).exists(), steps)))
    return sorted(int(path.name) for path in steps)


def saved_score(checkpoint: Path) -> float | None:
    """It lies inside the checkpoint, so that no kill can part the two."""
    try:
        return json.loads((checkpoint / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"]["score"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def best_step(folder: Path) -> int | None:
    """Of equals the later, which has learned more."""
    scores = ((saved_score(folder / str(step)), step) for step in saved_steps(folder))
    return max(((score, step) for score, step in scores if score is not None), default=(0, None))[1]


def saved_shapes(checkpoint: Path) -> Any:
    with _reading(checkpoint) as checkpointer:
        tree = checkpointer.metadata(for_orbax(checkpoint / "state")).item_metadata.tree
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def restore(checkpoint: Path, shapes: Any) -> Any:
    """Loads the part of a checkpoint that `shapes` describes, placed as it says, whatever mesh saved it."""
    # Orbax would pass over a missing weight, and load a misshapen one.
    check_shapes(_by_name(saved_shapes(checkpoint)["params"]), _by_name(shapes["params"]), str(checkpoint))
    placement = ocp.checkpoint_utils.construct_restore_args(shapes)
    with _reading(checkpoint) as checkpointer:
        arguments = ocp.args.PyTreeRestore(shapes, restore_args=placement, partial_restore=True)
        return checkpointer.restore(for_orbax(checkpoint / "state"), args=arguments)


def read_params(checkpoint: Path, mesh: Mesh | None) -> Weights:
    """On the host; but given a mesh, the layers go straight to their places on it."""
    wanted = {
        name: with_placement(leaf, mesh) if mesh and name.startswith(LAYERS) else np.empty(leaf.shape, leaf.dtype)
        for name, leaf in flatten_dict(saved_shapes(checkpoint)["params"], sep="/").items()
    }
    return flatten_dict(restore(checkpoint, {"params": unflatten_dict(wanted, sep="/")})["params"], sep="/")


def _by_name(tree: Any) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape for name, leaf in flatten_dict(tree, sep="/").items()}


@contextlib.contextmanager
def _reading(checkpoint: Path) -> Iterator[Any]:
    try:
        alone = ocp.options.MultiprocessingOptions(primary_host=None, active_processes={hosts.index()})
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
    except Exception as error:  # Orbax and TensorStore raise many types
        if is_outage(error):
            raise
        raise UserError(
            f"{checkpoint} cannot be loaded: {str(error.__cause__ or error)[:300]}\n"
            "If it is damaged, move it out of the run folder, and the checkpoint before it will be used."
        ) from None


@dataclasses.dataclass
class _BestStep:
    """One of Orbax's preservation policies."""

    step: int | None
    score: float | None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        return [checkpoint.step == self.step for checkpoint in checkpoints]


class Saver:
    """Saves in the background. A failure surfaces in `check`, at the next save or on closing, and fails the run."""

    def __init__(self, folder: Path, settings: CheckpointSettings, protected: Sequence[int]) -> None:
        best = best_step(folder)
        self._best = _BestStep(best, saved_score(folder / str(best)))
        keep: list[Any] = [policies.LatestN(settings.keep), policies.CustomSteps(protected), self._best]
        if settings.keep_every:
            keep.append(policies.EveryNSteps(settings.keep_every))
        marking = ocp.options.AtomicityOptions(ocp.options.AtomicityMode.COMMIT_FILE) if is_remote(folder) else None
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(keep),
            cleanup_tmp_directories=True,
            atomicity_options=marking,
        )
        self._folder = folder
        handler = ocp.PyTreeCheckpointHandler(use_compression=False)  # weights hardly shrink, and trying takes long
        self._manager = ocp.CheckpointManager(for_orbax(folder), options=options, item_handlers={"state": handler})
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        _ORBAX_LOG.setLevel(logging.ERROR)
        _ORBAX_LOG.addFilter(self._note_failure)
        return self

    def _note_failure(self, record: logging.LogRecord) -> bool:
        """Orbax raises a failure only once all hosts are past a barrier, which the others wait out for many minutes.

        Its `check_for_errors` is no way round: that consumes the failure, and older checkpoints then get pruned.
        """
        if record.exc_info and record.threadName == "async_save":
            self._failure = self._failure or record.exc_info[1]
        return False

    def is_best(self, score: float | None) -> bool:
        return score is not None and (self._best.score is None or score >= self._best.score)

    def save(self, step: int, state: Any, score: float | None = None) -> None:
        """Orbax deletes the former best only once this one is complete."""
        self._wait()
        if self.is_best(score):
            self._best.step, self._best.score = step, score
        arguments = ocp.args.Composite(state=ocp.args.PyTreeSave(state))
        with self._reporting():
            self._manager.save(step, args=arguments, force=True, custom_metadata={"score": score})

    def check(self) -> None:
        with self._reporting():
            if self._failure:
                raise self._failure

    def _wait(self) -> None:
        while hosts.count() > 1 and not self._failure and self._manager.is_saving_in_progress():
            time.sleep(0.002)
        self.check()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """A save that some host can no longer finish is abandoned."""
        is_whole = False
        try:
            if not (error and hosts.as_outage(error)):
                if hosts.count() > 1:
                    self._wait()
                with self._reporting():
                    self._manager.close()
                is_whole = True
        finally:
            _ORBAX_LOG.removeFilter(self._note_failure)
            _ORBAX_LOG.setLevel(logging.CRITICAL)
            if not is_whole:
                hosts.strand()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            code = re.search(r"os_error_code='(\d+)'", str(error))  # it comes after TensorStore's long paths
            cause = os.strerror(int(code[1])) if code else str(error)[:300]
            raise hosts.as_outage(error) or TrainingError(
                f"Saving a checkpoint in {self._folder} failed: {cause}\n"
                "Earlier checkpoints are intact. Make room or mend the disk, and run the same command again."
            ) from error
