"""The run folder: what it holds, and who may write to it."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.numpy

from plm_jax import hosts
from plm_jax.bucket import is_remote, locate, remove
from plm_jax.checkpoint import best_step, saved_steps
from plm_jax.config import dump_config
from plm_jax.data.dataset import HELD_OUT
from plm_jax.data.material import KEPT, Material
from plm_jax.data.tokenizer import FILE_NAMES, Tokenizer, load_tokenizer
from plm_jax.errors import UserError
from plm_jax.files import PARTIAL, read_record, write_bytes, write_record
from plm_jax.locks import LOCK, locked
from plm_jax.models.architecture import Architecture
from plm_jax.settings import Config, parse
from plm_jax.transfer import Weights

SEEDS = "seeds.json"  # marks a folder of runs, one for each seed
SELF_TRAINING = "self-training.json"  # and one of teachers and students
RECORD, SAMPLES, REPORT = "run.json", "samples.json", "report.html"
_CARRIED = "carried.safetensors"


@dataclasses.dataclass(frozen=True)
class Record:
    config: Config
    arch: Architecture
    data: dict[str, Any]
    steps: int
    unigram_loss: float | None
    columns: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # of a task's training file, by role
    stage: int = 0  # runs before it in a chain of `init`; each stage has batches and masks of its own
    kept: list[int] = dataclasses.field(default_factory=list)  # checkpoints that no later job may prune
    parent: dict[str, Any] | None = None
    published: dict[str, Any] | None = None  # the config.json of the published model that it descends from
    seconds: float | None = None  # the `time` from which its steps were derived
    truncated: float = 0  # the share of a task's training examples


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def last_step(self) -> int:
        return max(saved_steps(self.checkpoints), default=0)

    def best_step(self) -> int | None:
        return best_step(self.checkpoints)

    def record(self) -> Record:
        values = read_record(self.path / RECORD)
        config, arch = parse(Config, values.pop("config")), Architecture.from_record(values.pop("arch"))
        return Record(config, arch, **values)

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.path)

    def carried(self) -> Weights:
        try:
            return safetensors.numpy.load(path.read_bytes()) if (path := self.path / _CARRIED).exists() else {}
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None

    def step_in_use(self) -> int:
        return self.best_step() or self.last_step()

    @contextlib.contextmanager
    def claimed(self, record: str = RECORD) -> Iterator[Callable[[], None]]:
        """Holds the folder for one job, through its lead. It yields a check that the folder is still held."""

        def refuse() -> None:
            raise UserError(f"Another job is training in {self.path}. Stop it, or choose another out=.")

        with contextlib.ExitStack() as stack:
            check: Callable[[], None] = lambda: None  # noqa: E731
            if hosts.is_lead():
                if self.path.is_file() or (self._entries() and not (self.path / record).exists()):
                    kind = "run" if record == RECORD else "self-training"
                    raise UserError(f"{self.path} exists and is not a {kind} folder. Choose another with out=.")
                lock = stack.enter_context(contextlib.ExitStack())
                check = lock.enter_context(locked(self.path, refuse))
                stack.callback(self._release, lock)
            if not hosts.all_see(self.path):
                raise UserError(f"Not every host sees {self.path}. Give out= a folder on a shared disk, or gs://...")
            yield check
            hosts.wait()

    def _release(self, lock: contextlib.ExitStack) -> None:
        lock.close()
        if not self._entries():  # refused before it began
            remove(self.path / LOCK if is_remote(self.path) else self.path)

    def _entries(self) -> list[Path]:
        return [path for path in self.path.glob("*") if path.name != LOCK and not path.name.startswith(PARTIAL)]

    def write(self, record: Record, corpus: Material, carried: Weights) -> None:
        values = dataclasses.asdict(record) | {"config": record.config.model_dump(mode="json")}
        write_record(self.path / RECORD, values)
        write_bytes(self.path / "config.yaml", dump_config(record.config).encode())
        if self.last_step():
            return
        # An earlier start that saved nothing may have left these.
        for stale in *FILE_NAMES, _CARRIED, HELD_OUT, KEPT, SAMPLES, "general":
            remove(self.path / stale)
        corpus.tokenizer.save(self.path)
        corpus.save_held_out(self.path)
        if carried:
            contiguous = {name: array.copy(order="C") for name, array in carried.items()}
            write_bytes(self.path / _CARRIED, safetensors.numpy.save(contiguous))


def find_checkpoint(model: str | os.PathLike[str], *, last: bool = False) -> tuple[RunFolder, Path]:
    """Takes one checkpoint; or a run folder, for its best checkpoint if it has one and otherwise its last."""
    path = locate(model)
    if index := next((path / name for name in (SEEDS, SELF_TRAINING) if (path / name).is_file()), None):
        if (best := read_record(index).get("best")) is None:
            raise UserError(f"{path} has no verdict yet. Let plm self-train finish, or name one of the runs in it.")
        path = path.joinpath(*re.findall(r"\w[\w-]*", best))
    is_checkpoint = path.name.isdigit() and (path.absolute().parent.parent / RECORD).is_file()
    is_checkpoint &= path.absolute().parent.name == "checkpoints"
    run = RunFolder(path.absolute().parent.parent if is_checkpoint else path)
    if not (run.path / RECORD).is_file():
        raise UserError(
            f"{path} is not a model. Give a run folder, one of its checkpoints, a Hugging Face folder or a hub name."
        )
    steps = saved_steps(run.checkpoints)
    if not steps:
        raise UserError(
            f"{run.path} has no checkpoint yet. Let the run go on, or stop it with Ctrl-C to have one saved."
        )
    if is_checkpoint and int(path.name) not in steps:
        raise UserError(f"{path} does not exist. The run has checkpoints for steps {', '.join(map(str, steps))}.")
    return run, path if is_checkpoint else run.checkpoints / str((not last and run.best_step()) or steps[-1])
