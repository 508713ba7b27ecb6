"""How each kind of axis is dealt out over the devices. Sizes that do not divide are padded with zeros."""

from dataclasses import dataclass
from typing import NamedTuple

from tpu_serve.devices.chips import LANES

SMALLEST_GROUP = 32  # of inputs with a scale, in common use. A cut within one would multiply the scales


@dataclass(frozen=True)
class Shard:
    """An axis of `size` elements, of which each device holds one span, padded to `width`."""

    size: int
    width: int
    spans: tuple[range, ...] | None = None  # None: each device holds it all

    def span(self, device: int) -> range:
        return self.spans[device] if self.spans else range(self.size)


def whole(size: int) -> Shard:
    return Shard(size, size)


class Heads(NamedTuple):
    queries: Shard
    keys: Shard
    kv_heads: int  # on each device
    group: int  # query heads for each of them


@dataclass(frozen=True)
class ShardingRules:
    devices: int
    alignment: int
    expert_parallel: bool

    def split(self, size: int, multiple: int | None = None) -> Shard:
        multiple = multiple or (max(self.alignment, SMALLEST_GROUP) if self.devices > 1 else self.alignment)
        width = -(-size // (self.devices * multiple)) * multiple
        return Shard(size, width, tuple(range(size)[i * width : (i + 1) * width] for i in range(self.devices)))

    def vocabulary(self, size: int) -> Shard:
        return self.split(size, LANES)  # on every back end, as sampling draws its noise in blocks of this size

    def experts(self, count: int, width: int) -> tuple[Shard, Shard]:
        """The shares of the experts, and of each expert's width. Exactly one of the two is split."""
        if self.expert_parallel:
            return self.split(count, 1), Shard(width, -(-width // self.alignment) * self.alignment)
        return whole(count), self.split(width)

    def heads(self, query_heads: int, kv_heads: int, head_dim: int) -> Heads:
        """With more devices than KV heads, several hold the same one and divide its query heads among them."""
        full_group = query_heads // kv_heads
        copies = max(self.devices // kv_heads, 1)
        local_kv, group = -(-kv_heads // self.devices), -(-full_group // copies)
        queries, keys = [], []
        for device in range(self.devices):
            first, copy = device // copies * local_kv, device % copies
            ours = range(kv_heads)[first : first + local_kv]
            served = range(ours.start * full_group, ours.stop * full_group)
            served = served[copy * group : (copy + local_kv) * group]
            keys.append(range(ours.start * head_dim, ours.stop * head_dim))
            queries.append(range(served.start * head_dim, served.stop * head_dim))
        return Heads(
            Shard(query_heads * head_dim, local_kv * group * head_dim, tuple(queries)),
            Shard(kv_heads * head_dim, local_kv * head_dim, tuple(keys)),
            local_kv,
            group,
        )
