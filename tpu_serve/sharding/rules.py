"""How each kind of weight axis is split for tensor and expert parallelism. Uneven sizes are padded with zeros."""

from dataclasses import dataclass
from typing import NamedTuple

from tpu_serve.devices.chips import LANES

MIN_QUANTIZATION_BLOCK = 32  # the smallest in common use; a shard that began inside one would need more scales


@dataclass(frozen=True)
class Shard:
    """How an axis of `size` elements is sharded: each device holds one span of it, padded to `width`."""

    size: int
    width: int
    spans: tuple[range, ...] | None = None  # by device; None if the axis is replicated

    def span(self, device: int) -> range:
        return self.spans[device] if self.spans else range(self.size)


def replicated(size: int) -> Shard:
    return Shard(size, size)


class Heads(NamedTuple):
    """How attention heads are sharded. Values are sharded as keys are."""

    queries: Shard
    keys: Shard
    kv_heads: int  # on each device
    group: int  # the query heads on a device for each of its KV heads


@dataclass(frozen=True)
class ShardingRules:
    devices: int
    alignment: int  # the back end's
    expert_parallel: bool

    def split(self, size: int, multiple: int | None = None) -> Shard:
        """Splits an axis evenly, into shards whose width is a multiple of `multiple`."""
        multiple = multiple or (max(self.alignment, MIN_QUANTIZATION_BLOCK) if self.devices > 1 else self.alignment)
        width = -(-size // (self.devices * multiple)) * multiple
        return Shard(size, width, tuple(range(size)[i * width : (i + 1) * width] for i in range(self.devices)))

    def vocabulary(self, size: int) -> Shard:
        return self.split(size, LANES)  # on every back end, since sampling generates its noise in runs of this size

    def experts(self, count: int, width: int) -> tuple[Shard, Shard]:
        """Returns the shards of the expert axis and of each expert's width. Exactly one of the two is split."""
        if self.expert_parallel:
            return self.split(count, 1), Shard(width, -(-width // self.alignment) * self.alignment)
        return replicated(count), self.split(width)

    def heads(self, query_heads: int, kv_heads: int, head_dim: int) -> Heads:
        """Splits the heads. With more devices than KV heads, several hold each KV head and split its query heads."""
        full_group = query_heads // kv_heads
        copies = max(self.devices // kv_heads, 1)
        local_kv, group = -(-kv_heads // self.devices), -(-full_group // copies)
        queries, keys = [], []
        for device in range(self.devices):
            first, copy = device // copies * local_kv, device % copies
            held = range(kv_heads)[first : first + local_kv]
            served = range(held.start * full_group, held.stop * full_group)
            served = served[copy * group : (copy + local_kv) * group]
            keys.append(range(held.start * head_dim, held.stop * head_dim))
            queries.append(range(served.start * head_dim, served.stop * head_dim))
        return Heads(
            Shard(query_heads * head_dim, local_kv * group * head_dim, tuple(queries)),
            Shard(kv_heads * head_dim, local_kv * head_dim, tuple(keys)),
            local_kv,
            group,
        )
