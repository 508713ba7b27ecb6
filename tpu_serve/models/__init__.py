"""The model families, one file each. A family reads config.json, and declares a `Decoder` of weight specs."""

from typing import Any

from tpu_serve.errors import CheckpointError
from tpu_serve.models.dense import Llama, Qwen2, Qwen3
from tpu_serve.models.family import Family
from tpu_serve.models.glm4_moe import Glm4Moe
from tpu_serve.models.granite_moe import GraniteMoe
from tpu_serve.models.mixtral import Mixtral
from tpu_serve.models.qwen3_moe import Qwen3Moe
from tpu_serve.models.qwen3_vl_moe import Qwen3VlMoe
from tpu_serve.validation import reported_as

FAMILIES: dict[str, type[Family]] = {
    "Glm4MoeForCausalLM": Glm4Moe,
    "GraniteMoeForCausalLM": GraniteMoe,
    "LlamaForCausalLM": Llama,
    "MixtralForCausalLM": Mixtral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VlMoe,
}


def parse_family(config: dict[str, Any]) -> Family:
    """Picks the family by config.json's architecture, and validates the config against it."""
    names, known = config.get("architectures"), f"the supported architectures are {', '.join(FAMILIES)}"
    name = str(names[0]) if isinstance(names, list) and names else None
    family = FAMILIES.get(name or "")
    if not family:
        problem = f"the architecture {name!r} is not supported" if name else "config.json names no architectures"
        raise CheckpointError(f"{problem}; {known}")
    # A config may keep auto_map from before transformers knew its model. Its model_type is then the usual one.
    if config.get("auto_map") and (model_type := config.get("model_type")) != family.model_type:
        raise CheckpointError(
            f"this {name} has the model_type {model_type!r:.80}, not {family.model_type!r}, so it is a variant that "
            "the remote code in config.json's auto_map defines, which is never run"
        )
    with reported_as(CheckpointError, "config.json"):
        return family.model_validate(config)
