"""Runs each page's commands and programs in order, on tiny stand-ins for the files and models that they name."""

import contextlib
import csv
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

import plm_jax
from plm_jax.cli import app
from plm_jax.config import flatten

from support import (
    arguments,
    make_conversations,
    make_documents,
    make_paraphrases,
    make_records,
    write_graph,
    write_jsonl,
    write_scenes,
)

ROOT = Path(__file__).parents[1]
# The others show no command, or launch jobs, which cluster/ does, or repeat measurements.
PAGES = ["README.md", *(f"docs/{name}.md" for name in ["training", "reports", "scaling", "tasks", "models", "graphs"])]
PAGES += [
    pytest.param(f"docs/{name}.md", marks=pytest.mark.slow)
    for name in ["methods", "regions", "dialogue", "self-training"]
]
ENCODERS = ["MODEL", "a", "b", "c", "roberta-base", "bert-base-cased", "facebook/bart-base"]
ENCODERS += ["sentence-transformers/all-MiniLM-L6-v2"]
METHODS = {"gpt2": "gpt", "elmo_folder": "elmo", "DISCRIMINATOR": "electra", "bert-base-uncased": "bert"}
SHORT = {"steps": 2, "batch_size": 4, "seq_len": 32, "hardware.precision": "float32"}
TINY = {"model.layers": 1, "model.width": 32, "tokenizer.vocab_size": 400}
FEW = {"seeds": 1, "select.count": 12, "student.epochs": 0.01, "bank.encoder": "MODEL"}


def write_table(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, records[0], delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writeheader()
        writer.writerows(records)


def stand_in(name, trained):
    """Makes, in the working folder, what a page means by that name."""
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    if name in ENCODERS or name == "run":
        path.symlink_to(trained)
    elif method := METHODS.get(name):
        stand_in("source.txt", trained)
        run = plm_jax.train(method, **SHORT | TINY, data={"train": "source.txt"}, out=f"{method}-run")
        plm_jax.load(run).export(name)
        if method == "electra":
            Path("GENERATOR").symlink_to(f"{name}/generator")
    elif name in ("train.tsv", "triples.csv"):
        triples, entities = (own.read_text() for own in write_graph(Path()).values())
        Path("texts.tsv").write_text(entities)
        Path("triples.csv").write_text(triples.replace("\t", ","))
        for own, start in ("valid", 0), ("test", 1), ("train", 2):
            Path(f"{own}.tsv").write_text("".join(triples.splitlines(True)[start :: 1 if own == "train" else 40]))
        Path("queries.tsv").write_text("cat-garden\tlives_in\n")
    elif name == "features/":
        images, captions, _ = write_scenes(Path()).values()
        rows = [line.split("\t") for line in captions.read_text().splitlines()]
        write_jsonl(Path("captions.json"), [{"image": image, "caption": caption} for image, caption in rows])
        for own in "features", "other_features":
            Path(own).symlink_to(images)
    elif name in ("pairs.tsv", "sts-dev.tsv"):
        write_table(path, [pair | {"score": n % 6} for n, pair in enumerate(make_paraphrases(60))])
    elif path.suffix == ".csv" or name == "large.jsonl":
        write = write_table if path.suffix == ".csv" else write_jsonl
        write(path, make_records("classify", 200, seed=len(name)))
    elif path.suffix == ".jsonl":
        write_jsonl(path, make_conversations(200))
    elif path.suffix == ".txt" or name == "TEXT" or name.endswith("/"):
        if name.endswith("/"):
            path.mkdir()
        (path / "a.txt" if path.is_dir() else path).write_text("\n\n".join(make_documents(300, seed=len(name))))


def shortened(verb, given):
    settings = {key: value for key, value in given.items() if key not in ("time", "model.size")} | SHORT
    settings |= {"probe.steps": 2} if "probe.train" in given else {}
    return settings | ({} if "init" in given else TINY) | (FEW if verb == "self-train" else {})


def run_command(line, trained):
    _, verb, *words = shlex.split(line, comments=True)
    given = dict(word.split("=", 1) for word in words if "=" in word)
    plain = [word for word in words if "=" not in word]
    outputs = {given.get("out"), given.get("data.store"), "graph/", "exported", "labelled.csv" * (verb == "predict")}
    for name in [*given.values(), *plain[verb in ("train", "self-train", "prepare", "plan") :]]:
        if name not in outputs and not Path(name).exists() and " " not in name:
            stand_in(name, trained)
    if verb == "self-train" and not Path("MODEL").exists():
        stand_in("MODEL", trained)
    if verb == "prepare" and "data.bank" in given:
        given |= {"bank.encoder": "MODEL"}
    if verb in ("train", "self-train"):
        if Path(given["out"]).exists() and given["out"] != given.get("init"):  # each example begins afresh
            Path(given["out"]).rename(f"earlier-{len(list(Path().iterdir()))}")
        given = shortened(verb, given)
    result = CliRunner().invoke(app, [verb, *plain, *arguments(given)], catch_exceptions=False)
    assert result.exit_code == 0, (line, result.output)


def run_program(code, trained, monkeypatch):
    for name in re.findall(r'"(\w+(?:/|\.csv|\.jsonl))"', code):
        stand_in(name, trained)
    train = plm_jax.train
    with monkeypatch.context() as patch:
        patch.setattr(plm_jax, "train", lambda name, **own: train(name, **shortened("train", dict(flatten(own)))))
        exec(code, {"plm_jax": plm_jax})


@pytest.mark.parametrize("page", PAGES)
def test_what_a_page_shows_runs(page, trained, tmp_path, monkeypatch):
    ran = 0
    with contextlib.chdir(tmp_path):
        for language, block in re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL):
            if language == "python" and "transformers" not in block:  # parity/ loads exports in transformers
                run_program(block, trained, monkeypatch)
            for line in re.findall(r"^plm .*", block, re.MULTILINE):
                if "..." not in block and "[FILE]" not in block and not re.search("gs://|/shared/", line):  # a synopsis
                    run_command(line, trained)
                    ran += 1
    assert ran
