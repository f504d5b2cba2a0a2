"""What a job starts from: nothing, its own last checkpoint, or the model that `init` or `branch` names."""

import dataclasses
from typing import Any

import numpy as np
from jax.sharding import Mesh

from plm_jax.bucket import locate
from plm_jax.checkpoint import saved_steps
from plm_jax.config import Request, flatten, nest
from plm_jax.console import say
from plm_jax.data.tokenizer import MARKERS, Tokenizer, Tokens, load_tokenizer
from plm_jax.data.vocabulary import add_words
from plm_jax.data.word_tokenizer import MARKS
from plm_jax.errors import UserError
from plm_jax.files import fetched
from plm_jax.folder import Record, RunFolder
from plm_jax.models.architecture import Architecture
from plm_jax.objective import resolve
from plm_jax.rates import going_on, settled
from plm_jax.saved import Saved, open_saved
from plm_jax.settings import LENGTH_KEYS, Config, TokenizerSettings, parse
from plm_jax.tasks.task import Task
from plm_jax.transfer import Weights, with_new_words

_DROPOUT = ("dropout", "attention_dropout")  # a run may set these; the rest of `model` comes with the weights
# These say where, how long and how fast, not what. Text and tokenizer are compared by content instead of by path.
_FREE: tuple[str, ...] = ("out", *LENGTH_KEYS, "fit_to_time", "hardware.", "checkpoint.", "eval.", "probe.", "log.")
_FREE += ("data.", "tokenizer.path")


@dataclasses.dataclass(frozen=True)
class Origin:
    model: Saved
    is_own: bool
    new_words: list[Tokens]  # the old pieces of each word that the tokenizer gained
    companion: Saved | None = None

    def architecture(self, config: Config, vocabulary_size: int) -> Architecture:
        size = max(self.model.arch.vocab_size, vocabulary_size)
        return dataclasses.replace(self.model.arch, vocab_size=size).with_dropout(config.model)

    def stage(self, config: Config) -> int:
        record = self.model.record
        return record.stage + (not self.is_own and not config.branch) if record else 0

    def weights(self, mesh: Mesh) -> Weights:
        return self._grown(self.model.weights(mesh))

    def companion_weights(self) -> Weights:
        return self._grown(self.companion.weights()) if self.companion else {}

    def _grown(self, weights: Weights) -> Weights:
        return with_new_words(weights, self.model.tokenizer.vocabulary.size, self.new_words)


