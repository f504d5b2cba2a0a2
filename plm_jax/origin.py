"""What a job starts from: nothing, its own last checkpoint, or the checkpoint that `init` or `branch` names."""

import dataclasses
from pathlib import Path
from typing import Any

from plm_jax.config import Request, flatten
from plm_jax.console import say
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.errors import UserError
from plm_jax.folder import Record, RunFolder, find_checkpoint
from plm_jax.models.architecture import Architecture
from plm_jax.objective import resolve
from plm_jax.settings import Config, TokenizerSettings

_OWN_MODEL_KEYS = ("dropout", "attention_dropout")  # the others come with the weights
# These say where, how long and how fast, not what. Text and tokenizer are compared by content instead of by path.
_FREE = ("out", "steps", "epochs", "hardware.", "checkpoint.", "eval.", "log.", "data.", "tokenizer.path")


@dataclasses.dataclass(frozen=True)
class Origin:
    run: RunFolder
    checkpoint: Path
    record: Record
    is_own: bool


def settle(request: Request, folder: RunFolder | None) -> tuple[Config, Origin | None, Tokenizer | None]:
    """Fills in what the objective and earlier weights decide, and refuses all that can be refused without the text."""
    config = _with_objective_defaults(request.config, request.origins)
    if not config.data.train:
        raise UserError("Say which text to train on: data.train=FILE, FOLDER, 'GLOB' or tfds:NAME.")
    own = folder.path if folder and folder.last_step() else None
    if (model := own or config.init or config.branch) is None:
        Architecture.of(config.model, config.tokenizer.vocab_size, config.seq_len).check_length(config.seq_len)
        return config, None, _given_tokenizer(config.tokenizer, request.typed)

    run, checkpoint = find_checkpoint(model)
    origin, tokenizer = Origin(run, checkpoint, run.record(), own is not None), run.tokenizer()
    if (
        (path := config.tokenizer.path)
        and Path(path).exists()
        and Tokenizer.load(Path(path)).digest != tokenizer.digest
    ):
        raise UserError(f"{run.path} was trained with another tokenizer than {path}. Leave out tokenizer.path.")
    if config.init or config.branch:
        config = _inherit(config, request.typed, origin)
    if origin.is_own:
        _refuse_other(run, _experiment(_with_objective_defaults(origin.record.config)), _experiment(config))
    origin.record.arch.check_length(config.seq_len)
    return config, origin, tokenizer


def place_in_history(origin: Origin | None, record: Record) -> tuple[int, Record]:
    """The step to go on from, and the run's record with its past filled in."""
    if origin is None:
        return 0, record
    saved, step, steps = origin.record, int(origin.checkpoint.name), record.steps
    if not origin.is_own:
        if record.config.branch and steps <= step:
            raise UserError(f"{origin.checkpoint} is at step {step:,}, so the branch needs more steps than {steps:,}.")
        parent = {"run": str(origin.run.path), "step": step, "parent": saved.parent}
        return step if record.config.branch else 0, dataclasses.replace(record, parent=parent)

    # A run may grow longer. A shorter one would be another schedule, and is refused like any other change.
    _refuse_other(
        origin.run,
        dict(flatten({"data": saved.data, "steps": saved.steps})),
        dict(flatten({"data": record.data, "steps": min(steps, saved.steps)})),
    )
    if steps > saved.steps:
        say(f"Extending the run from {saved.steps:,} to {steps:,} steps. The rate now follows the longer schedule.")
    finished = [*saved.finished, step] if step == saved.steps else saved.finished
    return step, dataclasses.replace(record, parent=saved.parent, finished=finished)


def _with_objective_defaults(config: Config, origins: Any = None) -> Config:
    _, settings = resolve(config.objective, origins)
    return config.model_copy(
        update={"objective": {"name": "mlm"} | config.objective | settings.model_dump(mode="json")}
    )


def _given_tokenizer(settings: TokenizerSettings, typed: frozenset[str]) -> Tokenizer | None:
    if settings.path is None:
        return None
    for key, value in settings.model_dump(exclude={"path"}, exclude_defaults=True).items():
        if f"tokenizer.{key}" in typed and key != "vocab_size":
            raise UserError(f"tokenizer.{key}={value} is for training a tokenizer, but tokenizer.path gives one.")
    tokenizer = Tokenizer.load(Path(settings.path).expanduser())
    if "tokenizer.vocab_size" in typed and tokenizer.vocabulary.size > settings.vocab_size:
        raise UserError(f"tokenizer.vocab_size is {settings.vocab_size}, but {settings.path} has more. Leave it out.")
    return tokenizer


def _inherit(config: Config, typed: frozenset[str], origin: Origin) -> Config:
    """Weights bring their architecture and tokenizer. A preset yields to them; a typed value that differs is wrong."""
    theirs = origin.record.config
    model = theirs.model.model_copy(update=config.model.model_dump(include=set(_OWN_MODEL_KEYS)))
    inherited = config.model_copy(update={"model": model, "tokenizer": theirs.tokenizer})
    saved, asked = _experiment(inherited), _experiment(config)
    fixed = set(typed)
    if config.branch:  # their state is loaded too
        saved |= {"optimizer.name": theirs.optimizer.name, "objective.name": theirs.objective["name"]}
        fixed |= {"optimizer.name", "objective.name"}
    if lines := _differences({key: value for key, value in saved.items() if key in fixed}, asked):
        raise UserError(f"These settings come with the weights in {origin.run.path}, and cannot change:\n{lines}")
    return inherited


def _experiment(config: Config) -> dict[str, Any]:
    return {key: value for key, value in flatten(config.model_dump(mode="json")) if not key.startswith(_FREE)}


def _differences(saved: dict[str, Any], asked: dict[str, Any]) -> str:
    return "\n".join(
        f"  {key}: {old} there, {asked.get(key)} now" for key, old in saved.items() if old != asked.get(key)
    )


def _refuse_other(run: RunFolder, saved: dict[str, Any], asked: dict[str, Any]) -> None:
    if lines := _differences(saved, asked):
        raise UserError(
            f"{run.path} holds a different experiment:\n{lines}\nChoose another out=. To build on this run, add "
            f"branch={run.path} (weights, optimizer and step) or init={run.path} (weights only)."
        )
