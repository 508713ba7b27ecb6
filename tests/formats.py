"""Writers of quantized formats, for the tests' checkpoints.

Each writer has a `section`, which is its `quantization_config`, and an `encode(name, matrix)`, which returns the
module's tensors and the dequantized matrix. The compressed-tensors library does all the quantizing and dequantizing,
and also packs its own format, so the expected values do not come from the code under test.
"""

import re

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams


def quantize_matrix(matrix, arguments):
    """Returns the values, scales, zero points and dequantized matrix. Blocks at the edges may be partial."""
    if matrix.ndim == 3:
        return map(torch.stack, zip(*(quantize_matrix(expert, arguments) for expert in matrix), strict=True))
    height, width = matrix.shape
    shapes = dict(
        tensor=matrix.shape, channel=(1, width), group=(1, arguments.group_size), block=arguments.block_structure
    )
    rows, columns = shapes[arguments.strategy]
    padded = torch.nn.functional.pad(matrix, (0, -width % columns, 0, -height % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
    scale = (scale * torch.empty_like(scale).uniform_(1, 1.3)).half().float()
    values = quantize(padded, scale, zero, arguments, dtype=arguments.pytorch_dtype())
    dequantized = dequantize(values, scale, zero, arguments, dtype=torch.float32)
    return values[:height, :width], scale, zero, dequantized[:height, :width]


class Compressed:
    """Writes compressed-tensors. `kind` is "int" or "float", and `numbers` are further `QuantizationArgs`."""

    def __init__(self, kind, strategy, *, packed=False, activations=None, **numbers):
        self.arguments = QuantizationArgs(**dict(num_bits=8, type=kind, strategy=strategy) | numbers)
        self.format = "pack-quantized" if packed else f"{kind}-quantized"
        default = dict(strategy="tensor") if strategy == "tensor" else dict(strategy="token", dynamic=True)
        self.activations = None if packed else QuantizationArgs(num_bits=8, type=kind, **activations or default)

    def scheme(self, target):
        numbers = dict(weights=self.arguments, input_activations=self.activations)
        return QuantizationScheme(targets=[target], format=self.format, **numbers)

    @property
    def section(self):
        return section(self.format, self.scheme("Linear"))

    def encode(self, name, matrix):
        values, scale, zero, dequantized = quantize_matrix(matrix, self.arguments)
        scale = scale.squeeze(-1) if self.arguments.strategy == "tensor" else scale
        tensors = {name: values, f"{name}_scale": scale, f"{name}_zero_point": zero}
        if self.format == "pack-quantized":
            tensors[f"{name}_packed"] = pack_to_int32(tensors.pop(name), self.arguments.num_bits)
            tensors[f"{name}_zero_point"] = pack_to_int32(zero, self.arguments.num_bits, packed_dim=0)
            tensors[f"{name}_shape"] = torch.tensor(matrix.shape)
        if self.arguments.symmetric:
            del tensors[f"{name}_zero_point"]
        if self.activations and not self.activations.dynamic and matrix.ndim == 2:
            tensors[name.replace(".weight", ".input_scale")] = torch.tensor([0.02])
            if not self.activations.symmetric:
                tensors[name.replace(".weight", ".input_zero_point")] = torch.tensor([3], dtype=torch.int8)
        return tensors, dequantized


def section(name, *schemes):
    groups = {f"group_{index}": scheme for index, scheme in enumerate(schemes)}
    config = QuantizationConfig(config_groups=groups, format=name, quantization_status="compressed", ignore=["lm_head"])
    return config.model_dump(mode="json")


class Mixed:
    """Writes mixed-precision compressed-tensors. `named` maps patterns to writers; `rest` writes other modules."""

    def __init__(self, named, rest):
        self.named, self.rest = named, rest
        schemes = (stored.scheme(f"re:{pattern}") for pattern, stored in named.items())
        self.section = section("mixed-precision", rest.scheme("Linear"), *schemes)

    def encode(self, name, matrix):
        module = name.removesuffix(".weight")
        stored = next((stored for pattern, stored in self.named.items() if re.match(pattern, module)), self.rest)
        return stored.encode(name, matrix)


class Fp8:
    """Writes `quant_method: fp8`, with one scale for each block or else for each tensor."""

    def __init__(self, block=None):
        self.inner = Compressed("float", "block", block_structure=block) if block else Compressed("float", "tensor")
        self.section = dict(quant_method="fp8", fmt="e4m3", weight_block_size=block, modules_to_not_convert=["none"])

    def encode(self, name, matrix):
        tensors, dequantized = self.inner.encode(name, matrix)
        if self.section["weight_block_size"]:
            tensors[f"{name}_scale_inv"] = tensors.pop(f"{name}_scale")
        return tensors, dequantized


class InverseFp8(Fp8):
    """Writes GPTQModel's FP8, where the values are divided by weight_scale_inv."""

    def __init__(self, method, block=None):
        strategy = dict(row="channel").get(method, method)
        self.inner = Compressed("float", strategy, block_structure=block)
        self.section = dict(method="fp8", quant_method="fp8", bits=8, group_size=-1, desc_act=False, lm_head=False)
        self.section |= dict(format="float8_e4m3fn", checkpoint_format="float8_e4m3fn", weight_block_size=block)
        self.section |= dict(weight_scale_method=method, weight_scale_semantics="inverse")

    def encode(self, name, matrix):
        tensors, dequantized = self.inner.encode(name, matrix)
        scale = tensors[f"{name}_scale"] if self.section["weight_block_size"] else tensors[f"{name}_scale"].squeeze()
        return {name: tensors[name], f"{name}_scale_inv": 1 / scale}, dequantized


def pack_words(codes, bits, order=None):
    """Packs the last axis into int32. `order` names the column at each position in a word, from the lowest bits."""
    per_word = 32 // bits
    columns = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % per_word)).unflatten(-1, (-1, per_word))
    return (
        sum(columns[..., column] << bits * place for place, column in enumerate(order or range(per_word)))
        .int()
        .contiguous()
    )


