"""Each of these works, or ends in one clear message with nothing lost. docs/limits.md states the limits."""

import errno
import gzip
import os
import resource
import shutil
import subprocess
from pathlib import Path

import pytest

import plm_jax
from plm_jax import UserError
from plm_jax.files import atomically

from support import (
    PLM,
    arguments,
    assert_identical,
    batch_at,
    experiment,
    logged,
    make_records,
    write_graph,
    write_jsonl,
)


def capped(*words, file_size=resource.RLIM_INFINITY):
    """The command, with 3 GB of heap and two minutes of processor time for each of its processes."""

    def cap():
        for kind, most in (
            (resource.RLIMIT_DATA, 3 * 2**30),
            (resource.RLIMIT_CPU, 120),
            (resource.RLIMIT_FSIZE, file_size),
        ):
            resource.setrlimit(kind, (most, most))

    return subprocess.run([PLM, *map(str, words)], capture_output=True, text=True, preexec_fn=cap)


def assert_one_message(result, status, *parts):
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    assert result.stderr.count("error:") == 1
    assert all(part in result.stderr for part in parts), result.stderr


def cut(path, size):
    os.truncate(path, size)
    return path


def test_a_line_of_a_gigabyte(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"word " * 200_000) * 1000)
    assert_one_message(capped("prepare", "fast", f"data.train={tmp_path}"), 2, "a.txt.gz, line 1", "Split it")


def test_a_json_file_may_be_one_line_of_any_length(tmp_path, monkeypatch, small):
    monkeypatch.setattr("plm_jax.data.lines.MAX_DOCUMENT", 1000)
    from plm_jax.data.readers import list_files, read_documents
    from plm_jax.settings import Source

    texts = [f"Text {number}" for number in range(500)]
    source = Source(path=str(write_jsonl(tmp_path / "a.json", [[{"text": text} for text in texts]])))
    assert list(read_documents(list_files(source)[0], source)[1]) == texts


@pytest.mark.parametrize("value", ["[" * 200_000, "1" * 5000], ids=["deep", "long"])
def test_json_past_pythons_limits(value, tmp_path):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n{{"text": {value}}}\n')
    with pytest.raises(UserError, match=r"a\.jsonl, line 2"):
        plm_jax.prepare("fast", data={"train": tmp_path})


@pytest.mark.slow
def test_a_hundred_thousand_small_files(tmp_path):
    (text := tmp_path / "text").mkdir()
    for number in range(100_000):
        (text / f"{number}.txt").write_text(f"Page {number} of the book.")
    result = capped("prepare", "fast", f"data.train={text}", "data.held_out=0", "tokenizer.vocab_size=300")
    assert result.returncode == 0, result.stderr
    assert "100,000 documents" in result.stderr
    assert len(result.stderr.splitlines()) < 30
    shutil.rmtree(text)


def test_thousands_of_classes(trained, tmp_path):
    records = [record | {"label": f"kind {n % 3000}"} for n, record in enumerate(make_records("classify", 12_000))]
    files = {
        "train": write_jsonl(tmp_path / "a.jsonl", records),
        "eval": write_jsonl(tmp_path / "b.jsonl", records[:600]),
    }
    run = plm_jax.train("classify", init=trained, data=files, steps=2, out=tmp_path / "run")
    assert logged(run)[-1]["eval/loss"] == pytest.approx(8, abs=0.2)  # the logarithm of 3,000
    assert (run / "report.html").stat().st_size < 500_000


def test_a_disk_that_fills_during_preparation(small, tmp_path):
    words = "prepare", "fast", *arguments(small), f"data.store={tmp_path}"
    assert_one_message(capped(*words, file_size=4000), 1, str(tmp_path), "Make room")
    (again,), (fresh,) = plm_jax.prepare("fast", **small, data={"store": tmp_path}), plm_jax.prepare("fast", **small)
    assert (again / "train-00000/tokens.bin").read_bytes() == (fresh / "train-00000/tokens.bin").read_bytes()


def test_a_disk_that_fills_during_a_save(small, tmp_path):
    unbroken, run = plm_jax.train("fast", **small, out=tmp_path / "unbroken"), tmp_path / "run"
    result = capped("train", "fast", *arguments(small), f"out={run}", file_size=40_000)
    assert_one_message(result, 1, f"Saving a checkpoint in {run}", "failed: File too large")
    assert_identical(plm_jax.train("fast", **small, out=run), unbroken)


def test_a_failed_write_names_its_file_and_keeps_the_old_one(tmp_path):
    (target := tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match=str(target)) as raised, atomically(target):
        Path("/dev/full").write_text("new")
    assert raised.value.errno == errno.ENOSPC
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_truncated_store_is_mended_or_named(small, tmp_path):
    overrides = small | {"data.store": tmp_path}
    expected = batch_at(experiment(overrides), 1)["text"]["ids"]
    (shard,) = tmp_path.glob("*/*/train-00000")
    cut(next(shard.glob("*.index")), 64)
    assert (batch_at(experiment(overrides), 1)["text"]["ids"] == expected).all()
    for name in "counts.bin", "tokens.bin":
        cut(shard / name, 64)
        with pytest.raises(UserError, match=f"{name} is missing or cut short. Delete {shard}"):
            batch_at(experiment(overrides), 1)
        shutil.rmtree(shard)
        assert (batch_at(experiment(overrides), 1)["text"]["ids"] == expected).all()


def test_the_advice_on_a_truncated_graph_works(small, tmp_path):
    overrides = small | write_graph(tmp_path) | {"data.store": tmp_path / "store", "objective.name": "kepler"}
    (store,) = plm_jax.prepare("fast", **overrides)
    tokens = (store / "train/tokens.bin").read_bytes()
    cut(store / "train/tokens.bin", 10)
    with pytest.raises(UserError, match=f"Delete {store / 'train'},"):
        plm_jax.prepare("fast", **overrides)
    shutil.rmtree(store / "train")
    plm_jax.prepare("fast", **overrides)
    assert (store / "train/tokens.bin").read_bytes() == tokens


def test_a_run_may_be_read_only(trained, small, tmp_path, monkeypatch):
    """Permissions do not bind root, so writing an index fails here, and nothing else may be written."""
    run = shutil.copytree(trained, tmp_path / "run")

    def refuse(*_):
        raise PermissionError

    plm_jax.prepare("fast", **small)
    monkeypatch.setattr("plm_jax.data.store.write_bytes", refuse)

    def state():
        return {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))}

    before, model = state(), plm_jax.load(run)
    model.evaluate()
    model.export(tmp_path / "export")
    plm_jax.report(run, out=tmp_path / "report.html")
    plm_jax.train("fast", **small, init=run, out=tmp_path / "next")
    assert state() == before


def test_a_total_row_is_found_among_held_out_ones(trained, tmp_path):
    rows = "".join(f"Item {number},{number}\n" for number in range(200))
    (tmp_path / "a.csv").write_text(f"text,price\n{rows}Total,{sum(range(200))}\n")
    with pytest.raises(UserError, match="line 202: this is the total"):
        plm_jax.train(
            "regress", init=trained, data={"train": tmp_path / "a.csv", "label": "price"}, out=tmp_path / "run"
        )
