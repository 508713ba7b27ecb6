"""Holds the weights and the state on the devices, and runs steps on them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Float, UInt8

from tpu_serve.checkpoint.loading import dummy_weights, load_weights
from tpu_serve.config import EngineConfig
from tpu_serve.runner.batch import Work
from tpu_serve.runner.encoder import compile_encoder, cut_patches
from tpu_serve.runner.imaging import Imaging
from tpu_serve.runner.plan import Plan, State
from tpu_serve.runner.sampling import Adjustments
from tpu_serve.runner.step import StepOutput, batch_layout, compile_step
from tpu_serve.sampling_params import SamplingParams
from tpu_serve.sharding.mesh import allocate_zeros, put_rows, shardings_of

Features = Float[np.ndarray, "levels tokens hidden"]


class Runner:
    def __init__(self, plan: Plan, config: EngineConfig) -> None:
        self.plan = plan
        if config.load_format == "dummy":
            weights = dummy_weights(plan.weights)
        else:
            in_place = plan.backend.platform == "cpu" and plan.backend.kernels != "pallas"  # which rehearses a TPU
            weights = load_weights(plan.stacks, plan.mesh, in_place, config.use_tqdm_on_load)
        self._weights, self._vision = weights.replace(vision=None), weights.vision
        self._state: State = allocate_zeros(plan.state)
        self._programs: dict[int, jax.stages.Compiled] = {}
        self._encoders: dict[int, jax.stages.Compiled] = {}
        self._put_adjustments = jax.jit(put_rows, donate_argnums=0, out_shardings=shardings_of(plan.state.adjustments))

    def run(self, works: Sequence[Work]) -> StepOutput:
        """The outputs stay on the devices until they are read."""
        tokens = sum(len(work.tokens) for work in works)
        if any(work.features for work in works):
            self._set_features(works)
        return self._run_in(next(size for size in self.plan.limits.buckets if size >= tokens), works)

    def warm_up(self) -> None:
        """Compiles and runs every program that a request can need. It writes to the first page, so it comes first."""
        self.set_adjustments(0, SamplingParams(), [], [], [])
        for bucket in self.plan.limits.buckets:
            jax.block_until_ready(self._run_in(bucket, [Work([0], 0, [0], None)]))
        if imaging := self.plan.imaging:
            for bucket in imaging.buckets(self.plan.paging.max_model_len):
                self._encode_in(bucket, imaging, np.zeros((imaging.token_side, imaging.token_side, 3), np.uint8))

    def encode_image(self, imaging: Imaging, pixels: UInt8[np.ndarray, "height width 3"]) -> Features:
        """The features come back to the host, which deals them out to steps. So any number of images costs no HBM."""
        tokens = pixels.size // (3 * imaging.token_side**2)
        bucket = next(size for size in imaging.buckets(self.plan.paging.max_model_len) if size >= tokens)
        return self._encode_in(bucket, imaging, pixels)[:, :tokens]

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
        _delete((self._weights, self._vision, self._state))
        self._programs.clear()
        self._encoders.clear()

    def _run_in(self, bucket: int, works: Sequence[Work]) -> StepOutput:
        if bucket not in self._programs:
            self._programs[bucket] = compile_step(self.plan, bucket)
        placed = self._on_all_devices(batch_layout(self.plan, bucket).pack(works))
        self._state, output = self._programs[bucket](self._weights, self._state, placed)
        return output

    def _encode_in(self, bucket: int, imaging: Imaging, pixels: UInt8[np.ndarray, "height width 3"]) -> Features:
        if bucket not in self._encoders:
            self._encoders[bucket] = compile_encoder(self.plan, imaging, bucket)
        grid = np.array(pixels.shape[:2], np.int32) // imaging.vision.patch_size
        return np.asarray(
            self._encoders[bucket](self._vision, *self._on_all_devices((cut_patches(pixels, imaging, bucket), grid)))
        )

    def _set_features(self, works: Sequence[Work]) -> None:
        abstract: Any = self.plan.state.features
        rows, offset = np.zeros(abstract.shape, abstract.dtype), 0
        for work in works:
            for first, features in work.features:
                rows[:, offset + first :][:, : features.shape[1]] = features.view(abstract.dtype)
            offset += len(work.tokens)
        self._state = self._state._replace(features=self._on_all_devices(rows))

    def _on_all_devices(self, arrays: Any) -> Any:
        return jax.device_put(arrays, NamedSharding(self.plan.mesh, PartitionSpec()))


def _delete(arrays: object) -> None:
    for array in jax.tree.leaves(arrays):
        if not array.is_deleted():
            array.delete()
