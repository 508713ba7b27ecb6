"""Makes plans from the config and the safetensors headers alone. Start-up and `tpu-serve plan` both use it."""

from dataclasses import replace
from typing import Any

from jax.sharding import Mesh

from tpu_serve.backends import choose_backend
from tpu_serve.backends.backend import Backend
from tpu_serve.checkpoint.description import read_description
from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.checkpoint.formats.encoding import Quantization
from tpu_serve.checkpoint.loading import abstract_weights, stack_layers
from tpu_serve.checkpoint.matching import Matcher
from tpu_serve.config import EngineConfig
from tpu_serve.devices.hardware import Hardware
from tpu_serve.errors import ConfigError
from tpu_serve.layers.decoder import BlockTables, Caches, Decoder
from tpu_serve.operands.weight import FP8, QUANTIZED_ON_LOAD, weights_in
from tpu_serve.planning import capacity, memory
from tpu_serve.runner.images import ImageConfig, read_image_config
from tpu_serve.runner.plan import Plan, Stage, State, StepLimits
from tpu_serve.runner.sampling import SamplerState
from tpu_serve.sharding.mesh import local_shards, sharded, stage_meshes
from tpu_serve.sharding.rules import ShardingRules

NO_PREPROCESSOR = "The model has no preprocessor_config.json, so it serves only text, without its vision tower."


class Planner:
    """Reads a model's description once, so that several layouts can be tried quickly."""

    def __init__(self, folder: Folder, config: EngineConfig) -> None:
        self.config, self._folder, description = config, folder, read_description(folder, config.load_format == "dummy")
        self.family, self.quantization, self._notes = description.family, description.quantization, description.notes
        _check_quantization(config, self.quantization)
        self.contents = description.contents
        self._matcher = Matcher(self.contents, self.quantization)
        self._matched: dict[Any, tuple[Decoder, list[str]]] = {}
        self._backends: dict[str, Backend] = {}

    def plan(self, hardware: Hardware, **changes: Any) -> Plan:
        """Makes the plan for this hardware, with some settings changed. The result need not fit."""
        config, family = self.config.model_copy(update=changes), self.family
        partition = capacity.stage_layers(config, family.num_hidden_layers)
        meshes = stage_meshes(hardware, len(partition), config.tensor_parallel_size)
        backend = self._backend(hardware)
        sources, notes = self._match(config, backend)
        images, limits = read_image_config(self._folder, family, config), capacity.step_limits(config, backend)
        if sources.vision and not images:
            sources, notes = sources.replace(vision=None), [*notes, NO_PREPROCESSOR]
        stages = [
            self._stage(sources, layers, mesh, images, limits, config, backend)
            for layers, mesh in zip(partition, meshes, strict=True)
        ]
        if config.enable_return_routed_experts and not stages[0].weights.experts_per_token:
            raise ConfigError("enable_return_routed_experts is set, but this model has no experts")

        # The block tables depend on the caches' size, and take memory from them. The second round accounts for that.
        for is_second_round in (False, True):
            tokens = min(
                memory.cacheable_tokens(stage, limits.sequences, config, hardware, backend) for stage in stages
            )
            if is_second_round and tokens < 0:
                break  # keep the tables that do not fit, so that the report shows why
            size = capacity.cache_size(config, backend, limits, family.context_length, tokens)
            stages = [memory.with_caches(stage, size, config, backend) for stage in stages]
        plan = Plan(config, hardware, family, images, backend, limits, size, tuple(stages), tokens, ())
        return replace(plan, notes=(*self._notes, *notes, *_notes_on(plan)))

    def _backend(self, hardware: Hardware) -> Backend:
        if hardware.device_kind not in self._backends:
            chosen = choose_backend(self.config.kernels, hardware.platform, hardware.device_kind, hardware.card)
            self._backends[hardware.device_kind] = chosen
        return self._backends[hardware.device_kind]

    def _match(self, config: EngineConfig, backend: Backend) -> tuple[Decoder, list[str]]:
        """Declares the model, and finds each of its weights in the checkpoint."""
        rules = ShardingRules(config.tensor_parallel_size, backend.alignment, config.enable_expert_parallel)
        if (key := (backend, rules, config.quantization, config.cache_dtype)) not in self._matched:
            self._matched[key] = self._matcher.match(self.family.declare(rules), self.family.unused, config, backend)
        return self._matched[key]

    def _stage(
        self,
        sources: Decoder,
        layers: range,
        mesh: Mesh,
        images: ImageConfig | None,
        limits: StepLimits,
        config: EngineConfig,
        backend: Backend,
    ) -> Stage:
        """Plans everything of a stage except its caches, which get the memory that is left."""
        stacks, dtype = stack_layers(sources.stage(layers), mesh), config.activation_dtype
        weights = abstract_weights(stacks, mesh)
        scratch = memory.step_scratch_bytes(weights, limits, backend, config)
        sampler: SamplerState | None = None
        embeddings: Any = None
        if weights.head:
            sampler = SamplerState.abstract(mesh, limits.sequences, local_shards(weights.head).local_vocab)
        if images and layers.start < max(images.levels - 1, 1):
            shape = (images.levels, limits.tokens, self.family.hidden_size)
            embeddings = sharded(mesh, shape, backend.buffer_dtype(dtype))
        if images and weights.vision:
            largest = images.buckets(config.max_model_len or self.family.context_length)[-1]
            scratch = max(scratch, images.encoder_scratch_bytes(largest, mesh.size, dtype))
        state = State(Caches(), BlockTables(), sampler, embeddings)
        return Stage(layers, mesh, stacks, weights, state, scratch + memory.FIXED_SCRATCH_BYTES)


