"""`Plan`: everything that is decided before a weight is read. `planning` makes it, and the runner carries it out."""

from dataclasses import dataclass
from typing import NamedTuple

from jax.sharding import Mesh
from jaxtyping import Array, Shaped

from tpu_serve.backends.backend import Backend
from tpu_serve.config import EngineConfig
from tpu_serve.devices.hardware import Hardware
from tpu_serve.layers.decoder import BlockTables, Caches, Decoder
from tpu_serve.models.family import Family
from tpu_serve.ops.caches import CacheSize, CacheSpec
from tpu_serve.ops.operation import Operation, operations_in
from tpu_serve.runner.images import ImageConfig
from tpu_serve.runner.sampling import SamplerState
from tpu_serve.sharding.mesh import local_shards


@dataclass(frozen=True)
class StepLimits:
    sequences: int  # the most that run at once, over all the steps in flight; each has a slot
    step_sequences: int  # the most in one step
    buckets: tuple[int, ...]  # the lengths that the token axis is padded to; each has a compiled program
    logit_rows: int  # the most rows of logits that exist at once
    draft_tokens: int  # the most speculative tokens for one sequence in one step

    @property
    def tokens(self) -> int:
        return self.buckets[-1]

    @property
    def samples(self) -> int:
        """The most tokens that a step samples."""
        return min(self.step_sequences * (1 + self.draft_tokens), self.tokens)

    @property
    def sample_buckets(self) -> tuple[int, ...]:
        """The numbers of rows that the sampler takes at once. Each has a compiled program."""
        return tuple(sorted({min(self.logit_rows // divisor, self.samples) for divisor in (16, 4, 1)}))


class State(NamedTuple):
    """The arrays that a stage's programs change. They are donated, so each change is made in place."""

    caches: Caches
    block_tables: BlockTables
    sampler: SamplerState | None  # only the last stage has it
    image_embeddings: Shaped[Array, "levels tokens hidden"] | None  # for the step, in the stages that use them

    @property
    def buffers(self) -> "State":
        """Everything but the caches."""
        return self._replace(caches=Caches())


@dataclass(frozen=True)
class Stage:
    """One pipeline stage. Without pipeline parallelism, the whole model is a single stage."""

    layers: range
    mesh: Mesh  # abstract, if the hardware is absent
    sources: Decoder  # its leaves say where in the checkpoint the weights come from
    weights: Decoder  # its leaves are abstract arrays with shardings
    state: State  # abstract too
    scratch_bytes: int  # an upper estimate for each device


@dataclass(frozen=True)
class Plan:
    config: EngineConfig
    hardware: Hardware
    family: Family
    image_config: ImageConfig | None
    backend: Backend
    limits: StepLimits
    cache_size: CacheSize
    stages: tuple[Stage, ...]
    cacheable_tokens: int  # the most that every stage has memory for; negative if the weights alone do not fit
    notes: tuple[str, ...]  # the choices that the user should be told of

    @property
    def dtype(self) -> str:
        return self.config.activation_dtype

    @property
    def fits(self) -> bool:
        return self.cache_size.tokens <= self.cacheable_tokens

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """Every kind of cache in the model. The scheduler's managers and the batch's table updates have this order."""
        return tuple(dict.fromkeys(spec for stage in self.stages for spec in stage.state.caches))

    @property
    def operations(self) -> list[Operation]:
        """The operations of every kind of layer in every stage, with the shapes that one device holds."""
        return operations_in([local_shards(stage.weights) for stage in self.stages])

    @property
    def async_scheduling(self) -> bool:
        """Whether scheduling is asynchronous: a step is queued before the host has read the previous one's tokens."""
        chosen = self.config.async_scheduling
        return len(self.stages) == 1 and (self.backend.platform != "cpu" if chosen is None else chosen)

    @property
    def image_buckets(self) -> tuple[int, ...]:
        return self.image_config.buckets(self.cache_size.max_model_len) if self.image_config else ()
