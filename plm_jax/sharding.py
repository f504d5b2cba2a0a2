"""Where arrays live. Rows are spread over every device; with `hardware.fsdp`, the state is spread too."""

from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from plm_jax.errors import UserError


def make_mesh(fsdp: int = 1) -> Mesh:
    devices = jax.device_count()
    if devices % fsdp:
        raise UserError(f"hardware.fsdp={fsdp} does not divide the number of devices, which is {devices}.")
    return jax.make_mesh((devices // fsdp, fsdp), ("data", "fsdp"), axis_types=(AxisType.Auto,) * 2)


def with_placement(shapes: Any, mesh: Mesh) -> Any:
    """Abstract parameters or optimizer state, each matrix split along its longest axis that divides evenly."""

    def place(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        axes = [axis for axis in range(leaf.ndim) if leaf.ndim > 1 and leaf.shape[axis] % mesh.shape["fsdp"] == 0]
        longest = max(axes, key=leaf.shape.__getitem__, default=None)
        spec = PartitionSpec(*("fsdp" if axis == longest else None for axis in range(leaf.ndim)))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(place, shapes)


def shardings(placed: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, placed)


def put_batch(batch: Any, mesh: Mesh) -> Any:
    """Takes this host's rows, as [micro-batches, rows, ...]."""
    sharding = NamedSharding(mesh, PartitionSpec(None, mesh.axis_names))
    return jax.tree.map(lambda rows: jax.make_array_from_process_local_data(sharding, rows), batch)
