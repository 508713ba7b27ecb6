"""Matches what a model declares with what the headers hold. Every tensor is accounted for, and no weight is read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from tpu_serve.backends.backend import Backend
from tpu_serve.checkpoint.faults import refuse_if
from tpu_serve.checkpoint.files.tensors import FLOATS, Contents, Tensor
from tpu_serve.checkpoint.finding import Search, Wanted, companions, find_matrix, transposed
from tpu_serve.checkpoint.formats.encoding import Encoding, Quantization
from tpu_serve.checkpoint.schemes import choose_storage
from tpu_serve.checkpoint.sources import CacheScalesSource, MatrixSource, Piece, VectorSource
from tpu_serve.checkpoint.stored import Form, StoredMatrix
from tpu_serve.config import EngineConfig
from tpu_serve.layers.decoder import Decoder
from tpu_serve.models.weight_specs import CacheScalesSpec, MatrixSpec, Projection, TensorRef, VectorSpec
from tpu_serve.operands.weight import FP8

# Tensors that go unread, and why that is no loss.
RECOMPUTED = {r"\.rotary_emb\.inv_freq$": "rope frequencies come from the config"}
CALIBRATED = {
    r"[._](input_scale|input_zero_point|activation_scale)$": "8-bit activations get a scale for each token instead",
    r"\.([kv]_scale|kv_scale|[kv]_proj\.output_scale)$": "only kv_cache_dtype='fp8' uses them",
    r"\.(q_scale|prob_scale)$": "queries are not quantized",
    r"\.[qkv]_zero_point$": "attention needs no zero points",
}
CACHE_SCALES = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale")  # of k or v, by preference


@dataclass
class Matcher:
    """It can match one model several times, for different devices, and searches only the first time."""

    contents: Contents | None  # None for dummy weights, where the config alone decides
    quantization: Quantization | None
    faults: dict[str, str] = field(default_factory=dict)  # by tensor
    used: set[str] = field(default_factory=set)
    biases: set[str] = field(default_factory=set)  # those that the model has
    transposed_modules: set[str] = field(default_factory=set)
    found: dict[tuple[TensorRef, ...], tuple[Piece, ...]] = field(default_factory=dict)  # by the places to look in

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self.contents.tensors if self.contents else {}

    def match(
        self, model: Decoder, unused: Mapping[str, str], config: EngineConfig, backend: Backend
    ) -> tuple[Decoder, list[str]]:
        """The model with a source for each leaf, and a note for each kind of tensor that is skipped.

        `unused` has the family's own reasons to skip a tensor, by the pattern of its name.
        """
        for spec in jax.tree.leaves(model):
            if isinstance(spec, VectorSpec):
                self.biases.update(place.name for part in spec.parts for place in part.places)
            elif isinstance(spec, MatrixSpec) and spec.experts:
                self._find_orientation(spec)

        def source(spec: MatrixSpec | VectorSpec | CacheScalesSpec) -> Any:
            if isinstance(spec, CacheScalesSpec):
                return self._cache_scales(spec) if config.cached_dtype == FP8 else None
            return self._matrix(spec, config, backend) if isinstance(spec, MatrixSpec) else self._vector(spec)

        sources = jax.tree.map(source, model)

        skipped: dict[str, str] = {}
        reasons = {**unused, **RECOMPUTED, **(CALIBRATED if self.quantization else {})}
        for name in sorted(self.tensors.keys() - self.used):
            if reason := next((why for pattern, why in reasons.items() if re.search(pattern, name)), None):
                skipped.setdefault(reason, name)
            else:
                self.faults[name] = f"{name} is not part of this model"
        contents = self.contents or Contents()
        refuse_if([*contents.faults, *(fault for name, fault in self.faults.items() if name not in contents.lost)])
        notes = [f"Skipped {name} and its like: {reason}." for reason, name in skipped.items()]
        scales = [leaf for leaf in jax.tree.leaves(sources) if isinstance(leaf, CacheScalesSource)]
        if self.contents and (unscaled := [each.spec.module for each in scales if None in each.tensors]):
            notes.append(f"{len(unscaled)} layer(s) lack scales for an FP8 cache, so it holds values of up to 448.")
        return sources, notes

    def _find_orientation(self, spec: MatrixSpec) -> None:
        """Fused experts may lie transposed under the same names. One of the two may be square, so either decides."""
        for place in spec.parts[0].places:
            wanted = self._wanted(spec, spec.parts[0], place, 0)
            if wanted.fused and self._find(wanted)[1] and not self._find(transposed(wanted))[1]:
                self.transposed_modules.add(_parent(wanted.name))

    def _vector(self, spec: VectorSpec) -> VectorSource:
        if not self.contents:
            return VectorSource(spec, ())
        search, places = Search(self.tensors), [part.places[0] for part in spec.parts]
        found = [
            search.take(p.name, [(part.shard.size * p.parts,)], FLOATS)
            for part, p in zip(spec.parts, places, strict=True)
        ]
        self.used.update(place.name for place in places)
        self.faults |= search.faults
        return VectorSource(spec, tuple(filter(None, found)))

    def _cache_scales(self, spec: CacheScalesSpec) -> CacheScalesSource:
        search, found = Search(self.tensors), []
        for side in "kv":
            names = [name for form in CACHE_SCALES if (name := f"{spec.module}.{form.format(side)}") in self.tensors]
            self.used.update(names)
            found.append(search.take(names[0], [(1,), (spec.kv_heads.size,)], FLOATS, loose=True) if names else None)
        self.faults |= search.faults
        return CacheScalesSource(spec, tuple(found))

    def _matrix(self, spec: MatrixSpec, config: EngineConfig, backend: Backend) -> MatrixSource:
        pieces = tuple(self._pieces(spec, part) for part in spec.parts) if self.contents else ()
        kinds: set[Encoding | str] = {each.matrix.encoding or each.matrix.dtype for part in pieces for each in part}
        if not self.contents and self.quantization and spec.role == "projection":
            modules = (part.places[0].name.format(expert=0).removesuffix(".weight") for part in spec.parts)
            kinds = {self.quantization.configured(module) or "bfloat16" for module in modules}
        on_load = None if self.quantization else config.quantization
        return MatrixSource(spec, pieces, choose_storage(spec, kinds or {"bfloat16"}, on_load, config, backend))

    def _pieces(self, spec: MatrixSpec, part: Projection) -> tuple[Piece, ...]:
        if part.places not in self.found:
            self.found[part.places] = self._search(spec, part)
        return self.found[part.places]

    def _search(self, spec: MatrixSpec, part: Projection) -> tuple[Piece, ...]:
        experts = range(spec.experts.size if spec.experts else 1)

        def exists(place: TensorRef) -> bool:
            each = (self._wanted(spec, part, place, expert) for expert in experts)
            names = (name for wanted in each for name in (wanted.name, *companions(wanted, self._encodings(wanted))))
            return any(name in self.tensors or (self.contents and name in self.contents.lost) for name in names)

        place = part.places[0] if len(part.places) == 1 else next(filter(exists, part.places), part.places[0])
        first_row = part.shard.size * place.part
        if "{expert}" not in place.name:
            matrix = self._take(self._wanted(spec, part, place, 0), spec)
            return tuple(Piece(matrix, expert, first_row) for expert in experts) if matrix else ()
        each = (self._take(self._wanted(spec, part, place, expert), spec) for expert in experts)
        return tuple(Piece(matrix, 0, first_row) for matrix in each if matrix)

    def _wanted(self, spec: MatrixSpec, part: Projection, place: TensorRef, expert: int) -> Wanted:
        fused = spec.experts if "{expert}" not in place.name else None
        shape = (fused.size if fused else 1, part.shard.size * place.parts, spec.inputs.size)
        return Wanted(place.name.format(expert=expert), Form(shape), bool(fused), place.parts, place.kernel)

    def _take(self, wanted: Wanted, spec: MatrixSpec) -> StoredMatrix | None:
        if wanted.fused and _parent(wanted.name) in self.transposed_modules:
            wanted = transposed(wanted)
        encodings = [] if spec.role == "embedding" else self._encodings(wanted)
        matrix, faults = find_matrix(self.tensors, wanted, encodings)
        self.faults |= faults
        self.used.add(wanted.name)
        if not matrix or matrix.encoding:  # a plain weight's scale is a fault; a faulty weight's is no second one
            self.used.update(
                companions(wanted, self._encodings(wanted)) if self.quantization else [f"{wanted.name}_scale"]
            )
        bias = wanted.named("{module}.bias")
        if matrix and matrix.encoding and bias in self.tensors and bias not in self.biases:
            self.used.add(bias)
            return replace(matrix, stray_bias=self.tensors[bias])
        return matrix

    def _find(self, wanted: Wanted) -> tuple[StoredMatrix | None, dict[str, str]]:
        return find_matrix(self.tensors, wanted, self._encodings(wanted))

    def _encodings(self, wanted: Wanted) -> list[Encoding]:
        return self.quantization.encodings_of(wanted.named("{module}")) if self.quantization else []


def _parent(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[0]
