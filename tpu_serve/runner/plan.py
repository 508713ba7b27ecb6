"""Everything that is decided before a weight is read, from the config and the safetensors headers alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Shaped

from tpu_serve.checkpoint.contents import read_contents
from tpu_serve.checkpoint.folder import Folder
from tpu_serve.checkpoint.formats import parse_quantization
from tpu_serve.checkpoint.formats.encoding import Quantization
from tpu_serve.checkpoint.loading import abstract_weights, stack_layers
from tpu_serve.checkpoint.matching import Matcher
from tpu_serve.checkpoint.schemes import QUANTIZED_ON_LOAD
from tpu_serve.config import EngineConfig
from tpu_serve.errors import ConfigError
from tpu_serve.layers.decoder import Decoder
from tpu_serve.models import parse_family
from tpu_serve.models.family import Family
from tpu_serve.ops.attention import Pool, pool_width
from tpu_serve.ops.backend import Backend, choose_backend
from tpu_serve.runner.capacity import Paging, StepLimits, plan_paging, step_limits
from tpu_serve.runner.imaging import Imaging, read_imaging
from tpu_serve.runner.sampling import MASK_BITS, Adjustments, Masks
from tpu_serve.sharding.mesh import bytes_per_device, make_mesh, sharded
from tpu_serve.sharding.rules import Rules
from tpu_serve.weight import Weight

CPU_POOL_BYTES = 10**9


class State(NamedTuple):
    """What the step changes. It is donated, so each change is made in place."""

    pool: Pool
    adjustments: Adjustments
    masks: Masks
    features: Shaped[Array, "levels tokens hidden"] | None  # of the step's image tokens


@dataclass(frozen=True)
class Plan:
    family: Family
    imaging: Imaging | None
    mesh: Mesh
    backend: Backend
    dtype: str
    limits: StepLimits
    paging: Paging
    stacks: Decoder  # where the weights come from
    weights: Decoder  # abstract, with shardings
    state: State  # abstract, with shardings
    scratch_bytes: int  # an upper estimate, for each device
    notes: tuple[str, ...]  # the choices that a user should hear of


def make_plan(folder: Folder, config: EngineConfig, devices: Sequence[Any]) -> Plan:
    """`devices` may be those of a compile-only topology."""
    settings = folder.read_json("config.json")
    family, quantization = parse_family(settings), parse_quantization(settings)
    _check_quantization(config, quantization)
    mesh = make_mesh(devices, config.tensor_parallel_size)
    backend = choose_backend(config.kernels, devices[0].platform, devices[0].device_kind)
    rules = Rules(mesh.size, backend.alignment, config.enable_expert_parallel)

    contents = None if config.load_format == "dummy" else read_contents(folder)
    sources, skipped = Matcher(contents, quantization, config, backend).match(family.declare(rules), family.unused)
    imaging = read_imaging(folder, family, config)
    stacks = stack_layers(sources, mesh)
    weights = abstract_weights(stacks, mesh)

    dtype = "bfloat16" if config.dtype == "auto" else config.dtype
    kv_dtype = backend.buffer_dtype(dtype if config.kv_cache_dtype == "auto" else config.kv_cache_dtype)
    width = pool_width(family.heads(rules).kv_heads, family.head_size, backend)

    def pool(pages: int, page_size: int) -> Any:
        return sharded(mesh, (family.num_hidden_layers, pages, page_size, width), kv_dtype, split_axis=3)

    limits = step_limits(config, backend)
    local_vocab = rules.vocabulary(family.vocab_size).width
    adjustments = Adjustments.abstract(mesh, limits.sequences, local_vocab)
    masks: Any = sharded(mesh, (limits.sequences, local_vocab // MASK_BITS), "uint32", split_axis=1)
    features: Any = None
    scratch = _scratch_bytes(family, limits, local_vocab, mesh.size)
    if imaging:
        features = sharded(mesh, (imaging.levels, limits.tokens, family.hidden_size), backend.buffer_dtype(dtype))
        scratch = max(scratch, _encoder_bytes(imaging, config.max_model_len or family.context_length, mesh.size, dtype))
    budget = _pool_budget(config, backend, mesh, bytes_per_device((weights, adjustments, masks, features)), scratch)
    token_bytes = bytes_per_device(pool(1, 1))
    paging = plan_paging(config, backend, limits.sequences, family.context_length, budget, token_bytes)
    state = State(pool(paging.pages, paging.page_size), adjustments, masks, features)

    notes = [
        f"Running {backend} on {mesh.size} {backend.platform} device(s): {_arithmetic(weights, dtype)}. Each holds "
        f"{_bytes(bytes_per_device(weights))} of weights and {_bytes(bytes_per_device(state.pool))} of KV cache "
        f"({paging.pages * paging.page_size} tokens).",
        *skipped,
    ]
    if not config.max_model_len and paging.max_model_len < family.context_length:
        notes.append(
            f"max_model_len is {paging.max_model_len}, not the model's {family.context_length}, to fit the KV cache."
        )
    if "gpu_memory_utilization" in config.model_fields_set and backend.platform == "cpu":
        notes.append("gpu_memory_utilization has no effect on a CPU; kv_cache_memory_bytes sizes the KV cache.")
    given = config.model_fields_set & {"limit_mm_per_prompt", "mm_processor_kwargs", "allowed_media_domains"}
    notes += [f"{name} has no effect, as this model reads only text." for name in sorted(given) if not imaging]
    return Plan(family, imaging, mesh, backend, dtype, limits, paging, stacks, weights, state, scratch, tuple(notes))


def _check_quantization(config: EngineConfig, stored: Quantization | None) -> None:
    if stored and config.quantization:
        dtypes = {group.encodings[0].dtype for group in stored.groups}
        if dtypes != {QUANTIZED_ON_LOAD[config.quantization]}:
            raise ConfigError(
                f"quantization is {config.quantization!r}, but the checkpoint is quantized already, to "
                f"{' and '.join(sorted(dtypes)) or 'its KV cache'}; leave it unset"
            )
    if config.quantize_activations and not (stored or config.quantization):
        raise ConfigError("quantize_activations needs 8-bit weights; set quantization to 'int8' or 'fp8'")


def _scratch_bytes(family: Family, limits: StepLimits, local_vocab: int, devices: int) -> int:
    """A few float32 copies of the largest temporaries: the feed-forward layer's rows, and the logits."""
    widest = max((family.rows_per_token + 2) * family.hidden_size, family.intermediate_size // devices)
    return 4 * (3 * limits.tokens * widest + 12 * limits.logit_rows * local_vocab)


def _encoder_bytes(imaging: Imaging, max_model_len: int, devices: int, dtype: str) -> int:
    """Likewise, for the largest image: some rows of a patch's width, this device's hidden units, and the features."""
    vision, tokens = imaging.vision, imaging.buckets(max_model_len)[-1]
    of_patch = 10 * vision.hidden_size + 2 * (vision.intermediate_size + 3 * vision.hidden_size) // devices
    of_token = vision.spatial_merge_size**2 * of_patch + 2 * imaging.levels * vision.out_hidden_size
    return tokens * of_token * jnp.dtype(dtype).itemsize


def _pool_budget(config: EngineConfig, backend: Backend, mesh: Mesh, resident: int, scratch: int) -> int:
    if backend.platform == "cpu":
        return config.kv_cache_memory_bytes or CPU_POOL_BYTES // mesh.size
    memory = backend.chip.hbm_bytes if backend.chip else mesh.local_devices[0].memory_stats()["bytes_limit"]
    allowed = memory if config.kv_cache_memory_bytes else int(memory * config.gpu_memory_utilization)
    free = allowed - resident - scratch
    if free < (config.kv_cache_memory_bytes or 1):
        cache = f" and {_bytes(config.kv_cache_memory_bytes)} of KV cache" if config.kv_cache_memory_bytes else ""
        raise ConfigError(
            f"each device would hold {_bytes(resident)} of weights{cache} beside {_bytes(scratch)} of scratch, but may "
            f"use {_bytes(allowed)}; raise tensor_parallel_size, or use a quantized checkpoint"
        )
    return config.kv_cache_memory_bytes or free


def _arithmetic(weights: Decoder, dtype: str) -> str:
    leaves = jax.tree.leaves(weights.blocks, is_leaf=lambda node: isinstance(node, Weight))
    schemes = {leaf.scheme for leaf in leaves if isinstance(leaf, Weight) and leaf.scales is not None}
    described = (f"{s.dtype} weights by {s.dtype if s.quantize_activations else dtype} activations" for s in schemes)
    return ", ".join(sorted(described)) or f"unquantized weights by {dtype} activations"


def _bytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 10**8 else f"{size / 1e6:.1f} MB"
