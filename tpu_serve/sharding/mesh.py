"""Each pipeline stage's mesh, the arrays on it, and its collectives.

A mesh has one axis, for tensor parallelism. A step runs inside one `shard_map` over it, so the compiler inserts no
collectives of its own, and those at the end of this file are the only ones.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int32, Shaped

from tpu_serve.devices.hardware import Hardware
from tpu_serve.errors import ConfigError

AXIS = "model"


def stage_meshes(hardware: Hardware, stages: int, size: int) -> list[Any]:
    """Returns a mesh of `size` devices for each stage. For absent hardware it is abstract, which suffices to lower."""
    _check_layout(hardware, stages, size)
    if not hardware.devices:
        cores, platform = (1, "tpu") if hardware.platform == "tpu" else (None, "cuda")
        device = AbstractDevice(hardware.device_kind, num_cores=cores, platform=platform)
        return [AbstractMesh((size,), (AXIS,), abstract_device=device)] * stages
    if size == hardware.count:
        return [Mesh(mesh_utils.create_device_mesh((size,), hardware.devices), (AXIS,))]  # neighbours share a link
    # JAX lists devices host by host, so a stage's all-reduces stay within a host where they can.
    groups = [hardware.devices[stage * size :][:size] for stage in range(stages)]
    # Host 0's stages come last, so that tokens are sampled on the host that schedules.
    groups.sort(key=lambda group: any(device.process_index == hardware.leader for device in group))
    return [Mesh(np.array(group), (AXIS,)) for group in groups]


def _check_layout(hardware: Hardware, stages: int, size: int) -> None:
    needed = stages * size
    asked = f"tensor_parallel_size{' times pipeline_parallel_size' if stages > 1 else ''} is {needed}"
    if hardware.spans_hosts and needed != hardware.count:
        raise ConfigError(
            f"{asked}, but {hardware.name} has {hardware.count} devices on several hosts, and must use all"
        )
    if needed > hardware.count:
        cure = f"set JAX_NUM_CPU_DEVICES={needed} before starting Python" if hardware.platform == "cpu" else "lower it"
        raise ConfigError(f"{asked}, but {hardware.name} has {hardware.count} {hardware.platform} device(s); {cure}")


def sharded(mesh: Mesh, local_shape: Sequence[int], dtype: Any, split_axis: int | None = None) -> jax.ShapeDtypeStruct:
    """Returns an abstract array of which each device holds `local_shape`. Without `split_axis` it is replicated."""
    shape = [size * mesh.size if axis == split_axis else size for axis, size in enumerate(local_shape)]
    spec = PartitionSpec() if split_axis is None else PartitionSpec(*[None] * split_axis, AXIS)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))


def trace_on_mesh(
    mesh: Mesh, function: Callable[..., Any], arguments: tuple[Any, ...], donated: int | None = None
) -> jax.stages.Traced:
    """Traces a function of one device's shards as a program over the mesh, for abstract arguments.

    The function returns a replicated result or, if an argument is donated, that argument's new value and such a result.
    """
    specs = jax.tree.map(lambda array: array.sharding.spec, arguments)
    out_specs = PartitionSpec() if donated is None else (specs[donated], PartitionSpec())
    # Kernels do not say how their results vary over the mesh, so JAX cannot check that.
    mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=out_specs, check_vma=False)
    return jax.jit(mapped, donate_argnums=donated).trace(*arguments)


def shardings_of(abstract: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, abstract)


def local_shards(abstract: Any) -> Any:
    """Returns a tree of abstract arrays with the shapes that one device holds."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype), abstract)


def bytes_per_device(abstract: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(local_shards(abstract)))


def allocate_zeros(abstract: Any) -> Any:
    def zeros() -> Any:
        return jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), abstract)

    return jax.jit(zeros, out_shardings=shardings_of(abstract))()


def place(array: Shaped[np.ndarray, "*shape"], sharding: jax.sharding.Sharding) -> Shaped[Array, "*shape"]:
    """Puts an array that every host has in full on the devices. `device_put` would first compare the hosts' copies."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def replicate(array: Shaped[np.ndarray, "*shape"], mesh: Mesh) -> Shaped[Array, "*shape"]:
    return place(array, NamedSharding(mesh, PartitionSpec()))


def put_rows(arrays: Any, rows: Any, start: Int32[Array, ""]) -> Any:
    """Writes a tree of rows into a tree of arrays, along their first axis."""
    return jax.tree.map(lambda array, new: lax.dynamic_update_slice_in_dim(array, new, start, 0), arrays, rows)


def shard_offset(width: int) -> Int32[Array, ""]:
    """Returns where this device's shard begins, on an axis that is split into shards of `width`."""
    return lax.axis_index(AXIS) * width


def all_reduce(x: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    return lax.psum(x, AXIS)


def all_gather(x: Shaped[Array, "*shape"]) -> Shaped[Array, "devices *shape"]:
    return lax.all_gather(x, AXIS)