def _check_quantization(config: EngineConfig, stored: Quantization | None) -> None:
    """Refuses settings that contradict how the checkpoint is quantized."""
    if stored and config.quantization:
        dtypes = {encoding.dtype for group in stored.groups for encoding in group.encodings[:1]}
        if dtypes != {QUANTIZED_ON_LOAD[config.quantization]}:
            raise ConfigError(
                f"quantization is {config.quantization!r}, but the checkpoint is quantized already, to "
                f"{' and '.join(sorted(dtypes)) or 'its KV cache'}; leave it unset"
            )
    if stored and config.cache_dtype == FP8 and stored.cache_type != "FP8":
        raise ConfigError(
            f"kv_cache_dtype is {config.kv_cache_dtype!r}, but the checkpoint's scales of keys and values are for "
            f"{stored.cache_type}; leave it unset"
        )
    if config.quantize_activations and not (stored or config.quantization):
        raise ConfigError("quantize_activations needs 8-bit weights; set quantization to 'int8' or 'fp8'")


def _notes_on(plan: Plan) -> list[str]:
    """Lists the choices that were made for the user, and the settings that have no effect."""
    config, notes, length, longest = plan.config, [], plan.cache_size.max_model_len, plan.family.context_length
    if plan.fits and not config.max_model_len and length < longest:
        notes.append(f"max_model_len is {length}, not the model's {longest}, to fit the KV cache.")
    if plan.hardware.memory and (used := len(plan.stages) * config.tensor_parallel_size) < plan.hardware.count:
        notes.append(f"This uses {used} of the {plan.hardware.count} devices; see tensor_parallel_size.")
    if not config.kv_cache_memory_bytes and (cause := memory.why_less_is_usable(config, plan.hardware)):
        usable = memory.format_bytes(memory.usable_bytes(config, plan.hardware) or 0)
        notes.append(f"Each device gives {usable}, which is less than gpu_memory_utilization asks, as {cause}.")
    if (card := plan.backend.card) and not card.has_fp8 and _has_weight_only_fp8(plan):
        notes.append(f"{card.name} has no FP8 arithmetic, so FP8 is for the weights only; they are widened exactly.")
    if config.async_scheduling is not None and len(plan.stages) > 1:
        notes.append("async_scheduling has no effect with pipeline stages, which always have a step each in flight.")
    if drafts := plan.limits.draft_tokens:
        notes.append(f"Prompt lookup drafts up to {drafts} token(s) a sequence, except for structured outputs.")
    if "gpu_memory_utilization" in config.model_fields_set and plan.backend.platform == "cpu":
        notes.append("gpu_memory_utilization has no effect on a CPU; kv_cache_memory_bytes sizes the KV cache.")
    if not plan.image_config:
        given = config.model_fields_set & {"limit_mm_per_prompt", "mm_processor_kwargs", "allowed_media_domains"}
        notes += [f"{name} has no effect, as this model reads only text." for name in sorted(given)]
    return notes


def _has_weight_only_fp8(plan: Plan) -> bool:
    schemes = {weight.scheme for weight in weights_in([stage.weights for stage in plan.stages])}
    return any(scheme.dtype == FP8 and not scheme.quantize_activations for scheme in schemes)
