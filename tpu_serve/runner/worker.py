"""`Worker`: one host's weights, state and compiled programs, and the commands that run them.

Every host gets the same commands in the same order, so their arguments are plain data. No command waits for a device.
Each device works through its own queue in order, which lets pipeline stages overlap, and makes it safe to reuse a KV
cache block while earlier steps are still in flight.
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
from tpu_serve.layers.feed_forward import Hidden
from tpu_serve.ops.caches import CacheSpec
from tpu_serve.runner.batch import ImageSpans, TableEntries, update_table
from tpu_serve.runner.handoff import Handoff
from tpu_serve.runner.head import compile_prompt_logprobs, compile_sample
from tpu_serve.runner.logprobs import Logprobs
from tpu_serve.runner.plan import Plan, Stage, State
from tpu_serve.runner.sampling import Penalties
from tpu_serve.runner.step import LastStageOutput, compile_step
from tpu_serve.sharding.mesh import allocate_zeros, place, put_rows, replicate, shardings_of

GrammarMasks = Sequence[tuple[int, bytes]]  # each with its slot


class StepOutput(NamedTuple):
    tokens: Int32[Array, " samples"]
    logprobs: Logprobs
    prompt_logprobs: Logprobs | None
    routes: Int32[Array, "moe_layers bucket top_k"] | None


class Worker:
    def __init__(self, plan: Plan) -> None:
        """Loads the stages that have devices on this host. The others are None."""
        self.plan = plan
        self.stages = [_LoadedStage(plan, stage) if stage.mesh.local_devices else None for stage in plan.stages]
        self._handoff = cache(partial(Handoff, plan))

    def step(
        self,
        bucket: int,
        packed: Int32[np.ndarray, " size"],
        masks: GrammarMasks,
        images: ImageSpans,
        sample_bucket: int,
        has_prompt_logprobs: bool,
    ) -> StepOutput | None:
        """Queues a packed batch on each stage in turn, and then the LM head. The last stage's hosts get a result."""
        output: Any = None
        for index, stage in enumerate(self.stages):
            output = self._handoff(index, bucket)(output) if index else None
            if stage:
                stage.set_grammar_masks(masks)
                stage.set_image_embeddings(images)
                output = stage.step(bucket, packed, output)
        return last.run_head(output, sample_bucket, has_prompt_logprobs) if (last := self.stages[-1]) else None

    def update_block_table(self, cache_index: int, entries: TableEntries) -> None:
        for stage in filter(None, self.stages):
            stage.update_block_table(self.plan.cache_specs[cache_index], entries)

    def set_penalties(
        self, slot: int, history: Int32[np.ndarray, "1 vocab"], bias: Float32[np.ndarray, "1 vocab"]
    ) -> None:
        if last := self.stages[-1]:
            last.set_penalties(slot, history, bias)

    def encode_image(
        self, bucket: int, patches: UInt8[np.ndarray, "patches values"], grid: Int32[np.ndarray, " 2"]
    ) -> Float[Array, "levels tokens hidden"] | None:
        return last.encode_image(bucket, patches, grid) if (last := self.stages[-1]) else None

    def reset(self) -> None:
        """Replaces the state with zeros, since a step that was interrupted may have consumed its donated buffers."""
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
    """One stage's arrays on the devices. Each of its programs is compiled when it is first used."""

    def __init__(self, plan: Plan, stage: Stage) -> None:
        if plan.config.load_format == "dummy":
            weights = dummy_weights(stage.weights)
        else:
            weights = load_weights(stage.sources, stage.mesh, plan.backend.loads_in_place, plan.config.use_tqdm_on_load)
        self.plan, self.head, self.vision = stage, weights.head, weights.vision
        self.weights = weights.replace(vision=None, head=None)
        self.state: State = allocate_zeros(stage.state)
        self._step = cache(partial(compile_step, plan, stage))
        self._update_table = {
            spec: jax.jit(update_table, donate_argnums=0, out_shardings=table.sharding)
            for spec, table in stage.state.block_tables.items()
        }
        if images := plan.image_config:
            encoder = partial(images.compile_encoder, stage.weights.vision, stage.mesh, plan.backend, plan.dtype)
            self._encoder = cache(encoder)
        if sampler := stage.state.sampler:
            self._sample = cache(partial(compile_sample, plan))
            self._prompt_logprobs = cache(partial(compile_prompt_logprobs, plan))
            self._row_shardings = shardings_of(sampler.penalties)
            self._put_row = jax.jit(put_rows, donate_argnums=0, out_shardings=self._row_shardings)

    def step(self, bucket: int, packed: Int32[np.ndarray, " size"], hidden: Hidden | None) -> LastStageOutput | Hidden:
        sampler, batch = self.state.sampler, replicate(packed, self.plan.mesh)
        previous = hidden if self.plan.layers.start else sampler and sampler.last_tokens
        state, output = self._step(bucket)(self.weights, self.state._replace(sampler=None), batch, previous)
        self.state = state._replace(sampler=sampler)
        return output

    def run_head(self, output: LastStageOutput, sample_bucket: int, has_prompt_logprobs: bool) -> StepOutput:
        prompt_logprobs = self._prompt_logprobs()(self.head, output.head_inputs) if has_prompt_logprobs else None
        sampler, (tokens, logprobs) = self._sample(sample_bucket)(self.head, self.state.sampler, output.head_inputs)
        self.state = self.state._replace(sampler=sampler)
        return StepOutput(tokens, logprobs, prompt_logprobs, output.routes)

    def encode_image(
        self, bucket: int, patches: UInt8[np.ndarray, "patches values"], grid: Int32[np.ndarray, " 2"]
    ) -> Float[Array, "levels tokens hidden"]:
        return self._encoder(bucket)(self.vision, *(replicate(array, self.plan.mesh) for array in (patches, grid)))

    def update_block_table(self, spec: CacheSpec, entries: TableEntries) -> None:
        if spec in (tables := self.state.block_tables):
            tables[spec] = self._update_table[spec](tables[spec], replicate(entries, self.plan.mesh))

    def set_penalties(self, slot: int, *row: Any) -> None:
        if sampler := self.state.sampler:
            placed = jax.tree.map(place, Penalties(*row), self._row_shardings)
            penalties = self._put_row(sampler.penalties, placed, np.int32(slot))
            self.state = self.state._replace(sampler=sampler._replace(penalties=penalties))

    def set_grammar_masks(self, masks: GrammarMasks) -> None:
        """A mask is cut or padded to the model's vocabulary, since the tokenizer's may be smaller or larger."""
        if masks and (sampler := self.state.sampler):
            rows = np.zeros(sampler.grammar_masks.shape, sampler.grammar_masks.dtype)
            for slot, mask in masks:
                row = rows[slot].view(np.uint8)
                row[: len(mask)] = np.frombuffer(mask, np.uint8)[: len(row)]
            placed = place(rows, sampler.grammar_masks.sharding)
            self.state = self.state._replace(sampler=sampler._replace(grammar_masks=placed))

    def set_image_embeddings(self, images: ImageSpans) -> None:
        if images and (old := self.state.image_embeddings) is not None:
            rows = np.zeros(old.shape, old.dtype)
            for first, embeddings in images:
                rows[:, first:][:, : embeddings.shape[1]] = embeddings.view(old.dtype)
            self.state = self.state._replace(image_embeddings=place(rows, old.sharding))


def _delete(arrays: object) -> None:
    for array in jax.tree.leaves(arrays):
        if not array.is_deleted():
            array.delete()
