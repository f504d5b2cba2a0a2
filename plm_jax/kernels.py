"""Choosing the attention kernel, and checking it against the reference on the device that will run it."""

import jax
import jax.numpy as jnp
import numpy as np

from plm_jax import hosts
from plm_jax.console import say
from plm_jax.errors import UserError
from plm_jax.machine import Machine
from plm_jax.models.architecture import Architecture
from plm_jax.models.attention import Kernel, attend, visibility
from plm_jax.models.transformer import Compute
from plm_jax.settings import Config

TOLERANCE = {"bfloat16": 0.03, "float32": 0.01}  # accelerators multiply float32 in fewer bits
_NEEDS = {"cudnn": "an NVIDIA GPU of the Ampere generation or later", "splash": "a TPU"}


def choose_compute(config: Config, arch: Architecture, machine: Machine, *, train: bool, trial: bool = True) -> Compute:
    """With `trial`, a fused kernel must first agree with the reference on every host."""
    settings = config.hardware
    dtype = settings.dtype(machine.dtype)
    kernel = machine.kernel if settings.attention == "auto" else settings.attention
    if kernel == "xla" or arch.bilm:
        return Compute(dtype, "xla")
    if kernel != machine.kernel:
        obstacle = f"it needs {_NEEDS[kernel]}"
    elif dtype != "bfloat16":
        obstacle = "it needs hardware.precision=bfloat16"
    elif train and arch.attention_dropout:
        obstacle = "it needs model.attention_dropout=0"
    else:
        lengths = {phase.seq_len for _, phase in config.all_phases()} if trial else ()
        obstacle = max((_fault(Compute(dtype, kernel), arch, length) for length in lengths), default="")
        obstacle = max(hosts.exchange(obstacle))
    if obstacle and settings.attention != "auto":
        raise UserError(f"hardware.attention={kernel} cannot be used: {obstacle}.")
    if obstacle:
        say(f"Fused attention is off: {obstacle}.")
    return Compute(dtype, "xla" if obstacle else kernel)


def _fault(compute: Compute, arch: Architecture, seq_len: int) -> str:
    try:
        errors = kernel_errors(compute, arch, seq_len)
    except Exception as error:  # JAX, XLA, cuDNN and Pallas each refuse a shape in their own way
        return f"it refused these shapes ({str(error).partition('.')[0]})"
    return "" if agrees(errors, compute) else "its results differ from the reference's"


def agrees(errors: dict[str, float], compute: Compute) -> bool:
    return all(error < TOLERANCE[compute.dtype] for error in errors.values())


def kernel_errors(compute: Compute, arch: Architecture, seq_len: int) -> dict[str, float]:
    """Relative errors on packed rows, with each reach that the layers have, against plain XLA in full float32."""
    shape = (4, 2, seq_len, arch.heads, arch.width // arch.heads)
    drawn = np.random.default_rng(0).standard_normal(shape, np.float32).astype(jnp.dtype(compute.dtype))
    segments = np.arange(2 * seq_len, dtype=np.int32).reshape(2, -1) * 5 // (2 * seq_len)

    def results(kernel: Kernel | None, reach: int | None, drawn: jax.Array) -> jax.Array:
        def attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
            if kernel:
                return attend(query, key, value, jnp.asarray(segments), reach, kernel, causal=arch.causal)
            mask = visibility(jnp.asarray(segments), reach, arch.causal)[:, None]
            return jax.nn.dot_product_attention(query, key, value, mask=mask, implementation="xla")

        output, backward = jax.vjp(attention, *drawn[:3])
        return jnp.stack([output, *backward(drawn[3])]).astype(jnp.float32).reshape(4, -1)

    errors, run = [], jax.jit(results, static_argnums=(0, 1))
    for reach in {arch.reach(layer) for layer in range(arch.layers)}:
        found = np.asarray(run(compute.attention, reach, drawn))
        with jax.default_matmul_precision("highest"):
            expected = np.asarray(run(None, reach, drawn.astype(np.float32)))
        errors.append(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))
    names = "output", "query gradient", "key gradient", "value gradient"
    return dict(zip(names, np.max(errors, axis=0).tolist(), strict=True))
