"""What a user should hear of a plan: choices that were made for them, and settings that have no effect."""

from tpu_serve.operands.weight import FP8, weights_in
from tpu_serve.planning.budget import scarcity, usable_bytes
from tpu_serve.planning.report import in_units
from tpu_serve.runner.plan import Plan


def remarks(plan: Plan) -> list[str]:
    config, notes, longest = plan.config, [], plan.family.context_length
    if plan.fits and not config.max_model_len and plan.cache_size.max_model_len < longest:
        notes.append(
            f"max_model_len is {plan.cache_size.max_model_len}, not the model's {longest}, to fit the KV cache."
        )
    if plan.hardware.memory and (used := len(plan.stages) * config.tensor_parallel_size) < plan.hardware.count:
        notes.append(f"This uses {used} of the {plan.hardware.count} devices; see tensor_parallel_size.")
    if not config.kv_cache_memory_bytes and (cause := scarcity(config, plan.hardware)):
        usable = in_units(usable_bytes(config, plan.hardware) or 0)
        notes.append(f"Each device gives {usable}, which is less than gpu_memory_utilization asks, as {cause}.")
    if (card := plan.backend.card) and not card.has_fp8 and _has_fp8_weights_only(plan):
        notes.append(f"{card.name} has no FP8 arithmetic, so FP8 is for the weights only; they are widened exactly.")
    if config.async_scheduling is not None and len(plan.stages) > 1:
        notes.append("async_scheduling has no effect with pipeline stages, which always have a step each in flight.")
    if drafts := plan.limits.draft_tokens:
        notes.append(f"Prompt lookup drafts up to {drafts} token(s) a sequence, except for structured outputs.")
    if "gpu_memory_utilization" in config.model_fields_set and plan.backend.platform == "cpu":
        notes.append("gpu_memory_utilization has no effect on a CPU; kv_cache_memory_bytes sizes the KV cache.")
    given = config.model_fields_set & {"limit_mm_per_prompt", "mm_processor_kwargs", "allowed_media_domains"}
    return notes + [
        f"{name} has no effect, as this model reads only text." for name in sorted(given) if not plan.image_config
    ]


def _has_fp8_weights_only(plan: Plan) -> bool:
    schemes = {weight.scheme for weight in weights_in([stage.weights for stage in plan.stages])}
    return any(scheme.dtype == FP8 and not scheme.quantize_activations for scheme in schemes)
