"""What a config says of quantization. Each method has a reader, which refuses whatever cannot be run exactly."""

from typing import Any

from tpu_serve.checkpoint.formats.compressed_tensors import CompressedTensors
from tpu_serve.checkpoint.formats.encoding import Method, Quantization
from tpu_serve.checkpoint.formats.methods import Awq, Fp8, Gptq
from tpu_serve.errors import CheckpointError
from tpu_serve.validation import reported_as

METHODS: dict[str, type[Method]] = {"compressed-tensors": CompressedTensors, "fp8": Fp8, "awq": Awq, "gptq": Gptq}


def parse_quantization(config: dict[str, Any]) -> Quantization | None:
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
    sections = (holder.get(key) for holder in holders for key in ("quantization_config", "compression_config"))
    if not (section := next(filter(None, sections), None)):
        return None
    method = str(section.get("quant_method") if isinstance(section, dict) else None).lower().replace("_", "-")
    if method not in METHODS:
        raise CheckpointError(
            f"the quantization method {method!r} is not supported; use a checkpoint in {', '.join(METHODS)}, "
            "or a plain one with quantization='int8' or 'fp8'"
        )
    with reported_as(CheckpointError, f"this {method} checkpoint is not supported"):
        return METHODS[method].model_validate(section).quantization()