def settle(request: Request, folder: RunFolder | None) -> tuple[Config, Origin | None, Tokenizer | None]:
    """Fills in what the objective and earlier weights decide, and refuses all that can be refused without the text."""
    config = _with_objective_defaults(request.config, request)
    is_task = issubclass(kind := resolve(config.objective)[0], Task)
    if not (config.init or config.branch):
        config = _for_new_model(config, request, kind.from_scratch(config))
    if is_task or config.init:  # the fitted decay would wear trained weights away
        config = settled(config)
    if own_scale := "optimizer.muon_scale" not in request.origins and kind.muon_scale:
        config = config.with_optimizer(muon_scale=float(own_scale))
    if folder and not (is_task or config.steps or config.epochs or config.time):
        raise UserError("Say how long to train, with steps=, epochs= or time=.")
    if is_task and config.time:
        raise UserError("A task's length follows from its data. Give epochs= or steps= in place of time=.")
    if is_task and config.branch:
        raise UserError("A task starts from weights alone. Give init= in place of branch=.")
    own = folder.path if folder and folder.last_step() else None
    if (name := own or config.init or config.branch) is None:
        arch = Architecture.of(config.model, config.tokenizer.vocab_size, config.seq_len)
        arch.check_length(config.seq_len)
        tokenizer = _given_tokenizer(config.tokenizer, request.typed)
        kind.check(arch, tokenizer.vocabulary if tokenizer else None)
        if config.objective.get(kind.companion_key or ""):
            raise UserError(f"objective.{kind.companion_key} goes with a trained model, so it needs init=.")
        return config, None, tokenizer

    model = open_saved(name, last=bool(own or config.branch))
    model = model.shortened(config.keep_layers) if config.keep_layers and not own else model
    if config.branch and not model.run:
        raise UserError(f"{name} has no optimizer state to branch from. Use init= for a published model.")
    path = locate(config.tokenizer.path) if config.tokenizer.path else None
    # ELMo's authors publish no softmax, and so no vocabulary. Further pre-training makes its own.
    lacks_words = getattr(model.tokenizer, "known", None) == len(MARKS) and not is_task and not own
    if (
        path
        and not lacks_words
        and (path.exists() or not own)
        and load_tokenizer(path).digest != model.tokenizer.digest
    ):
        raise UserError(f"{model.name} was trained with another tokenizer than {path}. Leave out tokenizer.path.")
    if config.init or config.branch:
        config = _inherit(config, request, model, lacks_words)
    if own or config.branch:
        config = going_on(config, request.typed, model.config.optimizer, model.arch.width, is_own=bool(own))
    if own and own_scale:  # the objective's default is for new runs
        config = config.with_optimizer(muon_scale=model.config.optimizer.muon_scale)
    kind.check(model.arch, model.tokenizer.vocabulary)
    config, companion = _with_inherited_settings(config, request, model, is_own=bool(own))
    if own and not is_task:  # a task's settings are complete only once its files are read
        _refuse_other_settings(model, config)
    elif config.branch and model.record and not own:
        trunk = experiment_of(model.record.config)
        changes = differences(
            {key: trunk[key] for key in trunk if key not in ("init", "branch")}, experiment_of(config)
        )
        say(f"Branching from {model.name} " + (f"with these changes:\n{changes}" if changes else "with its settings."))
    model.arch.check_length(config.seq_len)
    if not model.run and not is_task:
        model.weights()  # a fault in them should not wait until the text is tokenized

    new_words: list[Tokens]
    tokenizer, new_words = model.tokenizer, []
    if config.tokenizer.add_words and not own and not config.branch:
        tokenizer, new_words = add_words(tokenizer, fetched(locate(config.tokenizer.add_words)))
    if is_task and model.arch.causal and tokenizer.vocabulary.delimiter is None and not own:
        tokenizer, new_words = tokenizer.with_markers(), new_words + [np.zeros(0, int)] * len(MARKERS)
    origin = Origin(model, own is not None, new_words, companion)
    return config, origin, _given_tokenizer(config.tokenizer, request.typed) if lacks_words else tokenizer


def _for_new_model(config: Config, request: Request, changes: dict[str, Any]) -> Config:
    """A style that the user typed may be refined, but not replaced."""
    if changes.get("model.style") == "elmo" and "model.style" in request.typed and config.model.style != "elmo":
        raise UserError(f"This objective has its own network. Leave out model.style={config.model.style}.")
    sections = {
        name: parse(type(old := getattr(config, name)), old.model_dump() | own, f"{name}.")
        for name, own in nest(changes).items()
    }
    return config.model_copy(update=sections)


def _with_inherited_settings(
    config: Config, request: Request, model: Saved, *, is_own: bool
) -> tuple[Config, Saved | None]:
    kind, earlier = resolve(config.objective)[0], model.config.objective
    name = None if is_own or config.branch else config.objective.get(kind.companion_key or "")
    if companion := open_saved(name) if name else None:
        if companion.tokenizer.surfaces != model.tokenizer.surfaces:
            raise UserError(f"{name} and {model.name} have different tokenizers. Name two models of one pair.")
        companion.weights()
    found = kind.inherited(
        earlier if earlier["name"] == config.objective["name"] else {}, companion.arch if companion else None
    )
    found = found if request.typed.isdisjoint(f"objective.{key}" for key in found) else {}
    return config.model_copy(update={"objective": config.objective | found}), companion


def place_in_history(origin: Origin | None, record: Record, request: Request) -> tuple[int, Record]:
    """The step to go on from, and the run's record with its past filled in."""
    if origin is None:
        return 0, record
    model, steps = origin.model, record.steps
    record = dataclasses.replace(record, published=model.published, stage=origin.stage(record.config))
    if not (origin.is_own and (saved := model.record)):
        if record.config.branch and steps <= model.step:
            raise UserError(f"{model.name} is at step {model.step:,}, so the branch needs more steps than {steps:,}.")
        return model.step if record.config.branch else 0, dataclasses.replace(record, parent=model.lineage)

    _refuse_other_settings(model, record.config)
    # A run grows longer only when asked to. Any other length is refused like any other change.
    extending = steps > saved.steps and not request.typed.isdisjoint(("steps", "epochs"))
    _refuse_other(
        model,
        dict(flatten({"data": saved.data, "steps": saved.steps})),
        dict(flatten({"data": record.data, "steps": saved.steps if extending else steps})),
    )
    if extending:
        say(f"Extending the run from {saved.steps:,} to {steps:,} steps. The rate now follows the longer schedule.")
    seconds = record.seconds or (None if extending else saved.seconds)
    kept = {*saved.kept, model.step} if model.step == saved.steps else set(saved.kept)
    if record.config.checkpoint != saved.config.checkpoint:  # what one rule kept, another must not prune
        kept.update(saved_steps(model.location.parent))
    return model.step, dataclasses.replace(record, parent=saved.parent, kept=sorted(kept), seconds=seconds)


