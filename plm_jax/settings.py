"""Every setting, with its type and default. An objective's own settings stand in its file."""

import codecs
import contextlib
import datetime
import difflib
import itertools
import re
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

from plm_jax.errors import UserError

Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Format = Literal[
    "auto",
    "lines",
    "blocks",
    "wrapped",
    "wrapped-blocks",
    "wiki",
    "jsonl",
    "json",
    "csv",
    "tsv",
    "parquet",
    "docstrings",
    "excel",
    "conll",
    "conllu",
    "labelled-lines",
    "copa",
]
Names = str | tuple[str, ...] | None  # of one column or several
TASK_READING = ("text_pair", "choices", "label", "sheet")  # pre-training has no use for these
SOURCE_KEYS = "train", "eval", "general", "entities", "relations", "captions"  # under `data`
LENGTH_KEYS = "steps", "epochs", "time"
_SPAN = r"(\d+(?:\.\d+)?)(seconds?|secs?|s|minutes?|mins?|m|hours?|hrs?|h|days?|d)"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_YEAR = 366 * 86_400


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Reading(Settings):
    """How text is read. Under `data` these hold for every source; a source can set its own."""

    format: Format = "auto"  # how a file is laid out; by default as its name and content show
    encoding: str = "utf-8"  # of text files
    text: Names = None  # the column or columns that hold it; found if unset
    text_pair: Names = None  # a task's second text; found if unset
    choices: Names = None  # the columns of a `choice` task's answers; found if unset
    label: Names = None  # a task's label column; found if unset
    sheet: str | None = None  # a task's sheet in a workbook
    language: str = "en"  # decides where sentences end

    @pydantic.field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError("no such encoding; common ones are utf-8, gb18030, cp1252 and utf-16") from None


class Source(Reading):
    path: Annotated[str, Field(min_length=1)]
    weight: PositiveFloat | None = None
    split: str = "train"


class Data(Reading):
    train: tuple[Source, ...] = ()  # files, folders, globs, token stores or `tfds:NAME`
    eval: tuple[Source, ...] = ()  # held-out sources; otherwise a part of `train` is held out
    general: tuple[Source, ...] = ()  # text to measure forgetting on; for `kepler`, the text to mask
    entities: tuple[Source, ...] = ()  # their descriptions, for `kepler`
    relations: tuple[Source, ...] = ()  # their descriptions, for `kepler`
    captions: tuple[Source, ...] = ()  # for `uniter` and `km-bart`
    replay: Rate = 0  # the share of each batch that comes from `general`
    held_out: Annotated[float, Field(ge=0, le=0.5)] = 0.02  # the share to hold out, without `eval`
    held_out_mb: PositiveFloat = 1.0  # the most to hold out
    store: str | None = None  # the folder or bucket of token stores; the cache if unset

    @pydantic.field_validator(*SOURCE_KEYS, mode="before")
    @classmethod
    def _short_forms(cls, value: Any) -> Any:
        """Takes a path, a list of paths, or a mapping from path to weight."""
        if isinstance(value, Mapping) and "path" not in value:
            return [{"path": path, "weight": weight} for path, weight in value.items()]
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return [item if isinstance(item, Mapping | Source) else {"path": str(item)} for item in items]

    @pydantic.model_validator(mode="after")
    def _weights(self) -> Self:
        for key in "train", "general":
            if len({source.weight is None for source in getattr(self, key)}) > 1:
                raise ValueError(f"give every source in data.{key} a weight, or none of them")
        if self.replay and not self.general:
            raise ValueError("data.replay needs data.general, the text to replay")
        if any(source.weight for source in self.eval):
            raise ValueError("sources in data.eval take no weight: each held-out token counts once")
        return self

    @pydantic.field_serializer(*SOURCE_KEYS)
    def _only_what_was_set(self, sources: tuple[Source, ...]) -> list[Any]:
        dumped = [source.model_dump(exclude_unset=True) for source in sources]
        return [source["path"] if len(source) == 1 else source for source in dumped]

    def sources(self, key: str) -> list[Source]:
        """The sources, each with the shared reading settings filled in."""
        shared = self.model_dump(include=set(Reading.model_fields))
        return [Source(**shared | source.model_dump(exclude_unset=True)) for source in getattr(self, key)]


