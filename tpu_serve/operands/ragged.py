"""The ragged batch, and helpers that map variable-length spans of rows onto fixed-size tiles."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

MASKED = -1e30  # the attention score of a masked key; it is finite, so that a fully masked row yields no NaN

# The KV cache blocks of each running sequence, by slot. It stays on the devices, and the host sends only changes.
# A TPU tiles an array's last two axes, so the axis of length 1 lets a DMA fetch one slot's row alone.
BlockTable = Int32[Array, "slots 1 blocks_per_sequence"]


class RaggedBatch(NamedTuple):
    """The sequences of one step, whose new tokens lie back to back on one flat token axis.

    Unused entries come last. They have no tokens, a length of 0 and the slot 0.
    """

    query_offsets: Int32[Array, " sequences+1"]  # sequence i has the tokens from offset i up to offset i + 1
    lengths: Int32[Array, " sequences"]  # each sequence's length, including this step's tokens
    slots: Int32[Array, " sequences"]  # each sequence's row in the block tables

    @property
    def query_counts(self) -> Int32[Array, " sequences"]:
        return jnp.diff(self.query_offsets)

    @property
    def token_count(self) -> Int32[Array, ""]:
        return self.query_offsets[-1]

    def locate(self, tokens: int) -> tuple[Int32[Array, " tokens"], Int32[Array, " tokens"]]:
        """Returns each token's sequence and its position in that sequence. Both are 0 for padding tokens."""
        shift = self.lengths - self.query_offsets[1:]
        sequence, token, _ = tile_visits(self.query_offsets[:-1], self.query_offsets[1:], 1, tokens)
        return sequence, jnp.where(jnp.arange(tokens) < self.token_count, token + shift[sequence], 0)


class Visits(NamedTuple):
    """A kernel's work list. A visit is a span of rows, such as an expert's, paired with one tile that it overlaps.

    Only the first `used` entries are meaningful, but the others are valid indexes too.
    """

    span: Int32[Array, " capacity"]
    tile: Int32[Array, " capacity"]
    used: Int32[Array, ""]


def tile_visits(starts: Int32[Array, " spans"], ends: Int32[Array, " spans"], tile: int, capacity: int) -> Visits:
    """Lists, span by span, the tiles of `tile` rows that each span overlaps. An empty span has no visit."""
    first_tile = lax.div(starts, tile)
    tiles = jnp.where(ends > starts, lax.div(ends - 1, tile) - first_tile + 1, 0)
    visits_so_far = jnp.cumsum(tiles)
    visit = jnp.arange(capacity)
    # On a vector unit, comparing all pairs is faster than a binary search and a gather.
    owns = (visit[:, None] < visits_so_far) & (visit[:, None] >= visits_so_far - tiles)
    span = jnp.where(owns, jnp.arange(len(starts)), 0).sum(1)
    tile_index = jnp.where(owns, visit[:, None] + first_tile - (visits_so_far - tiles), 0).sum(1)
    return Visits(span, tile_index, visits_so_far[-1])


def group_visits(
    group_sizes: Int32[Array, " groups"], tile: int, tiles: int
) -> tuple[Int32[Array, " groups+1"], Visits]:
    """Returns the row offsets and the visits of groups that lie back to back from row 0."""
    offsets = jnp.cumulative_sum(group_sizes, include_initial=True)
    if len(group_sizes) == 1:  # a dense layer, whose work list is a constant
        return offsets, Visits(jnp.zeros(tiles, jnp.int32), jnp.arange(tiles), lax.div(offsets[1] + tile - 1, tile))
    return offsets, tile_visits(offsets[:-1], offsets[1:], tile, capacity=tiles + len(group_sizes) - 1)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_rows(array: Array, rows: int) -> Array:
    """Appends zeros along the first axis, up to `rows`."""
    return jnp.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))
