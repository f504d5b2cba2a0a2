"""How this backend compiles programs, and how a batch is divided among its devices."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import jax

from plm_jax import hosts
from plm_jax.data.batches import Split
from plm_jax.errors import TrainingError
from plm_jax.files import cache_folder
from plm_jax.settings import Config

_INFERENCE_TOKENS = {"cpu": 1024, "gpu": 32_768}
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},
    "gpu": {
        "xla_gpu_enable_triton_gemm": False,  # cuBLAS is faster, and compiling takes half the time
        "xla_gpu_dot_merger_threshold_mb": 0,  # merged products must be cut apart again for attention
    },
}


@functools.cache
def cache_compiled_programs() -> None:
    """Only the first host writes, and GPU hosts that compile wait for each other, so all must see the cache or none."""
    if not jax.config.jax_compilation_cache_dir and hosts.all_see(cache_folder()):
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` with this backend's best compiler options."""
    return jax.jit(function, compiler_options=COMPILER_OPTIONS.get(jax.default_backend()), **options)


def split(rows_per_device: int, batch_size: int) -> Split:
    devices = jax.device_count()
    return Split(Fraction(rows_per_device * devices, batch_size), devices, hosts.index(), hosts.count())


def inference_rows(config: Config, row_tokens: int, rows: int) -> int:
    """For a call without gradients, over all devices. Where few `rows` are waiting, the next power of two."""
    tokens = _INFERENCE_TOKENS.get(jax.default_backend(), _INFERENCE_TOKENS["gpu"])
    limit, devices = config.hardware.micro_batch or max(1, tokens // row_tokens), jax.device_count()
    return devices * min(limit, 1 << (math.ceil(rows / devices) - 1).bit_length())


@contextlib.contextmanager
def explaining_exhaustion(rows_per_device: int) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise TrainingError(
            f"A device ran out of memory with {rows_per_device} rows at a time. Set a lower hardware.micro_batch, "
            "hardware.remat=true or a higher hardware.fsdp, and the run resumes. None of them changes the result."
        ) from None
