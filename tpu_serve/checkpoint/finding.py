"""Finds a matrix's tensors in the headers, and works out from them which format it has. No weight is read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tpu_serve.checkpoint.files.tensors import FLOATS, Tensor
from tpu_serve.checkpoint.formats.encoding import OUTPUTS, Encoding
from tpu_serve.checkpoint.stored import Form, Grid, Packing, Shape, StoredMatrix


@dataclass(frozen=True)
class Wanted:
    name: str
    form: Form
    fused: bool = False  # the tensor has an axis of experts
    parts: int = 1  # of its outputs, such as gate and up
    kernel: tuple[int, ...] | None = None  # a convolution's shape for the inputs

    def named(self, template: str) -> str:
        return template.format(name=self.name, module=self.name.removesuffix(".weight"))


@dataclass
class Search:
    """One attempt to read a module in one encoding."""

    tensors: Mapping[str, Tensor]
    faults: dict[str, str] = field(default_factory=dict)  # by tensor

    def take(
        self, name: str, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[str], loose: bool = False
    ) -> Tensor | None:
        """A `loose` shape may lack or add axes of length 1, as scales do."""
        tensor, compared = self.tensors.get(name), _squeezed if loose else tuple
        if tensor is None:
            self.faults[name] = f"{name} is missing; config.json implies the shape {list(shapes[0])}"
        elif tensor.dtype not in dtypes:
            self.faults[name] = f"{name} is {tensor.dtype}, but config.json implies {' or '.join(dtypes)}"
        elif compared(tensor.shape) not in map(compared, shapes):
            self.faults[name] = f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shapes[0])}"
        else:
            return tensor
        return None

    def grid(self, name: str, forms: Sequence[Form], dtypes: Sequence[str], wanted: Wanted, loose: bool) -> Grid | None:
        shapes = [form.stored_shape[0 if wanted.fused else 1 :] for form in forms]
        if wanted.kernel and not loose:
            shapes = [(shapes[0][0], *wanted.kernel)]
        if not (tensor := self.take(name, shapes, dtypes, loose)):
            return None
        return Grid(tensor, forms[list(map(_squeezed, shapes)).index(_squeezed(tensor.shape))])


def companions(wanted: Wanted, encodings: Sequence[Encoding]) -> Iterator[str]:
    """Every name that a tensor of this module could have, if it is quantized."""
    for layout in {encoding.layout for encoding in encodings}:
        yield from map(wanted.named, (layout.values, *layout.scales, layout.zeros, layout.group_index, "{name}_shape"))


def find_matrix(
    tensors: Mapping[str, Tensor], wanted: Wanted, encodings: Sequence[Encoding]
) -> tuple[StoredMatrix | None, dict[str, str]]:
    """The matrix, or the faults of the likeliest reading. A float weight is plain, whatever the config says."""
    plain = tensors.get(wanted.name)
    if not encodings or (plain and plain.dtype in FLOATS):
        search = Search(tensors)
        values = search.grid(wanted.name, [wanted.form], FLOATS, wanted, loose=False)
        return values and StoredMatrix(values), search.faults
    present = [encoding for encoding in encodings if wanted.named(encoding.layout.values) in tensors]
    attempts = []
    for encoding in present or encodings[:1]:
        attempts.append(Search(tensors))
        if matrix := _find_quantized(attempts[-1], wanted, encoding):
            return matrix, {}
    return None, min((search.faults for search in attempts), key=len)


def _find_quantized(search: Search, wanted: Wanted, encoding: Encoding) -> StoredMatrix | None:
    layout, (experts, outputs, inputs) = encoding.layout, wanted.form.shape
    transposed, packing = wanted.form.transposed != layout.transposed, _packing(encoding)
    form = Form(wanted.form.shape, transposed, packing)
    values = search.grid(wanted.named(layout.values), [form], ["int32" if packing else encoding.dtype], wanted, False)

    block = (encoding.block[0] or outputs, min(encoding.block[1] or inputs, inputs))
    shapes: list[Shape] = [(experts, -(-outputs // block[0]), -(-inputs // block[1]))]
    if encoding.block == (None, None):  # a fused tensor may have a scale for each of its parts, or one for all experts
        shapes += [(experts, wanted.parts, 1), (1, 1, 1)]
    names = [wanted.named(template) for template in layout.scales]
    name = next((name for name in names if name in search.tensors), names[0])
    scales = search.grid(name, [Form(shape, transposed) for shape in shapes], FLOATS, wanted, loose=True)
    if not (values and scales):
        return None
    if encoding.block == (None, None):
        block = (outputs // scales.form.shape[1], inputs)

    zeros = _find_zeros(search, wanted, encoding, scales.form)
    group_index, name = None, wanted.named(layout.group_index)
    if name in search.tensors:
        group_index = search.take(name, [(inputs,), (experts, inputs)], ["int32", "int64"])
    return None if search.faults else StoredMatrix(values, encoding, block, scales, zeros, group_index)


def _find_zeros(search: Search, wanted: Wanted, encoding: Encoding, form: Form) -> Grid | None:
    name, packing = wanted.named(encoding.layout.zeros), _packing(encoding)
    tensor = search.tensors.get(name)
    if encoding.symmetric and not tensor:
        return None
    if packing and not (tensor and tensor.dtype == "int8"):  # older compressed-tensors files leave them unpacked
        form = form._replace(packing=packing._replace(axis=OUTPUTS, short_by=encoding.layout.zeros_short_by))
        return search.grid(name, [form], ["int32"], wanted, loose=True)
    return search.grid(
        name, [form], ["int8", "float8_e4m3fn", *FLOATS] if encoding.symmetric else ["int8"], wanted, True
    )


def _packing(encoding: Encoding) -> Packing | None:
    layout = encoding.layout
    return None if layout.packed_along is None else Packing(layout.packed_along, int(encoding.dtype[3:]), layout.order)


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def transposed(wanted: Wanted) -> Wanted:
    return replace(wanted, form=wanted.form._replace(transposed=True))
