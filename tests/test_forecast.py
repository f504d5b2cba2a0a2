"""The large-batch presets, and what a run takes."""

import json

import jax
import numpy as np
import pytest

import plm_jax
from plm_jax import TrainingError, UserError, hosts, loop
from plm_jax.config import load_config
from plm_jax.experiment import lay_out
from plm_jax.optim import learning_rate
from plm_jax.sharding import put_batch

from support import experiment, logged, plm


@pytest.mark.parametrize(
    ("preset", "batch", "steps", "peak", "warmup"),
    [
        ("roberta", 8192, 500_000, 6e-4, 24_000),
        ("roberta-large", 8192, 500_000, 4e-4, 30_000),
        ("roberta-batch-256", 256, 1_000_000, 1e-4, 10_000),
        ("roberta-batch-2k", 2048, 125_000, 7e-4, 10_000),
        ("roberta-batch-8k", 8192, 31_000, 1e-3, 2480),
    ],
)
def test_the_papers_rates_at_its_steps(preset, batch, steps, peak, warmup):
    config = load_config(preset, {}).config
    assert (config.batch_size, config.seq_len, config.steps) == (batch, 512, steps)
    settings = config.optimizer
    assert (settings.beta1, settings.beta2, settings.eps, settings.weight_decay, settings.clip) == (
        0.9,
        0.98,
        1e-6,
        0.01,
        None,
    )
    for step in 1, warmup // 2, warmup, warmup + 1, steps // 2, steps:
        expected = peak * min(step / warmup, (steps - step) / (steps - warmup))
        # Ours reaches 0 one step later, so that the last update is not wasted.
        assert learning_rate(settings, step, steps) == pytest.approx(expected, abs=peak / (steps - warmup))
    assert learning_rate(settings, warmup, steps) == peak


@pytest.mark.parametrize(
    ("preset", "length", "parameters", "megaflops"),
    [("bert", 128, 110_106_428, 545), ("bert", 512, 110_106_428, 588), ("bert-large", 512, 336_226_108, 1992)],
)
def test_sizes_equal_those_of_the_published_models(preset, length, parameters, megaflops):
    """The parameters are those of transformers' BertForPreTraining."""
    plan = plm_jax.plan(preset, accelerator="h100", seq_len=length, phases=[], tokenizer={"vocab_size": 30_522})
    assert plan.parameters == parameters
    assert plan.phases[0].flops / (256 * length) == pytest.approx(megaflops * 1e6, rel=2e-3)


def test_a_plan_for_a_pod():
    result = plm("plan", "roberta-large", "--accelerator", "v4", "--count", 256)
    hours = 500_000 * 8192 * 512 * 2010e6 / (256 * 275e12 * 0.35) / 3600
    for fact in (
        "2,097,152,000,000 in 500,000 steps",
        "256 x v4",
        "GB per device",
        "Micro-batches",
        f"{hours:.0f} hours",
    ):
        assert fact in result.stdout


def test_less_memory_means_smaller_micro_batches_then_a_split_state_then_rematerialization():
    def plan(accelerator, count=8, **overrides):
        return plm_jax.plan("roberta-large", accelerator=accelerator, count=count, **overrides)

    roomy, tight, long = plan("h200"), plan("v5e"), plan("v5e", seq_len=2048)
    assert roomy.phases[0].rows_per_device > tight.phases[0].rows_per_device
    assert [(each.fsdp, each.compute.remat) for each in (roomy, tight, long)] == [(1, False), (2, False), (2, True)]
    for each in roomy, tight, long:
        assert each.memory_bytes < each.machine.memory
        assert 8192 <= each.phases[0].rows_per_device * each.phases[0].micro_batches * 8 < 8192 * 1.05
    with pytest.raises(UserError, match="smaller model or seq_len, or more devices"):
        plan("v5e", 1, model={"width": 4096})
    with pytest.raises(UserError, match="Name one of v3, v4"):
        plan("v4-256")
    with pytest.raises(UserError, match="does not divide"):
        plan("h100", hardware={"fsdp": 3})


@pytest.mark.parametrize("preset", ["fast", "bert"])
def test_a_plan_is_what_training_then_does(small, preset):
    plan, (trainer, phases) = plm_jax.plan(preset, **small), lay_out(experiment(small, preset))
    assert plan.parameters == sum(leaf.size for leaf in jax.tree.leaves(trainer.shapes["params"]))
    assert plan.parameters == trainer.objective.parameters()
    assert plan.phases[-1].rows_per_device == phases[-1].split.per_device(12)


def test_rematerializing_saves_memory_and_changes_no_result(small):
    def step(remat):
        trainer, (phase,) = lay_out(experiment(small | {"model.layers": 4, "seq_len": 128, "hardware.remat": remat}))
        batch = put_batch(phase.batches.shuffled(1, phase.split), trainer.mesh)
        arguments = trainer.initial_state(0), batch, np.float32(0), np.float32(0)
        compiled = trainer.step.lower(*arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes, float(compiled(*arguments)[1]["grad_norm"])

    (kept, expected), (recomputed, found) = step(False), step(True)
    assert recomputed < 0.8 * kept
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_run_logs_its_utilization_and_captures_a_profile(small, tmp_path):
    run = plm_jax.train("fast", **small, out=tmp_path / "run", log={"profile": 2})
    plan, row = plm_jax.plan("fast", **small), json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    expected = row["tokens_per_second"] * plan.phases[0].flops / (12 * 32) / plan.peak_flops
    assert row["mfu"] == pytest.approx(expected, rel=0.01)
    assert next(run.glob("tensorboard/plugins/profile/*/*.xplane.pb")).stat().st_size > 10_000
    assert len(logged(run)) == 6


def test_running_out_of_memory_names_the_remedy(small, tmp_path, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 GB.")

    monkeypatch.setattr(loop.Loop, "run", exhausted)
    with pytest.raises(TrainingError, match=r"12 rows at a time\. Set a lower hardware\.micro_batch"):
        plm_jax.train("fast", **small, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "1"}, None),  # a shell inside an allocation
        ({"SLURM_STEP_NUM_TASKS": "8"}, {}),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_PTY_PORT": "1"}, None),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, {}),
        ({"SLURM_STEP_NUM_TASKS": "8", "PLM_HOSTS": "1"}, None),
    ],
)
def test_only_a_job_of_several_processes_looks_for_others(environment, expected):
    assert hosts._joining_options(environment) == expected


@pytest.mark.parametrize(("workers", "expected"), [("a", None), ("a,b", {})])
def test_a_tpu_pod_is_told_from_a_lone_tpu(workers, expected, monkeypatch):
    from jax._src.clusters import GceTpuCluster, cloud_tpu_cluster

    monkeypatch.setattr(hosts.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda key: ("", 404))
    monkeypatch.setattr(GceTpuCluster, "is_env_present", lambda: False)
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", workers)
    assert hosts._joining_options({}) == expected


def test_half_a_place_in_a_job_is_refused():
    with pytest.raises(UserError, match="or none of the three"):
        hosts._joining_options({"PLM_HOSTS": "2", "PLM_HOST": "2", "PLM_COORDINATOR": "127.0.0.1:1"})
