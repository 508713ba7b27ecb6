"""`Operation`, the base of everything in a model that runs a kernel.

A layer holds operations as fields, and calls them. The planner and the self-check ask those same objects what they
cost, which kernel they run and how to check it, so neither needs to know what kinds of layer exist.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from tpu_serve.backends.backend import Backend
from tpu_serve.config import EngineConfig


@dataclass(frozen=True)
class Context:
    """What every operation of a step needs to run."""

    backend: Backend
    num_tokens: Int32[Array, " 1"]  # the rows after these are padding, which kernels skip and leave undefined


class Workload(NamedTuple):
    """A step whose cost is to be estimated. Its sizes are averages, so they need not be whole."""

    tokens: float
    sequences: float
    context_length: float = 0  # the cached tokens that each token attends to


class Cost(NamedTuple):
    """What one device spends on a workload."""

    bytes_read: float = 0
    flops: float = 0  # at the rate of bfloat16, so that those of a type that multiplies twice as fast count half
    scratch_bytes: float = 0  # an upper estimate of the temporaries

    @classmethod
    def of_sequence(cls, costs: Iterable["Cost"]) -> "Cost":
        """Returns the cost of running one thing after another. They reuse each other's scratch memory."""
        bytes_read, flops, scratch = zip(cls(), *costs, strict=True)
        return cls(sum(bytes_read), sum(flops), max(scratch))


@dataclass(frozen=True)
class Kernel:
    """A row of the plan's table of kernels. Its fields are public."""

    layer: str
    kernel: str
    arithmetic: str
    reason: str


class CheckSizes(NamedTuple):
    """The sizes of the deployment that a check should imitate."""

    step_tokens: int
    block_size: int
    max_model_len: int
    cache_rows: int  # layers times tokens, in the largest KV cache


Errors = dict[str, Float[Array, ""]]  # how far each kernel is from its reference, by the kernel's name


@dataclass(frozen=True)
class Check:
    """A comparison of kernels with their references on random inputs. Checks with the same name are the same."""

    name: str
    run: Callable[[PRNGKeyArray], Errors]


class Operation(struct.PyTreeNode):
    """A part of a layer that runs a kernel.

    The methods here are called on a stack of layers whose arrays are abstract, with the shapes that one device holds.
    Their defaults suit an operation that is cheap beside the matmuls, and has no Pallas kernel.
    """

    def cost(self, workload: Workload, backend: Backend, config: EngineConfig) -> Cost:
        """Returns the cost of this operation in one layer."""
        return Cost()

    def kernels(self, backend: Backend, config: EngineConfig) -> Iterator[Kernel]:
        """Yields its rows of the plan's table of kernels."""
        yield from ()

    def checks(self, backend: Backend, config: EngineConfig, sizes: CheckSizes) -> Iterator[Check]:
        """Yields checks of the Pallas kernels that it runs on this back end, at its own widths."""
        yield from ()


def operations_in(tree: Any) -> list[Operation]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Operation))
    return [leaf for leaf in leaves if isinstance(leaf, Operation)]


def relative_error(
    got: Float[Array, "*shape"], want: Float[Array, "*shape"], axis: int | None = None
) -> Float[Array, ""]:
    """Returns the largest difference, relative to the expected value plus the typical one. NaN counts as infinite."""
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    errors = jnp.abs(got - want) / (jnp.abs(want) + jnp.sqrt(jnp.mean(want**2, axis, keepdims=True)) + 1e-30)
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()
