"""The `plm` command: it parses, calls and prints. Results go to standard output, all else to standard error."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import plm_jax
from plm_jax.errors import TrainingError, UserError

app = typer.Typer(
    help="Pre-train language models, and use them.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigName = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, or a preset: fast, bert, continue, ...")
]
ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a checkpoint, a Hugging Face folder or a hub name.")
]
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
        typer.Argument(metavar="[FILE] [KEY=VALUE]...", help="Without a file, the run's own held-out text is used."),
    ] = None,
) -> None:
    """Print the loss and metrics as one JSON object."""
    arguments = list(arguments or [])
    is_file = arguments and ("=" not in arguments[0] or Path(arguments[0]).exists())
    text = arguments.pop(0) if is_file else None
    print(json.dumps(plm_jax.load(model, **_parsed(arguments)).evaluate(text)))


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
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # as JSON requires, in any locale
    try:
        app()
    except UserError as error:
        _fail(error, 2)
    except (TrainingError, OSError) as error:
        _fail(error, 1)


def _fail(error: Exception, status: int) -> NoReturn:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(status)
