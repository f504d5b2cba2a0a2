"""Through the installed command, in real processes."""

import json
import signal
import subprocess
import time

import numpy as np
import pytest

import plm_jax
from plm_jax.folder import RunFolder

from support import PLM, arguments, assert_identical, logged, losses, make_documents, plm, saved_state


@pytest.fixture(scope="module")
def long(small):
    return small | {"steps": 500, "checkpoint.every": 40, "eval.every": 100}


@pytest.fixture(scope="module")
def unbroken(long, tmp_path_factory):
    return plm_jax.train("fast", **long, out=tmp_path_factory.mktemp("unbroken") / "run")


def signal_after(command, run, lines, number):
    process = subprocess.Popen([PLM, *command], stderr=subprocess.PIPE, text=True)
    log = run / "metrics.jsonl"
    while not log.exists() or log.read_text().count("\n") < lines:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    process.send_signal(number)
    return process.communicate(timeout=120)[1], process.returncode


def test_killed_and_interrupted_runs_end_bit_for_bit_as_an_unbroken_one(long, unbroken, tmp_path):
    run = tmp_path / "run"
    command = ["train", "fast", *arguments(long), f"out={run}"]
    signal_after(command, run, 80, signal.SIGKILL)  # as a save begins
    signal_after(command, run, 190, signal.SIGKILL)
    assert 0 < RunFolder(run).last_step() < 500
    for lines, number in (250, signal.SIGINT), (330, signal.SIGTERM):
        errors, status = signal_after(command, run, lines, number)
        assert (status, "Traceback" in errors) == (130, False)
        assert f"Saving step {RunFolder(run).last_step()} and stopping" in errors
    assert plm(*command).returncode == 0
    assert_identical(run, unbroken)


@pytest.mark.slow
def test_a_sharded_run_follows_one_device_and_resumes_on_it(small, tmp_path):
    overrides = small | {"batch_size": 10, "checkpoint.keep_every": 3}
    single = plm_jax.train("fast", **overrides, out=tmp_path / "single")
    result = plm("train", "fast", *arguments(overrides), "hardware.fsdp=2", f"out={tmp_path / 'four'}", devices=4)
    assert "4 x cpu" in result.stderr
    assert losses(tmp_path / "four") == pytest.approx(losses(single), abs=1e-4)
    assert logged(tmp_path / "four")[-1]["eval/loss"] == pytest.approx(logged(single)[-1]["eval/loss"], abs=1e-4)
    moved = plm_jax.train("fast", **overrides, branch=tmp_path / "four/checkpoints/3", out=tmp_path / "moved")
    for found, expected in zip(saved_state(moved), saved_state(single), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_prepare_shows_what_it_understood_and_prints_a_usable_store(small, tmp_path):
    documents = make_documents(40)
    (tmp_path / "a.txt").write_text("\n\n".join(documents + documents[:3]))
    result = plm("prepare", "fast", "data.train=a.txt", "data.held_out=0", "tokenizer.vocab_size=400", cwd=tmp_path)
    sentences = sum(document.count("\n") + 1 for document in documents)
    for fact in "1 as documents between blank lines", f"40 documents, {sentences} sentences", "3 documents dropped":
        assert fact in result.stderr
    assert "| in| the|" in result.stderr
    assert (
        len(losses(plm_jax.train("fast", **small | {"data.train": result.stdout.strip()}, out=tmp_path / "run"))) == 6
    )


def test_evaluate_and_fill_mask_print_json(trained, tmp_path):
    own = json.loads(plm("evaluate", trained, "hardware.precision=float32").stdout)
    assert own["loss"] == logged(trained)[-1]["eval/loss"]
    (tmp_path / "new.csv").write_text(
        "id;story\n" + "".join(f"{n};Voilà {n} naïve words.\n" for n in range(40)), "cp1252"
    )
    other = json.loads(plm("evaluate", trained, tmp_path / "new.csv", "data.text=story", "data.encoding=cp1252").stdout)
    assert other["loss"] > own["loss"] + 2
    fills = json.loads(plm("fill-mask", trained, "The cow [MASK] in the market.", "--top", 2).stdout)
    assert (len(fills), fills[0]["token"]) == (2, "moos")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "fast", "stepz=3"], "error: unknown key 'stepz'. The nearest is 'steps'.\n"),
        (["train", "fast", "data.train=nowhere"], "error: nowhere: no files there."),
        (["evaluate", "./nowhere"], "error: nowhere is not a model"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message(words, message, tmp_path):
    result = plm(*words, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert result.stderr.startswith(message)
