"""Holds the weights and the state on the devices, and runs steps on them."""

from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tpu_serve.checkpoint.loading import dummy_weights, load_weights
from tpu_serve.config import EngineConfig
from tpu_serve.runner.batch import Work
from tpu_serve.runner.plan import Plan, State
from tpu_serve.runner.sampling import Adjustments
from tpu_serve.runner.step import StepOutput, batch_layout, compile_step
from tpu_serve.sampling_params import SamplingParams
from tpu_serve.sharding.mesh import allocate_zeros, put_rows, shardings_of


class Runner:
    def __init__(self, plan: Plan, config: EngineConfig) -> None:
        self.plan = plan
        if config.load_format == "dummy":
            self._weights = dummy_weights(plan.weights)
        else:
            self._weights = load_weights(plan.stacks, plan.mesh, config.use_tqdm_on_load)
        self._state: State = allocate_zeros(plan.state)
        self._programs: dict[int, jax.stages.Compiled] = {}
        self._put_adjustments = jax.jit(put_rows, donate_argnums=0, out_shardings=shardings_of(plan.state.adjustments))

    def run(self, works: Sequence[Work]) -> StepOutput:
        """The outputs stay on the devices until they are read."""
        tokens = sum(len(work.tokens) for work in works)
        return self._run_in(next(size for size in self.plan.limits.buckets if size >= tokens), works)

    def warm_up(self) -> None:
        """Compiles and runs every program that a request can need. It writes to the first page, so it comes first."""
        self.set_adjustments(0, SamplingParams(), [], [], [])
        for bucket in self.plan.limits.buckets:
            jax.block_until_ready(self._run_in(bucket, [Work([0], 0, [0], None)]))

    def set_adjustments(
        self, slot: int, params: SamplingParams, prompt: Sequence[int], output: Sequence[int], stops: Collection[int]
    ) -> None:
        row = Adjustments.row(self.plan.state.adjustments.bias.shape[1], params, prompt, output, stops)
        row = jax.device_put(row, shardings_of(self.plan.state.adjustments))
        adjustments = self._put_adjustments(self._state.adjustments, row, np.int32(slot))
        self._state = self._state._replace(adjustments=adjustments)

    def set_masks(self, masks: Mapping[int, bytes]) -> None:
        """By slot, for the next step. A tokenizer may know fewer tokens than the padded vocabulary has, or more."""
        abstract = self.plan.state.masks
        rows = np.zeros((abstract.shape[0], abstract.shape[1] * abstract.dtype.itemsize), np.uint8)
        for slot, mask in masks.items():
            rows[slot, : len(mask)] = np.frombuffer(mask, np.uint8)[: rows.shape[1]]
        self._state = self._state._replace(masks=jax.device_put(rows.view(abstract.dtype), abstract.sharding))

    def reset(self) -> None:
        """Replaces the state, which a step that was cut short may have consumed."""
        _delete(self._state)
        self._state = allocate_zeros(self.plan.state)

    def close(self) -> None:
        _delete((self._weights, self._state))
        self._programs.clear()

    def _run_in(self, bucket: int, works: Sequence[Work]) -> StepOutput:
        if bucket not in self._programs:
            self._programs[bucket] = compile_step(self.plan, bucket)
        packed = batch_layout(self.plan, bucket).pack(works)
        placed = jax.device_put(packed, NamedSharding(self.plan.mesh, PartitionSpec()))
        self._state, output = self._programs[bucket](self._weights, self._state, placed)
        return output


def _delete(arrays: object) -> None:
    for array in jax.tree.leaves(arrays):
        if not array.is_deleted():
            array.delete()
