"""The `plm` command: it parses, calls and prints. Results go to standard output, all else to standard error."""

import collections
import contextlib
import errno
import gc
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import plm_jax
from plm_jax.errors import OutageError, TrainingError, UserError

_NO_ROOM = "\nMake room, and run the same command again. PLM_CACHE moves the cache, and data.store the prepared text."
_NO_RIGHT = "\nCheck its permissions. To build on a read-only run, give it as init= or branch=, with a new out=."
_ADVICE = dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), _NO_ROOM)
_ADVICE |= dict.fromkeys((errno.EROFS, errno.EACCES), _NO_RIGHT)

app = typer.Typer(
    help="Pre-train and fine-tune language models, and use them.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a preset: fast, classify, tag, ...")]
ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a checkpoint, a Hugging Face folder or a hub name.")
]
InputName = Annotated[str, typer.Argument(metavar="FILE", help="A table, JSON Lines, or a text on each line.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as model.size=mini.")]


@app.command()
def train(config: ConfigName, overrides: Overrides = None) -> None:
    """Train a model. The same command again resumes."""
    plm_jax.train(config, **_parsed(overrides))


@app.command()
def self_train(config: ConfigName, overrides: Overrides = None) -> None:
    """Train a teacher, label retrieved sentences, train a student, and print whether it helped."""
    _show((plm_jax.self_train(config, **_parsed(overrides)) / "verdict.txt").read_text("utf-8").rstrip())


@app.command()
def prepare(
    config: ConfigName,
    overrides: Overrides = None,
    part: Annotated[str | None, typer.Option(metavar="I/N", help="Be task I, from 0, of a job array of N.")] = None,
) -> None:
    """Build the tokenizer and token stores only, or the sentence bank, and print where they are."""
    for store in plm_jax.prepare(config, part=part, **_parsed(overrides, "part")):
        _show(store)


@app.command()
def plan(
    config: ConfigName,
    overrides: Overrides = None,
    accelerator: Annotated[
        str | None, typer.Option(help="Such as h100, a100, v4 or v6e. By default this machine.")
    ] = None,
    count: Annotated[int | None, typer.Option(help="Its number of chips.")] = None,
) -> None:
    """Print parameters, tokens, memory, micro-batches and time. It trains nothing."""
    _show(plm_jax.plan(config, accelerator=accelerator, count=count, **_parsed(overrides, "accelerator", "count")))


@app.command()
def build_graph(
    triples: Annotated[str, typer.Argument(metavar="TRIPLES", help="Rows of head, relation and tail.")],
    entities: Annotated[str, typer.Argument(metavar="ENTITIES", help="Rows of an id and its description.")],
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A new folder.")],
    overrides: Overrides = None,
    min_words: Annotated[int, typer.Option(help="An entity with a shorter description is dropped.")] = 5,
    held_out: Annotated[int, typer.Option(help="Triples in each held-out file, up to about 5% of all.")] = 5000,
    seed: Annotated[int, typer.Option(help="Decides the splits.")] = 0,
) -> None:
    """Make a data set for kepler: align triples and descriptions, and split them in two ways."""
    options = {"min_words": min_words, "held_out": held_out, "seed": seed}
    print(json.dumps(plm_jax.build_graph(triples, entities, folder, **options, **_parsed(overrides, *options))))


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    out: Annotated[str | None, typer.Option(metavar="FILE", help="The page to write. By default report.html.")] = None,
) -> None:
    """Write a page that compares runs: figures, curves, predictions, warnings and the settings that differ."""
    print(plm_jax.report(*runs, out=out))


@app.command()
def doctor() -> None:
    """List versions, hosts and devices, and check the attention kernel against the reference."""
    _show(findings := plm_jax.doctor())
    raise typer.Exit(0 if findings.is_healthy else 1)


@app.command()
def evaluate(
    model: ModelName,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE] [KEY=VALUE]...", help="Without a file, the run's own held-out data is used."),
    ] = None,
) -> None:
    """Print the loss and metrics as one JSON object."""
    arguments = list(arguments or [])
    is_file = arguments and ("=" not in arguments[0] or Path(arguments[0]).exists())
    text = arguments.pop(0) if is_file else None
    with _job():
        _show(json.dumps(plm_jax.load(model, **_parsed(arguments)).evaluate(text)))


@app.command()
def predict(
    model: ModelName,
    file: InputName,
    overrides: Overrides = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="A .jsonl or .csv file to write, in place of standard output.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="CSV for a spreadsheet, in place of JSON Lines.")] = False,
) -> None:
    """Print a prediction for each record, in order."""
    with _job() as is_lead:
        from plm_jax import files, output

        target = output.new_target(out, (".jsonl", ".json", ".csv")) if out and is_lead else None
        predictions = plm_jax.load(model, **_parsed(overrides)).predict_each(file)
        write = output.write_csv if as_csv or (target and target.suffix.lower() == ".csv") else output.write_jsonl
        if not is_lead:
            collections.deque(predictions, 0)
        elif target is None:
            write(predictions, sys.stdout)
        else:
            with files.atomically(target) as path, path.open("w", encoding="utf-8", errors="replace", newline="") as to:
                write(predictions, to)


