"""Makes plans from the config and the safetensors headers alone. Start-up and `tpu-serve plan` both come here."""

from dataclasses import replace
from typing import Any

from tpu_serve.backends.backend import Backend, choose_backend
from tpu_serve.checkpoint.description import read_description
from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.checkpoint.formats.encoding import Quantization
from tpu_serve.checkpoint.loading import abstract_weights, stack_layers
from tpu_serve.checkpoint.matching import Matcher
from tpu_serve.config import EngineConfig
from tpu_serve.devices.hardware import Hardware
from tpu_serve.errors import ConfigError
from tpu_serve.layers.decoder import Decoder
from tpu_serve.operands.weight import FP8, QUANTIZED_ON_LOAD
from tpu_serve.ops.pool import pool_row
from tpu_serve.planning.budget import pool_budget
from tpu_serve.planning.remarks import remarks
from tpu_serve.planning.scratch import encoder_scratch, step_scratch
from tpu_serve.runner.capacity import plan_paging, stage_layers, step_limits
from tpu_serve.runner.images import read_image_config
from tpu_serve.runner.plan import Plan, Stage, State
from tpu_serve.runner.sampling import Sampler
from tpu_serve.sharding.mesh import bytes_per_device, sharded, stage_meshes
from tpu_serve.sharding.rules import ShardingRules

NO_PREPROCESSOR = "The model has no preprocessor_config.json, so it serves only text, without its vision tower."


class Planner:
    """Reads a model once, so that several layouts are quickly tried."""

    def __init__(self, folder: Folder, config: EngineConfig) -> None:
        self.config, self._folder, description = config, folder, read_description(folder, config.load_format == "dummy")
        self.family, self.quantization, self._notes = description.family, description.quantization, description.notes
        _check_quantization(config, self.quantization)
        self.contents = description.contents
        self._matcher = Matcher(self.contents, self.quantization)
        self._matched: dict[Any, tuple[Decoder, list[str]]] = {}
        self._backends: dict[str, Backend] = {}

    def plan(self, hardware: Hardware, **changes: Any) -> Plan:
        """The plan may not fit."""
        config, family = self.config.model_copy(update=changes), self.family
        partition = stage_layers(config, family.num_hidden_layers)
        meshes = stage_meshes(hardware, len(partition), config.tensor_parallel_size)
        backend = self._backend(hardware)
        rules = ShardingRules(config.tensor_parallel_size, backend.alignment, config.enable_expert_parallel)
        sources, notes = self._match(config, backend, rules)
        image_config, limits = read_image_config(self._folder, family, config), step_limits(config, backend)
        if sources.vision and not image_config:
            sources, notes = sources.replace(vision=None), [*notes, NO_PREPROCESSOR]

        dtype = config.activation_dtype
        row = pool_row(family.heads(rules).kv_heads, family.head_size, config.cached_dtype, backend)

        def pool(layers: range, mesh: Any, pages: int, page_size: int) -> Any:
            return sharded(mesh, (len(layers), pages, page_size, row.width), row.dtype, split_axis=3)

        def stage_of(layers: range, mesh: Any) -> Stage:
            """With a pool of one token."""
            stacks = stack_layers(sources.stage(layers), mesh)
            weights, features, sampler = abstract_weights(stacks, mesh), None, None
            scratch = step_scratch(family, rules, backend, limits, weights)
            if weights.head:
                sampler = Sampler.abstract(mesh, limits.sequences, rules.vocabulary(family.vocab_size).width)
            if image_config and layers.start < max(image_config.levels - 1, 1):
                shape = (image_config.levels, limits.tokens, family.hidden_size)
                features = sharded(mesh, shape, backend.buffer_dtype(dtype))
            if image_config and weights.vision:
                tokens = image_config.buckets(config.max_model_len or family.context_length)[-1]
                scratch = max(scratch, encoder_scratch(image_config, tokens, mesh.size, dtype))
            state: Any = (pool(layers, mesh, 1, 1), sampler, features)
            return Stage(layers, mesh, stacks, weights, State(*state), scratch)

        stages = list(map(stage_of, partition, meshes))
        if config.enable_return_routed_experts and not stages[0].weights.expert_layers:
            raise ConfigError("enable_return_routed_experts is set, but this model has no experts")
        room = min(pool_budget(config, hardware, stage) // bytes_per_device(stage.state.pool) for stage in stages)
        cache_size = plan_paging(config, backend, limits, family.context_length, room)
        sized = tuple(
            replace(
                stage,
                state=stage.state._replace(
                    pool=pool(stage.layers, stage.mesh, cache_size.num_blocks, cache_size.block_size)
                ),
            )
            for stage in stages
        )
        plan = Plan(config, hardware, family, image_config, backend, dtype, limits, cache_size, sized, room, ())
        return replace(plan, notes=(*self._notes, *notes, *remarks(plan)))

    def _backend(self, hardware: Hardware) -> Backend:
        if hardware.device_kind not in self._backends:
            chosen = choose_backend(self.config.kernels, hardware.platform, hardware.device_kind, hardware.card)
            self._backends[hardware.device_kind] = chosen
        return self._backends[hardware.device_kind]

    def _match(self, config: EngineConfig, backend: Backend, rules: ShardingRules) -> tuple[Decoder, list[str]]:
        if (key := (backend, rules, config.quantization, config.cached_dtype)) not in self._matched:
            self._matched[key] = self._matcher.match(self.family.declare(rules), self.family.unused, config, backend)
        return self._matched[key]


def _check_quantization(config: EngineConfig, stored: Quantization | None) -> None:
    if stored and config.quantization:
        dtypes = {encoding.dtype for group in stored.groups for encoding in group.encodings[:1]}
        if dtypes != {QUANTIZED_ON_LOAD[config.quantization]}:
            raise ConfigError(
                f"quantization is {config.quantization!r}, but the checkpoint is quantized already, to "
                f"{' and '.join(sorted(dtypes)) or 'its KV cache'}; leave it unset"
            )
    if stored and config.cached_dtype == FP8 and stored.cache_type != "FP8":
        raise ConfigError(
            f"kv_cache_dtype is {config.kv_cache_dtype!r}, but the checkpoint's scales of keys and values are for "
            f"{stored.cache_type}; leave it unset"
        )
    if config.quantize_activations and not (stored or config.quantization):
        raise ConfigError("quantize_activations needs 8-bit weights; set quantization to 'int8' or 'fp8'")
