"""Chooses tokens on the devices. Each feature is behind a condition, so one that no row uses costs nothing."""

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
from tpu_serve.runner.logprobs import Logits, best, largest, local_tokens
from tpu_serve.sampling_params import SamplingParams
from tpu_serve.sharding.mesh import all_reduce, first_local, sharded

NO_TOKEN = -1  # what a row yields when its logits are not numbers
GREEDY_BELOW = 1e-5
IS_STOP, IN_PROMPT, ONE_OUTPUT = 1, 2, 4  # a history entry is two flags and a count
MASK_BITS = 32

Masks = UInt32[Array, "slots local_words"]  # a bit for each token that a slot's grammar allows next, lowest first
# The drafted tokens that precede each row, latest first, then NO_TOKEN. A sequence's rows are adjacent.
Assumed = Int32[Array, "rows draft_tokens"]


class Draws(NamedTuple):
    """The settings of each row that samples. Rows of zeros are greedy and ask for nothing."""

    slot: Int32[Array, " rows"]
    adjusted: Int32[Array, " rows"]  # whether the slot's adjustments apply
    constrained: Int32[Array, " rows"]  # whether its mask does
    min_tokens: Int32[Array, " rows"]
    top_k: Int32[Array, " rows"]
    logprobs: Int32[Array, " rows"]  # 0 for none, else one more than the likeliest tokens to report
    position: Int32[Array, " rows"]  # in the output; with the seed, it fixes the noise
    seed_high: UInt32[Array, " rows"]
    seed_low: UInt32[Array, " rows"]
    temperature: Float32[Array, " rows"]
    top_p: Float32[Array, " rows"]
    min_p: Float32[Array, " rows"]
    presence_penalty: Float32[Array, " rows"]
    frequency_penalty: Float32[Array, " rows"]
    repetition_penalty: Float32[Array, " rows"]


DRAW_DTYPES = ("int32",) * 7 + ("uint32",) * 2 + ("float32",) * 6


