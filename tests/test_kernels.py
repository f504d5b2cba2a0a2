"""Fused attention, as far as a CPU can check it: interpreted, or lowered for the accelerator."""

import dataclasses
import functools
import os
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

import plm_jax
from plm_jax import kernels, sharding
from plm_jax.config import load_config
from plm_jax.data.tokenizer import Vocabulary
from plm_jax.errors import UserError
from plm_jax.machine import named_machine
from plm_jax.models import attention, splash
from plm_jax.models.architecture import Architecture
from plm_jax.models.transformer import Compute
from plm_jax.objective import resolve
from plm_jax.optim import optimizer
from plm_jax.settings import Config, HardwareSettings, ModelSettings
from plm_jax.sharding import make_mesh
from plm_jax.step import Trainer

from support import plm


@pytest.fixture
def interpreted(monkeypatch):
    make = functools.partial(splash.splash.make_splash_mha_single_device, interpret=True)
    monkeypatch.setattr(splash.splash, "make_splash_mha_single_device", make)


def test_attention_matches_jaxs_own_with_a_window():
    segments = np.array([[1] * 16, [1] * 5 + [2] * 8 + [0] * 3, [0] * 16])
    query, key, value = jax.random.normal(jax.random.key(0), (3, 3, 16, 2, 8))
    same = (segments[:, :, None] == segments[:, None])[:, None]
    expected = jax.nn.dot_product_attention(query, key, value, mask=same, local_window_size=(2, 2))
    np.testing.assert_allclose(attention.attend(query, key, value, segments, 2, "xla"), expected, atol=1e-5)


@pytest.mark.parametrize("causal", [False, True])
def test_splash_agrees_with_the_reference_with_a_window_and_at_an_odd_length(interpreted, causal):
    arch = Architecture.of(ModelSettings(style="modern", size="tiny", window=16, causal=causal), 50, 200)
    assert max(kernels.kernel_errors(Compute("float32", "splash"), arch, 200).values()) < 1e-5


def test_a_kernel_is_used_only_if_it_agrees_with_the_reference(monkeypatch):
    arch = Architecture.of(ModelSettings(size="tiny", dropout=0), 50, 16)

    def chosen(machine="h100", arch=arch, **settings):
        config = Config(hardware=HardwareSettings(**settings), seq_len=16)
        return kernels.choose_compute(config, arch, named_machine(machine, 1), train=True).attention

    assert chosen() == "xla"  # here cuDNN itself refuses
    real = jax.nn.dot_product_attention

    def cudnn(heeds_mask, *heads, mask, implementation, is_causal=False):
        return real(*heads, mask=mask if heeds_mask or implementation == "xla" else None)

    monkeypatch.setattr(jax.nn, "dot_product_attention", functools.partial(cudnn, False))
    assert chosen() == "xla"
    monkeypatch.setattr(jax.nn, "dot_product_attention", functools.partial(cudnn, True))
    assert chosen() == "cudnn"
    with pytest.raises(UserError, match="attention_dropout=0"):
        chosen(arch=dataclasses.replace(arch, attention_dropout=0.1), attention="cudnn")
    with pytest.raises(UserError, match="needs a TPU"):
        chosen(attention="splash")


def test_a_tpu_gets_splash(interpreted):
    arch = Architecture.of(ModelSettings(size="tiny", dropout=0), 50, 16)
    assert kernels.choose_compute(Config(seq_len=16), arch, named_machine("v4", 4), train=True).attention == "splash"


def test_doctor_reports_and_a_wrong_gradient_fails_it(monkeypatch):
    result = plm("doctor", devices=2)
    assert result.returncode == 0, result.stderr
    for fact in f"jax {jax.__version__}", "Hosts         1", "2 x cpu", "counts 2", "key gradient":
        assert fact in result.stdout
    monkeypatch.setattr(
        kernels, "attend", lambda q, k, *more, **named: attention.attend(q, jax.lax.stop_gradient(k), *more, **named)
    )
    findings = plm_jax.doctor()
    assert not findings.is_healthy
    assert "key gradient 1.0e+00" in str(findings)


