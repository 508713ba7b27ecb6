"""One file a family. Each reads its config.json and declares a `Decoder` whose leaves say what to load."""

from typing import Any

from tpu_serve.errors import CheckpointError
from tpu_serve.models.family import Family
from tpu_serve.models.granite_moe import GraniteMoe
from tpu_serve.models.qwen3_moe import Qwen3Moe
from tpu_serve.validation import reported_as

FAMILIES: dict[str, type[Family]] = {
    "GraniteMoeForCausalLM": GraniteMoe,
    "Qwen3MoeForCausalLM": Qwen3Moe,
}


def parse_family(config: dict[str, Any]) -> Family:
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else None
    if name not in FAMILIES:
        problem = f"the architecture {name!r} is not supported" if name else "config.json names no architectures"
        raise CheckpointError(f"{problem}; the supported ones are {', '.join(FAMILIES)}")
    with reported_as(CheckpointError, "config.json"):
        return FAMILIES[name].model_validate(config)
