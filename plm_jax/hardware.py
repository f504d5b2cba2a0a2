"""What is derived from the machine: precision, attention kernel, micro-batch size, and compiler settings."""

import functools
import math
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from plm_jax.console import say
from plm_jax.data.batches import Split
from plm_jax.errors import UserError
from plm_jax.files import cache_folder
from plm_jax.models.architecture import Architecture
from plm_jax.models.attention import Kernel, attend, visibility
from plm_jax.models.transformer import Compute
from plm_jax.settings import Config

_CPU_TOKENS = 4096  # in a micro-batch; more gains no speed on a CPU
_INFERENCE_TOKENS = {"cpu": 1024, "gpu": 32_768}
_CPU_BYTES = 3e9
_MEMORY_SHARE = 0.7  # of an accelerator's memory, since the estimate below is rough


@functools.cache
def cache_compiled_programs() -> None:
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` with this backend's best compiler options."""
    tuned = {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else None
    return jax.jit(function, compiler_options=tuned, **options)


def has_bfloat16() -> bool:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        return info.exists() and bool(re.search(r"\b(avx512_|amx_|)bf16\b", info.read_text()))
    return device.platform == "tpu" or _is_ampere_or_later(device)


def _is_ampere_or_later(device: Any) -> bool:
    capability = str(getattr(device, "compute_capability", ""))  # "9.0" on NVIDIA, "gfx942" on AMD
    return bool(re.fullmatch(r"\d+\.\d+", capability)) and float(capability) >= 8


def choose_compute(config: Config, arch: Architecture, *, train: bool) -> Compute:
    settings, lengths = config.hardware, {phase.seq_len for _, phase in config.all_phases()}
    dtype = settings.precision if settings.precision != "auto" else "bfloat16" if has_bfloat16() else "float32"
    if settings.attention == "xla":
        return Compute(dtype, "xla")
    if not _is_ampere_or_later(jax.local_devices()[0]):
        obstacle = "it needs an NVIDIA GPU of the Ampere generation or later"
    elif dtype != "bfloat16":
        obstacle = "it needs hardware.precision=bfloat16"
    elif train and arch.attention_dropout:
        obstacle = "it needs model.attention_dropout=0"
    else:
        obstacle = max(kernel_fault("cudnn", arch, length) for length in lengths)
    if obstacle and settings.attention == "cudnn":
        raise UserError(f"hardware.attention=cudnn cannot be used: {obstacle}.")
    if obstacle and jax.default_backend() == "gpu":
        say(f"Fused attention is off: {obstacle}.")
    return Compute(dtype, "xla" if obstacle else "cudnn")


def kernel_fault(kernel: Kernel, arch: Architecture, seq_len: int) -> str:
    """Tries a kernel on this run's shapes, outputs and gradients, against the reference. Empty if it agrees."""
    shape = (4, 2, seq_len, arch.heads, arch.width // arch.heads)
    *inputs, cotangent = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)
    visible = visibility(jnp.arange(2 * seq_len).reshape(2, -1) * 5 // (2 * seq_len), None)

    def results(kernel: Kernel) -> np.ndarray:
        output, backward = jax.vjp(lambda *heads: attend(heads[0], heads[1], heads[2], visible, kernel), *inputs)
        return np.array([output, *backward(cotangent)], np.float32)

    try:
        found, expected = results(kernel), results("xla")
    except Exception as error:  # JAX, XLA and cuDNN each refuse a shape in their own way
        return f"it refused these shapes ({str(error).partition('.')[0]})"
    agrees = np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)
    return "" if agrees else "its results differ from the reference's"


def choose_split(config: Config, arch: Architecture, compute: Compute, rows: int, row_tokens: int = 0) -> Split:
    """Divides the `rows` that a step usually has into even micro-batches."""
    length = row_tokens or config.seq_len
    limit = config.hardware.micro_batch or _rows_that_fit(arch, compute, length, config.hardware.fsdp)
    devices = jax.device_count()
    per_device = math.ceil(rows / devices / math.ceil(rows / devices / limit))
    return Split(Fraction(per_device * devices, config.batch_size), devices, jax.process_index(), jax.process_count())


def inference_rows(config: Config, row_tokens: int, rows: int) -> int:
    """For a call without gradients, over all devices. Where few `rows` are waiting, the next power of two."""
    tokens = _INFERENCE_TOKENS.get(jax.default_backend(), _INFERENCE_TOKENS["gpu"])
    limit, devices = config.hardware.micro_batch or max(1, tokens // row_tokens), jax.device_count()
    return devices * min(limit, 1 << (math.ceil(rows / devices) - 1).bit_length())


def _rows_that_fit(arch: Architecture, compute: Compute, seq_len: int, fsdp: int) -> int:
    """It depends on the machine's totals and not on what is free, so a resumed run sums in the same order."""
    scores = 3 * arch.heads * seq_len if compute.attention == "xla" else 0
    values = arch.layers * (20 * arch.width + 5 * arch.mlp_width + scores) + 2 * arch.vocab_size
    row_bytes = seq_len * values * np.dtype(compute.dtype).itemsize
    memory = jax.local_devices()[0].memory_stats()
    if not memory or jax.default_backend() == "cpu":
        return max(1, min(_CPU_TOKENS // seq_len, int(_CPU_BYTES / row_bytes)))
    parameters = arch.layers * arch.width * (4 * arch.width + 3 * arch.mlp_width) + arch.vocab_size * arch.width
    state_bytes = parameters * (16 / fsdp + 6)  # weights, moments and sums; one gradient and the compute copy
    return max(1, int((_MEMORY_SHARE * memory["bytes_limit"] - state_bytes) / row_bytes))
