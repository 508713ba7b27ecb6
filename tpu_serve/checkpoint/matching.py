"""Finds the tensors of each weight that a model declares, from the checkpoint's headers alone.

`Matcher` walks the model and accounts for every tensor: it is used, skipped for a known reason, or reported. For each
matrix, a `_MatrixLookup` tries the encodings that the quantization config allows until the tensors fit one.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax

from tpu_serve.backends.backend import Backend
from tpu_serve.checkpoint.files.tensors import FLOATS, Contents, Tensor
from tpu_serve.checkpoint.formats.encoding import OUTPUTS, Encoding, Quantization
from tpu_serve.checkpoint.sources import CacheScalesSource, MatrixSource, VectorSource
from tpu_serve.checkpoint.stored import Packing, Shape, StoredMatrix, TensorView, shape_in_file
from tpu_serve.config import EngineConfig
from tpu_serve.models.weight_specs import CacheScalesSpec, MatrixSpec, Projection, TensorRef, VectorSpec
from tpu_serve.operands.weight import FP8

# Patterns of the tensors that are safe to skip, each with the reason. The second table is for quantized checkpoints.
RECOMPUTED_TENSORS = {r"\.rotary_emb\.inv_freq$": "rope frequencies come from the config"}
CALIBRATION_TENSORS = {
    r"[._](input_scale|input_zero_point|activation_scale)$": "8-bit activations get a scale for each token instead",
    r"\.([kv]_scale|kv_scale|[kv]_proj\.output_scale)$": "only kv_cache_dtype='fp8' uses them",
    r"\.(q_scale|prob_scale)$": "queries are not quantized",
    r"\.[qkv]_zero_point$": "attention needs no zero points",
}
# The names that a KV cache scale may have, in order of preference. {0} is k or v.
CACHE_SCALE_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale")

Model = TypeVar("Model")  # any pytree
Problems = dict[str, str]  # from a tensor's name to what is wrong with it


@dataclass
class Matcher:
    """Matches a model's weight specs with a checkpoint's tensors.

    The planner matches one model several times, for different devices, so the matrices that were found are cached.
    """

    contents: Contents | None  # None for dummy weights, where the config alone decides each format
    quantization: Quantization | None
    used: set[str] = field(default_factory=set)  # the names of the tensors that belong to the model
    _problems: Problems = field(default_factory=dict)
    _vector_names: set[str] = field(default_factory=set)  # to tell the model's biases from unused ones
    _transposed_modules: set[str] = field(default_factory=set)  # those whose fused experts are stored transposed
    _cache: dict[tuple[TensorRef, ...], tuple[StoredMatrix, ...]] = field(default_factory=dict)

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self.contents.tensors if self.contents else {}

    def match(
        self, model: Model, unused: Mapping[str, str], config: EngineConfig, backend: Backend
    ) -> tuple[Model, list[str]]:
        """Returns the model with a source in place of each spec, and notes on the tensors that were skipped.

        `unused` maps patterns of tensor names to the model family's reasons for skipping them. If any tensor is
        missing, malformed or unexpected, one `CheckpointError` reports them all.
        """
        for spec in jax.tree.leaves(model):
            if isinstance(spec, VectorSpec):
                self._vector_names.update(ref.name for part in spec.parts for ref in part.places)
            elif isinstance(spec, MatrixSpec) and spec.experts:
                self._detect_transposed_experts(spec)

        def source(spec: MatrixSpec | VectorSpec | CacheScalesSpec) -> Any:
            if isinstance(spec, CacheScalesSpec):
                return self._cache_scales(spec) if config.cache_dtype == FP8 else None
            return self._matrix(spec, config, backend) if isinstance(spec, MatrixSpec) else self._vector(spec)

        sources = jax.tree.map(source, model)
        notes = self._skip_leftovers(unused)
        if self.contents:
            self.contents.raise_problems(self._problems)
            scales = [leaf for leaf in jax.tree.leaves(sources) if isinstance(leaf, CacheScalesSource)]
            if unscaled := sum(None in each.tensors for each in scales):
                notes.append(f"{unscaled} layer(s) lack scales for an FP8 cache, so it holds values of up to 448.")
        return sources, notes

    def _skip_leftovers(self, unused: Mapping[str, str]) -> list[str]:
        """Returns one note for each reason to skip unused tensors. A tensor that has no such reason is a problem."""
        examples: dict[str, str] = {}
        reasons = {**unused, **RECOMPUTED_TENSORS, **(CALIBRATION_TENSORS if self.quantization else {})}
        for name in sorted(self.tensors.keys() - self.used):
            if reason := next((why for pattern, why in reasons.items() if re.search(pattern, name)), None):
                examples.setdefault(reason, name)
            else:
                self._problems[name] = f"{name} is not part of this model"
        return [f"Skipped {name} and similar tensors: {reason}." for reason, name in examples.items()]

    def _vector(self, spec: VectorSpec) -> VectorSource:
        tensors = []
        for part in spec.parts if self.contents else ():
            ref = part.places[0]
            self.used.add(ref.name)
            if tensor := _find_tensor(self.tensors, ref.name, [(part.shard.size * ref.parts,)], FLOATS, self._problems):
                tensors.append(tensor)
        return VectorSource(spec, tuple(tensors))

    def _cache_scales(self, spec: CacheScalesSpec) -> CacheScalesSource:
        def find(k_or_v: str) -> Tensor | None:
            candidates = (f"{spec.module}.{template.format(k_or_v)}" for template in CACHE_SCALE_NAMES)
            names, shapes = [name for name in candidates if name in self.tensors], [(1,), (spec.kv_heads.size,)]
            self.used.update(names)
            return _find_tensor(self.tensors, names[0], shapes, FLOATS, self._problems, squeeze=True) if names else None

        return CacheScalesSource(spec, (find("k"), find("v")))

    def _matrix(self, spec: MatrixSpec, config: EngineConfig, backend: Backend) -> MatrixSource:
        matrices = tuple(self._projection(spec, part) for part in spec.parts) if self.contents else ()
        formats: set[Encoding | str] = {matrix.encoding or matrix.dtype for part in matrices for matrix in part}
        if not self.contents and self.quantization and spec.role == "projection":
            modules = (part.places[0].name.format(expert=0).removesuffix(".weight") for part in spec.parts)
            formats = {self.quantization.encoding_from_config(module) or "bfloat16" for module in modules}
        quantize_to = None if self.quantization else config.quantization
        return MatrixSource.choose_layout(spec, matrices, formats or {"bfloat16"}, quantize_to, config, backend)

    def _projection(self, spec: MatrixSpec, part: Projection) -> tuple[StoredMatrix, ...]:
        """Returns each expert's stored matrix for one projection. A dense layer counts as one expert."""
        if part.places not in self._cache:
            experts = range(spec.experts.size if spec.experts else 1)
            ref = self._choose_name(spec, part, experts)
            if "{expert}" in ref.name:
                matrices = [self._claim(self._lookup(spec, part, ref, expert), spec) for expert in experts]
            else:
                matrices = [self._claim(self._lookup(spec, part, ref, 0), spec)] * len(experts)
            self._cache[part.places] = tuple(filter(None, matrices))
        return self._cache[part.places]

    def _choose_name(self, spec: MatrixSpec, part: Projection, experts: range) -> TensorRef:
        """Returns the first of a projection's possible names that the checkpoint uses, or else the first of all."""
        unreadable = self.contents.unreadable if self.contents else set()
        for ref in part.places if len(part.places) > 1 else ():
            for expert in experts:
                lookup = self._lookup(spec, part, ref, expert)
                names = (lookup.name, *lookup.quantized_names(self._encodings(lookup)))
                if any(name in self.tensors or name in unreadable for name in names):
                    return ref
        return part.places[0]

    def _lookup(self, spec: MatrixSpec, part: Projection, ref: TensorRef, expert: int) -> "_MatrixLookup":
        fused_experts = spec.experts if "{expert}" not in ref.name else None
        shape = (fused_experts.size if fused_experts else 1, part.shard.size * ref.parts, spec.inputs.size)
        return _MatrixLookup(self.tensors, ref, ref.name.format(expert=expert), shape, fused=bool(fused_experts))

    def _claim(self, lookup: "_MatrixLookup", spec: MatrixSpec) -> StoredMatrix | None:
        """Finds a matrix, marks its tensors as used, and records its problems."""
        lookup.transposed = lookup.fused and _parent_module(lookup.name) in self._transposed_modules
        matrix = lookup.find([] if spec.role == "embedding" else self._encodings(lookup))
        self._problems |= lookup.problems
        self.used.add(lookup.name)
        if matrix and not matrix.encoding:
            return matrix  # a scale beside an unquantized weight stays unused, so it is reported
        # This also covers a matrix that has a problem, whose other tensors should not be reported as well.
        self.used.update(
            lookup.quantized_names(self._encodings(lookup)) if self.quantization else [f"{lookup.name}_scale"]
        )
        bias = f"{lookup.module}.bias"
        if matrix and bias in self.tensors and bias not in self._vector_names:
            self.used.add(bias)
            return replace(matrix, unused_bias=self.tensors[bias])
        return matrix

    def _detect_transposed_experts(self, spec: MatrixSpec) -> None:
        """Records whether a layer's fused experts are stored as [experts, inputs, outputs].

        The names are the same either way, so only the shapes tell. One of gate_up_proj and down_proj may be square, so
        whichever of them fits only when transposed decides for both.
        """
        for ref in spec.parts[0].places:
            lookup = self._lookup(spec, spec.parts[0], ref, 0)
            if lookup.fused and not lookup.find(self._encodings(lookup)):
                lookup.transposed = True
                if lookup.find(self._encodings(lookup)):
                    self._transposed_modules.add(_parent_module(lookup.name))

    def _encodings(self, lookup: "_MatrixLookup") -> list[Encoding]:
        return self.quantization.possible_encodings(lookup.module) if self.quantization else []


