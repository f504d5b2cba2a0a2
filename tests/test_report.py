"""The page of a run, its warnings, and the comparison of runs."""

import collections
import dataclasses
import json
import os
import re
import shutil
import subprocess

import pytest

import plm_jax
from plm_jax import UserError
from plm_jax.reports.charts import charts
from plm_jax.reports.diagnosis import diagnose
from plm_jax.reports.history import histories

from support import SOUNDS, interrupt_at, make_records, plm, write_jsonl

MARKUP = "<img src=x onerror=\"document.title='run'\"></li><script>document.body.remove()</script>{{ 7 * 7 }}猫"
BROWSER = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"


def samples(run):
    return json.loads((run / "samples.json").read_text())


@pytest.fixture(scope="module")
def classifier(trained, tmp_path_factory):
    """Some of its held-out labels are wrong, and some of its texts and labels look like markup."""
    folder, records = tmp_path_factory.mktemp("classifier"), make_records("classify", 600)
    held_out = make_records("classify", 60, seed=1)
    for record in held_out[:5]:
        record |= {"label": "dog" if record["label"] == "owl" else "owl", "text": f"{record['text']} {MARKUP}"}
    for record in records + held_out:
        record["label"] = record["label"].replace("cat", "<b>cat</b>")
    data = {"train": write_jsonl(folder / "train.jsonl", records), "eval": write_jsonl(folder / "a&b.jsonl", held_out)}
    settings = {"steps": 120, "optimizer.lr": 3e-3, "eval.every": 20, "seq_len": 16}
    return plm_jax.train("classify", init=trained, data=data, **settings, out=folder / "<i>run")


def test_the_confusion_matrix_and_the_errors_are_those_of_the_model_in_use(classifier):
    file = classifier.parent / "a&b.jsonl"
    expected = [json.loads(line)["label"] for line in file.read_text().splitlines()]
    pairs = list(zip(expected, (each["label"] for each in plm_jax.load(classifier).predict(file)), strict=True))
    labels, counts = (samples(classifier)["confusion"][key] for key in ("labels", "counts"))
    assert counts == [[collections.Counter(pairs)[one, other] for other in labels] for one in labels]
    wrong = {f"{file}, line {line}" for line, (one, other) in enumerate(pairs, 1) if one != other}
    assert 5 <= len(wrong) <= 20
    assert {error["where"] for error in samples(classifier)["errors"]} == wrong


def test_a_pretraining_run_shows_what_it_filled_in(trained):
    parts = [part for passage in samples(trained)["passages"] for part in passage["parts"]]
    after_sounds = [marks for text, *marks in parts if text.endswith(tuple(SOUNDS.values())) and marks[0]]
    assert len(after_sounds) > 3
    assert all(marks == ["in", "in"] for marks in after_sounds)
    assert diagnose(histories(trained)[0]) == []


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_users_text_stays_text(classifier, trained, tmp_path):
    page = plm_jax.report(classifier, trained, out=tmp_path / "both.html")
    assert not re.search(r"""(src|href)=["']?(https?:)?//""", page.read_text())
    options = [*BROWSER.split(), "--disable-component-update", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    options += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(["chromium", *options, page.as_uri()], capture_output=True, text=True, check=True).stdout
    assert not re.search("<(img|i|b>cat|script)\\b", dom)
    assert MARKUP.replace("<", "&lt;").replace(">", "&gt;") in dom
    assert dom.count("<svg") == dom.count("<figure>") >= 6


def test_runs_are_compared_by_the_settings_that_differ(trained, classifier, tmp_path):
    result = plm("report", trained, classifier, cwd=tmp_path)
    assert result.stdout == "report.html\n"
    table = re.search(r'id="differences".*?</table>', page := (tmp_path / "report.html").read_text(), re.DOTALL)[0]
    assert "<th>steps<td>400<td>120" in table
    assert "<th>model.width" not in table
    assert f"{trained}, trained as mlm, at step 400" in page


def test_only_a_report_is_overwritten(trained, tmp_path):
    for _ in range(2):
        plm_jax.report(trained, out=tmp_path / "page.html")
    (notes := tmp_path / "notes.html").write_text("mine")
    with pytest.raises(UserError, match="is not a report"):
        plm_jax.report(trained, out=notes)
    assert notes.read_text() == "mine"
    with pytest.raises(UserError, match="holds no run"):
        plm_jax.report(tmp_path)


def test_a_stopped_run_has_a_report_that_says_it_is_stuck(small, tmp_path, monkeypatch):
    interrupt_at(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        plm_jax.train("fast", **small, eval={"every": 2}, out=tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert "3 of 6" in page
    assert "Stuck at the unigram loss" in page


def test_a_fault_in_the_samples_or_the_page_costs_no_run(small, tmp_path, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr("plm_jax.reports.samples.token_scores", None)
        broken.setattr("plm_jax.run.write_page", None)
        run = plm_jax.train("fast", **small, out=tmp_path / "run")
    assert (run / "checkpoints/6").exists()
    assert not (run / "report.html").exists()
    assert (plm_jax.train("fast", **small, out=run) / "report.html").exists()


def test_flat_and_unbounded_curves_are_drawn(trained):
    curves = {"lr": [0.2] * 401, "loss": [1e300, float("inf"), 3, 2], "perplexity": [float("nan")] * 2}
    run = dataclasses.replace(histories(trained)[0], curves={key: list(enumerate(own)) for key, own in curves.items()})
    assert [title for title, _ in charts([run])] == ["loss", "perplexity", "learning rate"]


FALLING = [5 - 0.1 * step for step in range(30)]


@pytest.mark.parametrize(
    ("curves", "changes", "titles"),
    [
        ({"loss": FALLING, "eval/loss": FALLING, "input_wait": [0.9] * 3 + [0.01] * 27}, {}, []),
        ({"loss": [0.01, 0.001] * 14 + [0.05] * 2}, {}, []),
        ({"loss": FALLING + [6] * 5}, {}, ["Diverging"]),
        ({"loss": FALLING, "eval/loss": FALLING[:15] + FALLING[14::-1]}, {}, ["Overfitting"]),
        ({"loss": FALLING, "eval/loss": FALLING[:15] + FALLING[14::-1]}, {"best_step": 30}, []),
        ({"input_wait": [0.5] * 30}, {}, ["Starved of input"]),
        ({"eval/mlm": [99], "eval/loss": [99]}, {}, ["Stuck at the unigram loss"]),
        (
            {},
            {"samples": {"confusion": {"counts": [[8, 0], [2, 0]], "right": 8, "merged": 0}}},
            ["No better than the commonest label"],
        ),
    ],
)
def test_a_warning_comes_only_with_its_fault(trained, curves, changes, titles):
    curves = {name: list(enumerate(values, 1)) for name, values in curves.items()}
    run = dataclasses.replace(histories(trained)[0], curves=curves, **changes)
    assert [finding.title for finding in diagnose(run)] == titles


def test_truncation_is_counted_and_told(trained, labelled, tmp_path):
    run = plm_jax.train(
        "classify", init=trained, data={"train": labelled["classify"]}, steps=1, seq_len=5, out=tmp_path
    )
    assert "100% of the training examples lost their ends" in (run / "report.html").read_text()
