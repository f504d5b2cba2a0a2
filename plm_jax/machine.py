"""What a machine offers: this one, or an accelerator by name."""

import dataclasses
import functools
import re
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from plm_jax import hosts
from plm_jax.errors import UserError
from plm_jax.models.attention import Kernel
from plm_jax.models.transformer import Compute

_GPU_SHARE = 0.75  # of its memory, which JAX takes by default
# Assumed where nothing is timed. That of TPUs is from others' published runs; docs/performance.md has the others.
UTILIZATION = {"tpu": 0.35, "gpu": 0.35, "cpu": 0.4}
_TRIAL_WIDTH = {"cpu": 1024, "gpu": 8192, "tpu": 8192}


@dataclasses.dataclass(frozen=True)
class _Chip:
    kind: str  # a pattern for JAX's `device_kind`
    gib: float
    teraflops: float  # dense, in bfloat16, as its maker states
    devices: int = 1


ACCELERATORS = {
    "v3": _Chip("TPU v3", 32, 123, devices=2),
    "v4": _Chip("TPU v4", 32, 275),
    "v5e": _Chip("TPU v5(e| lite)", 16, 197),
    "v5p": _Chip("TPU v5p?", 95, 459),
    "v6e": _Chip("TPU v6(e| lite)", 32, 918),
    "tpu7x": _Chip("TPU7x", 192, 2307, devices=2),
    "l4": _Chip("NVIDIA L4", 22.5, 121),
    "a100": _Chip("NVIDIA A100.*40GB", 40, 312),
    "a100-80gb": _Chip("NVIDIA A100.*80GB.*", 80, 312),
    "h100": _Chip("NVIDIA H100 80GB HBM3", 80, 989),
    "h200": _Chip("NVIDIA H200", 140, 989),
    "b200": _Chip("NVIDIA B200", 179, 2250),
}


@dataclasses.dataclass(frozen=True)
class Machine:
    kind: str
    platform: str
    devices: int
    memory: float  # bytes that each device can use; a total and not what is free, so a resumed run decides alike
    has_bfloat16: bool
    stated_flops: float | None = None  # of each device

    @property
    def dtype(self) -> str:
        """The fastest that it has."""
        return "bfloat16" if self.has_bfloat16 else "float32"

    @property
    def kernel(self) -> Kernel:
        """The fused attention that it has, if any."""
        return {"tpu": "splash", "gpu": "cudnn"}.get(self.platform, "xla") if self.has_bfloat16 else "xla"  # type: ignore[return-value]

    def describe(self, compute: Compute, fsdp: int) -> str:
        notes = [f"{self.devices} x {self.kind}", compute.dtype, f"{compute.attention} attention"]
        return ", ".join(notes + [f"state split {fsdp} ways"] * (fsdp > 1) + ["rematerialized"] * compute.remat)

    def peak_flops(self, dtype: str) -> float:
        """Of all devices together. Where no figure is known, a large product of matrices is timed."""
        return self.devices * (self.stated_flops or _measured_flops(dtype))

    def expected_flops(self, dtype: str) -> float:
        return self.peak_flops(dtype) * UTILIZATION[self.platform]


@functools.cache
def this_machine() -> Machine:
    """All hosts get the same answer, so that they compile the same programs."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        memory = psutil.virtual_memory().total / jax.local_device_count()
    else:
        memory = device.memory_stats()["bytes_limit"]
    chip = next((chip for chip in ACCELERATORS.values() if re.fullmatch(chip.kind, device.device_kind)), None)
    stated = chip.teraflops * 1e12 / chip.devices if chip else None
    hosts.require_same({"The hardware": f"{jax.local_device_count()} x {device.device_kind}"}, "Use hosts of one kind.")
    memory, has_bfloat16 = map(min, zip(*hosts.exchange((memory, _has_bfloat16(device))), strict=True))
    return Machine(device.device_kind, device.platform, jax.device_count(), memory, has_bfloat16, stated)


def named_machine(name: str, chips: int) -> Machine:
    key = re.sub(r"^(tpu|nvidia)[ _-]?(?=[a-z])", "", name.lower()).replace("v5litepod", "v5e")
    if (chip := ACCELERATORS.get(key)) is None:
        raise UserError(
            f"'{name}' is not a known accelerator. Name one of {', '.join(ACCELERATORS)}, and --count chips."
        )
    if chips < 1:
        raise UserError(f"--count must be 1 or more, not {chips}.")
    platform = "tpu" if chip.kind.startswith("TPU") else "gpu"
    memory = chip.gib * 2**30 / chip.devices * (_GPU_SHARE if platform == "gpu" else 1)
    kind = key + " core" * (chip.devices > 1)
    return Machine(kind, platform, chips * chip.devices, memory, True, chip.teraflops * 1e12 / chip.devices)


def _has_bfloat16(device: Any) -> bool:
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        return info.exists() and bool(re.search(r"\b(avx512_|amx_|)bf16\b", info.read_text()))
    capability = str(getattr(device, "compute_capability", ""))  # "9.0" on NVIDIA, "gfx942" on AMD
    return device.platform == "tpu" or (bool(re.fullmatch(r"\d+\.\d+", capability)) and float(capability) >= 8)


@functools.cache
def _measured_flops(dtype: str) -> float:
    """Of one device while all of this host's work, since a CPU's devices share its cores."""
    width = _TRIAL_WIDTH.get(jax.default_backend(), _TRIAL_WIDTH["gpu"])
    matrix = np.random.default_rng(0).random((width, width), np.float32).astype(jnp.dtype(dtype))
    matrices, product = [jax.device_put(matrix, device) for device in jax.local_devices()], jax.jit(jnp.matmul)

    def seconds() -> float:
        start = time.perf_counter()
        jax.block_until_ready([product(each, each) for each in matrices])
        return time.perf_counter() - start

    return 2 * width**3 / min(seconds() for _ in range(8))