def lowered_step(platform, accelerator, chips, **overrides):
    """RoBERTa-large's whole step, laid out as `plm plan` says."""
    plan = plm_jax.plan("roberta-large", accelerator=accelerator, count=chips, **overrides)
    config, (phase,) = load_config("roberta-large", overrides).config, plan.phases
    arch = Architecture.of(config.model, config.tokenizer.vocab_size, config.seq_len)
    kind, settings = resolve(config.objective)
    objective = kind(settings, arch, Vocabulary(arch.vocab_size, 0, 2, 3, 4, 1, (0, 1, 2, 3, 4)), plan.compute)
    mesh = AbstractMesh((chips // plan.fsdp, plan.fsdp), ("data", "fsdp"), (AxisType.Auto,) * 2)
    mesh = make_mesh(plan.fsdp) if chips == jax.device_count() else mesh

    def rows(dtype, *shape):
        placed = NamedSharding(mesh, PartitionSpec(None, mesh.axis_names))
        return jax.ShapeDtypeStruct(
            (phase.micro_batches, phase.rows_per_device * chips, *shape), dtype, sharding=placed
        )

    fields = {"ids": rows(np.int32, 512), "segments": rows(np.int32, 512)}
    batch = {"text": fields | {"seeds": rows(np.uint32), "mask_seeds": rows(np.uint32)}}
    trainer = Trainer(objective, optimizer(config.optimizer, plan.compute.dtype, arch.layers), mesh, batch)
    traced = trainer.step.trace(trainer.shapes, batch, np.float32(0), np.float32(0))
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    "overrides", [{}, {"model.attention_dropout": 0, "hardware.remat": True}], ids=["paper", "splash"]
)
def test_roberta_large_lowers_for_256_tpu_chips(overrides):
    program = lowered_step("tpu", "v5e", 256, **overrides)
    for fact in "mhlo.num_partitions = 256", "stablehlo.all_gather", "stablehlo.reduce_scatter":
        assert fact in program
    assert ("tpu_custom_call" in program) == bool(overrides)


def print_cuda_step():
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    cudnn.check_cudnn_version, cudnn.check_compute_capability = lambda: 91000, lambda *_: True
    print(lowered_step("cuda", "h100", 8, **{"model.attention_dropout": 0, "hardware.fsdp": 4}))


def test_roberta_large_lowers_for_cuda():
    """cuDNN's lowering wants real devices, so a process with eight of the CPU's stands in."""
    command = [sys.executable, "-c", "import test_kernels; test_kernels.print_cuda_step()"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    program = subprocess.check_output(command, cwd=Path(__file__).parent, env=environment, text=True)
    for fact in "mhlo.num_partitions = 8", "__cudnn$fmhaScaleBiasSoftmax", "__cudnn$fmhaScaleBiasSoftmaxBackward":
        assert fact in program


@pytest.mark.parametrize(("kind", "sides"), [("TPU v4", (4, 8, 8)), ("TPU v6 lite", (16, 16, 1))])
@pytest.mark.parametrize("fsdp", [1, 2, 8, 256])
def test_any_split_of_the_state_has_a_mesh_on_a_pod(kind, sides, fsdp, monkeypatch):
    common = {"device_kind": kind, "platform": "tpu", "core_on_chip": 0, "process_index": 0}
    chips = [types.SimpleNamespace(id=number, coords=at, **common) for number, at in enumerate(np.ndindex(sides))]
    monkeypatch.setattr(jax, "devices", lambda: chips)
    monkeypatch.setattr(sharding, "Mesh", lambda devices, *_, **__: devices)
    assert (grid := sharding.make_mesh(fsdp)).shape == (256 // fsdp, fsdp)
    assert sorted(each.id for each in grid.flat) == list(range(256))
