"""What one device does in one layer of a step, and what that costs with our kernels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import compiler
import jax
import jax.numpy as jnp
import numpy as np

from tpu_serve.backends.backend import Backend
from tpu_serve.backends.tpu import TpuBackend
from tpu_serve.devices.chips import CHIPS
from tpu_serve.operands.epilogue import SWIGLU
from tpu_serve.operands.ragged import RaggedBatch
from tpu_serve.operands.weight import FP8, Weight
from tpu_serve.ops.attention import PagedAttention

HEAD_DIM, EXPERTS, TOP_K, LAYERS = 128, 128, 8, 2
MAX_MODEL_LEN, PAGE_SIZE = 8192, 128
array = jax.ShapeDtypeStruct


class Model(NamedTuple):
    hidden: int
    inner: int  # of an expert
    query_heads: int
    kv_heads: int
    devices: int


QWEN3_30B = Model(2048, 768, 32, 4, 4)


class Format(NamedTuple):
    dtype: str
    block: int | None = None
    may_narrow: bool = True  # activations have 8 bits where the chip multiplies those faster


FORMATS = {"bf16": Format("bfloat16"), "int8": Format("int8"), "fp8": Format(FP8), "block-fp8": Format(FP8, 128, False)}


def backend_of(chip: str) -> Backend:
    return TpuBackend("tpu", CHIPS[chip])


def weight(chip: str, form: Format, groups: int, inputs: int, outputs: int) -> Weight:
    backend = backend_of(chip)
    scheme = backend.scheme(form.dtype, form.may_narrow and backend.is_fast(form.dtype))
    scales = array((LAYERS, groups, inputs // (form.block or inputs), 1, outputs), jnp.float32)
    values = array((LAYERS, groups, inputs, outputs), scheme.dtype)
    return Weight(values, None if form.dtype == "bfloat16" else scales, None, scheme, np.array(1, np.int32))


@dataclass
class Experts:
    """Each device has an equal part of the experts. Tokens choose at random, but this device gets exactly its part."""

    chip: str
    model: Model
    form: Format
    tokens: int

    def __post_init__(self) -> None:
        (hidden, inner, *_, devices), rng = self.model, np.random.default_rng(0)
        groups, self.rows = EXPERTS // devices, self.tokens * TOP_K // devices
        self.gate_up = weight(self.chip, self.form, groups, hidden, 2 * inner)
        self.down = weight(self.chip, self.form, groups, inner, hidden)
        counts = np.bincount(rng.permutation(self.tokens * TOP_K)[: self.rows] // TOP_K, minlength=self.tokens)
        choices = rng.random((self.tokens, groups)).argsort()[:, :TOP_K]
        self.chosen = np.where(np.arange(TOP_K) < counts[:, None], choices, groups).astype(np.int32)
        self.sizes = np.bincount(self.chosen.ravel(), minlength=groups)[:groups].astype(np.int32)

    def measure(self) -> compiler.Cost:
        def run(*given: Any) -> jax.Array:
            rows = max(self.tokens * TOP_K // EXPERTS, 1)
            return backend_of(self.chip).routed_experts(*given, epilogue=SWIGLU, rows_per_group=rows)

        x, routing_weights = (
            array((self.tokens, self.model.hidden), jnp.bfloat16),
            np.ones(self.chosen.shape, np.float32),
        )
        return compiler.measure(self.chip, run, x, self.gate_up, self.down, self.chosen, routing_weights)


@dataclass
class Attention:
    """The write of the new keys and values is part of it. `lengths` includes them."""

    chip: str
    model: Model
    lengths: np.ndarray
    new_tokens: int  # of each sequence
    kv_dtype: str = "bfloat16"
    page_size: int = PAGE_SIZE

    def __post_init__(self) -> None:
        sequences, own_pages = len(self.lengths), MAX_MODEL_LEN // self.page_size
        self.tokens, self.pages = sequences * self.new_tokens, sequences * own_pages
        self.kv_heads = max(self.model.kv_heads // self.model.devices, 1)
        group = self.model.query_heads // self.model.devices // self.kv_heads
        self.queries = array((self.tokens, self.kv_heads, group, HEAD_DIM), jnp.bfloat16)
        self.keys = array((self.tokens, self.kv_heads, HEAD_DIM), jnp.bfloat16)
        lists = np.arange(sequences + 1) * self.new_tokens, self.lengths, np.arange(sequences)
        self.batch = RaggedBatch(*(each.astype(np.int32) for each in lists))
        self.table = np.arange(self.pages, dtype=np.int32).reshape(sequences, -1)

    def measure(self) -> compiler.Cost:
        backend = backend_of(self.chip)
        row = backend.cache_row(self.kv_heads, HEAD_DIM, self.kv_dtype)
        shape = (LAYERS, self.pages, self.page_size, row.width)

        def run(queries: Any, keys: Any, values: Any, pool: Any, layer: Any, batch: RaggedBatch, table: Any) -> Any:
            attention = PagedAttention(None, *self.queries.shape[1:], scale=0.1)
            metadata = attention.prepare(array(shape, pool.dtype), batch, table, self.tokens, backend)
            return attention(queries, keys, values, pool, layer, metadata, backend)

        table = np.pad(self.table, [(0, 0), (0, -self.table.shape[1] % backend.block_table_alignment)])[:, None]
        pool, layer = array(shape, row.dtype), np.array(1, np.int32)
        return compiler.measure(
            self.chip, run, self.queries, self.keys, self.keys, pool, layer, self.batch, table, donated=(3,)
        )


def spread_lengths(streams: int, mean: int) -> np.ndarray:
    """From half the mean to one and a half times it, so that no block size is favoured."""
    return np.random.default_rng(0).integers(mean // 2, mean * 3 // 2, streams)
