"""Where arrays live. Rows are spread over every device; along the `fsdp` axis, the state is spread too."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

_AXES = "data", "fsdp"
_ROWS = PartitionSpec(None, _AXES)  # of [micro-batches, rows, ...]


def make_mesh(fsdp: int = 1) -> Mesh:
    """A group that shares one state exchanges the most, so it lies within a TPU's wiring, or else within a host."""
    devices, types = jax.devices(), (AxisType.Auto,) * 2
    shape = len(devices) // fsdp, fsdp
    if devices[0].platform == "tpu" and len({getattr(device, "slice_index", 0) for device in devices}) == 1:
        return Mesh(
            mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), _AXES, axis_types=types
        )
    return Mesh(np.array(devices).reshape(shape), _AXES, axis_types=types)


def _split_axis(shape: tuple[int, ...], mesh: Mesh) -> int | None:
    """Of a matrix, the longest that divides evenly."""
    ways = mesh.shape["fsdp"]
    axes = [axis for axis, size in enumerate(shape) if ways > 1 and len(shape) > 1 and size % ways == 0]
    return max(axes, key=shape.__getitem__, default=None)


def _spec(shape: tuple[int, ...], mesh: Mesh) -> PartitionSpec:
    split = _split_axis(shape, mesh)
    return PartitionSpec(*("fsdp" if axis == split else None for axis in range(len(shape))))


def with_placement(shapes: Any, mesh: Mesh) -> Any:
    """Abstract parameters or optimizer state."""

    def placed(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, _spec(leaf.shape, mesh)))

    return jax.tree.map(placed, shapes)


def shardings(placed: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, placed)


def everywhere(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def put_weight(array: Any, mesh: Mesh) -> jax.Array:
    """In float32. Of an array that maps a file, a host reads only what its own devices hold."""
    sharding = NamedSharding(mesh, _spec(array.shape, mesh))
    if isinstance(array, jax.Array):
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, lambda own: np.array(array[own], np.float32))


def put_batch(batch: Any, mesh: Mesh) -> Any:
    """Takes this host's rows, as [micro-batches, rows, ...]."""
    return jax.tree.map(lambda rows: jax.make_array_from_process_local_data(NamedSharding(mesh, _ROWS), rows), batch)


def on_any_host(flag: bool, mesh: Mesh) -> Any:
    """It takes its turn on the devices, so only reading the answer waits."""
    if jax.process_count() == 1:
        return flag
    return jnp.any(put_batch(np.full((1, jax.local_device_count()), flag), mesh))


@dataclasses.dataclass(frozen=True)
class Peers:
    """What code on one device, with that device's rows, needs of the others. By default there are none."""

    split_axes: tuple[int | None, ...] | None = None  # of each parameter

    def sum(self, tree: Any) -> Any:
        return tree if self.split_axes is None else jax.lax.psum(tree, _AXES)

    def most(self, value: jax.Array) -> jax.Array:
        return value if self.split_axes is None else jax.lax.pmax(value, _AXES)

    def all_rows(self, tree: Any) -> Any:
        return tree if self.split_axes is None else jax.lax.all_gather(tree, _AXES, tiled=True)

    def whole(self, params: Any) -> Any:
        """The gradient of this gathering is the sum over the group, of which each device gets its own share."""
        return self._each(
            params, lambda x, axis: x if axis is None else jax.lax.all_gather(x, "fsdp", axis=axis, tiled=True)
        )

    def sum_gradient(self, grads: Any) -> Any:
        return self._each(grads, lambda x, axis: jax.lax.psum(x, _AXES if axis is None else "data"))

    def _each(self, params: Any, function: Callable[[jax.Array, int | None], jax.Array]) -> Any:
        if self.split_axes is None:
            return params
        leaves, structure = jax.tree.flatten(params)
        return jax.tree.unflatten(structure, map(function, leaves, self.split_axes))


ALONE = Peers()


def on_each_device(function: Callable[..., Any], mesh: Mesh, params: Any, batch: Any, *, gradient: bool = False) -> Any:
    """Calls `function(params, batch, peers)` with each device's share of both, so networks are written for one device.

    It must give the same on every device; with `gradient`, a pair whose first part is split like the parameters.
    """
    if mesh.size == 1:
        return function(params, batch, ALONE)
    specs = jax.tree.map(lambda leaf: _spec(leaf.shape, mesh), params)
    peers = Peers(tuple(_split_axis(leaf.shape, mesh) for leaf in jax.tree.leaves(params)))
    return jax.shard_map(
        lambda params, batch: function(params, batch, peers),
        mesh=mesh,
        in_specs=(specs, _ROWS),
        out_specs=(specs, PartitionSpec()) if gradient else PartitionSpec(),
        check_vma=False,  # fused kernels do not say how their results vary
    )(params, batch)
