"""The `plm` command: it parses, calls and prints. Results go to standard output, all else to standard error."""

import gc
import json
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import plm_jax
from plm_jax import heap
from plm_jax.errors import TrainingError, UserError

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
def prepare(config: ConfigName, overrides: Overrides = None) -> None:
    """Build the tokenizer and token stores only, and print where they are."""
    for store in plm_jax.prepare(config, **_parsed(overrides)):
        print(store)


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
    print(json.dumps(plm_jax.load(model, **_parsed(arguments)).evaluate(text)))


@app.command()
def predict(
    model: ModelName,
    file: InputName,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="A .jsonl or .csv file to write, in place of standard output.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="CSV for a spreadsheet, in place of JSON Lines.")] = False,
) -> None:
    """Print a prediction for each record, in order."""
    heap.keep_freed_memory()
    from plm_jax import files, output

    if out:
        output.check_target(out, (".jsonl", ".json", ".csv"))
    predictions = plm_jax.load(model, **_parsed(overrides)).predict_each(file)
    write = output.write_csv if as_csv or (out and out.suffix.lower() == ".csv") else output.write_jsonl
    if out is None:
        return write(predictions, sys.stdout)
    with files.atomically(out) as path, path.open("w", encoding="utf-8", errors="replace", newline="") as stream:
        write(predictions, stream)


@app.command()
def embed(
    model: ModelName,
    file: InputName,
    out: Annotated[Path, typer.Option(help="The .npy file to write.")],
    overrides: Overrides = None,
    pooling: Annotated[str | None, typer.Option(help="mean or cls. By default the model's own, or else mean.")] = None,
    normalize: Annotated[bool | None, typer.Option(help="Scale to length 1. By default as the model says.")] = None,
) -> None:
    """Write a vector for each record, in order."""
    heap.keep_freed_memory()
    from plm_jax import files, output

    output.check_target(out, (".npy",))
    vectors = plm_jax.load(model, **_parsed(overrides)).embed_each(file, pooling=pooling, normalize=normalize)
    with files.atomically(out) as path:
        output.write_npy(vectors, path)


@app.command()
def fill_mask(
    model: ModelName,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="A text with one or more [MASK].")],
    top: Annotated[int, typer.Option(help="Candidates for each mask.")] = 5,
) -> None:
    """Print the likeliest tokens, as a line of JSON for each mask."""
    for candidates in plm_jax.load(model).fill_mask(text, top):
        rounded = [candidate | {"score": float(f"{candidate['score']:.4g}")} for candidate in candidates]
        print(json.dumps(rounded, ensure_ascii=False))


@app.command()
def export(model: ModelName, folder: Annotated[str, typer.Argument(metavar="DIR", help="A new folder.")]) -> None:
    """Write a folder that transformers' Auto classes load, tokenizer included."""
    plm_jax.load(model).export(folder)


def _parsed(overrides: list[str] | None) -> dict[str, Any]:
    from plm_jax.config import parse_overrides

    return parse_overrides(overrides or [])


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]  # as JSON requires, in any locale
    try:
        app()
    except UserError as error:
        _fail(error, 2)
    except (TrainingError, OSError) as error:
        _fail(error, 1)
    finally:
        gc.freeze()  # collecting JAX's objects on the way out would only take time


def _fail(error: Exception, status: int) -> NoReturn:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(status)