@app.command()
def embed(
    model: ModelName,
    file: InputName,
    out: Annotated[str, typer.Option(metavar="FILE", help="The .npy file to write, or .npz for words.")],
    overrides: Overrides = None,
    pooling: Annotated[
        str | None, typer.Option(help="mean, cls or words. By default as the model says, or mean.")
    ] = None,
    normalize: Annotated[bool | None, typer.Option(help="Scale to length 1. By default as the model says.")] = None,
) -> None:
    """Write a vector for each record, in order."""
    with _job() as is_lead:
        from plm_jax import files, output

        target = output.new_target(out, (".npz",) if pooling == "words" else (".npy",)) if is_lead else None
        vectors = plm_jax.load(model, **_parsed(overrides)).embed_each(file, pooling=pooling, normalize=normalize)
        if target is None:
            collections.deque(vectors, 0)
        else:
            with files.atomically(target) as path:
                (output.write_npz if pooling == "words" else output.write_npy)(vectors, path)


@app.command()
def fill_mask(
    model: ModelName,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="A text with one or more [MASK].")],
    top: Annotated[int, typer.Option(help="Candidates for each mask.")] = 5,
) -> None:
    """Print the likeliest tokens, as a line of JSON for each mask."""
    with _job():
        masks = plm_jax.load(model).fill_mask(text, top)
    for candidates in masks:
        rounded = [candidate | {"score": float(f"{candidate['score']:.4g}")} for candidate in candidates]
        _show(json.dumps(rounded, ensure_ascii=False))


@app.command()
def generate(
    model: ModelName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue.")],
    overrides: Overrides = None,
    tokens: Annotated[int, typer.Option(help="The most to add.")] = 50,
    temperature: Annotated[float | None, typer.Option(help="Sample, with logits divided by this.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample among the fewest tokens of this probability.")] = None,
    seed: Annotated[int, typer.Option(help="Decides the samples.")] = 0,
) -> None:
    """Print the prompt and its continuation. Without a way to sample, it takes the likeliest tokens."""
    decoding = {"tokens": tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    with _job():
        _show(plm_jax.load(model, **_parsed(overrides, *decoding)).generate(prompt, **decoding))


@app.command()
def export(model: ModelName, folder: Annotated[str, typer.Argument(metavar="DIR", help="A new folder.")]) -> None:
    """Write a folder that transformers' Auto classes load, tokenizer included."""
    plm_jax.load(model).export(folder)


def _parsed(overrides: list[str] | None, *options: str) -> dict[str, Any]:
    from plm_jax.config import parse_overrides

    parsed = parse_overrides(overrides or [])
    if option := next((name for name in options if name in parsed), None):
        raise UserError(f"{option} is not a setting. Write --{option} {parsed[option]}.")
    return parsed


@contextlib.contextmanager
def _job() -> Iterator[bool]:
    """Every host computes. It yields whether this one is to write the results."""
    with plm_jax._job():
        from plm_jax import hosts

        yield hosts.is_lead()


def _show(result: object) -> None:
    from plm_jax import hosts

    if hosts.is_lead():
        print(result)


def main() -> None:
    # Results get standard output to themselves, since Gloo and other native libraries print there too.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace")  # as JSON requires, in any locale
    os.dup2(2, 1)
    sys.unraisablehook = _unless_abandoned
    try:
        app()
    except SystemExit as stop:
        _exit(stop.code if isinstance(stop.code, int) else 1)
    except UserError as error:
        _exit(2, f"error: {error}")
    except (TrainingError, OSError) as error:
        advice = _ADVICE.get(getattr(error, "errno", 0), "")
        _exit(75 if isinstance(error, OutageError) else 1, f"error: {error}{advice}")  # sysexits.h: worth another try
    except MemoryError:
        _exit(1, "error: the host ran out of memory. Lower batch_size or seq_len, or use smaller files.")
    except Exception:
        traceback.print_exc()
        _exit(1)


def _unless_abandoned(fault: Any) -> None:
    """Once one write of a checkpoint has failed, each of TensorStore's others reports to a loop that is gone."""
    if str(fault.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(fault)


def _exit(status: int, message: str = "") -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a host that died on its way out would abort the others
    hosts = sys.modules.get("plm_jax.hosts")
    if message and (not hosts or hosts.is_lead() or hosts.is_stranded()):
        print(message, file=sys.stderr, flush=True)
    if hosts and hosts.is_stranded():  # on the way out, JAX would wait minutes for the others
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # collecting JAX's objects on the way out would only take time
    sys.exit(status)
