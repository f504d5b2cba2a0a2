"""Stores and runs in a bucket, on the stand-in; and preparation in parts."""

import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plm_jax
from plm_jax import TrainingError, UserError, locks
from plm_jax.bucket import for_orbax, locate, remove, upload
from plm_jax.checkpoint import saved_steps
from plm_jax.data import paged, prepare, staging
from plm_jax.data.readers import list_files
from plm_jax.data.store import Store
from plm_jax.errors import OutageError
from plm_jax.files import write_bytes
from plm_jax.folder import RunFolder
from plm_jax.settings import Source

from standin import Bucket
from support import assert_identical, batch_at, experiment, interrupt_at, make_documents


@pytest.fixture(autouse=True)
def _small_units(monkeypatch):
    monkeypatch.setattr(staging, "PART_BYTES", 6000)
    monkeypatch.setattr(paged, "_PAGE_BYTES", 200)
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(locks, "_LAPSE_SECONDS", 2)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")


@pytest.fixture
def own(small, tmp_path):
    """With a text that no other test has cut into other shards."""
    return small | {"data.train": shutil.copy(small["data.train"], tmp_path)}


def digests(store):
    return [shard.record["digest"] for shard in Store(store).train + Store(store).held_out]


@pytest.mark.parametrize("preset", ["roberta", "bert"])
def test_text_and_store_in_a_bucket_give_the_same_batches(own, bucket, preset):
    upload(Path(own["data.train"]), bucket / "文 本/a.txt")
    write_bytes(bucket / "文 本/.hidden", b"\xff")
    local = own | {"objective.whole_word": True}
    there = local | {"data.train": bucket / "文 本", "data.store": bucket / "文 本/stores"}
    (store,) = plm_jax.prepare(preset, **there)
    assert plm_jax.prepare(preset, **there) == [store]  # the store is not taken for more text
    assert not (store.parent / "scratch").exists()
    setups = experiment(local, preset), experiment(local | {"data.train": store}, preset)
    for step in 1, 90:
        np.testing.assert_equal(*(batch_at(setup, step) for setup in setups))


def test_a_step_fetches_about_its_own_rows(bucket, small, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "PART_BYTES", 1_000_000)
    (tmp_path / "long.txt").write_text("\n\n".join(make_documents(30_000)))
    (store,) = plm_jax.prepare("fast", **small | {"data.train": tmp_path / "long.txt", "data.store": bucket})
    size, before = sum(2 * shard.record["tokens"] for shard in Store(store).train), Bucket.bytes_read
    batch_at(setup := experiment(small | {"data.train": store}), 1000)
    assert 0 < (fetched := Bucket.bytes_read) - before < 0.05 * size
    batch_at(setup, 1000)
    assert Bucket.bytes_read == fetched


@pytest.mark.parametrize("disk_is_full", [False, True])
def test_a_paged_array_is_like_any_other(bucket, monkeypatch, disk_is_full):
    monkeypatch.setattr(paged._Pages, "is_full", disk_is_full)
    array = np.arange(999).reshape(-1, 3)
    write_bytes(bucket / "a", array.tobytes())
    remote = paged.Paged(bucket / "a", np.dtype((array.dtype, (3,))), len(array))

    @given(st.integers(-333, 332), st.integers(0, 400))
    def check(start, end):
        assert (remote[start].tolist(), remote[start:end].tolist()) == (
            array[start].tolist(),
            array[start:end].tolist(),
        )

    check()
    with pytest.raises(UserError, match="cut short"):
        paged.Paged(bucket / "a", array.dtype, 1000)[999]


@pytest.mark.parametrize("remote", [False, True])
def test_parts_in_any_order_make_the_same_store_and_a_lost_shard_is_redone_alone(
    own, bucket, tmp_path, monkeypatch, remote
):
    (whole,) = plm_jax.prepare("fast", **own)
    written, write_shard = [], prepare.write_shard
    monkeypatch.setattr(prepare, "write_shard", lambda *job: (written.append(job[0].name), write_shard(*job)))
    own = own | {"data.store": bucket if remote else tmp_path / "stores"}
    assert [plm_jax.prepare("fast", part=part, **own) for part in ("2/3", "0/3", "0/3")] == [[], [], []]
    (store,) = plm_jax.prepare("fast", part="1/3", **own)
    assert digests(store) == digests(whole)
    assert len(written) == len(set(written)) == len(digests(whole)) > 6

    written.clear()
    remove(store / "train-00003")
    with pytest.raises(UserError, match=r"Delete .*train-00003, and prepare"):
        experiment(own | {"data.train": store})
    assert digests(plm_jax.prepare("fast", **own)[0]) == digests(whole)
    assert written == ["train-00003"]
    with pytest.raises(UserError, match="from 0 to N - 1"):
        plm_jax.prepare("fast", part="3/3", **own)


