"""`Runner`, the engine's handle on the devices. It turns each step into commands for the worker of every host."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from tpu_serve.runner.batch import BatchLayout, ImageSpans, prompt_logprob_positions, table_entries, write_entries
from tpu_serve.runner.hosts.group import Hosts
from tpu_serve.runner.images import ImageConfig, Pixels
from tpu_serve.runner.sampling import Penalties
from tpu_serve.runner.worker import StepOutput, Worker
from tpu_serve.sampling_params import SamplingParams
from tpu_serve.scheduling.cache_manager import TableUpdate
from tpu_serve.scheduling.sequence import Chunk
from tpu_serve.scheduling.sequence import Sequence as ScheduledSequence

ENTRIES_PER_COMMAND = 1024  # for changes to a block table that do not fit in the batch

COMMANDS: dict[str, Callable[..., Any]] = {
    method.__name__: method
    for method in (Worker.step, Worker.update_block_table, Worker.set_penalties, Worker.encode_image, Worker.reset)
}


class Runner:
    def __init__(self, worker: Worker, hosts: Hosts) -> None:
        self.plan, self.worker, self._hosts = worker.plan, worker, hosts
        self._layouts = {bucket: BatchLayout(self.plan, bucket) for bucket in self.plan.limits.buckets}
        self._sample_buckets = self.plan.limits.sample_buckets

    def run(
        self,
        chunks: Sequence[Chunk[Any]],
        table_updates: Sequence[Sequence[TableUpdate]],
        grammar_masks: Mapping[int, bytes],
        images: ImageSpans,
    ) -> StepOutput:
        """Queues a step and returns at once. Its outputs stay on the devices until they are read.

        `table_updates` has a list for each kind of cache, and `grammar_masks` is keyed by slot.
        """
        tokens = samples = 0
        for _, start, end, do_sample, _, draft in chunks:
            tokens += end - start + len(draft)
            samples += do_sample + len(draft)
        layout = self._layouts[_bucket_for(tokens, self.plan.limits.buckets)]
        entries = list(map(table_entries, table_updates))
        for cache, changed in enumerate(entries):
            if len(changed) > layout.table_capacity:  # as when a long prompt is admitted
                self._send_table_entries(cache, changed)
                changed.clear()
        return self._command(
            Worker.step,
            layout.bucket,
            layout.pack(chunks, entries, images),
            list(map(list, grammar_masks.items())),
            list(map(list, images)),
            _bucket_for(samples, self._sample_buckets),
            bool(prompt_logprob_positions(chunks)),
        )

    def warm_up(self) -> None:
        """Compiles and runs every program that a request can need. It overwrites block 0, so it must come first."""
        self.set_penalties(0, SamplingParams(), [], [], [])
        for cache in range(caches := len(self.plan.cache_specs)):
            self._send_table_entries(cache, [(0, 0, 0)])
        chunk = Chunk(ScheduledSequence([0], slot=0), start=0, end=1, do_sample=False, admitted=True)
        for layout, sample_bucket in zip_longest(self._layouts.values(), self._sample_buckets):
            layout, sample_bucket = (
                layout or next(iter(self._layouts.values())),
                sample_bucket or self._sample_buckets[0],
            )
            packed = layout.pack([chunk], [[]] * caches, [])
            jax.block_until_ready(self._command(Worker.step, layout.bucket, packed, [], [], sample_bucket, True))
        if images := self.plan.image_config:
            for bucket in self.plan.image_buckets:
                self._encode_in(bucket, images, np.zeros((images.token_side, images.token_side, 3), np.uint8))

    def encode_image(self, images: ImageConfig, pixels: Pixels) -> Float[np.ndarray, "levels tokens hidden"]:
        """Runs the vision tower, and returns the embeddings to the host, so that images hold no HBM between steps."""
        tokens = pixels.size // (3 * images.token_side**2)
        return self._encode_in(_bucket_for(tokens, self.plan.image_buckets), images, pixels)[:, :tokens]

    def set_penalties(
        self, slot: int, params: SamplingParams, prompt: Sequence[int], output: Sequence[int], stops: Collection[int]
    ) -> None:
        """Fills a slot's token counts and logit bias, when a sequence that needs them is admitted."""
        sampler: Any = self.plan.stages[-1].state.sampler
        row = Penalties.row(sampler.penalties.bias.shape[1], params, prompt, output, stops)
        self._command(Worker.set_penalties, slot, *row)

    def reset(self) -> None:
        self._command(Worker.reset)

    def close(self) -> None:
        self._hosts.close()
        self.worker.close()
        self._hosts.leave()

    def _send_table_entries(self, cache: int, entries: Sequence[tuple[int, int, int]]) -> None:
        for first in range(0, len(entries), ENTRIES_PER_COMMAND):
            buffer = np.zeros((ENTRIES_PER_COMMAND, 3), np.int32)
            write_entries(buffer, entries[first : first + ENTRIES_PER_COMMAND])
            self._command(Worker.update_block_table, cache, buffer)

    def _encode_in(self, bucket: int, images: ImageConfig, pixels: Pixels) -> Float[np.ndarray, "levels bucket hidden"]:
        return np.asarray(self._command(Worker.encode_image, bucket, *images.cut_patches(pixels, bucket)))

    def _command(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of the worker on every host, and returns this host's result."""
        with self._hosts.failing_together():  # there is no recovery from a command that only some hosts have run
            self._hosts.send([method.__name__, *arguments])
            return method(self.worker, *arguments)


def follow(worker: Worker, hosts: Hosts) -> None:
    """Runs host 0's commands on another host, until host 0 closes."""
    for name, *arguments in hosts.commands():
        COMMANDS[name](worker, *arguments)
    # The other hosts may still be waiting in a collective for this one's part.
    jax.block_until_ready([stage.state for stage in worker.stages if stage])


def _bucket_for(size: int, buckets: Sequence[int]) -> int:
    """Returns the smallest bucket that holds `size`, or else the largest."""
    return next((bucket for bucket in buckets if bucket >= size), buckets[-1])
