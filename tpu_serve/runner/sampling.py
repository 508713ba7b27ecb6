"""Samples tokens on the devices. Each feature is behind a `lax.cond`, so one that no row uses costs nothing."""

import struct
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float32, Int32, Num, UInt32

from tpu_serve.devices.chips import LANES
from tpu_serve.operands.weight import reinterpret
from tpu_serve.runner.logprobs import Logits, argmax, local_tokens, row_max
from tpu_serve.sampling_params import SamplingParams
from tpu_serve.sharding.mesh import all_reduce, shard_offset, sharded

NO_TOKEN = -1  # the result for a row that has no finite logit
GREEDY_BELOW = 1e-5
IS_STOP, IN_PROMPT, ONE_OUTPUT = 1, 2, 4  # an entry of `Penalties.history` is two flags, and a count above them
MASK_BITS = 32

GrammarMasks = UInt32[Array, "slots local_words"]  # one bit for each token that the grammar allows, lowest first
# For each row, the drafted tokens that precede it, latest first, then NO_TOKEN. A sequence's rows are adjacent.
PrecedingDrafts = Int32[Array, "rows draft_tokens"]


class SamplingMetadata(NamedTuple):
    """The sampling parameters of each row of logits. A row of zeros is greedy, with every feature off."""

    slot: Int32[Array, " rows"]
    penalized: Int32[Array, " rows"]  # whether the slot's `Penalties` apply
    constrained: Int32[Array, " rows"]  # whether the slot's grammar mask applies
    min_tokens: Int32[Array, " rows"]
    top_k: Int32[Array, " rows"]
    logprobs: Int32[Array, " rows"]  # 0 for none, and otherwise 1 + the number of top tokens to report
    position: Int32[Array, " rows"]  # the token's index in the output; with the seed, it determines the noise
    seed_high: UInt32[Array, " rows"]
    seed_low: UInt32[Array, " rows"]
    temperature: Float32[Array, " rows"]
    top_p: Float32[Array, " rows"]
    min_p: Float32[Array, " rows"]
    presence_penalty: Float32[Array, " rows"]
    frequency_penalty: Float32[Array, " rows"]
    repetition_penalty: Float32[Array, " rows"]


METADATA_DTYPES = ("int32",) * 7 + ("uint32",) * 2 + ("float32",) * 6


def sampling_row(params: SamplingParams, slot: int, seed: int) -> bytes:
    """Packs a sequence's row of `SamplingMetadata`, once. Only the position changes, and each step fills that in.

    Extreme values are clamped to what 32 bits hold.
    """
    return struct.pack(
        "".join(np.dtype(dtype).char for dtype in METADATA_DTYPES),
        slot,
        needs_penalties(params),
        params.structured_outputs is not None,
        min(params.min_tokens, 2**30),
        min(max(params.top_k, 0), 2**30),
        0 if params.logprobs is None else params.logprobs + 1,
        0,
        seed >> 32 & 0xFFFFFFFF,
        seed & 0xFFFFFFFF,
        min(params.temperature, 1e20),
        params.top_p,
        params.min_p,
        params.presence_penalty,
        params.frequency_penalty,
        min(max(params.repetition_penalty, 1e-20), 1e20),
    )


def last_sampled_by(slot: int) -> int:
    """Returns the placeholder that stands in a batch for a slot's last token, while the host has not yet read it."""
    return ~slot


def fill_in_last_sampled(
    tokens: Int32[Array, " tokens"], last_tokens: Int32[Array, " slots"]
) -> Int32[Array, " tokens"]:
    """Replaces the placeholders from `last_sampled_by` with the tokens that they stand for."""
    return jnp.where(tokens < 0, last_tokens[jnp.maximum(~tokens, 0)], tokens)


def needs_penalties(params: SamplingParams) -> bool:
    penalized = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    return bool(penalized or params.logit_bias or params.min_tokens)


