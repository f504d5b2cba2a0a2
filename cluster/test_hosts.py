"""Several hosts give what one gives, and stop or fail as one."""

import json
import shutil
import signal
import sys
import textwrap
from pathlib import Path

import numpy as np
import psutil
import pytest

import plm_jax
from plm_jax.bucket import for_orbax, upload
from plm_jax.data.store import Store
from plm_jax.folder import RunFolder

from jobs import Job, saved
from support import arguments, assert_identical, logged, losses, make_documents, saved_state


def python(code, *words, **options):
    return Job("-c", "import json, sys, plm_jax\n" + textwrap.dedent(code), *words, program=sys.executable, **options)


def assert_close(run, other):
    for found, expected in zip(logged(run), logged(other), strict=True):
        assert found == pytest.approx(expected, abs=1e-4)
    for found, expected in zip(saved_state(run), saved_state(other), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.fixture(scope="module")
def long(small):
    return small | {"steps": 300, "checkpoint.every": 20, "eval.every": 100, "optimizer.lr": 1e-3}


def test_two_hosts_of_two_devices_with_fsdp_match_one_device(small, labelled, trained, tmp_path):
    """Pairs fill a varying number of micro-batches. The task starts from a run, and is scored on an uneven tail."""
    plm_jax.load(trained).export(tmp_path / "published")
    common = {"hardware.precision": "float32", "log.every": 1}
    runs = {
        "bert": small | {"batch_size": 22, "seq_len": 64, "optimizer.name": "lamb", "optimizer.lr": 0.01, "phases": []},
        "continue": common | {"init": str(tmp_path / "published"), "data.train": small["data.train"], "steps": 3},
        "tag": common | {"init": str(trained), "data.train": str(labelled["tag"]), "steps": 8, "data.held_out": 0.085},
    }
    runs["continue"] |= {"batch_size": 10, "seq_len": 32}
    code = """
        for name, settings in json.loads(sys.argv[1]).items():
            hardware = {"fsdp": 4 if name == "bert" else 2, "remat": name == "bert", "micro_batch": 2}
            plm_jax.train(name, **settings, hardware=hardware, out=f"{sys.argv[2]}/{name}")
        model = plm_jax.load(f"{sys.argv[2]}/continue", hardware={"fsdp": 4})
        table = model.params["backbone"]["transformer"]["layer_0"]["mlp"]["up"]["kernel"]
        print(sum(shard.data.size for shard in table.addressable_shards) / table.size)
        print(model.fill_mask("The dog [MASK] in the garden.")[0][0]["token"])
        model.export(f"{sys.argv[2]}/exported")
    """
    job = python(code, json.dumps(runs), tmp_path / "four", devices=2)
    singles = {name: plm_jax.train(name, **settings, out=tmp_path / name) for name, settings in runs.items()}
    assert job.succeed().printed == ["0.5\nbarks\n"] * 2
    assert "4 x cpu, float32, xla attention, state split 4 ways, rematerialized, on 2 hosts" in job.errors[0]
    assert "Finished" not in job.errors[1]
    for name, single in singles.items():
        assert_close(tmp_path / "four" / name, single)
    assert plm_jax.load(tmp_path / "four/exported").fill_mask("The dog [MASK] in the garden.")[0][0]["token"] == "barks"

    job = Job("predict", singles["tag"], labelled["tag"], "hardware.fsdp=2", devices=2)
    expected = plm_jax.load(singles["tag"]).predict(labelled["tag"])
    assert [json.loads(line)["tags"] for line in job.succeed().output[0].splitlines()] == [e["tags"] for e in expected]
    assert job.output[1] == ""


@pytest.mark.slow
def test_sigterm_to_any_host_saves_one_step_and_the_run_moves_from_4_devices_to_1_to_2(long, tmp_path):
    run, command = tmp_path / "run", ["train", "roberta", *arguments(long), f"out={tmp_path / 'run'}"]
    job = Job(*command, "hardware.fsdp=2", devices=2)
    job.wait_for(saved(run, 40))
    assert psutil.Process(job.hosts[0].pid).net_connections()
    job.hosts[1].send_signal(signal.SIGTERM)
    job.hosts[1].send_signal(signal.SIGTERM)
    assert job.finish().statuses == [130, 130], job.errors
    assert f"Saving step {RunFolder(run).last_step()} and stopping" in job.errors[0]

    job = Job(*command, each=[{}])
    job.wait_for(saved(run, RunFolder(run).last_step() + 40))
    assert not psutil.Process(job.hosts[0].pid).net_connections()
    job.hosts[0].send_signal(signal.SIGTERM)
    assert job.finish().statuses == [130]
    assert RunFolder(run).last_step() < 300

    job = Job(*command)
    unbroken = plm_jax.train("roberta", **long, out=tmp_path / "unbroken")
    job.succeed()
    assert losses(run) == pytest.approx(losses(unbroken), abs=1e-4)


@pytest.mark.slow
def test_kills_in_and_between_saves_lose_nothing_and_block_nothing(long, tmp_path):
    command = ["train", "fast", *arguments(long | {"steps": 120}), "hardware.fsdp=2"]
    Job(*command, f"out={tmp_path / 'unbroken'}").succeed()
    run = tmp_path / "run"
    for victim, moment in (1, lambda: any(run.glob("checkpoints/[4-9]0.orbax*/state/*"))), (0, saved(run, 80)):
        job = Job(*command, f"out={run}")
        job.wait_for(moment)
        job.hosts[victim].kill()
        assert job.finish().statuses[1 - victim] in (75, -signal.SIGABRT), job.errors
    Job(*command, f"out={run}").succeed()
    assert_identical(run, tmp_path / "unbroken")
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["100", "120"]


@pytest.mark.slow
def test_hosts_that_share_only_a_bucket_split_the_shards_and_train_there(small, bucket, tmp_path):
    (tmp_path / "text").write_text("\n\n".join(make_documents(3000)))
    upload(tmp_path / "text", bucket / "text")
    settings = small | {"data.train": str(bucket / "text"), "data.store": str(bucket / "stores")}
    code = """
        from plm_jax.data import prepare, staging
        staging.PART_BYTES, write = 30_000, prepare.write_shard
        prepare.write_shard = lambda *job: (print(job[0].name), write(*job))
        plm_jax.train("fast", **json.loads(sys.argv[1]))
    """
    each = [{"env": {"PLM_CACHE": str(tmp_path / name), "LOKY_MAX_CPU_COUNT": "1"}} for name in "ab"]
    job = python(code, json.dumps(settings | {"out": str(bucket / "run")}), each=each).succeed()
    (store,) = plm_jax.prepare("fast", **settings)
    names = [shard.folder.name for shard in Store(store).train + Store(store).held_out]
    assert [output.split() for output in job.printed] == [names[::2], names[1::2]]
    shutil.copytree(for_orbax(store), tmp_path / "store")
    assert_close(
        bucket / "run", plm_jax.train("fast", **small | {"data.train": tmp_path / "store"}, out=tmp_path / "run")
    )


def test_hosts_that_differ_are_refused_together_with_one_message(small, tmp_path):
    for host, seed in ("a", 0), ("b", 1):
        (tmp_path / host).mkdir()
        (tmp_path / host / "text").write_text("\n\n".join(make_documents(60, seed)))
    (tmp_path / "a/only here").write_text(Path(small["data.train"]).read_text())
    code = """
        import os
        host, settings = os.environ["PLM_HOST"], json.loads(sys.argv[1])
        for change in {"seed": host}, {"out": "run"}, {"data.train": "text"}, {"data.train": "only here"}:
            try:
                plm_jax.train("fast", **settings | change)
            except plm_jax.UserError as error:
                print(error)
    """
    each = [{"cwd": tmp_path / host, "env": {"PLM_CACHE": str(tmp_path / host / "cache")}} for host in "ab"]
    job = python(code, json.dumps(small | {"out": str(tmp_path / "run")}), each=each).succeed()
    assert job.printed[0] == job.printed[1]
    expected = "seed is 0 on host 0 and 1 on host 1", "Not every host sees run", "the text is", "On host 1"
    for line, start in zip(job.printed[0].splitlines(), expected, strict=True):
        assert line.startswith(start)
    assert not (tmp_path / "run").exists()
    assert not (tmp_path / "a/run").exists()

    job = Job("train", "fast", "stepz=1").finish()
    assert (job.statuses, [errors.count("unknown key") for errors in job.errors]) == ([2, 2], [1, 0])


def test_a_save_that_fails_on_one_host_fails_the_job(long, tmp_path):
    code = """
        import os
        from orbax.checkpoint._src.metadata.array_metadata_store import Store
        from plm_jax import cli

        async def full_disk(*_, **__):
            raise OSError("No space left on device")

        if os.environ["PLM_HOST"] == "1":
            Store.write = full_disk
        cli.main()
    """
    job = python(code, "train", "fast", *arguments(long), f"out={tmp_path / 'run'}").finish()
    assert job.statuses[1] == 1, job.errors
    assert job.statuses[0] != 0
    assert "No space left on device" in "".join(job.errors)
    assert RunFolder(tmp_path / "run").last_step() == 0


def test_sigterm_before_the_first_step_ends_all_hosts(small, tmp_path):
    job = Job("train", "fast", *arguments(small), f"out={tmp_path / 'run'}")
    job.wait_for((tmp_path / "run/.lock").exists)
    for host in job.hosts:
        host.send_signal(signal.SIGTERM)
    assert job.finish().statuses == [130, 130], job.errors


@pytest.mark.slow
def test_two_hosts_self_train_into_a_bucket(trained, labelled, text, bucket):
    settings = {"init": trained, "bank.encoder": trained, "data.train": labelled["classify"], "data.bank": text}
    settings |= {"data.per_class": 3, "select.count": 60, "select.sift": 2, "steps": 40, "optimizer.lr": 3e-3}
    settings |= {"seeds": 1, "student.epochs": 10, "data.store": bucket / "banks", "out": bucket / "out"}
    job = Job("self-train", "sentaugment", *arguments(settings)).succeed()
    assert job.output == [(bucket / "out/verdict.txt").read_text(), ""]
    assert plm_jax.load(bucket / "out").evaluate(labelled["classify"])["accuracy"] > 0.8


def test_doctor_lists_every_host():
    output = Job("doctor", devices=2).succeed().output
    assert output[1] == ""
    for fact in "Hosts         2", "host 1", "a sum over the devices counts 4":
        assert fact in output[0]
