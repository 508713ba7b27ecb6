"""A layer's routed experts as one TPU kernel: the gather, both matmuls, the activation, and the weighted sum.

Memory. All the tokens, and the float32 sums of their results, lie in VMEM. HBM traffic is therefore each token once on
the way in and once on the way out, plus the weights of the experts in use. If the tokens do not fit, they are split
into equal parts, and each part reads the weights again. SMEM holds the tokens' indexes and routing weights, sorted by
expert.

Loops. The grid is (part, step). The first half of a part's steps load its tokens, and the second half store their
sums. All the visits run between the two halves. A visit is one expert with up to `capacity` of its rows, and it:
1. gathers those rows;
2. multiplies them by each panel of `gate_up`, and applies the epilogue;
3. multiplies the result by each panel of `down`;
4. adds each row, times its routing weight, to its token's sum.
Both weights' panels are double-buffered, from one visit to the next as well. The matmuls take the rows in tiles, using
the smallest of a few tile sizes that holds them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int32

from tpu_serve.devices.chips import LANES, MIB, SMEM_BYTES, Chip
from tpu_serve.operands.epilogue import IDENTITY, Epilogue
from tpu_serve.operands.ragged import round_up, tile_visits
from tpu_serve.operands.weight import Weight
from tpu_serve.pallas_kernels.tpu.control import repeat, switch_on_size
from tpu_serve.pallas_kernels.tpu.panels import (
    PanelStream,
    column_bytes,
    multiply_in_strips,
    panel_columns,
    weight_arrays,
)
from tpu_serve.pallas_kernels.tpu.rows import Rows, pack_rows, rows_scratch, to_words

ROW_ALIGNMENT, MAX_TILE_ROWS = 16, 288
TILE_FACTORS = (1, 1.25, 2)  # the tile sizes, as multiples of the rows that an expert is expected to get
PANEL_MIBS = (8, 4, 2, 1)  # the budgets for a panel; the first that fits VMEM is used
STEP_TOKENS, UNROLLED_ROWS = 128, 8
SMEM_TILE = 1024  # a one-dimensional operand is split into blocks at multiples of this


@dataclass(frozen=True)
class _Tiling:
    parts: int
    tokens: int  # per part
    step_tokens: int  # the tokens that one grid step loads or stores
    tile_rows: tuple[int, ...]  # the tile sizes, ascending
    capacity: int  # the maximum number of rows in a visit
    gate_up_columns: int
    down_columns: int


class _Routes(NamedTuple):
    """One part's visits, and its pairs of a token and a chosen expert, sorted by expert."""

    header: Any  # the layer, and the number of visits
    expert: Any  # each visit's expert
    first: Any  # each visit's first pair
    count: Any  # each visit's number of pairs
    token: Any  # each pair's token
    routing_weight: Any  # each pair's routing weight


class _Scratch(NamedTuple):
    tokens: Any  # the part's tokens, as 32-bit words
    gathered: Any  # a visit's rows
    intermediate: Any  # their epilogue, which is the input of `down`
    results: Any  # their products with `down`
    sums: Any  # each token's weighted sum so far
    gate_up: Any  # the buffers and semaphores of each `PanelStream`
    down: Any


