"""Turns the engine's work into orders for the pipeline, on this host and on those that follow it."""

from array import array
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, zip_longest
from typing import Any

import jax
import numpy as np
from jaxtyping import UInt8

from tpu_serve.runner.batch import Work
from tpu_serve.runner.encoder import cut_patches
from tpu_serve.runner.hosts.group import Hosts
from tpu_serve.runner.images import ImageConfig
from tpu_serve.runner.pipeline import Features, Pipeline, StepOutput
from tpu_serve.runner.sampling import Adjustments
from tpu_serve.runner.step import batch_layout
from tpu_serve.sampling_params import SamplingParams

ORDERS: dict[str, Any] = {
    order.__name__: order for order in (Pipeline.step, Pipeline.adjust, Pipeline.encode, Pipeline.reset)
}


class Runner:
    def __init__(self, pipeline: Pipeline, hosts: Hosts) -> None:
        self.plan, self.pipeline, self._hosts = pipeline.plan, pipeline, hosts
        self._layouts = {bucket: batch_layout(self.plan, bucket) for bucket in self.plan.limits.buckets}

    def run(self, works: Sequence[Work], masks: Mapping[int, bytes]) -> StepOutput:
        """Returns at once. The outputs stay on the devices until they are read. `masks` go by slot."""
        *offsets, tokens = accumulate((len(work.tokens) for work in works), initial=0)
        bucket = next(size for size in self.plan.limits.buckets if size >= tokens)
        placed = zip(offsets, works, strict=True)
        features = [[offset + first, own] for offset, work in placed for first, own in work.features]
        packed = self._layouts[bucket].pack(works)
        draws, chunks = sum([1 + len(work.draft) for work in works if work.draw]), self.plan.limits.draw_chunks
        chunk = next((size for size in chunks if size >= draws), chunks[-1])
        scores = any(work.targets for work in works)
        return self._order("step", bucket, packed, [list(item) for item in masks.items()], features, chunk, scores)

    def warm_up(self) -> None:
        """Compiles and runs every program that a request can need. It writes to the first page, so it comes first."""
        self.set_adjustments(0, SamplingParams(), [], [], [])
        buckets, chunks = self.plan.limits.buckets, self.plan.limits.draw_chunks
        for bucket, chunk in zip_longest(buckets, chunks):
            packed = self._layouts[bucket or buckets[0]].pack([Work([0], 0, array("i", [0]), None)])
            jax.block_until_ready(self._order("step", bucket or buckets[0], packed, [], [], chunk or chunks[0], True))
        if image_config := self.plan.image_config:
            for bucket in self.plan.image_buckets:
                self._encode_in(
                    bucket, image_config, np.zeros((image_config.token_side, image_config.token_side, 3), np.uint8)
                )

    def encode_image(self, image_config: ImageConfig, pixels: UInt8[np.ndarray, "height width 3"]) -> Features:
        """The features come back to the host, which deals them out to steps. So any number of images costs no HBM."""
        tokens = pixels.size // (3 * image_config.token_side**2)
        bucket = next(size for size in self.plan.image_buckets if size >= tokens)
        return self._encode_in(bucket, image_config, pixels)[:, :tokens]

    def set_adjustments(
        self, slot: int, params: SamplingParams, prompt: Sequence[int], output: Sequence[int], stops: Collection[int]
    ) -> None:
        sampler: Any = self.plan.stages[-1].state.sampler
        self._order("adjust", slot, *Adjustments.row(sampler.adjustments.bias.shape[1], params, prompt, output, stops))

    def reset(self) -> None:
        self._order("reset")

    def close(self) -> None:
        self._hosts.close()
        self.pipeline.close()
        self._hosts.leave()

    def _encode_in(
        self, bucket: int, image_config: ImageConfig, pixels: UInt8[np.ndarray, "height width 3"]
    ) -> Features:
        grid = np.array(pixels.shape[:2], np.int32) // image_config.vision.patch_size
        return np.asarray(self._order("encode", bucket, cut_patches(pixels, image_config, bucket), grid))

    def _order(self, name: str, *arguments: Any) -> Any:
        with self._hosts.failing_together():  # an order that only some have carried out cannot be made up for
            self._hosts.send([name, *arguments])
            return ORDERS[name](self.pipeline, *arguments)


def follow(pipeline: Pipeline, hosts: Hosts) -> None:
    """Returns when the leader closes."""
    for name, *arguments in hosts.orders():
        ORDERS[name](pipeline, *arguments)
    jax.block_until_ready([stage.state for stage in pipeline.stages if stage])  # the others may still need our part
