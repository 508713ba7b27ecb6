"""A layer's routed experts in one kernel for TPUs: gather, gate, up, activation, down, and the weighted sum.

Memory. The tokens, and the float32 sums of their results, lie whole in VMEM. So HBM sees each token once on the way in
and once on the way out, and the weights of the experts in use. Tokens that do not fit are split into equal parts, each
of which reads the weights anew. SMEM has the tokens' indexes and shares, sorted by expert.

Loops. The grid is (part, step): the first half of the steps take the tokens in, and the second half hand the sums out.
Between them come the visits, each an expert and up to `capacity` of its rows. A visit gathers its rows, multiplies them
by each panel of the gate and up projections, then of the down projection, and adds the results to their tokens' sums.
Either kind of panel is double-buffered, across visits as well. Rows go in tiles, of the smallest size that holds them.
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
from tpu_serve.pallas_kernels.tpu.control import repeat, with_least
from tpu_serve.pallas_kernels.tpu.panels import PanelStream, arrays_of, column_bytes, panel_columns, strips
from tpu_serve.pallas_kernels.tpu.rows import Rows, as_packed, rows_scratch, to_words

ROW_ALIGNMENT, MAX_TILE_ROWS = 16, 288
TILE_SHARES = (1, 1.25, 2)  # of the rows that an expert is expected to get
PANEL_MIBS = (8, 4, 2, 1)  # the first that fits
STEP_TOKENS, UNROLLED_ROWS = 128, 8
SMEM_TILE = 1024


@dataclass(frozen=True)
class _Tiling:
    parts: int
    tokens: int  # in a part
    step_tokens: int
    tile_rows: tuple[int, ...]
    capacity: int
    gate_up_columns: int
    down_columns: int


class _Lists(NamedTuple):
    """Of one part."""

    header: Any  # the layer, and the number of visits
    expert: Any  # of each visit
    first: Any  # its place in the last two lists
    count: Any
    token: Any
    share: Any


class _Scratch(NamedTuple):
    tokens: Any
    gathered: Any
    inner: Any
    results: Any
    sums: Any
    gate_up: Any
    down: Any


def routed_experts(
    x: Float[Array, "tokens hidden"],
    gate_up: Weight,
    down: Weight,
    chosen: Int32[Array, "tokens top_k"],
    shares: Float32[Array, "tokens top_k"],
    *,
    epilogue: Epilogue,
    rows_per_group: int,
    chip: Chip,
    interpret: bool,
) -> Float[Array, "tokens hidden"]:
    (tokens, hidden), columns = x.shape, round_up(gate_up.inputs, 2 * LANES)
    tiling = _tiling(x, gate_up, down, epilogue, chosen.shape[1], rows_per_group, chip)
    steps, packing = tiling.tokens // tiling.step_tokens, 4 // x.dtype.itemsize
    padding = (0, tiling.parts * tiling.tokens - tokens)
    x = jnp.pad(x, (padding, (0, columns - hidden)))
    routes = jnp.pad(chosen, (padding, (0, 0)), constant_values=gate_up.groups), jnp.pad(shares, (padding, (0, 0)))
    by_part = (each.reshape(tiling.parts, tiling.tokens, -1) for each in routes)
    lists = jax.vmap(partial(_lists, gate_up, tiling.capacity))(*by_part)

    def step_of(width: int, first: int) -> pl.BlockSpec:
        shape = (tiling.step_tokens, width)
        return pl.BlockSpec(shape, lambda part, step: (part * steps + jnp.clip(step - first, 0, steps - 1), 0))

    stacks = arrays_of(gate_up, interpret), arrays_of(down, interpret)
    scratch = _Scratch(
        tokens=rows_scratch(tiling.tokens, columns // packing, jnp.uint32),
        gathered=rows_scratch(tiling.capacity // packing, columns, jnp.uint32),
        inner=pltpu.VMEM((tiling.capacity, down.inputs), x.dtype),
        results=rows_scratch(tiling.capacity, down.outputs, jnp.float32),
        sums=rows_scratch(tiling.tokens, down.outputs, jnp.float32),
        gate_up=PanelStream.scratch(gate_up, epilogue.projections, tiling.gate_up_columns),
        down=PanelStream.scratch(down, 1, tiling.down_columns),
    )
    narrow = gate_up.scheme.quantize_activations, down.scheme.quantize_activations
    out = pl.pallas_call(
        partial(_kernel, tiling, epilogue, gate_up.inputs, narrow, chip.mxu_width),
        name="routed_experts",
        out_shape=jax.ShapeDtypeStruct((len(x), down.outputs), x.dtype),
        grid=(tiling.parts, 2 * steps),
        in_specs=[
            jax.tree.map(lambda own: pl.BlockSpec(own.shape[1:], lambda i, _: (i,), memory_space=pltpu.SMEM), lists),
            step_of(columns, 0),
            jax.tree.map(lambda _: pl.BlockSpec(memory_space=pl.ANY), stacks),
        ],
        out_specs=step_of(down.outputs, steps),
        scratch_shapes=[scratch],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"),
            vmem_limit_bytes=chip.vmem_bytes,
            disable_bounds_checks=True,
        ),
        interpret=interpret,
    )(jax.tree.map(jnp.ravel, lists), x, stacks)
    return out[:tokens, :hidden]


def _tiling(
    x: Array, gate_up: Weight, down: Weight, epilogue: Epilogue, top_k: int, rows_per_group: int, chip: Chip
) -> _Tiling:
    """The fewest parts, and then the widest panels."""
    size = x.dtype.itemsize
    token_bytes = size * round_up(gate_up.inputs, 2 * LANES) + 4 * down.outputs
    for parts in range(1, len(x) + 1):
        step_tokens = min(round_up(pl.cdiv(len(x), parts), ROW_ALIGNMENT), STEP_TOKENS)
        tokens = round_up(pl.cdiv(len(x), parts), step_tokens)
        wanted = (round_up(int(rows_per_group * share / parts) or 1, ROW_ALIGNMENT) for share in TILE_SHARES)
        sizes = tuple(sorted({min(rows, tokens, MAX_TILE_ROWS) for rows in wanted}))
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


def _lists(
    gate_up: Weight, capacity: int, chosen: Int32[Array, "tokens top_k"], shares: Float32[Array, "tokens top_k"]
) -> _Lists:
    token = lax.broadcasted_iota(jnp.int32, chosen.shape, 0)
    _, token, share = lax.sort((chosen.ravel(), token.ravel(), shares.ravel()), is_stable=False)
    sizes = (chosen.reshape(-1, 1) == jnp.arange(gate_up.groups)).sum(0)
    starts = jnp.cumsum(sizes) - sizes
    expert, index, used = tile_visits(jnp.zeros_like(sizes), sizes, capacity, chosen.size // capacity + len(sizes))
    first, count = starts[expert] + index * capacity, jnp.minimum(sizes[expert] - index * capacity, capacity)
    lists = jnp.stack([jnp.asarray(gate_up.layer), used]), expert, first, count, jnp.append(token, 0), share
    return _Lists(*(jnp.pad(each, (0, -len(each) % SMEM_TILE)) for each in lists))


def _kernel(
    tiling: _Tiling,
    epilogue: Epilogue,
    inputs: int,
    narrow: tuple[bool, bool],
    strip: int,
    lists: _Lists,
    x: Any,
    stacks: tuple[list[Any], list[Any]],
    out: Any,
    scratch: _Scratch,
) -> None:
    gate_up, down = PanelStream(stacks[0], *scratch.gate_up), PanelStream(stacks[1], *scratch.down)
    tokens, sums = Rows(scratch.tokens, tiling.tokens), Rows(scratch.sums, tiling.tokens)
    packing = 4 // x.dtype.itemsize
    gathered, results = Rows(scratch.gathered, tiling.capacity // packing), Rows(scratch.results, tiling.capacity)
    layer, visits, size = lists.header[0], lists.header[1], tiling.step_tokens
    step, steps = pl.program_id(1), tiling.tokens // size

    def each_panel(stream: PanelStream, visit: Array, multiply: Callable[..., None]) -> None:
        @partial(repeat, stream.panels)
        def _(panel: Any) -> None:
            slot, is_last = (visit * stream.panels + panel) & 1, jnp.int32(panel == stream.panels - 1)

            @pl.when(visit + is_last < visits)
            def _() -> None:
                stream.start(layer, lists.expert[visit + is_last], (panel + 1) * (1 - is_last), 1 - slot)

            _each_tile(tiling, lists.count[visit], partial(multiply, stream.wait(slot), panel))

    def by_gate_and_up(halves: list[list[Any]], panel: Any, first: Any, count: int) -> None:
        rows = pltpu.bitcast(gathered.read(first >> packing - 1, count // packing), x.dtype)[:, :inputs]
        inner = scratch.inner.at[pl.ds(first, count), gate_up.columns(panel)]
        for columns, y in strips(rows, halves, epilogue, narrow[0], strip):
            inner[:, columns] = y.astype(inner.dtype)

    def by_down(halves: list[list[Any]], panel: Any, first: Any, count: int) -> None:
        for columns, y in strips(scratch.inner[pl.ds(first, count)], halves, IDENTITY, narrow[1], strip):
            results.write(first, y, panel * (tiling.down_columns // LANES) + columns.start // LANES)

    def gather(place: Array, first: Array, count: int) -> None:
        owners, run = lists.token.at[pl.ds(place, count)], gathered.run(first >> packing - 1, count // packing)
        rows = [tokens.ref[tokens.row(owners[i])] for i in range(count)]
        for i in range(0, count, packing):
            run[gathered.row(i // packing)] = as_packed(rows[i : i + packing])

    def combine(place: Array, first: Array, count: int) -> None:
        """An expert's tokens differ, so all the loads may come before any store."""
        owners, shares = (each.at[pl.ds(place, count)] for each in (lists.token, lists.share))
        rows, run = [sums.row(owners[i]) for i in range(count)], results.run(first, count)
        totals = [sums.ref[row] + shares[i] * run[results.row(i)] for i, row in enumerate(rows)]
        for row, total in zip(rows, totals, strict=True):
            sums.ref[row] = total

    @pl.when((step == 0) & (visits > 0))
    def _begin() -> None:
        for stream in (gate_up, down):
            stream.start(layer, lists.expert[0], 0, 0)
        if scratch.inner.shape[1] > gate_up.panels * tiling.gate_up_columns:  # inputs that only fill a block
            scratch.inner[...] = jnp.zeros_like(scratch.inner)

    @pl.when(step < steps)
    def _take_in() -> None:
        tokens.write(step * size, to_words(x[...]))
        sums.write(step * size, jnp.zeros(out.shape, jnp.float32))

    @pl.loop(0, jnp.where(step == steps, visits, 0))
    def _each_visit(visit: Array) -> None:
        _in_runs(lists.first[visit], lists.count[visit], packing, gather)
        each_panel(gate_up, visit, by_gate_and_up)
        each_panel(down, visit, by_down)
        _in_runs(lists.first[visit], lists.count[visit], 1, combine)

    @pl.when(step >= steps)
    def _hand_out() -> None:
        out[...] = sums.read((step - steps) * size, size).astype(out.dtype)


def _in_runs(place: Array, rows: Array, least: int, action: Callable[[Array, Array, int], None]) -> None:
    """The last run may pass the end."""
    whole = rows & -UNROLLED_ROWS
    pl.loop(0, whole, step=UNROLLED_ROWS)(lambda first: action(place + first, first, UNROLLED_ROWS))
    pl.loop(whole, rows, step=least)(lambda first: action(place + first, first, least))


def _each_tile(tiling: _Tiling, rows: Array, action: Callable[[Any, int], None]) -> None:
    largest = tiling.tile_rows[-1]

    @partial(repeat, 1 if tiling.capacity == largest else lax.div(rows + largest - 1, largest))
    def _(index: Any) -> None:
        first = index if isinstance(index, int) else pl.multiple_of(index * largest, ROW_ALIGNMENT)
        with_least(rows - first, tiling.tile_rows, partial(action, first))