def test_a_run_in_a_bucket_resumes_past_an_unfinished_save_and_is_a_model(own, bucket, tmp_path, monkeypatch):
    own, run = own | {"checkpoint.every": 2}, bucket / "runs/a b"
    interrupt_at(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        plm_jax.train("fast", **own, out=run)
    upload(Path(for_orbax(run / "checkpoints/3/state")), run / "checkpoints/4/state")
    assert saved_steps(run / "checkpoints") == [2, 3]
    assert plm_jax.train(f"{run}/config.yaml") == run
    local = plm_jax.train("fast", **own, out=tmp_path / "run")
    assert_identical(run, local)
    assert saved_steps(run / "checkpoints") == [4, 6]
    assert list(run.glob("tensorboard/events*"))

    plm_jax.load(run / "checkpoints/6").export(bucket / "exported")
    expected = plm_jax.load(local).evaluate()
    assert plm_jax.load(str(run)).evaluate() == expected
    assert plm_jax.load(bucket / "exported").fill_mask("The [MASK].") == plm_jax.load(local).fill_mask("The [MASK].")
    with pytest.raises(UserError, match="not a run folder"):
        plm_jax.train("fast", **own, out=bucket / "runs")


def test_a_task_lives_in_a_bucket_with_its_file(trained, labelled, bucket):
    upload(labelled["classify"], bucket / "train.jsonl")
    run = plm_jax.train("classify", init=trained, data={"train": bucket / "train.jsonl"}, steps=60, out=bucket / "task")
    assert RunFolder(run).best_step() == 60
    assert plm_jax.load(run).evaluate()["accuracy"] > 0.3
    assert len(plm_jax.load(run).predict(str(bucket / "*.jsonl"))) == 600


def test_a_live_lease_refuses_a_lapsed_one_does_not_and_its_holder_writes_no_more(own, bucket, monkeypatch):
    folder = RunFolder(bucket / "run")
    with folder.claimed(), pytest.raises(UserError, match="Another job is training"):
        plm_jax.train("fast", **own, out=folder.path)
    write_bytes(folder.path / ".lock/1", str(time.time() + 3600).encode())  # of a killed job whose clock was wrong

    from plm_jax import loop

    def taken_over_at_step_4(settings, step, steps):
        if step == 4:
            write_bytes(folder.path / ".lock/3", b"")
        return 1e-3

    monkeypatch.setattr(loop, "learning_rate", taken_over_at_step_4)
    with pytest.raises(TrainingError, match="Another job took over"):
        plm_jax.train("fast", **own | {"checkpoint.every": 1}, out=folder.path)
    assert folder.last_step() == 3


def test_files_come_in_the_order_of_a_disk(bucket, tmp_path):
    for name in "wiki-zh/a", "wiki/b", "wiki.txt":
        write_bytes(tmp_path / "text" / name, b"Words.")
    upload(tmp_path / "text", bucket / "text")
    local, remote = (
        [file.path.name for file in list_files(Source(path=str(at / "text")))] for at in (tmp_path, bucket)
    )
    assert local == remote == ["b", "a", "wiki.txt"]


def test_a_late_part_leaves_a_finished_store_alone(own, tmp_path, monkeypatch):
    own, write_shard, finished = own | {"data.store": tmp_path / "stores"}, prepare.write_shard, []

    def overtaken(*job):
        monkeypatch.setattr(prepare, "write_shard", write_shard)
        finished.extend(digests(plm_jax.prepare("fast", **own)[0]))
        write_shard(*job)

    monkeypatch.setattr(prepare, "write_shard", overtaken)
    assert digests(plm_jax.prepare("fast", part="0/2", **own)[0]) == finished


def test_an_outage_is_told_from_a_failed_run(own, bucket, monkeypatch):
    from gcsfs.retry import HttpError

    def unavailable(*_, **__):
        raise HttpError({"code": 503, "message": "Backend Error"})

    monkeypatch.setattr(Bucket, "put_file", unavailable)
    with pytest.raises(OutageError, match="bucket stopped answering"):
        plm_jax.train("fast", **own, out=bucket / "run")


def test_what_is_not_a_bucket_is_refused():
    with pytest.raises(UserError, match="wildcards"):
        plm_jax.train("fast", out="standin://bucket/run[1]")
    with pytest.raises(UserError, match="inside the run folder"):
        plm_jax.train("fast", out="run", data={"store": "run/stores"})
    with pytest.raises(UserError, match="no such bucket"):
        locate("standin://missing/run")
    with pytest.raises(UserError, match="gs://BUCKET/PATH"):
        locate("nothing://bucket/run")