class Awq:
    """Writes 4-bit AWQ in the GEMM format."""

    ORDER = (0, 2, 4, 6, 1, 3, 5, 7)

    def __init__(self, group_size):
        self.arguments = QuantizationArgs(num_bits=4, strategy="group", group_size=group_size, symmetric=False)
        self.section = dict(quant_method="awq", bits=4, group_size=group_size, zero_point=True, version="GEMM")

    def encode(self, name, matrix):
        values, scale, zero, dequantized = quantize_matrix(matrix, self.arguments)
        tensors = dict(
            qweight=pack_words(values.T + 8, 4, self.ORDER),
            qzeros=pack_words(zero.T + 8, 4, self.ORDER),
            scales=scale.T.half(),
        )
        return {name.replace(".weight", f".{leaf}"): tensor for leaf, tensor in tensors.items()}, dequantized


class Gptq:
    """Writes GPTQ. Like some real files, it gives every module a g_idx and a bias of zeros."""

    def __init__(self, bits, group_size, *, sym, version="gptq"):
        grouping = dict(strategy="group", group_size=group_size) if group_size > 0 else dict(strategy="channel")
        self.arguments = QuantizationArgs(num_bits=bits, symmetric=sym, **grouping)
        self.section = dict(quant_method="gptq", bits=bits, group_size=group_size, sym=sym, checkpoint_format=version)

    def encode(self, name, matrix):
        matrix[0] = matrix[0].abs()  # makes a zero point 0, so that subtracting 1 borrows from its neighbour
        values, scale, zero, dequantized = quantize_matrix(matrix, self.arguments)
        bits, (outputs, inputs) = self.arguments.num_bits, matrix.shape
        subtracted = {4: 0x11111111, 8: 0x01010101}[bits] if self.section["checkpoint_format"] == "gptq" else 0
        tensors = dict(
            qweight=pack_words(values.long() + 2 ** (bits - 1), bits).T,
            qzeros=pack_words(zero.T.long() + 2 ** (bits - 1), bits) - subtracted,
            scales=scale.T.half(),
            g_idx=(torch.arange(inputs) // (self.arguments.group_size or inputs)).int(),
            bias=torch.zeros(outputs).half(),
        )
        return {name.replace(".weight", f".{leaf}"): tensor for leaf, tensor in tensors.items()}, dequantized
