"""What every back end offers: its memory layouts, and the operations that the model is built from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32, Shaped

from tpu_serve.devices.cards import Card
from tpu_serve.devices.chips import Chip
from tpu_serve.operands.epilogue import IDENTITY, Epilogue
from tpu_serve.operands.kv_cache import CacheRow, KVCache
from tpu_serve.operands.ragged import BlockTable, RaggedBatch, round_up
from tpu_serve.operands.weight import FP8, NIBBLES, Scheme, Weight, bits_dtype

OperationName = Literal[
    "grouped_matmul",
    "routed_experts",
    "softmax_top_k",
    "sort_by_group",
    "write_kv",
    "paged_attention",
    "full_attention",
]


@dataclass(frozen=True)
class Implementation:
    """One way to compute an operation. `run` takes the back end, and then the arguments of its method of that name."""

    operation: OperationName
    provider: str  # what it is written in, for the plan's report
    run: Callable[..., Any]
    prepare: Callable[..., Any] | None = None  # the part of the work that all layers share, if there is one
    is_pallas: bool = False  # the self-check compares these with the reference
    is_composite: bool = False  # it has no kernel of its own, and calls the back end's other operations

    def __str__(self) -> str:
        return f"{self.provider} {self.operation}"


@dataclass(frozen=True)
class Backend:
    """The kernels for one kind of device, and the memory layouts that they need.

    The layouts here are the plainest ones, and a subclass overrides those that its kernels want otherwise. Every
    implementation in `implementations` accepts the back end's layouts, and each operation's last one is XLA's.
    """

    platform: str  # JAX's name for where the programs run
    chip: Chip | None = None  # the TPU, or the one whose kernels a CPU interprets
    card: Card | None = None  # the GPU, or the one whose kernels a CPU interprets
    implementations: tuple[Implementation, ...] = ()  # in order of preference

    alignment: ClassVar[int] = 1  # widths of matrices and of heads are padded to a multiple of this
    block_table_alignment: ClassVar[int] = 1  # a block table's rows are padded to a multiple of this
    max_blocks_per_sequence: ClassVar[int] = 2**31
    addresses_by_array_size: ClassVar[bool] = False  # if so, the self-check must use arrays of their real size

    # Implementations

    def implementation(self, operation: OperationName) -> Implementation:
        """Returns the most preferred implementation, which is the one that runs."""
        return next(each for each in self.implementations if each.operation == operation)

    def preferring(self, *implementations: Implementation) -> Self:
        """Returns a back end with the same layouts that runs these implementations in place of its own."""
        return replace(self, implementations=(*implementations, *self.implementations))

    @property
    def interpret(self) -> bool:
        """Whether Pallas kernels run in the interpreter."""
        return self.platform == "cpu"

    # Layouts and sizes

    def scheme(self, dtype: str, quantize_activations: bool) -> Scheme:
        """Returns how weights of this type are stored on the device."""
        return Scheme(dtype, quantize_activations, outputs_first=True)

    def input_multiple(self, dtype: str) -> int:
        """Returns the multiple to which a matrix's inputs are padded."""
        return NIBBLES if dtype == "int4" else 1

    def buffer_dtype(self, dtype: str) -> str:
        """Returns the type of a large buffer that holds elements of `dtype`."""
        return "int32" if dtype == "int4" else bits_dtype(dtype) if self._holds_bits(dtype) else dtype

    def _holds_bits(self, dtype: str) -> bool:
        """Whether narrow floats are held as integers. XLA:CPU would widen a whole buffer to slice or update it."""
        return self.platform == "cpu"

    def cache_row(self, kv_heads: int, head_dim: int, dtype: str) -> CacheRow:
        """Returns the width and the buffer type of one token's row in the KV cache."""
        width = kv_heads * round_up(2 * head_dim, self.alignment)
        return CacheRow(width, "uint8" if dtype == FP8 else self.buffer_dtype(dtype))

    def min_block_size(self, cache_dtype: str) -> int | None:
        """Returns None if any block size works. Otherwise it must be a power of two, and at least the result."""
        return None

    @property
    def bucket_sizes(self) -> Sequence[int]:
        """The lengths to which a step's token axis may be padded. Each one that is used costs a compiled program."""
        if self.platform == "cpu":  # its kernels skip padding row by row, so fewer programs beat tighter buckets
            return [4**i for i in range(16)]
        # On a GPU a kernel's grid grows with the bucket, so a lone stream gets a small one. It is 2 and not 1 because
        # XLA turns the write of a single row into an update for which it reserves a second KV cache.
        return [2 if self.platform == "gpu" else 16, *(32 * 2**i for i in range(27))]

    @property
    def loads_in_place(self) -> bool:
        """Whether the device adopts the host's buffers, so that weights can be read straight into their final place."""
        return self.platform == "cpu"

    def workspace_bytes(self, weights: Sequence[Weight]) -> int:
        """Returns the memory that the matmul needs for these weights, besides its inputs and outputs."""
        return 0

    # Arithmetic

    def is_fast(self, dtype: str) -> bool:
        """Whether this 8-bit type multiplies at twice the rate of bfloat16, which makes W8A8 worth its rounding."""
        return self.chip is not None and self.chip.fast_8bit == dtype

    def explain_speed(self, dtype: str) -> str:
        """Explains the result of `is_fast`, for the plan's report."""
        device = self.card or self.chip
        name = device.name if device else "this device"
        if self.is_fast(dtype):
            return f"{name} multiplies {dtype} at twice the rate"
        if self.card and dtype == FP8 and not self.card.has_fp8:
            return f"{name} has no FP8 arithmetic"
        return f"{'these kernels multiply' if self.card else f'{name} multiplies'} {dtype} no faster"

    # Operations

    def grouped_matmul(
        self,
        x: Float[Array, "tokens inputs"],
        weight: Weight,
        group_sizes: Int32[Array, " groups"],
        *,
        sources: Int32[Array, " rows"] | None = None,
        epilogue: Epilogue = IDENTITY,
        out_dtype: Any = None,
        rows_per_group: int | None = None,
    ) -> Float[Array, "rows outputs"]:
        """Multiplies each group's rows by that group's matrix, and applies the epilogue. A dense layer is one group.

        The rows are `x[sources]`, or `x` itself, and are sorted by group. The results for rows after the last group are
        undefined, and may be NaN. `rows_per_group` is the expected size of a group, and only tunes the tiles.
        """
        rows = len(x if sources is None else sources)
        return self.implementation("grouped_matmul").run(
            self,
            jnp.pad(x, ((0, 0), (0, weight.inputs - x.shape[1]))),
            weight,
            group_sizes,
            sources=sources,
            epilogue=epilogue,
            out_dtype=out_dtype or x.dtype,
            rows_per_group=rows_per_group or max(rows // weight.groups, 1),
        )

    def routed_experts(
        self,
        x: Float[Array, "tokens hidden"],
        gate_up: Weight,
        down: Weight,
        expert_ids: Int32[Array, "tokens top_k"],
        routing_weights: Float32[Array, "tokens top_k"],
        *,
        epilogue: Epilogue,
        rows_per_group: int,
    ) -> Float[Array, "tokens hidden"]:
        """Runs each token through its experts, and adds up the results by their routing weights.

        The id `gate_up.groups` means no expert, and adds nothing. A token's other ids must differ from each other.
        """
        return self.implementation("routed_experts").run(
            self, x, gate_up, down, expert_ids, routing_weights, epilogue=epilogue, rows_per_group=rows_per_group
        )

    def softmax_top_k(
        self, logits: Float32[Array, "tokens experts"], top_k: int, *, renormalize: bool
    ) -> tuple[Float32[Array, "tokens top_k"], Int32[Array, "tokens top_k"]]:
        """Returns the routing weights and ids of each token's best experts, best first. Ties go to the lowest id."""
        return self.implementation("softmax_top_k").run(self, logits, top_k, renormalize=renormalize)

    def sort_by_group(
        self, expert_ids: Int32[Array, "tokens top_k"], groups: int
    ) -> tuple[Int32[Array, " rows"], Int32[Array, "tokens top_k"], Int32[Array, " groups"]]:
        """Sorts the (token, expert) pairs stably by expert, into the rows of a grouped matmul.

        Returns each row's token, each pair's row, and each group's size. A pair whose id is `groups` has no row.
        """
        return self.implementation("sort_by_group").run(self, expert_ids, groups)

    def prepare_write_kv(self, cache: KVCache, batch: RaggedBatch, block_table: BlockTable, tokens: int) -> Any:
        """Works out where in the cache the step's tokens go, which is the same for every layer."""
        prepare = self.implementation("write_kv").prepare
        assert prepare
        return prepare(cache, batch, block_table, tokens)

    def write_kv(
        self, rows: Shaped[Array, "tokens width"], cache: KVCache, layer: Int32[Array, ""], destinations: Any
    ) -> KVCache:
        """Writes the step's rows into one layer of the cache, in place. `prepare_write_kv` gives the destinations."""
        return self.implementation("write_kv").run(self, rows, cache, layer, destinations)

    def paged_attention(
        self,
        queries: Float[Array, "tokens kv_heads group head_dim"],
        cache: KVCache,
        layer: Int32[Array, ""],
        batch: RaggedBatch,
        block_table: BlockTable,
        *,
        scale: float,
    ) -> Float[Array, "tokens kv_heads group head_dim"]:
        """Computes causal attention over a cache that already holds the step's keys and values."""
        out = self.implementation("paged_attention").run(self, queries, cache, layer, batch, block_table, scale=scale)
        return out.astype(queries.dtype)

    def full_attention(
        self,
        queries: Float[Array, "rows heads head_dim"],
        keys: Float[Array, "rows heads head_dim"],
        values: Float[Array, "rows heads head_dim"],
        count: Int32[Array, ""],
    ) -> Float[Array, "rows heads head_dim"]:
        """Computes bidirectional attention among the first `count` rows. The results for the others are undefined."""
        return self.implementation("full_attention").run(self, queries, keys, values, count)