class Penalties(NamedTuple):
    """The state for penalties, logit_bias and min_tokens. Only the slots of sequences that use them are valid."""

    history: Int32[Array, "slots local_vocab"]
    bias: Float32[Array, "slots local_vocab"]

    @classmethod
    def row(
        cls, width: int, params: SamplingParams, prompt: Sequence[int], output: Sequence[int], stops: Collection[int]
    ) -> Any:
        """Builds one sequence's row on the host, over the whole padded vocabulary."""
        history: Any = np.bincount(np.array(output, int), minlength=width).astype(np.int32) * ONE_OUTPUT
        history[list(prompt)] |= IN_PROMPT
        history[list(stops)] |= IS_STOP
        bias: Any = np.zeros(width, np.float32)
        if params.logit_bias:
            bias[list(params.logit_bias)] = list(params.logit_bias.values())
        return cls(history[None], bias[None])

    def apply(self, logits: Logits, metadata: SamplingMetadata, drafts: PrecedingDrafts | None) -> Logits:
        history = self.history[metadata.slot]
        if drafts is not None:
            history = _add_counts(history, jnp.arange(len(history))[:, None], drafts)
        count = history // ONE_OUTPUT
        adjusted = logits + self.bias[metadata.slot]
        penalty = metadata.repetition_penalty[:, None]
        repeated = jnp.where(adjusted > 0, adjusted / penalty, adjusted * penalty)
        adjusted = jnp.where(history >= IN_PROMPT, repeated, adjusted)
        adjusted -= metadata.frequency_penalty[:, None] * count + metadata.presence_penalty[:, None] * (count > 0)
        adjusted = jnp.where(history & IS_STOP & (metadata.position < metadata.min_tokens)[:, None], -jnp.inf, adjusted)
        return jnp.where(metadata.penalized[:, None], adjusted, logits)

    def record(self, tokens: Int32[Array, " rows"], metadata: SamplingMetadata) -> "Penalties":
        return self._replace(
            history=_add_counts(self.history, metadata.slot, jnp.where(metadata.penalized, tokens, NO_TOKEN))
        )


def _add_counts(
    history: Int32[Array, "rows local_vocab"], rows: Int32[Array, "..."], tokens: Int32[Array, "..."]
) -> Int32[Array, "rows local_vocab"]:
    width = history.shape[1]
    local = tokens - shard_offset(width)
    return history.at[rows, jnp.where(local >= 0, local, width)].add(ONE_OUTPUT, mode="drop")