class TokenizerSettings(Settings):
    path: str | None = None  # your own tokenizer; otherwise one is trained
    vocab_size: Annotated[int, Field(ge=300, le=2_000_000)] = 32_768  # the most pieces to train
    sample_mb: PositiveFloat = 32  # of text to train it on
    lowercase: bool = False  # folds letter case
    strip_accents: bool = False  # removes combining marks
    fold_compatible: bool = False  # makes full-width and other compatibility characters plain
    add_words: str | None = None  # with `init`: a file of words to add
    words: bool = False  # whole words with their spellings, in place of pieces; `elmo` sets it

    @pydantic.model_validator(mode="after")
    def _spelled_as_written(self) -> Self:
        if self.words and (self.lowercase or self.strip_accents or self.fold_compatible):
            raise ValueError("ELMo reads words as they are written, so its tokenizer takes no normalization")
        return self


class ModelSettings(Settings):
    """None means: as `size` and `style` imply."""

    # a method that needs another network sets it
    style: Literal["classic", "modern", "electra", "gpt", "gpt2", "elmo"] = "classic"
    # layers by width: 2x128, 4x256, 4x512, 8x512, 12x768 or 24x1024
    size: Literal["tiny", "mini", "small", "medium", "base", "large"] | None = "base"
    layers: PositiveInt | None = None  # from `size`; `elmo` has 2
    width: PositiveInt | None = None  # from `size`
    heads: PositiveInt | None = None  # width / 64
    mlp_width: PositiveInt | None = None  # 4 widths, or 8/3 for `modern`, which costs the same; for `elmo`, of a cell
    embedding_width: PositiveInt | None = None  # the embeddings are projected if it differs from `width`
    causal: bool | None = None  # for `modern`: a token sees only what precedes it
    max_positions: PositiveInt | None = None  # the longest input: 512, or `seq_len` if that is more
    # for `modern`: two layers of three see only half of this to each side
    window: Annotated[int, Field(ge=2)] | None = None
    rope_theta: PositiveFloat | None = None  # for `modern`: the base of the rotary positions, 10,000 if unset
    norm_eps: PositiveFloat = 1e-5  # added to each norm's variance
    dropout: Rate = 0.1  # all rates
    attention_dropout: Rate | None = None  # that of the attention weights alone


class OptimizerSettings(Settings):
    # `lamb` scales updates to weights and wants ten times the rate; `muon` is for hidden matrices; `adagrad` is ELMo's
    name: Literal["adamw", "lamb", "muon", "adagrad"] = "adamw"
    lr: PositiveFloat = 1e-4  # the peak rate; a task derives it from the width
    # that `lr` is meant for; a smaller batch lowers `lr` by the root of the ratio. Setting `lr` unsets it
    lr_batch_size: PositiveInt | None = None
    muon_scale: PositiveFloat = 12  # Muon's rate as a multiple of `lr`; `structbert` takes 3 and `electra` 4
    muon_decay: Annotated[float, Field(ge=0)] = 0  # further weight decay of Muon's matrices, at Muon's rate
    fit_rates: bool = False  # from scratch: suits `lr`, `muon_scale` and `muon_decay` to the run, unless given
    warmup: Share = 0.06  # the share of the run with a linear rise
    decay: Share = 1.0  # the share with a fall to 0; between the two the rate is constant
    decay_shape: Literal["linear", "cosine"] = "linear"  # of that fall
    beta1: Rate = 0.9  # Adam's
    beta2: Rate = 0.98  # Adam's
    eps: PositiveFloat = 1e-6  # Adam's
    weight_decay: Annotated[float, Field(ge=0)] = 0.01  # on matrices and tables, not on biases and norms
    clip: PositiveFloat | None = None  # the largest norm of the gradient
    # heads take the full rate, the top layer this share of it, the next its square, and so on to the embeddings
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    frozen: bool = False  # trains the heads alone