def _with_objective_defaults(config: Config, request: Request | None = None) -> Config:
    """A preset's keys that the chosen objective lacks are dropped, so that any preset can run any objective."""
    name = config.objective.get("name", "mlm")
    known = resolve({"name": name})[0].Settings.model_fields
    typed = {key.split(".")[1] for key in request.typed if key.startswith("objective.")} if request else set()
    section = {"name": name} | {key: value for key, value in config.objective.items() if key in known or key in typed}
    _, settings = resolve(section, request.origins if request else None)
    return config.model_copy(update={"objective": section | settings.model_dump(mode="json")})


def _given_tokenizer(settings: TokenizerSettings, typed: frozenset[str]) -> Tokenizer | None:
    if settings.add_words:
        raise UserError("tokenizer.add_words grows the vocabulary of a trained model, so it needs init=.")
    if settings.path is None:
        return None
    for key, value in settings.model_dump(exclude={"path"}, exclude_defaults=True).items():
        if f"tokenizer.{key}" in typed and key != "vocab_size":
            raise UserError(f"tokenizer.{key}={value} is for training a tokenizer, but tokenizer.path gives one.")
    tokenizer = load_tokenizer(locate(settings.path))
    if "tokenizer.vocab_size" in typed and tokenizer.vocabulary.size > settings.vocab_size:
        raise UserError(f"tokenizer.vocab_size is {settings.vocab_size}, but {settings.path} has more. Leave it out.")
    return tokenizer


def _inherit(config: Config, request: Request, model: Saved, lacks_words: bool) -> Config:
    """Weights bring their architecture and tokenizer. A preset yields to them; a typed value that differs is wrong."""
    theirs = model.config
    own_rates = any(f"model.{key}" in request.origins for key in _DROPOUT)
    rates = {key: getattr(config.model, key) for key in _DROPOUT if own_rates}
    rates |= {} if "model.dropout" in request.origins else {"dropout": theirs.model.dropout}
    words = {"path": None} | ({} if config.branch else {"add_words": config.tokenizer.add_words})
    sections = {"model": theirs.model.model_copy(update=rates), "tokenizer": theirs.tokenizer.model_copy(update=words)}
    sections |= {"tokenizer": config.tokenizer.model_copy(update={"words": True})} if lacks_words else {}
    inherited = config.model_copy(update=sections)
    if "seq_len" not in request.typed and model.arch.positions == "learned":
        inherited = inherited.model_copy(update={"seq_len": min(config.seq_len, model.arch.max_positions)})

    saved, fixed = experiment_of(inherited), set(request.typed)
    if config.branch:  # their state is loaded too
        saved |= {"optimizer.name": theirs.optimizer.name, "objective.name": theirs.objective["name"]}
        fixed |= {"optimizer.name", "objective.name"}
    if lines := differences({key: value for key, value in saved.items() if key in fixed}, experiment_of(config)):
        raise UserError(f"These settings come with the weights in {model.name}, and cannot change:\n{lines}")
    return inherited


def experiment_of(config: Config) -> dict[str, Any]:
    return {key: value for key, value in flatten(config.model_dump(mode="json")) if not key.startswith(_FREE)}


def differences(saved: dict[str, Any], asked: dict[str, Any]) -> str:
    changed = {key: old for key, old in saved.items() if old != asked.get(key)}
    return "\n".join(f"  {key}: {old} there, {asked.get(key)} now" for key, old in changed.items())


def _refuse_other_settings(model: Saved, config: Config) -> None:
    assert model.record
    _refuse_other(model, experiment_of(_with_objective_defaults(model.record.config)), experiment_of(config))


def _refuse_other(model: Saved, saved: dict[str, Any], asked: dict[str, Any]) -> None:
    if lines := differences(saved, asked):
        raise UserError(
            f"{model.name} holds a different experiment:\n{lines}\nChoose another out=. To build on this run, start "
            f"from either branch={model.name} (weights, optimizer and step) or init={model.name} (weights only)."
        )