class SamplerState(NamedTuple):
    """What sampling keeps on the devices between steps, by slot."""

    penalties: Penalties
    grammar_masks: GrammarMasks
    last_tokens: Int32[Array, " slots"]

    @classmethod
    def abstract(cls, mesh: Mesh, slots: int, local_vocab: int) -> "SamplerState":
        def rows(width: int, dtype: str) -> Any:
            return sharded(mesh, (slots, width), dtype, split_axis=1)

        penalties = Penalties(rows(local_vocab, "int32"), rows(local_vocab, "float32"))
        last_tokens: Any = sharded(mesh, [slots], "int32")
        return cls(penalties, rows(local_vocab // MASK_BITS, "uint32"), last_tokens)

    def record(
        self,
        tokens: Int32[Array, " rows"],
        metadata: SamplingMetadata,
        drafts: PrecedingDrafts | None,
        count: Int32[Array, ""],
    ) -> "SamplerState":
        """Adds the step's tokens to the penalty counts, and remembers each slot's last token.

        That token is undefined for a sequence with a draft, but the host waits for a step that has drafts.
        """
        rows = jnp.arange(len(tokens))
        if drafts is not None:  # a row counts only if all the drafted tokens before it were accepted
            sampled = tokens[jnp.maximum(rows[:, None] - 1 - jnp.arange(drafts.shape[1]), 0)]
            tokens = jnp.where(((drafts == NO_TOKEN) | (drafts == sampled)).all(axis=1), tokens, NO_TOKEN)
        slots = jnp.where(rows < count, metadata.slot, len(self.last_tokens))
        last_tokens = self.last_tokens.at[slots].set(tokens, mode="drop")
        return self._replace(penalties=self.penalties.record(tokens, metadata), last_tokens=last_tokens)


def sample(
    logits: Logits, metadata: SamplingMetadata, drafts: PrecedingDrafts | None, state: SamplerState
) -> Int32[Array, " rows"]:
    """Samples a token for each row, after applying its grammar mask and its penalties.

    XLA:GPU copies the logits in a branch that only passes them on, so the conditions are nested to make that rare.
    """

    def edit(logits: Logits) -> Logits:
        allowed = lax.cond(
            metadata.constrained.any(), lambda: _constrain(logits, metadata, state.grammar_masks), lambda: logits
        )
        return lax.cond(
            metadata.penalized.any(), lambda: state.penalties.apply(allowed, metadata, drafts), lambda: allowed
        )

    logits = lax.cond((metadata.constrained | metadata.penalized).any(), edit, lambda logits: logits, logits)
    random = metadata.temperature >= GREEDY_BELOW
    token, logit = lax.cond(
        random.any(),
        lambda: argmax(jnp.where(random[:, None], _perturb(logits, metadata), logits)),
        lambda: argmax(logits),
    )
    return jnp.where(jnp.isfinite(logit), token, NO_TOKEN)


def _constrain(logits: Logits, metadata: SamplingMetadata, masks: GrammarMasks) -> Logits:
    words = jnp.repeat(masks[metadata.slot], MASK_BITS, axis=1)
    allowed = words >> jnp.arange(logits.shape[1], dtype=jnp.uint32) % MASK_BITS & 1
    return jnp.where((metadata.constrained[:, None] > 0) & (allowed == 0), -jnp.inf, logits)


def _perturb(logits: Logits, metadata: SamplingMetadata) -> Logits:
    """Returns scores whose argmax is a sample from the filtered distribution (the Gumbel-max trick).

    The filters work on each token's gap below the row's best logit, and remove a token by making its gap infinite.
    """
    random = metadata.temperature >= GREEDY_BELOW
    gap = jnp.abs(row_max(logits)[:, None] - logits) / metadata.temperature[:, None]
    gap = jnp.where(gap > -jnp.log(metadata.min_p)[:, None], jnp.inf, gap)

    by_count, by_mass = random & (metadata.top_k > 0), random & (metadata.top_p < 1)

    def top_k(gap: Logits) -> Logits:
        return _keep_within(gap, by_count, jnp.float32(1), metadata.top_k)

    def top_p(gap: Logits) -> Logits:
        mass = jnp.exp(-gap)
        return _keep_within(gap, by_mass, mass, metadata.top_p * all_reduce(mass.sum(axis=1)))

    gap = lax.cond(by_count.any(), top_k, lambda gap: gap, gap)
    gap = lax.cond(by_mass.any(), top_p, lambda gap: gap, gap)
    return _noise(logits, metadata) - gap


def _keep_within(
    gap: Logits, rows: Bool[Array, " rows"], amounts: Float32[Array, "..."], wanted: Num[Array, " rows"]
) -> Logits:
    """Keeps, in the given rows, the smallest gaps whose amounts add up to `wanted`.

    It finds the threshold by bisecting on the bits, since non-negative floats are ordered as their bits are.
    """
    bits = reinterpret(gap, jnp.int32)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        enough = all_reduce(jnp.where(bits <= middle[:, None], amounts, 0).sum(axis=1)) >= wanted
        return jnp.where(enough, low, jnp.minimum(middle + 1, high)), jnp.where(enough, middle, high)

    infinity = reinterpret(jnp.full(len(gap), jnp.inf, jnp.float32), jnp.int32)
    _, threshold = lax.fori_loop(0, 31, halve, (jnp.zeros_like(infinity), infinity))
    return jnp.where(rows[:, None] & (gap > reinterpret(threshold, jnp.float32)[:, None]), jnp.inf, gap)


def _noise(logits: Logits, metadata: SamplingMetadata) -> Logits:
    """Returns Gumbel noise keyed by seed, position and token id, so that neither the batch nor the mesh changes it."""
    blocks = local_tokens(logits)[::LANES] // LANES

    def of_row(seed: UInt32[Array, " 2"], position: Int32[Array, ""]) -> Float32[Array, " local_vocab"]:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.vmap(lambda block: jax.random.gumbel(jax.random.fold_in(key, block), (LANES,)))(blocks).ravel()

    return jax.vmap(of_row)(jnp.stack([metadata.seed_high, metadata.seed_low], axis=1), metadata.position)
