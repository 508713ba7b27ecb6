"""The mesh has one axis. The step runs inside one `shard_map` over it, so these are the only collectives."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int32, Shaped

from tpu_serve.errors import ConfigError

AXIS = "model"


def find_devices() -> list[Any]:
    if not any(Path("/dev").glob("accel[0-9]*")) and not any(Path("/dev/vfio").glob("[0-9]*")):
        # With no TPU attached, an installed libtpu would still wait for a cloud metadata server.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    return jax.devices()


def make_mesh(devices: Sequence[Any], size: int) -> Mesh:
    platform = devices[0].platform
    if size > len(devices):
        cure = f"set JAX_NUM_CPU_DEVICES={size} before starting Python" if platform == "cpu" else "lower it"
        raise ConfigError(f"tensor_parallel_size is {size}, but JAX sees {len(devices)} {platform} device(s); {cure}")
    if size == len(devices):
        return Mesh(mesh_utils.create_device_mesh((size,), devices), (AXIS,))  # neighbours in the ring share a link
    return Mesh(np.array(devices[:size]), (AXIS,))


def sharded(mesh: Mesh, local_shape: Sequence[int], dtype: Any, split_axis: int | None = None) -> jax.ShapeDtypeStruct:
    """An abstract array of which each device holds `local_shape`: its part of one axis, or a copy of the whole."""
    shape = [size * mesh.size if axis == split_axis else size for axis, size in enumerate(local_shape)]
    spec = PartitionSpec() if split_axis is None else PartitionSpec(*[None] * split_axis, AXIS)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))


def shardings_of(abstract: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, abstract)


def bytes_per_device(abstract: Any) -> int:
    leaves = jax.tree.leaves(abstract)
    return sum(int(np.prod(leaf.sharding.shard_shape(leaf.shape))) * leaf.dtype.itemsize for leaf in leaves)


def allocate_zeros(abstract: Any) -> Any:
    def zeros() -> Any:
        return jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), abstract)

    return jax.jit(zeros, out_shardings=shardings_of(abstract))()


def put_rows(arrays: Any, rows: Any, start: Int32[Array, ""]) -> Any:
    """Writes a tree of rows into a tree of arrays, along their first axis."""
    return jax.tree.map(lambda array, new: lax.dynamic_update_slice_in_dim(array, new, start, 0), arrays, rows)


def first_local(width: int) -> Int32[Array, ""]:
    """Where this device's part begins, of an axis that is split into parts of `width`."""
    return lax.axis_index(AXIS) * width


def all_sum(x: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    return lax.psum(x, AXIS)


def all_gather(x: Shaped[Array, "*shape"]) -> Shaped[Array, "devices *shape"]:
    return lax.all_gather(x, AXIS)