def draw_row(params: SamplingParams, slot: int, seed: int) -> bytes:
    """One row of `Draws`, but for its position, which alone changes. Extremes are clamped to what 32 bits hold."""
    return struct.pack(
        "".join(np.dtype(dtype).char for dtype in DRAW_DTYPES),
        slot,
        needs_adjustments(params),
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


def last_drawn_by(slot: int) -> int:
    """Stands in a batch for a token that the host has not yet seen."""
    return ~slot


def fill_in(tokens: Int32[Array, " tokens"], last_tokens: Int32[Array, " slots"]) -> Int32[Array, " tokens"]:
    return jnp.where(tokens < 0, last_tokens[jnp.maximum(~tokens, 0)], tokens)


def needs_adjustments(params: SamplingParams) -> bool:
    penalized = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    return bool(penalized or params.logit_bias or params.min_tokens)


class Adjustments(NamedTuple):
    """What masks, biases and penalties know of each running sequence. Only those that use them have a valid row."""

    history: Int32[Array, "slots local_vocab"]
    bias: Float32[Array, "slots local_vocab"]

    @classmethod
    def row(
        cls, width: int, params: SamplingParams, prompt: Sequence[int], output: Sequence[int], stops: Collection[int]
    ) -> Any:
        """One sequence's row over the whole padded vocabulary, on the host."""
        history: Any = np.bincount(np.array(output, int), minlength=width).astype(np.int32) * ONE_OUTPUT
        history[list(prompt)] |= IN_PROMPT
        history[list(stops)] |= IS_STOP
        bias: Any = np.zeros(width, np.float32)
        if params.logit_bias:
            bias[list(params.logit_bias)] = list(params.logit_bias.values())
        return cls(history[None], bias[None])

    def apply(self, logits: Logits, draws: Draws, assumed: Assumed | None) -> Logits:
        history = self.history[draws.slot]
        if assumed is not None:
            history = _count(history, jnp.arange(len(history))[:, None], assumed)
        count = history // ONE_OUTPUT
        adjusted = logits + self.bias[draws.slot]
        penalty = draws.repetition_penalty[:, None]
        repeated = jnp.where(adjusted > 0, adjusted / penalty, adjusted * penalty)
        adjusted = jnp.where(history >= IN_PROMPT, repeated, adjusted)
        adjusted -= draws.frequency_penalty[:, None] * count + draws.presence_penalty[:, None] * (count > 0)
        adjusted = jnp.where(history & IS_STOP & (draws.position < draws.min_tokens)[:, None], -jnp.inf, adjusted)
        return jnp.where(draws.adjusted[:, None], adjusted, logits)

    def record(self, tokens: Int32[Array, " rows"], draws: Draws) -> "Adjustments":
        return self._replace(history=_count(self.history, draws.slot, jnp.where(draws.adjusted, tokens, NO_TOKEN)))


def _count(
    history: Int32[Array, "rows local_vocab"], rows: Int32[Array, "..."], tokens: Int32[Array, "..."]
) -> Int32[Array, "rows local_vocab"]:
    width = history.shape[1]
    local = tokens - first_local(width)
    return history.at[rows, jnp.where(local >= 0, local, width)].add(ONE_OUTPUT, mode="drop")


class Sampler(NamedTuple):
    """What sampling keeps on the devices."""

    adjustments: Adjustments
    masks: Masks
    last_tokens: Int32[Array, " slots"]

    @classmethod
    def abstract(cls, mesh: Mesh, slots: int, local_vocab: int) -> "Sampler":
        def rows(width: int, dtype: str) -> Any:
            return sharded(mesh, (slots, width), dtype, split_axis=1)

        adjustments = Adjustments(rows(local_vocab, "int32"), rows(local_vocab, "float32"))
        last_tokens: Any = sharded(mesh, [slots], "int32")
        return cls(adjustments, rows(local_vocab // MASK_BITS, "uint32"), last_tokens)

    def record(
        self, tokens: Int32[Array, " rows"], draws: Draws, assumed: Assumed | None, count: Int32[Array, ""]
    ) -> "Sampler":
        """After a draft, a slot's last token is undefined: no step runs ahead of one."""
        rows = jnp.arange(len(tokens))
        if assumed is not None:  # a row counts only if the rows before it drew what it assumed
            drawn = tokens[jnp.maximum(rows[:, None] - 1 - jnp.arange(assumed.shape[1]), 0)]
            tokens = jnp.where(((assumed == NO_TOKEN) | (assumed == drawn)).all(axis=1), tokens, NO_TOKEN)
        slots = jnp.where(rows < count, draws.slot, len(self.last_tokens))
        last_tokens = self.last_tokens.at[slots].set(tokens, mode="drop")
        return self._replace(adjustments=self.adjustments.record(tokens, draws), last_tokens=last_tokens)


def sample(logits: Logits, draws: Draws, assumed: Assumed | None, sampler: Sampler) -> Int32[Array, " rows"]:
    """XLA:GPU copies logits that a branch only hands on, so the conditions are nested to leave most steps one such."""

    def edit(logits: Logits) -> Logits:
        allowed = lax.cond(draws.constrained.any(), lambda: _constrain(logits, draws, sampler.masks), lambda: logits)
        return lax.cond(
            draws.adjusted.any(), lambda: sampler.adjustments.apply(allowed, draws, assumed), lambda: allowed
        )

    logits = lax.cond((draws.constrained | draws.adjusted).any(), edit, lambda logits: logits, logits)
    random = draws.temperature >= GREEDY_BELOW
    token, logit = lax.cond(
        random.any(), lambda: best(jnp.where(random[:, None], _perturb(logits, draws), logits)), lambda: best(logits)
    )
    return jnp.where(jnp.isfinite(logit), token, NO_TOKEN)


def _constrain(logits: Logits, draws: Draws, masks: Masks) -> Logits:
    words = jnp.repeat(masks[draws.slot], MASK_BITS, axis=1)
    allowed = words >> jnp.arange(logits.shape[1], dtype=jnp.uint32) % MASK_BITS & 1
    return jnp.where((draws.constrained[:, None] > 0) & (allowed == 0), -jnp.inf, logits)


def _perturb(logits: Logits, draws: Draws) -> Logits:
    """Scores whose largest is a sample from the filtered distribution (the Gumbel-max trick)."""
    random = draws.temperature >= GREEDY_BELOW
    gap = jnp.abs(largest(logits)[:, None] - logits) / draws.temperature[:, None]
    gap = jnp.where(gap > -jnp.log(draws.min_p)[:, None], jnp.inf, gap)

    by_count, by_mass = random & (draws.top_k > 0), random & (draws.top_p < 1)

    def top_k(gap: Logits) -> Logits:
        return _keep_within(gap, by_count, jnp.float32(1), draws.top_k)

    def top_p(gap: Logits) -> Logits:
        mass = jnp.exp(-gap)
        return _keep_within(gap, by_mass, mass, draws.top_p * all_reduce(mass.sum(axis=1)))

    gap = lax.cond(by_count.any(), top_k, lambda gap: gap, gap)
    gap = lax.cond(by_mass.any(), top_p, lambda gap: gap, gap)
    return _noise(logits, draws) - gap


def _keep_within(
    gap: Logits, rows: Bool[Array, " rows"], amounts: Float32[Array, "..."], wanted: Num[Array, " rows"]
) -> Logits:
    """Keeps the least gaps whose amounts reach `wanted`. It bisects, as floats above 0 order as their bits do."""
    bits = reinterpret(gap, jnp.int32)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        enough = all_reduce(jnp.where(bits <= middle[:, None], amounts, 0).sum(axis=1)) >= wanted
        return jnp.where(enough, low, jnp.minimum(middle + 1, high)), jnp.where(enough, middle, high)

    infinity = reinterpret(jnp.full(len(gap), jnp.inf, jnp.float32), jnp.int32)
    _, threshold = lax.fori_loop(0, 31, halve, (jnp.zeros_like(infinity), infinity))
    return jnp.where(rows[:, None] & (gap > reinterpret(threshold, jnp.float32)[:, None]), jnp.inf, gap)


def _noise(logits: Logits, draws: Draws) -> Logits:
    """Keyed by seed, position and block of the vocabulary, so neither the batch nor the mesh changes it."""
    blocks = local_tokens(logits)[::LANES] // LANES

    def of_row(seed: UInt32[Array, " 2"], position: Int32[Array, ""]) -> Float32[Array, " local_vocab"]:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.vmap(lambda block: jax.random.gumbel(jax.random.fold_in(key, block), (LANES,)))(blocks).ravel()

    return jax.vmap(of_row)(jnp.stack([draws.seed_high, draws.seed_low], axis=1), draws.position)
