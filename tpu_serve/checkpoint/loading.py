"""Stacks the layers of each kind, reads each device's shard of them, and puts it on that device."""

from collections.abc import Callable, Hashable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm.auto import tqdm

from tpu_serve.checkpoint.files.reading import Task, jobs
from tpu_serve.layers.decoder import Decoder
from tpu_serve.sharding.mesh import allocate_zeros, bytes_per_device, put_rows, shardings_of

ALIGNMENT = 64  # XLA:CPU adopts a host buffer without copying only if it is aligned to this


@dataclass(frozen=True)
class StackSource:
    """The sources of several layers of one kind, which are loaded into arrays with a leading layer axis."""

    layers: tuple[Any, ...]

    def abstract(self, mesh: Mesh) -> Any:
        return jax.tree.map(lambda source: source.abstract(mesh, len(self.layers)), self.layers[0])


def stack_layers(sources: Decoder, mesh: Mesh) -> Decoder:
    """Returns the model with a `StackSource` for each kind of layer. Every other part becomes a stack of one."""

    def single(part: Any) -> Any:
        return part and StackSource((part,))

    def kind_of(layer: Any) -> Hashable:
        arrays, structure = jax.tree.flatten(single(layer).abstract(mesh))
        return *arrays, structure

    if vision := sources.vision:
        blocks, mergers = vision.stack.grouped(kind_of, StackSource), tuple(map(single, vision.mergers))
        vision = vision.replace(embedding=single(vision.embedding), stack=blocks, mergers=mergers)
    layers = sources.stack.grouped(kind_of, StackSource)
    return sources.replace(embedding=single(sources.embedding), stack=layers, head=single(sources.head), vision=vision)


def abstract_weights(stacks: Decoder, mesh: Mesh) -> Decoder:
    return jax.tree.map(lambda stack: stack.abstract(mesh), stacks)


def load_weights(stacks: Decoder, mesh: Mesh, in_place: bool, show_progress: bool) -> Decoder:
    """Loads the result of `stack_layers`.

    With `in_place`, each stack is read whole into buffers that the devices then adopt, which suits a CPU. Otherwise
    the stacks are filled layer by layer, so that the host holds at most two layers.
    """
    total = bytes_per_device(abstract_weights(stacks, mesh)) * len(mesh.local_devices)
    bar = tqdm(desc="Loading", total=total, unit="B", unit_scale=True, disable=not show_progress)
    threads = ThreadPoolExecutor()

    def read(stack: StackSource) -> Any:
        return _read(stack, mesh, threads, bar.update)

    try:
        return jax.tree.map(lambda s: read(s) if in_place or len(s.layers) == 1 else _by_layer(s, mesh, read), stacks)
    finally:
        threads.shutdown(cancel_futures=True)
        bar.close()


def _by_layer(stack: StackSource, mesh: Mesh, read: Callable[[StackSource], Any]) -> Any:
    abstract = stack.abstract(mesh)
    put = jax.jit(put_rows, donate_argnums=0, out_shardings=shardings_of(abstract))
    stacked = allocate_zeros(abstract)
    for index, sources in enumerate(stack.layers):
        layer = read(StackSource((sources,)))
        stacked = put(jax.block_until_ready(stacked), layer, index)  # reading runs one layer ahead, and no further
    # Wait until the last layer's buffer is freed, or it would leave a hole beneath whatever is allocated next.
    return jax.block_until_ready(stacked)


def _read(stack: StackSource, mesh: Mesh, threads: Executor, report: Callable[[int], Any]) -> Any:
    """Reads the shards of this process's devices into host buffers, and returns them as sharded arrays."""
    abstract = stack.abstract(mesh)
    local = {device: index for index, device in enumerate(mesh.devices) if device in mesh.local_devices}
    shards = [jax.tree.map(_host_buffer, abstract) for _ in local]

    def start(layer: int) -> list[Any]:
        tasks: list[Task] = []  # for all the devices together, so that bytes which several need are read once

        def gather(device: int, source: Any, buffers: Any) -> None:
            tasks.extend(source.tasks(device, buffers, layer))

        for index, shard in zip(local.values(), shards, strict=True):
            jax.tree.map(partial(gather, index), stack.layers[layer], shard)
        return list(map(threads.submit, jobs(tasks)))

    running = start(0)
    for layer in range(1, len(stack.layers) + 1):
        finishing, running = running, start(layer) if layer < len(stack.layers) else []
        for future in finishing:
            future.result()
        report(bytes_per_device(abstract) * len(local) // len(stack.layers))

    def join(array: jax.ShapeDtypeStruct, *buffers: np.ndarray) -> jax.Array:
        placed = [jax.device_put(buffer, device, may_alias=True) for buffer, device in zip(buffers, local, strict=True)]
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, placed)

    return jax.tree.map(join, abstract, *shards)


def _host_buffer(array: jax.ShapeDtypeStruct) -> np.ndarray:
    size = bytes_per_device(array)
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(array.dtype).reshape(array.sharding.shard_shape(array.shape))
