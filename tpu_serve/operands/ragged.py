"""Ragged work meets tiled memory: spans of rows, and the tiles that they touch."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

MASKED = -1e30  # the score of an unseen key: finite, so that a row with nothing to see yields no NaN


class RaggedBatch(NamedTuple):
    """Sequences that share one flat token axis. Unused sequences come last, with no queries and a length of 0."""

    query_offsets: Int32[Array, " sequences+1"]  # sequence i brings the tokens from offset i to offset i + 1
    lengths: Int32[Array, " sequences"]  # with this step's tokens
    page_table: Int32[Array, "sequences pages_per_sequence"]

    @property
    def query_counts(self) -> Int32[Array, " sequences"]:
        return jnp.diff(self.query_offsets)

    @property
    def token_count(self) -> Int32[Array, ""]:
        return self.query_offsets[-1]

    def locate(self, tokens: int) -> tuple[Int32[Array, " tokens"], Int32[Array, " tokens"]]:
        """Each token's sequence and its position there. Padding gets zeros."""
        shift = self.lengths - self.query_offsets[1:]
        sequence, token, _ = tile_visits(self.query_offsets[:-1], self.query_offsets[1:], 1, tokens)
        return sequence, jnp.where(jnp.arange(tokens) < self.token_count, token + shift[sequence], 0)


class Visits(NamedTuple):
    """Each pair of a span and a tile that overlap, in order. Entries from `used` on are in range but meaningless."""

    span: Int32[Array, " capacity"]
    tile: Int32[Array, " capacity"]
    used: Int32[Array, ""]


def tile_visits(starts: Int32[Array, " spans"], ends: Int32[Array, " spans"], tile: int, capacity: int) -> Visits:
    first_tile = lax.div(starts, tile)
    tiles = jnp.where(ends > starts, lax.div(ends - 1, tile) - first_tile + 1, 0)
    visits_so_far = jnp.cumsum(tiles)
    visit = jnp.arange(capacity)
    # Comparing all pairs beats searching and gathering on a vector unit.
    owns = (visit[:, None] < visits_so_far) & (visit[:, None] >= visits_so_far - tiles)
    span = jnp.where(owns, jnp.arange(len(starts)), 0).sum(1)
    tile_index = jnp.where(owns, visit[:, None] + first_tile - (visits_so_far - tiles), 0).sum(1)
    return Visits(span, tile_index, visits_so_far[-1])


def group_visits(
    group_sizes: Int32[Array, " groups"], tile: int, tiles: int
) -> tuple[Int32[Array, " groups+1"], Visits]:
    """The offsets and the visits of groups that follow each other from row 0."""
    offsets = jnp.cumulative_sum(group_sizes, include_initial=True)
    if len(group_sizes) == 1:  # a dense layer, whose lists are constants
        return offsets, Visits(jnp.zeros(tiles, jnp.int32), jnp.arange(tiles), lax.div(offsets[1] + tile - 1, tile))
    return offsets, tile_visits(offsets[:-1], offsets[1:], tile, capacity=tiles + len(group_sizes) - 1)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_rows(array: Array, rows: int) -> Array:
    return jnp.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))
