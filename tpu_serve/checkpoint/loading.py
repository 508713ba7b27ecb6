"""Stacks alike layers, and brings each device its share of them."""

import itertools
from collections.abc import Callable, Sequence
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

ALIGNMENT = 64  # of a buffer that XLA:CPU can adopt


@dataclass(frozen=True)
class Stack:
    """Trees of sources that have the same form on the devices, and so can share one compiled layer."""

    layers: tuple[Any, ...]

    def abstract(self, mesh: Mesh) -> Any:
        return jax.tree.map(lambda source: source.abstract(mesh, len(self.layers)), self.layers[0])


def stack_layers(sources: Decoder, mesh: Mesh) -> Decoder:
    """The model with a `Stack` for each run of alike blocks, and for each of its other parts."""

    def runs(blocks: Sequence[Any]) -> tuple[Stack, ...]:
        alike = itertools.groupby(blocks, key=lambda block: jax.tree.flatten(Stack((block,)).abstract(mesh)))
        return tuple(Stack(tuple(run)) for _, run in alike)

    if vision := sources.vision:
        mergers = tuple(Stack((merger,)) for merger in vision.mergers)
        vision = vision.replace(embedding=Stack((vision.embedding,)), blocks=runs(vision.blocks), mergers=mergers)
    embedding, head = (part and Stack((part,)) for part in (sources.embedding, sources.head))
    return sources.replace(embedding=embedding, blocks=runs(sources.blocks), head=head, vision=vision)


def abstract_weights(stacks: Decoder, mesh: Mesh) -> Decoder:
    return jax.tree.map(lambda stack: stack.abstract(mesh), stacks)


def load_weights(stacks: Decoder, mesh: Mesh, in_place: bool, show_progress: bool) -> Decoder:
    """`in_place` is for devices whose memory is the host's. Otherwise the host holds two layers at most."""
    total = bytes_per_device(abstract_weights(stacks, mesh)) * len(mesh.local_devices)
    bar = tqdm(desc="Loading", total=total, unit="B", unit_scale=True, disable=not show_progress)
    threads = ThreadPoolExecutor()

    def read(stack: Stack) -> Any:
        return _read(stack, mesh, threads, bar.update)

    try:
        return jax.tree.map(lambda s: read(s) if in_place or len(s.layers) == 1 else _by_layer(s, mesh, read), stacks)
    finally:
        threads.shutdown(cancel_futures=True)
        bar.close()


def _by_layer(stack: Stack, mesh: Mesh, read: Callable[[Stack], Any]) -> Any:
    abstract = stack.abstract(mesh)
    put = jax.jit(put_rows, donate_argnums=0, out_shardings=shardings_of(abstract))
    stacked = allocate_zeros(abstract)
    for index, sources in enumerate(stack.layers):
        layer = read(Stack((sources,)))
        stacked = put(jax.block_until_ready(stacked), layer, index)  # reading runs one layer ahead, and no further
    return jax.block_until_ready(stacked)  # or the last layer would leave a hole beneath what is allocated next


def _read(stack: Stack, mesh: Mesh, threads: Executor, report: Callable[[int], Any]) -> Any:
    """Reads only this process's devices' shares."""
    abstract = stack.abstract(mesh)
    ours = {device: index for index, device in enumerate(mesh.devices) if device in mesh.local_devices}
    shares = [jax.tree.map(_host_buffer, abstract) for _ in ours]

    def start(layer: int) -> list[Any]:
        tasks: list[Task] = []  # of all the devices, so that what several of them need is read once

        def gather(device: int, source: Any, buffers: Any) -> None:
            tasks.extend(source.tasks(device, buffers, layer))

        for index, share in zip(ours.values(), shares, strict=True):
            jax.tree.map(partial(gather, index), stack.layers[layer], share)
        return list(map(threads.submit, jobs(tasks)))

    running = start(0)
    for layer in range(1, len(stack.layers) + 1):
        finishing, running = running, start(layer) if layer < len(stack.layers) else []
        for future in finishing:
            future.result()
        report(bytes_per_device(abstract) * len(ours) // len(stack.layers))

    def join(array: jax.ShapeDtypeStruct, *shards: np.ndarray) -> jax.Array:
        placed = [jax.device_put(shard, device, may_alias=True) for shard, device in zip(shards, ours, strict=True)]
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, placed)

    return jax.tree.map(join, abstract, *shares)


def _host_buffer(array: jax.ShapeDtypeStruct) -> np.ndarray:
    size = bytes_per_device(array)
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(array.dtype).reshape(array.sharding.shard_shape(array.shape))