@dataclass
class _MatrixLookup:
    """Looks for the tensors of one matrix, and works out from their names, dtypes and shapes which encoding it has."""

    tensors: Mapping[str, Tensor]
    ref: TensorRef
    name: str  # of the unquantized weight, with the expert's number filled in
    shape: Shape
    fused: bool  # the tensors have a leading axis of experts
    transposed: bool = False
    problems: Problems = field(default_factory=dict)  # why the last `find` failed

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def quantized_names(self, encodings: Sequence[Encoding]) -> Iterator[str]:
        """Yields every name that a tensor of this matrix could have in these encodings."""
        return map(self._expand, {template for encoding in encodings for template in encoding.tensor_names})

    def find(self, encodings: Sequence[Encoding]) -> StoredMatrix | None:
        """Returns the matrix in the first encoding that fits. If none does, `problems` are those of the closest.

        A weight with a float dtype is taken as unquantized, whatever the config says.
        """
        weight = self.tensors.get(self.name)
        if not encodings or (weight and weight.dtype in FLOATS):
            self.problems = {}
            values = self._find_view(self.name, [self.shape], FLOATS, self.transposed)
            return values and StoredMatrix(values, self._first_row)
        present = [encoding for encoding in encodings if self._expand(encoding.values_name) in self.tensors]
        failures = []
        for encoding in present or encodings[:1]:
            self.problems = {}
            if matrix := self._find_quantized(encoding):
                return matrix
            failures.append(self.problems)
        self.problems = min(failures, key=len)
        return None

    def _find_quantized(self, encoding: Encoding) -> StoredMatrix | None:
        experts, outputs, inputs = self.shape
        transposed, packing = self.transposed != encoding.transposed, None
        if encoding.packed_along is not None:
            packing = Packing(encoding.packed_along, int(encoding.dtype.removeprefix("int")), encoding.packing_order)
        dtype = "int32" if packing else encoding.dtype
        values = self._find_view(self._expand(encoding.values_name), [self.shape], [dtype], transposed, packing)

        block = (encoding.block[0] or outputs, min(encoding.block[1] or inputs, inputs))
        shapes: list[Shape] = [(experts, -(-outputs // block[0]), -(-inputs // block[1]))]
        per_tensor = encoding.block == (None, None)
        if per_tensor:  # a fused tensor may instead have one scale for each projection, or one for all experts
            shapes += [(experts, self.ref.parts, 1), (1, 1, 1)]
        names = [self._expand(template) for template in encoding.scale_names]
        name = next((name for name in names if name in self.tensors), names[0])
        scales = self._find_view(name, shapes, FLOATS, transposed, squeeze=True)
        if not (values and scales):
            return None
        if per_tensor:
            block = (outputs // scales.shape[1], inputs)

        zeros, group_index = self._find_zeros(encoding, scales, packing), None
        if (name := self._expand(encoding.group_index_name)) in self.tensors:
            index_shapes = [(inputs,), (experts, inputs)]
            group_index = _find_tensor(self.tensors, name, index_shapes, ["int32", "int64"], self.problems)
        if self.problems:
            return None
        return StoredMatrix(values, self._first_row, encoding, block, scales, zeros, group_index)

    def _find_zeros(self, encoding: Encoding, scales: TensorView, packing: Packing | None) -> TensorView | None:
        """Finds the zero points, which have the scales' shape. They are optional in a symmetric encoding."""
        name = self._expand(encoding.zeros_name)
        tensor = self.tensors.get(name)
        if encoding.symmetric and not tensor:
            return None
        if packing and not (tensor and tensor.dtype == "int8"):  # older compressed-tensors files leave them unpacked
            dtypes, packing = ["int32"], packing._replace(axis=OUTPUTS, subtracted=encoding.subtracted_from_zeros)
        else:
            dtypes, packing = ["int8", FP8, *FLOATS] if encoding.symmetric else ["int8"], None
        return self._find_view(name, [scales.shape], dtypes, scales.transposed, packing, squeeze=True)

    def _find_view(
        self,
        name: str,
        shapes: Sequence[Shape],
        dtypes: Sequence[str],
        transposed: bool,
        packing: Packing | None = None,
        squeeze: bool = False,
    ) -> TensorView | None:
        """Finds a tensor, and returns a view of it with the first of `shapes` that it fits."""
        expected = [shape_in_file(shape, transposed, packing)[0 if self.fused else 1 :] for shape in shapes]
        if self.ref.kernel and not squeeze:  # a convolution's inputs have several axes, but its scales do not
            expected = [(expected[0][0], *self.ref.kernel)]
        if not (tensor := _find_tensor(self.tensors, name, expected, dtypes, self.problems, squeeze)):
            return None
        shape = shapes[list(map(_squeezed, expected)).index(_squeezed(tensor.shape))]
        return TensorView(tensor, shape, transposed, packing)

    @property
    def _first_row(self) -> int:
        return self.shape[1] // self.ref.parts * self.ref.part

    def _expand(self, template: str) -> str:
        return template.format(name=self.name, module=self.module)


def _find_tensor(
    tensors: Mapping[str, Tensor],
    name: str,
    shapes: Sequence[tuple[int, ...]],
    dtypes: Sequence[str],
    problems: Problems,
    squeeze: bool = False,
) -> Tensor | None:
    """Returns the tensor if it has one of these shapes and dtypes. Otherwise it adds the reason to `problems`.

    With `squeeze`, axes of length 1 are ignored, because writers of scales add and omit them freely.
    """
    tensor, normalized = tensors.get(name), _squeezed if squeeze else tuple
    if tensor is None:
        problems[name] = f"{name} is missing; config.json implies the shape {list(shapes[0])}"
    elif tensor.dtype not in dtypes:
        problems[name] = f"{name} is {tensor.dtype}, but config.json implies {' or '.join(dtypes)}"
    elif normalized(tensor.shape) not in map(normalized, shapes):
        problems[name] = f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shapes[0])}"
    else:
        return tensor
    return None


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _parent_module(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[0]
