"""Base classes for parsing a quantization config, which account for each of its keys.

A key is honoured (it is a pydantic field), refused (`UNSUPPORTED`), known not to matter (`ignored_keys`), or else
reported to the user as unknown.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Set
from typing import Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from tpu_serve.checkpoint.formats.encoding import Quantization
from tpu_serve.errors import CheckpointError

ONLINE_TRANSFORM = "needs a transform of the activations at inference; quantize without it"
# These keys are refused under every method, since quantization tools keep their keys when they export to other formats.
UNSUPPORTED = {
    "rotation": ONLINE_TRANSFORM,
    "rotation_config": ONLINE_TRANSFORM,
    "rotation_configs": ONLINE_TRANSFORM,
    "spinquant_config": ONLINE_TRANSFORM,
    "hadamard_config": ONLINE_TRANSFORM,
    "transform_config": ONLINE_TRANSFORM,
    "pre_quant_scale": ONLINE_TRANSFORM,
    "adapter": "adds a low-rank adapter to the weights; merge it into them first",
    "activation": "rounds the activations between layers; quantize the weights only",
    "output_activations": "rounds the outputs of layers; quantize without it",
    "is_marlin_format": "means that the weights are permuted for Marlin; use a checkpoint in the gptq format",
    "moe_sparsity_config": "gives each layer its own number of experts",
    "sub_block_structure": "nests a second level of scales",
    "scale_block_structure": "nests a second level of scales",
    "super_bits": "nests a second level of scales",
    "super_group_size": "nests a second level of scales",
}

Lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def key_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def unsupported_keys(section: Mapping[str, Any], nested: bool = False) -> Iterator[str]:
    """Yields a message for each unsupported key that is set. With `nested`, it also looks in nested objects."""
    for key, value in section.items():
        if value and key in UNSUPPORTED:
            yield f"{key} is {value!r:.80}, which {UNSUPPORTED[key]}"
        elif nested and isinstance(value, dict):
            yield from unsupported_keys(value, nested)


class ConfigSection(BaseModel):
    """One JSON object in a quantization config. Its fields are the keys that are honoured; null counts as absent."""

    model_config = ConfigDict(extra="allow")
    ignored_keys: ClassVar[Set[str]] = frozenset()  # keys that do not change what the stored tensors mean
    aliases: ClassVar[Mapping[str, str]] = {}  # from another tool's name for a field to the field's name

    @classmethod
    def resolve_aliases(cls, section: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the section without nulls and with each alias renamed. Two names for one field must agree."""
        resolved: dict[str, Any] = {}
        for key, value in section.items():
            name = cls.aliases.get(key, key)
            if value is not None and differ(resolved.setdefault(name, value), value):
                both = " and ".join(other for other in section if cls.aliases.get(other, other) == name)
                raise CheckpointError(f"the quantization keys {both} disagree: {resolved[name]!r:.80} or {value!r:.80}")
        return resolved

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, section: Any) -> Any:
        if not isinstance(section, Mapping):
            return section
        for problem in unsupported_keys({key: value for key, value in section.items() if key not in cls.model_fields}):
            raise ValueError(problem)
        return cls.resolve_aliases(section)

    def unknown_keys(self) -> Iterator[str]:
        """Yields the keys, here and in nested sections, that are not honoured, ignored or refused."""
        yield from (key for key in self.model_extra or () if key not in self.ignored_keys and key not in UNSUPPORTED)
        for name in type(self).model_fields:
            value = getattr(self, name)
            children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            yield from (
                f"{name}.{key}" for each in children if isinstance(each, ConfigSection) for key in each.unknown_keys()
            )


class MethodConfig(ConfigSection):
    """The whole `quantization_config` of one quantization method."""

    @abstractmethod
    def quantization(self) -> Quantization:
        """Translates the config into the encodings that its modules may have."""


def differ(first: Any, second: Any) -> bool:
    """Returns whether two values differ other than in case, since tools write both GEMM and gemm."""
    return first != second and str(first).lower() != str(second).lower()