def routed_experts(
    x: Float[Array, "tokens hidden"],
    gate_up: Weight,
    down: Weight,
    chosen: Int32[Array, "tokens top_k"],
    routing_weights: Float32[Array, "tokens top_k"],
    *,
    epilogue: Epilogue,
    rows_per_group: int,
    chip: Chip,
    interpret: bool,
) -> Float[Array, "tokens hidden"]:
    """Returns the sum, over each token's chosen experts, of `routing_weight * (epilogue(x @ gate_up) @ down)`.

    `gate_up` holds the epilogue's projections, however many there are. A token's choices must be distinct, except for
    the value `gate_up.groups`, which chooses no expert. `rows_per_group` is the number of rows that an expert is
    expected to get, and only tunes the tiles.
    """
    (tokens, hidden), columns = x.shape, round_up(gate_up.inputs, 2 * LANES)
    tiling = _tiling(x, gate_up, down, epilogue, chosen.shape[1], rows_per_group, chip)
    steps, packing = tiling.tokens // tiling.step_tokens, 4 // x.dtype.itemsize
    padding = (0, tiling.parts * tiling.tokens - tokens)
    x = jnp.pad(x, (padding, (0, columns - hidden)))
    chosen = jnp.pad(chosen, (padding, (0, 0)), constant_values=gate_up.groups)
    routing_weights = jnp.pad(routing_weights, (padding, (0, 0)))
    by_part = (each.reshape(tiling.parts, tiling.tokens, -1) for each in (chosen, routing_weights))
    routes = jax.vmap(partial(_sort_routes, gate_up, tiling.capacity))(*by_part)

    def step_spec(width: int, first: int) -> pl.BlockSpec:
        """Moves through a part's tokens from grid step `first` on, and stands still during the other half."""
        shape = (tiling.step_tokens, width)
        return pl.BlockSpec(shape, lambda part, step: (part * steps + jnp.clip(step - first, 0, steps - 1), 0))

    stacks = weight_arrays(gate_up, interpret), weight_arrays(down, interpret)
    scratch = _Scratch(
        tokens=rows_scratch(tiling.tokens, columns // packing, jnp.uint32),
        gathered=rows_scratch(tiling.capacity // packing, columns, jnp.uint32),
        intermediate=pltpu.VMEM((tiling.capacity, down.inputs), x.dtype),
        results=rows_scratch(tiling.capacity, down.outputs, jnp.float32),
        sums=rows_scratch(tiling.tokens, down.outputs, jnp.float32),
        gate_up=PanelStream.scratch(gate_up, epilogue.projections, tiling.gate_up_columns),
        down=PanelStream.scratch(down, 1, tiling.down_columns),
    )
    quantize_activations = gate_up.scheme.quantize_activations, down.scheme.quantize_activations
    out = pl.pallas_call(
        partial(_kernel, tiling, epilogue, gate_up.inputs, quantize_activations, chip.mxu_width),
        name="routed_experts",
        out_shape=jax.ShapeDtypeStruct((len(x), down.outputs), x.dtype),
        grid=(tiling.parts, 2 * steps),
        in_specs=[
            jax.tree.map(lambda each: pl.BlockSpec(each.shape[1:], lambda i, _: (i,), memory_space=pltpu.SMEM), routes),
            step_spec(columns, 0),
            jax.tree.map(lambda _: pl.BlockSpec(memory_space=pl.ANY), stacks),
        ],
        out_specs=step_spec(down.outputs, steps),
        scratch_shapes=[scratch],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"),
            vmem_limit_bytes=chip.vmem_bytes,
            disable_bounds_checks=True,
        ),
        interpret=interpret,
    )(jax.tree.map(jnp.ravel, routes), x, stacks)
    return out[:tokens, :hidden]


def _tiling(
    x: Array, gate_up: Weight, down: Weight, epilogue: Epilogue, top_k: int, rows_per_group: int, chip: Chip
) -> _Tiling:
    """Returns the tiling with the fewest parts that fits VMEM and SMEM, and among those the widest panels."""
    size = x.dtype.itemsize
    token_bytes = size * round_up(gate_up.inputs, 2 * LANES) + 4 * down.outputs
    for parts in range(1, len(x) + 1):
        step_tokens = min(round_up(pl.cdiv(len(x), parts), ROW_ALIGNMENT), STEP_TOKENS)
        tokens = round_up(pl.cdiv(len(x), parts), step_tokens)
        expected = (round_up(int(rows_per_group * factor / parts) or 1, ROW_ALIGNMENT) for factor in TILE_FACTORS)
        sizes = tuple(sorted({min(rows, tokens, MAX_TILE_ROWS) for rows in expected}))
        for mibs in PANEL_MIBS:
            capacity = sizes[-1] * min(pl.cdiv(tokens, sizes[-1]), pl.cdiv(mibs * 128, sizes[-1]))
            columns = (
                panel_columns(gate_up, epilogue.projections, mibs * MIB, chip),
                panel_columns(down, 1, mibs * MIB, chip),
            )
            panels = 2 * (columns[0] * column_bytes(gate_up, epilogue.projections) + columns[1] * column_bytes(down, 1))
            rows = (tokens + capacity) * token_bytes + size * (capacity * down.inputs + 4 * step_tokens * down.outputs)
            spills = MIB // 2 + sizes[-1] * 2 * size * max(gate_up.inputs, down.inputs)
            if panels + rows + spills <= chip.vmem_bytes and 16 * tokens * top_k <= SMEM_BYTES * 3 // 4:
                return _Tiling(parts, tokens, step_tokens, sizes, capacity, *columns)
    raise ValueError(f"a panel of experts of {gate_up.inputs} x {gate_up.outputs} does not fit {chip.name}'s VMEM")


def _sort_routes(
    gate_up: Weight,
    capacity: int,
    chosen: Int32[Array, "tokens top_k"],
    routing_weights: Float32[Array, "tokens top_k"],
) -> _Routes:
    """Sorts one part's choices by expert, and splits each expert's rows into visits of at most `capacity`."""
    token = lax.broadcasted_iota(jnp.int32, chosen.shape, 0)
    _, token, routing_weight = lax.sort((chosen.ravel(), token.ravel(), routing_weights.ravel()), is_stable=False)
    sizes = (chosen.reshape(-1, 1) == jnp.arange(gate_up.groups)).sum(0)
    starts = jnp.cumsum(sizes) - sizes
    expert, index, used = tile_visits(jnp.zeros_like(sizes), sizes, capacity, chosen.size // capacity + len(sizes))
    first, count = starts[expert] + index * capacity, jnp.minimum(sizes[expert] - index * capacity, capacity)
    routes = jnp.stack([jnp.asarray(gate_up.layer), used]), expert, first, count, jnp.append(token, 0), routing_weight
    return _Routes(*(jnp.pad(each, (0, -len(each) % SMEM_TILE)) for each in routes))


def _kernel(
    tiling: _Tiling,
    epilogue: Epilogue,
    inputs: int,
    quantize_activations: tuple[bool, bool],
    strip: int,
    routes: _Routes,
    x: Any,
    stacks: tuple[list[Any], list[Any]],
    out: Any,
    scratch: _Scratch,
) -> None:
    gate_up, down = PanelStream(stacks[0], *scratch.gate_up), PanelStream(stacks[1], *scratch.down)
    tokens, sums = Rows(scratch.tokens, tiling.tokens), Rows(scratch.sums, tiling.tokens)
    packing = 4 // x.dtype.itemsize
    gathered, results = Rows(scratch.gathered, tiling.capacity // packing), Rows(scratch.results, tiling.capacity)
    layer, visits, size = routes.header[0], routes.header[1], tiling.step_tokens
    step, steps = pl.program_id(1), tiling.tokens // size

    def each_panel(stream: PanelStream, visit: Array, multiply: Callable[..., None]) -> None:
        """Calls `multiply` on each panel and tile of a visit, while the next panel is on its way."""

        @partial(repeat, stream.panels)
        def _(panel: Any) -> None:
            buffer, is_last = (visit * stream.panels + panel) & 1, jnp.int32(panel == stream.panels - 1)

            @pl.when(visit + is_last < visits)
            def _() -> None:
                stream.start(layer, routes.expert[visit + is_last], (panel + 1) * (1 - is_last), 1 - buffer)

            _each_tile(tiling, routes.count[visit], partial(multiply, stream.wait(buffer), panel))

    def multiply_by_gate_up(projections: list[list[Any]], panel: Any, first: Any, count: int) -> None:
        rows = pltpu.bitcast(gathered.read(first >> packing - 1, count // packing), x.dtype)[:, :inputs]
        intermediate = scratch.intermediate.at[pl.ds(first, count), gate_up.columns(panel)]
        for columns, y in multiply_in_strips(rows, projections, epilogue, quantize_activations[0], strip):
            intermediate[:, columns] = y.astype(intermediate.dtype)

    def multiply_by_down(projections: list[list[Any]], panel: Any, first: Any, count: int) -> None:
        rows = scratch.intermediate[pl.ds(first, count)]
        for columns, y in multiply_in_strips(rows, projections, IDENTITY, quantize_activations[1], strip):
            results.write(first, y, panel * (tiling.down_columns // LANES) + columns.start // LANES)

    def gather(offset: Array, first: Array, count: int) -> None:
        """Copies the tokens of `count` pairs, from pair `offset` on, to the visit's rows from `first` on."""
        token_ids = routes.token.at[pl.ds(offset, count)]
        run = gathered.from_row(first >> packing - 1, count // packing)
        rows = [tokens.ref[tokens.row(token_ids[i])] for i in range(count)]
        for i in range(0, count, packing):
            run[gathered.row(i // packing)] = pack_rows(rows[i : i + packing])

    def combine(offset: Array, first: Array, count: int) -> None:
        """Adds `count` results to their tokens' sums. The tokens are distinct, so all loads can precede the stores."""
        token_ids, routing_weights = (each.at[pl.ds(offset, count)] for each in (routes.token, routes.routing_weight))
        rows, run = [sums.row(token_ids[i]) for i in range(count)], results.from_row(first, count)
        totals = [sums.ref[row] + routing_weights[i] * run[results.row(i)] for i, row in enumerate(rows)]
        for row, total in zip(rows, totals, strict=True):
            sums.ref[row] = total

    @pl.when((step == 0) & (visits > 0))
    def _begin() -> None:
        for stream in (gate_up, down):
            stream.start(layer, routes.expert[0], 0, 0)
        # If `down`'s inputs are padded to a whole quantization block, no panel of `gate_up` writes the padding.
        if scratch.intermediate.shape[1] > gate_up.panels * tiling.gate_up_columns:
            scratch.intermediate[...] = jnp.zeros_like(scratch.intermediate)

    @pl.when(step < steps)
    def _load_tokens() -> None:
        tokens.write(step * size, to_words(x[...]))
        sums.write(step * size, jnp.zeros(out.shape, jnp.float32))

    @pl.loop(0, jnp.where(step == steps, visits, 0))
    def _each_visit(visit: Array) -> None:
        _in_runs(routes.first[visit], routes.count[visit], packing, gather)
        each_panel(gate_up, visit, multiply_by_gate_up)
        each_panel(down, visit, multiply_by_down)
        _in_runs(routes.first[visit], routes.count[visit], 1, combine)

    @pl.when(step >= steps)
    def _store_sums() -> None:
        out[...] = sums.read((step - steps) * size, size).astype(out.dtype)


def _in_runs(offset: Array, rows: Array, tail_step: int, action: Callable[[Array, Array, int], None]) -> None:
    """Calls `action` on runs of a visit's rows: unrolled runs first, and then runs of `tail_step`.

    The last run may go past the last row.
    """
    unrolled_end = rows & -UNROLLED_ROWS
    pl.loop(0, unrolled_end, step=UNROLLED_ROWS)(lambda first: action(offset + first, first, UNROLLED_ROWS))
    pl.loop(unrolled_end, rows, step=tail_step)(lambda first: action(offset + first, first, tail_step))


def _each_tile(tiling: _Tiling, rows: Array, action: Callable[[Any, int], None]) -> None:
    """Calls `action` with the first row and the static size of each tile that is needed to cover `rows`."""
    largest = tiling.tile_rows[-1]

    @partial(repeat, 1 if tiling.capacity == largest else lax.div(rows + largest - 1, largest))
    def _(index: Any) -> None:
        first = index if isinstance(index, int) else pl.multiple_of(index * largest, ROW_ALIGNMENT)
        switch_on_size(rows - first, tiling.tile_rows, partial(action, first))
