"""Matches what a model declares with what the headers hold. Every tensor is accounted for, and no weight is read."""

import re
from dataclasses import dataclass, field

import jax

from tpu_serve.checkpoint.compressed_tensors import SKIPPED, Group, QuantizationConfig
from tpu_serve.checkpoint.sources import MatrixSource, Piece, VectorSource
from tpu_serve.checkpoint.tensors import FLOATS, Tensor, refuse_if
from tpu_serve.config import EngineConfig
from tpu_serve.layers.decoder import Decoder
from tpu_serve.ops.backend import Backend
from tpu_serve.sharding.specs import MatrixSpec, Outputs, Stored, VectorSpec
from tpu_serve.weight import Scheme

QUANTIZED_ON_LOAD = {"int8": "int8", "fp8": "float8_e4m3fn"}
RECOMPUTED = {r"\.rotary_emb\.inv_freq$": "rope frequencies come from the config"}


@dataclass
class Matcher:
    tensors: dict[str, Tensor] | None  # None for dummy weights, where the config alone decides
    quantization: QuantizationConfig | None
    config: EngineConfig
    backend: Backend
    faults: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)

    def match(self, model: Decoder) -> tuple[Decoder, list[str]]:
        """The model with a source for each leaf, and a note for each kind of tensor that is skipped."""
        sources = jax.tree.map(lambda s: self._matrix(s) if isinstance(s, MatrixSpec) else self._vector(s), model)
        skipped: dict[str, str] = {}
        reasons = RECOMPUTED | (SKIPPED if self.quantization else {})
        for name in sorted((self.tensors or {}).keys() - self.used):
            if reason := next((why for pattern, why in reasons.items() if re.search(pattern, name)), None):
                skipped.setdefault(reason, name)
            else:
                self.faults.append(f"{name} is not part of this model")
        refuse_if(self.faults)
        return sources, [f"Skipped {name} and its like: {reason}." for reason, name in skipped.items()]

    def _vector(self, spec: VectorSpec) -> VectorSource:
        if self.tensors is None:
            return VectorSource(spec, ())
        found = (self._take(part.places[0].name, [(part.share.size,)], FLOATS) for part in spec.parts)
        return VectorSource(spec, tuple(filter(None, found)))

    def _matrix(self, spec: MatrixSpec) -> MatrixSource:
        group = self._group(spec.parts[0].places[0].name.format(expert=0))
        if self.tensors is None:
            pieces: tuple[tuple[Piece, ...], ...] = ()
            stored = self._configured_dtype(spec, group)
        else:
            pieces = tuple(self._pieces(spec, part, self.tensors) for part in spec.parts)
            names = {piece.values.dtype: piece.values.name for part in pieces for piece in part}
            if len(names) > 1 and not set(names) <= set(FLOATS):
                found = " and ".join(f"{name} is {dtype}" for dtype, name in names.items())
                self.faults.append(f"{found}, but they are multiplied as one matrix and must share a type")
            stored = max(names, default="bfloat16")  # of several floats, the one with the most digits
        scheme = self._scheme(spec, stored, group)
        alignment = 1 if spec.role == "embedding" else self.backend.alignment
        return MatrixSource(spec, pieces, scheme, self.backend.buffer_dtype(scheme.dtype), alignment)

    def _configured_dtype(self, spec: MatrixSpec, group: Group | None) -> str:
        module = spec.parts[0].places[0].name.format(expert=0).removesuffix(".weight")
        if self.quantization and group and spec.role == "projection" and not self.quantization.ignores(module):
            return group.weights.dtype
        return "bfloat16"

    def _scheme(self, spec: MatrixSpec, stored: str, group: Group | None) -> Scheme:
        exact = self.config.dtype == "float32"
        if stored not in FLOATS:
            dtype, meant_for_8bit = stored, group is not None and group.quantizes_activations
        elif self.config.quantization and not self.quantization and spec.role == "projection":
            dtype, meant_for_8bit = QUANTIZED_ON_LOAD[self.config.quantization], True
        else:
            dtype = "float32" if exact and stored != "bfloat16" else "bfloat16"
            return Scheme(dtype, outputs_first=True) if spec.role == "embedding" else self.backend.scheme(dtype, False)
        if self.config.quantize_activations is not None:
            return self.backend.scheme(dtype, self.config.quantize_activations)
        return self.backend.scheme(dtype, meant_for_8bit and not exact and self.backend.is_fast(dtype))

    def _group(self, tensor: str) -> Group | None:
        return self.quantization.group_of(tensor.removesuffix(".weight")) if self.quantization else None

    def _pieces(self, spec: MatrixSpec, part: Outputs, tensors: dict[str, Tensor]) -> tuple[Piece, ...]:
        experts = range(spec.experts.size if spec.experts else 1)

        def exists(place: Stored) -> bool:
            return any(place.name.format(expert=expert) in tensors for expert in experts)

        place = next(filter(exists, part.places), part.places[0])
        shape, first_row = (part.share.size * place.parts, spec.inputs.size), part.share.size * place.part
        if spec.experts and "{expert}" not in place.name:
            fused = self._take_matrix(place.name, (len(experts), *shape), spec)
            return tuple(Piece(*fused, expert, first_row) for expert in experts) if fused else ()
        each = (self._take_matrix(place.name.format(expert=expert), shape, spec) for expert in experts)
        return tuple(Piece(*found, None, first_row) for found in each if found)

    def _take_matrix(self, name: str, shape: tuple[int, ...], spec: MatrixSpec) -> tuple[Tensor, Tensor | None] | None:
        """A module's encoding is read from its tensors: files leave layers unquantized without listing them."""
        group = self._group(name) if spec.role != "embedding" else None
        values = self._take(name, [shape], (*FLOATS, group.weights.dtype) if group else FLOATS)
        if values is None:
            self.used.add(f"{name}_scale")  # one fault is enough
            return None
        if group is None or values.dtype in FLOATS:
            return values, None
        *experts, outputs, _ = shape
        by_channel = [(*experts, outputs, 1), (*experts, outputs)]
        by_tensor = [(*experts, 1), (*experts, 1, 1), tuple(experts), (1,), ()]
        return values, self._take(
            f"{name}_scale", by_channel if group.weights.strategy == "channel" else by_tensor, FLOATS
        )

    def _take(self, name: str, shapes: list[tuple[int, ...]], dtypes: tuple[str, ...]) -> Tensor | None:
        self.used.add(name)
        tensor = (self.tensors or {}).get(name)
        if tensor is None:
            self.faults.append(f"{name} is missing")
        elif tensor.dtype not in dtypes:
            self.faults.append(f"{name} is {tensor.dtype}, but config.json implies one of {', '.join(dtypes)}")
        elif tensor.shape not in shapes:
            self.faults.append(f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shapes[0])}")
        else:
            return tensor
        return None
