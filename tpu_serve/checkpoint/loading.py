"""Stacks alike layers, and brings them to the devices one layer at a time."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from tqdm.auto import tqdm

from tpu_serve.layers.decoder import Decoder
from tpu_serve.sharding.mesh import allocate_zeros, bytes_per_device, put_rows, shardings_of
from tpu_serve.weight import Weight, reinterpret


@dataclass(frozen=True)
class Stack:
    """Trees of sources that have the same form on the devices, and so can share one compiled layer."""

    layers: tuple[Any, ...]

    def abstract(self, mesh: Mesh) -> Any:
        return jax.tree.map(lambda source: source.abstract(mesh, len(self.layers)), self.layers[0])


def stack_layers(sources: Decoder, mesh: Mesh) -> Decoder:
    """The model with a `Stack` for its embedding, for its head, and for each run of alike blocks."""
    runs = itertools.groupby(sources.blocks, key=lambda block: jax.tree.flatten(Stack((block,)).abstract(mesh)))
    return sources.replace(
        embedding=Stack((sources.embedding,)),
        blocks=tuple(Stack(tuple(run)) for _, run in runs),
        head=Stack((sources.head,)),
    )


def abstract_weights(stacks: Decoder, mesh: Mesh) -> Decoder:
    return jax.tree.map(lambda stack: stack.abstract(mesh), stacks)


def load_weights(stacks: Decoder, mesh: Mesh, show_progress: bool) -> Decoder:
    total = bytes_per_device(abstract_weights(stacks, mesh)) * mesh.size
    bar = tqdm(desc="Loading", total=total, unit="B", unit_scale=True, disable=not show_progress)
    with bar, ThreadPoolExecutor() as threads:
        return jax.tree.map(lambda stack: _load_stack(stack, mesh, threads, bar.update), stacks)


def _load_stack(stack: Stack, mesh: Mesh, threads: Executor, report: Callable[[int], Any]) -> Any:
    def read(sources: Any) -> Any:
        layer = _read_layer(sources, mesh, threads)
        report(bytes_per_device(layer) * mesh.size)
        return layer

    if len(stack.layers) == 1:
        return read(stack.layers[0])
    abstract = stack.abstract(mesh)
    put = jax.jit(put_rows, donate_argnums=0, out_shardings=shardings_of(abstract))
    stacked = allocate_zeros(abstract)
    for index, sources in enumerate(stack.layers):
        layer = read(sources)
        stacked = put(jax.block_until_ready(stacked), layer, index)  # reading runs one layer ahead, and no further
    return stacked


def _read_layer(sources: Any, mesh: Mesh, threads: Executor) -> Any:
    ours = [(index, device) for index, device in enumerate(mesh.devices) if device in mesh.local_devices]

    def start(index: int) -> Any:
        return jax.tree.map(lambda source: threads.submit(source.read, index), sources)

    def join(abstract: jax.ShapeDtypeStruct, *shards: Sequence[Any]) -> jax.Array:
        placed = [jax.device_put(shard, device) for shard, (_, device) in zip(shards, ours, strict=True)]
        return jax.make_array_from_single_device_arrays(abstract.shape, abstract.sharding, placed)

    shares = jax.tree.map(lambda future: future.result(), [start(index) for index, _ in ours])
    return jax.tree.map(join, Stack((sources,)).abstract(mesh), *shares)


def dummy_weights(abstract: Decoder) -> Decoder:
    """Random weights that keep activations near 1, made on the devices. The layers of a stack are all the same."""
    keys = (jax.random.key(seed) for seed in itertools.count())

    def make(leaf: Any) -> Any:
        if not isinstance(leaf, Weight):
            return jnp.ones(leaf.shape, leaf.dtype)
        shape, dtype = leaf.values.shape, leaf.scheme.dtype
        size = shape[3 if leaf.scheme.outputs_first else 2] ** -0.5
        spread = size if leaf.scales is None else 16.0  # which every 8-bit type can hold
        values = jax.random.uniform(next(keys), (1, *shape[1:]), minval=-spread, maxval=spread).astype(dtype)
        scales = None if leaf.scales is None else jnp.full(leaf.scales.shape, size / spread, jnp.float32)
        return leaf.replace(values=jnp.broadcast_to(reinterpret(values, leaf.values.dtype), shape), scales=scales)

    def build() -> Decoder:
        return jax.tree.map(make, abstract, is_leaf=lambda node: isinstance(node, Weight))

    return jax.jit(build, out_shardings=shardings_of(abstract))()
