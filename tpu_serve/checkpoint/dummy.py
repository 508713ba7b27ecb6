"""Random weights that keep activations moderate and routing even, made on the devices."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from tpu_serve.layers.decoder import Decoder
from tpu_serve.operands.weight import Weight, reinterpret
from tpu_serve.sharding.mesh import shardings_of

SPREAD = 8.0  # of quantized values; every narrow type can hold it
TABLE_SIZE = 32.0  # embeddings outweigh what layers add, or tokens would grow alike and share too few experts


def dummy_weights(abstract: Decoder) -> Decoder:
    """The layers of a stack are all the same, so that making them takes the scratch of one."""
    keys = (jax.random.key(seed) for seed in itertools.count())

    def make(leaf: Any) -> Any:
        if not isinstance(leaf, Weight):
            return jnp.ones(leaf.shape, leaf.dtype)
        is_table = abstract.embedding is not None and leaf is abstract.embedding.table
        layer = random_weight(next(keys), leaf, 1, leaf.groups, TABLE_SIZE if is_table else None)
        return jax.tree.map(lambda array, like: jnp.broadcast_to(array, like.shape), layer, leaf)

    def build() -> Decoder:
        return jax.tree.map(make, abstract, is_leaf=lambda node: isinstance(node, Weight))

    return jax.block_until_ready(jax.jit(build, out_shardings=shardings_of(abstract))())  # and its scratch is freed


def random_weight(key: PRNGKeyArray, like: Weight, layers: int, groups: int, size: float | None = None) -> Weight:
    keys, size = jax.random.split(key, 3), size or like.inputs**-0.5

    def uniform(index: int, array: Any, low: float, high: float) -> Any:
        return jax.random.uniform(keys[index], (layers, groups, *array.shape[2:]), minval=low, maxval=high)

    if like.scheme.dtype == "int4":
        values = jax.random.bits(keys[0], (layers, groups, *like.values.shape[2:]))
    else:
        spread = size if like.scales is None else SPREAD
        values = uniform(0, like.values, -spread, spread).astype(like.scheme.dtype)
    return like.replace(
        values=reinterpret(values, like.values.dtype),
        scales=None if like.scales is None else uniform(1, like.scales, 0.5, 1.5) * (size / SPREAD),
        zeros=None if like.zeros is None else uniform(2, like.zeros, -2, 2).round(),
    )
