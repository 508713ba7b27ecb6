"""Runs a model's layers as loops, so that compile time does not grow with depth.

Layers that have the same structure, shapes and formats are of one kind, and their weights are stacked. The order of the
kinds is then folded into nested loops. With kinds A and B, the order A A A B A A A B becomes
`2 x (3 x A, 1 x B)`, which compiles two layer bodies however often it repeats.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Int32

from tpu_serve.operands.weight import select_layer

MAX_PERIOD = 16  # the longest repeating pattern that is looked for, in runs of one kind

L = TypeVar("L")
Carry = TypeVar("Carry")
Index = Int32[Array, ""] | int


class Loop(NamedTuple):
    """Repeats one kind of layer, or a pattern of such loops."""

    body: "int | tuple[Loop, ...]"
    repeats: int

    @property
    def kinds_in_body(self) -> Counter[int]:
        """How many layers of each kind one iteration runs."""
        if isinstance(self.body, int):
            return Counter([self.body])
        return Counter(kind for loop in self.body for kind in list(loop.kinds_in_body.elements()) * loop.repeats)


def fold_into_loops(order: Sequence[int]) -> tuple[Loop, ...]:
    """Makes a loop of each run of one kind, and then, from the front, a loop of each pattern of runs that repeats."""
    runs, loops = tuple(Loop(kind, len(list(run))) for kind, run in groupby(order)), []

    def repeats_of(period: int) -> int:
        count = 1
        while runs[count * period : (count + 1) * period] == runs[:period]:
            count += 1
        return count

    while runs:
        period = max(range(1, min(MAX_PERIOD, len(runs)) + 1), key=lambda period: period * (repeats_of(period) - 1))
        repeats = repeats_of(period)
        loops.append(runs[0] if repeats == 1 else Loop(runs[:period], repeats))
        runs = runs[period * repeats :]
    return tuple(loops)


class Position(NamedTuple):
    """Where a layer stands in its `LayerStack`."""

    kind: int
    earlier: tuple[Index, ...]  # how many layers of each kind come before it

    @property
    def layer(self) -> Index:
        """Its index among all the layers."""
        return sum(self.earlier)


class LayerStack(struct.PyTreeNode, Generic[L]):
    """A sequence of layers, stored by kind. As a family declares it, every layer is still a kind of its own."""

    kinds: tuple[L, ...]  # once loaded, each has a leading axis over the layers of that kind
    order: tuple[int, ...] = struct.field(pytree_node=False)  # the kind of each layer

    @classmethod
    def of(cls, layers: Sequence[L]) -> "LayerStack[L]":
        return cls(tuple(layers), tuple(range(len(layers))))

    @property
    def layers(self) -> list[L]:
        """One entry for each layer, in order. Layers of one kind are the same object."""
        return [self.kinds[kind] for kind in self.order]

    def grouped(self, key: Callable[[L], Hashable], stack: Callable[[tuple[L, ...]], Any]) -> "LayerStack[Any]":
        """Makes one kind of all the layers with the same key. `stack` joins the layers of a kind."""
        kind_of: dict[Hashable, int] = {}
        order = tuple(kind_of.setdefault(key(layer), len(kind_of)) for layer in self.layers)
        members: list[list[L]] = [[] for _ in kind_of]
        for kind, layer in zip(order, self.layers, strict=True):
            members[kind].append(layer)
        return LayerStack(tuple(stack(tuple(layers)) for layers in members), order)

    def scan(
        self, run_layer: Callable[[L, Position, Carry], tuple[Carry, Array | None]], carry: Carry
    ) -> tuple[Carry, Array | None]:
        """Calls `run_layer` on each layer in order. Returns the last carry, and the layers' outputs stacked.

        A layer whose output is None is left out of that stack.
        """

        def run_loops(loops: Sequence[Loop], earlier: tuple[Index, ...], carry: Carry) -> tuple[Carry, Array | None]:
            outputs = []
            for loop in loops:
                (carry, _), output = lax.scan(partial(iterate, loop, earlier), (carry, 0), length=loop.repeats)
                outputs += [] if output is None else [lax.collapse(output, 0, 2)]
                earlier = _advanced(earlier, loop, loop.repeats)
            return carry, jnp.concatenate(outputs) if outputs else None

        def iterate(loop: Loop, before_loop: tuple[Index, ...], state: tuple[Carry, Index], _: None) -> Any:
            carry, iteration = state
            earlier = _advanced(before_loop, loop, iteration)
            if isinstance(kind := loop.body, int):
                carry, output = run_layer(select_layer(self.kinds[kind], earlier[kind]), Position(kind, earlier), carry)
                output = None if output is None else output[None]
            else:
                carry, output = run_loops(kind, earlier, carry)
            return (carry, iteration + 1), output

        return run_loops(fold_into_loops(self.order), (0,) * len(self.kinds), carry)


def _advanced(earlier: tuple[Index, ...], loop: Loop, iterations: Index) -> tuple[Index, ...]:
    """Adds the layers that some iterations of a loop run to a count of layers by kind."""
    in_body = loop.kinds_in_body
    return tuple(count + in_body[kind] * iterations if kind in in_body else count for kind, count in enumerate(earlier))
