"""Everything that is decided before a weight is read. `planning` makes it, and the runner carries it out."""

from dataclasses import dataclass
from typing import NamedTuple

from jax.sharding import Mesh
from jaxtyping import Array, Shaped

from tpu_serve.backends.backend import Backend
from tpu_serve.config import EngineConfig
from tpu_serve.devices.hardware import Hardware
from tpu_serve.layers.decoder import Decoder
from tpu_serve.models.family import Family
from tpu_serve.ops.pool import Pool
from tpu_serve.runner.capacity import CacheSize, StepLimits
from tpu_serve.runner.images import ImageConfig
from tpu_serve.runner.sampling import Sampler


class State(NamedTuple):
    """What a stage's step changes. It is donated, so each change is made in place."""

    pool: Pool
    sampler: Sampler | None  # in the last stage
    features: Shaped[Array, "levels tokens hidden"] | None  # of the step's image tokens, in the stages that add them


@dataclass(frozen=True)
class Stage:
    layers: range
    mesh: Mesh  # abstract, if the hardware has no devices
    stacks: Decoder  # where the weights come from
    weights: Decoder  # abstract, with shardings
    state: State  # likewise
    scratch_bytes: int  # an upper estimate, for each device


@dataclass(frozen=True)
class Plan:
    config: EngineConfig
    hardware: Hardware
    family: Family
    image_config: ImageConfig | None
    backend: Backend
    dtype: str
    limits: StepLimits
    cache_size: CacheSize
    stages: tuple[Stage, ...]
    room: int  # the most tokens that every stage could cache; it is negative if the weights alone are too much
    notes: tuple[str, ...]  # the choices that a user should hear of

    @property
    def fits(self) -> bool:
        return self.cache_size.tokens <= self.room

    @property
    def runs_ahead(self) -> bool:
        """Whether a step is queued before the host has read the one before. Stages overlap in their own way."""
        chosen = self.config.async_scheduling
        return len(self.stages) == 1 and (self.backend.platform != "cpu" if chosen is None else chosen)

    @property
    def image_buckets(self) -> tuple[int, ...]:
        return self.image_config.buckets(self.cache_size.max_model_len) if self.image_config else ()
