"""Moves a step's hidden states from one pipeline stage's devices to the next one's, without blocking the host."""

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_serve.layers.feed_forward import Hidden
from tpu_serve.runner.plan import Plan
from tpu_serve.sharding.mesh import AXIS


def crosses_hosts(plan: Plan, target: int) -> bool:
    stages = plan.stages[target - 1 : target + 1]
    return len({device.process_index for stage in stages for device in stage.mesh.devices}) > 1


def compile_relay(plan: Plan, target: int, bucket: int) -> jax.stages.Compiled:
    """Compiles a collective permute over both stages' devices, since `device_put` between hosts is experimental."""
    mesh = Mesh(np.stack([stage.mesh.devices for stage in plan.stages[target - 1 : target + 1]]), ("side", AXIS))
    spec = PartitionSpec("side")
    both = jax.ShapeDtypeStruct((2 * bucket, plan.family.hidden_size), plan.dtype, sharding=NamedSharding(mesh, spec))
    relay = jax.shard_map(lambda x: lax.ppermute(x, "side", [(0, 1)]), mesh=mesh, in_specs=spec, out_specs=spec)
    return jax.jit(relay).lower(both).compile()


class Handoff:
    """The transfer into the stage `target`, for one bucket.

    Every host calls it. A host without the source stage's devices passes None, and one without the target's gets None.
    """

    def __init__(self, plan: Plan, target: int, bucket: int) -> None:
        source, self._mesh = plan.stages[target - 1].mesh, plan.stages[target].mesh
        self._sharding, self._shape = NamedSharding(self._mesh, PartitionSpec()), (bucket, plan.family.hidden_size)
        self._relay = None
        if crosses_hosts(plan, target) and (source.local_devices or self._mesh.local_devices):
            self._relay = compile_relay(plan, target, bucket)
            self._placeholders = [
                jax.device_put(np.zeros(self._shape, plan.dtype), d) for d in self._mesh.local_devices
            ]

    def __call__(self, hidden: Hidden | None) -> Hidden | None:
        if not self._relay:
            return None if hidden is None else jax.device_put(hidden, self._sharding)
        sent = [] if hidden is None else [shard.data for shard in hidden.addressable_shards]
        (sharding,), _ = self._relay.input_shardings
        shape = (2 * self._shape[0], self._shape[1])
        both = self._relay(jax.make_array_from_single_device_arrays(shape, sharding, sent + self._placeholders))
        arrived = [shard.data for shard in both.addressable_shards if shard.device in self._mesh.local_devices]
        return jax.make_array_from_single_device_arrays(self._shape, self._sharding, arrived) if arrived else None