class CheckpointSettings(Settings):
    every: PositiveInt = 500  # steps; the last is always saved
    keep: PositiveInt = 2  # the newest; a task's best is kept too
    keep_every: PositiveInt | None = None  # also keeps one every so many steps


class EvalSettings(Settings):
    every: PositiveInt = 1000  # steps; the last is always evaluated, and a task derives it


class ProbeSettings(Reading):
    """A task on which a copy of the encoder is fine-tuned at each evaluation, and how to read its files."""

    train: str | None = None  # a labelled file
    eval: str | None = None  # a file to score on
    task: str = "classify"  # a preset or a config file
    steps: PositiveInt = 200  # of each fine-tuning


class LogSettings(Settings):
    every: PositiveInt = 10  # steps between lines of `metrics.jsonl`; each holds its own step's figures
    profile: PositiveInt | None = None  # the step from which three are profiled


class HardwareSettings(Settings):
    """None means: as the machine's memory allows."""

    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of the products; weights stay float32
    attention: Literal["auto", "xla", "cudnn", "splash"] = "auto"  # the kernel
    micro_batch: PositiveInt | None = None  # the most rows that a device takes at a time
    fsdp: PositiveInt | None = None  # devices over which the state is split
    remat: bool | None = None  # whether the backward pass computes each layer again, to save memory

    def dtype(self, auto: str) -> str:
        return auto if self.precision == "auto" else self.precision


class EarlyPhase(Settings):
    """The first part of a run, with shorter rows."""

    until: Annotated[float, Field(gt=0, lt=1)]
    seq_len: Annotated[int, Field(ge=4)]


class Config(Settings):
    out: str = "runs/run"  # the run folder, on a disk or at `gs://`; the command's default is `runs/CONFIG`
    init: str | None = None  # a model to take weights, architecture and tokenizer from
    keep_layers: PositiveInt | None = None  # with `init`: keeps only so many of its lowest layers
    branch: str | None = None  # a checkpoint to take all that from, with its optimizer state and step
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0  # decides initial weights, order, masks and dropout
    seeds: Annotated[int, Field(ge=1, le=1000)] = 1  # repeats the run with so many
    # the length of the run; it, `epochs` and `time` unset each other, and a task derives it
    steps: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    epochs: PositiveFloat | None = None  # each is as many rows as all sources hold
    # that pre-training may take, written with a unit: `90s`, `20m`, `1h30m` or `2d`
    time: Annotated[float, Field(gt=0, le=_YEAR)] | None = None
    fit_to_time: bool = False  # with `time`: chooses `model.size` and `batch_size` too, unless you give them
    # rows, pairs, triples, captions, conversations or a task's examples, over all devices
    batch_size: Annotated[int, Field(ge=1, le=2**20)] = 32
    # tokens in a row; or the most in an example, a description or a caption
    seq_len: Annotated[int, Field(ge=4, le=2**20)] = 128
    phases: tuple[EarlyPhase, ...] = ()  # early parts of the run, each with `until` and `seq_len`
    objective: dict[str, Any] = {"name": "mlm"}  # its `name`, and its own settings
    model: ModelSettings = ModelSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    tokenizer: TokenizerSettings = TokenizerSettings()
    data: Data = Data()
    eval: EvalSettings = EvalSettings()
    probe: ProbeSettings = ProbeSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()
    hardware: HardwareSettings = HardwareSettings()

    @pydantic.field_validator("time", mode="before")
    @classmethod
    def _in_seconds(cls, value: Any) -> float | None:
        if value is None or isinstance(value, datetime.timedelta):
            return None if value is None else value.total_seconds()
        if not re.fullmatch(rf"(?:{_SPAN})+", text := str(value).lower().replace(" ", "")):
            raise ValueError("give a time with its unit, such as 90s, 20m, 1h30m or 2d")
        return sum(float(count) * _SECONDS[unit[0]] for count, unit in re.findall(_SPAN, text))

    @pydantic.model_validator(mode="after")
    def _alternatives(self) -> Self:
        if len(lengths := [key for key in LENGTH_KEYS if getattr(self, key)]) > 1:
            raise ValueError(f"give {lengths[0]} or {lengths[1]}, not both")
        if self.init and self.branch:
            raise ValueError("give init (weights only) or branch (weights, optimizer and step), not both")
        if self.keep_layers and not self.init:
            raise ValueError("keep_layers shortens the model that init names. From scratch, set model.layers")
        if any(first.until >= second.until for first, second in itertools.pairwise(self.phases)):
            raise ValueError("each of the phases must have a larger `until` than the one before")
        return self

    def with_optimizer(self, **changes: Any) -> Self:
        return self.model_copy(update={"optimizer": self.optimizer.model_copy(update=changes)})

    def all_phases(self) -> list[tuple[float, Self]]:
        """Each phase's share of the run, and the config that holds in it. The last has the top-level settings."""
        own = [{"seq_len": min(phase.seq_len, self.seq_len)} for phase in self.phases]
        edges = itertools.pairwise([0, *(phase.until for phase in self.phases), 1])
        return [(end - start, self.model_copy(update=o)) for (start, end), o in zip(edges, [*own, {}], strict=True)]

    def phase_steps(self, steps: int) -> list[range]:
        ends = [0, *(min(round(phase.until * steps), steps - 1) for phase in self.phases), steps]
        return [range(start + 1, end + 1) for start, end in itertools.pairwise(ends)]

    def at(self, step: int, steps: int) -> Self:
        phases = zip(self.all_phases(), self.phase_steps(steps), strict=True)
        return next((config for (_, config), own in phases if step in own), self)


