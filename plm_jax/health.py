"""What this job has, and whether its devices compute what they should."""

import dataclasses
import importlib.metadata
import platform
import socket

import jax
import jax.numpy as jnp
import numpy as np

from plm_jax import hosts
from plm_jax.files import cache_folder
from plm_jax.kernels import agrees, kernel_errors
from plm_jax.machine import this_machine
from plm_jax.models.architecture import Architecture
from plm_jax.models.transformer import Compute
from plm_jax.settings import ModelSettings
from plm_jax.sharding import make_mesh, put_batch

_PACKAGES = "plm-jax", "jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint"
_LENGTH = 512


@dataclasses.dataclass(frozen=True)
class Findings:
    lines: list[str]
    is_healthy: bool

    def __str__(self) -> str:
        return "\n".join(self.lines)


def examine() -> Findings:
    machine, devices = this_machine(), jax.local_devices()
    compute = Compute(machine.dtype, machine.kernel)
    names = ", ".join(f"{device.platform}:{device.id}" for device in devices)
    own = f"{socket.gethostname()}: {len(devices)} x {machine.kind} ({names}), {machine.memory / 1e9:,.1f} GB each"
    descriptions, versions = hosts.exchange(own), hosts.exchange(_versions())
    checks = hosts.exchange(_check_kernel(compute))
    total = int(jnp.sum(put_batch(np.ones((1, len(devices)), np.int32), make_mesh())))
    differing = [number for number, theirs in enumerate(versions) if theirs != versions[0]]
    failed = [number for number, (passed, _) in enumerate(checks) if not passed]
    peak = (
        f"{machine.peak_flops(compute.dtype) / 1e12:,.2f} TFLOP/s, {'stated' if machine.stated_flops else 'measured'}"
    )
    lines = [
        f"Versions      {versions[0]}",
        *(f"  FAILED      host {number} has others: {versions[number]}" for number in differing),
        f"Hosts         {hosts.count()}",
        *(f"  host {number:<7}{description}" for number, description in enumerate(descriptions)),
        f"Devices       {machine.devices} x {machine.kind}, {peak}",
        f"  {'ok' if total == machine.devices else 'FAILED':<12}a sum over the devices counts {total}",
        f"Precision     {compute.dtype}",
        f"Attention     {compute.attention}" + ", and xla with attention dropout" * (compute.attention != "xla"),
        *(
            [f"  FAILED      host {number}: {checks[number][1]}" for number in failed]
            or [f"  ok          {checks[0][1]}"]
        ),
        f"Cache         {cache_folder()}",
    ]
    return Findings(lines, not differing and not failed and total == machine.devices)


def _versions() -> str:
    installed = {(each.name or "").lower().replace("_", "-"): each for each in importlib.metadata.distributions()}
    names = [name for name in _PACKAGES if name in installed]
    names += sorted(name for name in installed if name.startswith(("jax-cuda", "nvidia-cudnn")))
    return ", ".join([f"python {platform.python_version()}", *(f"{name} {installed[name].version}" for name in names)])


def _check_kernel(compute: Compute) -> tuple[bool, str]:
    """At base size, with and without a window."""
    arch = Architecture.of(ModelSettings(style="modern", window=128), 1, _LENGTH)
    try:
        errors = kernel_errors(compute, arch, _LENGTH)
    except Exception as error:  # a refusal is a finding
        return False, f"{type(error).__name__}: {str(error)[:300]}"
    listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    return agrees(errors, compute), f"relative errors against the float32 reference: {listed}"
