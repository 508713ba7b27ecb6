"""Accounts for every key of a quantization config: it is honoured, refused, known to be harmless, or reported."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Set
from typing import Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from tpu_serve.checkpoint.formats.encoding import Quantization
from tpu_serve.errors import CheckpointError

ONLINE_TRANSFORM = "needs a transform of the activations at inference; quantize without it"
# Writers export to one another's formats and carry their own keys along, so these are refused under every method.
REFUSED = {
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

Lowered = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def refusals(section: Mapping[str, Any], nested: bool = False) -> Iterator[str]:
    for key, value in section.items():
        if value and key in REFUSED:
            yield f"{key} is {value!r:.80}, which {REFUSED[key]}"
        elif nested and isinstance(value, dict):
            yield from refusals(value, nested)


class Keys(BaseModel):
    """An object of a quantization config. Its fields are the keys that are honoured; a null counts as absent."""

    model_config = ConfigDict(extra="allow")
    harmless: ClassVar[Set[str]] = frozenset()  # keys that do not change what the stored tensors mean
    spellings: ClassVar[Mapping[str, str]] = {}  # from other writers' names for a field to the field

    @classmethod
    def respelled(cls, section: Mapping[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in section.items():
            name = cls.spellings.get(key, key)
            if value is not None and differ(found.setdefault(name, value), value):
                both = " and ".join(other for other in section if cls.spellings.get(other, other) == name)
                raise CheckpointError(f"the quantization keys {both} disagree: {found[name]!r:.80} or {value!r:.80}")
        return found

    @model_validator(mode="before")
    @classmethod
    def _read(cls, section: Any) -> Any:
        if not isinstance(section, Mapping):
            return section
        for problem in refusals({key: value for key, value in section.items() if key not in cls.model_fields}):
            raise ValueError(problem)
        return cls.respelled(section)

    def unknown_keys(self) -> Iterator[str]:
        yield from (key for key in self.model_extra or () if key not in self.harmless and key not in REFUSED)
        for name in type(self).model_fields:
            value = getattr(self, name)
            children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            yield from (f"{name}.{key}" for each in children if isinstance(each, Keys) for key in each.unknown_keys())


class Method(Keys):
    """The whole of `quantization_config`."""

    @abstractmethod
    def quantization(self) -> Quantization: ...


def differ(first: Any, second: Any) -> bool:
    """Writers do not agree on the case of names, such as GEMM."""
    return first != second and str(first).lower() != str(second).lower()