def parse[S: Settings](
    kind: type[S], values: Mapping[str, Any], prefix: str = "", origins: Mapping[str, str] | None = None
) -> S:
    """Validates `values`, or raises one message for the first fault. `origins` says where each key was written."""
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
    key = prefix + ".".join(part for part in fault["loc"] if isinstance(part, str))
    reason = fault["msg"].removeprefix("Value error, ")
    written = next((name for name in origins or {} if f"{name}.".startswith(f"{key}.")), key)
    if fault["type"] == "extra_forbidden":
        message = f"unknown key '{written}'. The nearest is '{_nearest(written, _keys(kind, prefix))}'."
    elif fault["type"] == "model_type":
        inner = [name for name in _keys(kind, prefix) if name.startswith(f"{key}.")]
        message = f"'{key}' is a section, not a value. Its keys are {', '.join(inner)}."
    elif isinstance(fault["input"], Mapping):
        message = f"{written}: {reason}." if written else f"{reason}."
    else:
        message = f"{key}={fault['input']}: {reason}."
    raise UserError(f"{origins[written]}: {message}" if origins and origins.get(written) else message)


@contextlib.contextmanager
def keys_under(section: str, kind: type[Settings]) -> Iterator[None]:
    """Readers' messages name keys under `data`. For files that another section describes, they name its keys."""
    try:
        yield
    except UserError as error:
        raise UserError(re.sub(rf"(?<= )data\.(?={'|'.join(kind.model_fields)})", f"{section}.", str(error))) from None


def _keys(kind: type[Settings], prefix: str) -> list[str]:
    keys = []
    for name, field in kind.model_fields.items():
        inner = (typing.get_args(field.annotation) or [field.annotation])[0]
        is_section = isinstance(inner, type) and issubclass(inner, Settings)
        if inner is not field.annotation or not is_section:
            keys.append(prefix + name)
        if is_section:
            keys += _keys(typing.cast(type[Settings], inner), f"{prefix}{name}.")
    return keys


def _nearest(key: str, keys: list[str]) -> str:
    """A key in the wrong section (`lr`) is as common as a misspelt one, so the last part counts on its own too."""

    def likeness(other: str) -> float:
        pairs = (key.lower(), other), (key.lower().rpartition(".")[2], other.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return max(keys, key=likeness)
