"""Random weights for `load_format="dummy"`, made on the devices. They keep activations moderate and routing even."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from tpu_serve.layers.decoder import Decoder
from tpu_serve.operands.weight import Weight
from tpu_serve.sharding.mesh import shardings_of

# Embeddings must outweigh what the layers add. Otherwise all tokens would grow alike, and pick the same few experts.
EMBEDDING_MAGNITUDE = 32.0


def dummy_weights(abstract: Decoder) -> Decoder:
    """Fills an abstract model. The layers of a stack are identical, so that only one layer's scratch is needed."""
    keys = (jax.random.key(seed) for seed in itertools.count())

    def make(leaf: Any) -> Any:
        if not isinstance(leaf, Weight):
            return jnp.ones(leaf.shape, leaf.dtype)
        is_table = abstract.embedding is not None and leaf is abstract.embedding.table
        layer = leaf.randomized(next(keys), 1, leaf.groups, EMBEDDING_MAGNITUDE if is_table else None)
        return jax.tree.map(lambda array, like: jnp.broadcast_to(array, like.shape), layer, leaf)

    def build() -> Decoder:
        return jax.tree.map(make, abstract, is_leaf=lambda node: isinstance(node, Weight))

    return jax.block_until_ready(jax.jit(build, out_shardings=shardings_of(abstract))())  # which frees the scratch
