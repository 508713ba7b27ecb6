"""Holds this host's share of the stages on its devices, and carries out orders on them.

Every host gets the same orders in the same order, so their arguments are plain data. None waits for a device: each
device works through its own queue, which is how stages overlap, and how a page can be reused while steps are in flight.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, UInt8

from tpu_serve.checkpoint.dummy import dummy_weights
from tpu_serve.checkpoint.loading import load_weights
from tpu_serve.devices.gpus import return_freed_memory
from tpu_serve.runner.encoder import compile_encoder
from tpu_serve.runner.handoff import Handoff
from tpu_serve.runner.head import compile_draw, compile_score
from tpu_serve.runner.logprobs import Scores
from tpu_serve.runner.plan import Plan, Stage, State
from tpu_serve.runner.sampling import Adjustments
from tpu_serve.runner.step import Handover, Hidden, compile_step
from tpu_serve.sharding.mesh import allocate_zeros, place, put_rows, replicate, shardings_of

Features = Float[np.ndarray, "levels tokens hidden"]
Placed = Sequence[Sequence[Any]]  # pairs: a slot and its mask's bytes, or a token's index and the features from there


class StepOutput(NamedTuple):
    tokens: Int32[Array, " draws"]
    token_scores: Scores
    target_scores: Scores | None
    routes: Int32[Array, "layers bucket top_k"] | None = None


class Pipeline:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.stages = [_LoadedStage(plan, stage) if stage.mesh.local_devices else None for stage in plan.stages]
        self._handoff = cache(partial(Handoff, plan))

    def step(
        self, bucket: int, packed: Int32[np.ndarray, " size"], masks: Placed, features: Placed, chunk: int, scores: bool
    ) -> StepOutput | None:
        """The head draws in chunks of that size, and `scores` says whether a prompt has tokens to score."""
        carried: Any = None
        for index, stage in enumerate(self.stages):
            carried = self._handoff(index, bucket)(carried) if index else None
            if stage:
                stage.set_masks(masks)
                stage.set_features(features)
                carried = stage.step(bucket, packed, carried)
        return last.finish(carried, chunk, scores) if (last := self.stages[-1]) else None

    def adjust(self, slot: int, history: Int32[np.ndarray, "1 vocab"], bias: Float32[np.ndarray, "1 vocab"]) -> None:
        if last := self.stages[-1]:
            last.adjust(slot, history, bias)

    def encode(self, bucket: int, patches: UInt8[np.ndarray, "patches values"], grid: Int32[np.ndarray, " 2"]) -> Any:
        last = self.stages[-1]
        return last and last.encode(bucket, patches, grid)

    def reset(self) -> None:
        """Replaces the state, which a step that was cut short may have consumed."""
        for stage in filter(None, self.stages):
            _delete(stage.state)
            stage.state = allocate_zeros(stage.plan.state)

    def close(self) -> None:
        for stage in filter(None, self.stages):
            _delete((stage.weights, stage.head, stage.vision, stage.state))
            for device in stage.plan.mesh.local_devices if self.plan.backend.platform == "gpu" else ():
                return_freed_memory(device)
        self.stages = []
        self._handoff.cache_clear()


class _LoadedStage:
    def __init__(self, plan: Plan, stage: Stage) -> None:
        if plan.config.load_format == "dummy":
            weights = dummy_weights(stage.weights)
        else:
            in_place = plan.backend.platform == "cpu" and plan.backend.kernels != "pallas"  # which rehearses a TPU
            weights = load_weights(stage.stacks, stage.mesh, in_place, plan.config.use_tqdm_on_load)
        self.plan, self.head, self.vision = stage, weights.head, weights.vision
        self.weights = weights.replace(vision=None, head=None)
        self.state: State = allocate_zeros(stage.state)
        self._step = cache(partial(compile_step, plan, stage))
        if plan.image_config:
            self._encoder = cache(partial(compile_encoder, plan, plan.image_config))
        if sampler := stage.state.sampler:
            self._draw, self._score = cache(partial(compile_draw, plan)), cache(partial(compile_score, plan))
            self._row_shardings = shardings_of(sampler.adjustments)
            self._put_row = jax.jit(put_rows, donate_argnums=0, out_shardings=self._row_shardings)

    def step(self, bucket: int, packed: Int32[np.ndarray, " size"], hidden: Hidden | None) -> Any:
        sampler, batch = self.state.sampler, replicate(packed, self.plan.mesh)
        earlier = hidden if self.plan.layers.start else sampler and sampler.last_tokens
        state, output = self._step(bucket)(self.weights, self.state._replace(sampler=None), batch, earlier)
        self.state = state._replace(sampler=sampler)
        return output

    def finish(self, handover: Handover, chunk: int, scores: bool) -> StepOutput:
        routes, handover = handover.routes, handover._replace(routes=None)
        target_scores = self._score()(self.head, handover) if scores else None
        sampler, (tokens, token_scores) = self._draw(chunk)(self.head, self.state.sampler, handover)
        self.state = self.state._replace(sampler=sampler)
        return StepOutput(tokens, token_scores, target_scores, routes)

    def encode(
        self, bucket: int, patches: UInt8[np.ndarray, "patches values"], grid: Int32[np.ndarray, " 2"]
    ) -> Float[Array, "levels tokens hidden"]:
        return self._encoder(bucket)(self.vision, *(replicate(array, self.plan.mesh) for array in (patches, grid)))

    def adjust(self, slot: int, *row: Any) -> None:
        if sampler := self.state.sampler:
            placed = jax.tree.map(place, Adjustments(*row), self._row_shardings)
            adjustments = self._put_row(sampler.adjustments, placed, np.int32(slot))
            self.state = self.state._replace(sampler=sampler._replace(adjustments=adjustments))

    def set_masks(self, masks: Placed) -> None:
        """A tokenizer may know fewer tokens than the padded vocabulary has, or more."""
        if masks and (sampler := self.state.sampler):
            rows = np.zeros(sampler.masks.shape, sampler.masks.dtype)
            for slot, mask in masks:
                row = rows[slot].view(np.uint8)
                row[: len(mask)] = np.frombuffer(mask, np.uint8)[: len(row)]
            self.state = self.state._replace(sampler=sampler._replace(masks=place(rows, sampler.masks.sharding)))

    def set_features(self, features: Placed) -> None:
        if features and (old := self.state.features) is not None:
            rows = np.zeros(old.shape, old.dtype)
            for first, own in features:
                rows[:, first:][:, : own.shape[1]] = own.view(old.dtype)
            self.state = self.state._replace(features=place(rows, old.sharding))


def _delete(arrays: object) -> None:
    for array in jax.tree.leaves(arrays):
        if not array.is_deleted():
            array.delete()
