"""Runs each quantized format end to end, and compares it with transformers on the dequantized weights."""

import pytest
import tiny
import torch
from formats import Awq, Compressed, Fp8, Gptq, Mixed, quantize_matrix

from tpu_serve import CheckpointError

EXACT = 1e-4
WIDE = dict(hidden_size=160, moe_intermediate_size=200, num_experts=4)  # neither width is a multiple of 128


def packed(bits, group_size=None, **numbers):
    return Compressed(
        "int", "group" if group_size else "channel", packed=True, num_bits=bits, group_size=group_size, **numbers
    )


MIXED = Mixed(
    {
        ".*q_proj$": packed(4, 32, symmetric=False),
        ".*k_proj$": Compressed("float", "channel"),
        ".*gate_proj$": packed(4, 16),
    },
    rest=Compressed("int", "channel"),
)
CHECKPOINTS = {
    "fp8 by block": dict(stored=Compressed("float", "block", block_structure=[128, 128]), **WIDE),
    "fp8 method, by block": dict(stored=Fp8([32, 16])),
    "fp8 method, by block, fused": dict(stored=Fp8([128, 128]), fused=True, **WIDE),
    "fp8 method, by tensor": dict(stored=Fp8(), family="llama"),
    "int8 by group": dict(stored=Compressed("int", "group", group_size=16)),
    "int8 with zero points and static, asymmetric activations": dict(
        stored=Compressed("int", "channel", symmetric=False, activations=dict(strategy="tensor", symmetric=False))
    ),
    "packed 4 bits": dict(stored=packed(4, 128, actorder="weight"), **WIDE),
    "packed 4 bits by channel": dict(stored=packed(4), family="mixtral"),
    "packed 4 bits with zero points": dict(stored=packed(4, 32, symmetric=False), family="glm4_moe"),
    "packed 4 bits with zero points, fused": dict(stored=packed(4, 32, symmetric=False), family="granitemoe"),
    "packed 8 bits with zero points": dict(stored=packed(8, 64, symmetric=False)),
    "mixed within a matrix, with plain parts": dict(stored=MIXED, plain=r"layers\.0.*(v_proj|experts\.3\.)"),
    "awq": dict(stored=Awq(32)),
    "gptq, symmetric": dict(stored=Gptq(4, 32, sym=True)),
    "gptq with zero points": dict(stored=Gptq(4, 16, sym=False), family="qwen3"),
    "gptq v2, 8 bits by channel": dict(stored=Gptq(8, -1, sym=False, version="gptq_v2"), family="llama"),
}
SPLIT_EXPERTS = dict(tensor_parallel_size=4, enable_expert_parallel=False)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_matches_transformers(tmp_path, name):
    model = tiny.write(tmp_path, **CHECKPOINTS[name])
    assert tiny.errors(model, model.llm()).max() < EXACT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("fp8 method, by block, fused", SPLIT_EXPERTS),  # shards start inside blocks
        ("packed 4 bits", SPLIT_EXPERTS),
        ("awq", SPLIT_EXPERTS),
        ("gptq with zero points", dict(tensor_parallel_size=3)),
        ("fp8 by block", dict(kernels="pallas", tensor_parallel_size=2, enable_expert_parallel=False)),
        ("packed 4 bits with zero points", dict(kernels="pallas")),
        ("mixed within a matrix, with plain parts", dict(kernels="xla")),
    ],
    ids=str,
)
def test_on_other_meshes_and_kernels(tmp_path, name, settings):
    model = tiny.write(tmp_path, **CHECKPOINTS[name])
    assert tiny.errors(model, model.llm(**settings)).max() < EXACT


@pytest.mark.parametrize("width", [48, 96], ids=["gate and up are square", "down is square"])
@pytest.mark.parametrize("transposed", [False, True])
def test_fused_experts_in_either_orientation(tmp_path, width, transposed):
    def transpose(tensors):
        fused = {name: tensor for name, tensor in tensors.items() if tensor.ndim == 3}
        assert fused
        tensors |= {name: tensor.mT.contiguous() if transposed else tensor for name, tensor in fused.items()}

    model = tiny.write(tmp_path / "original", fused=True, stored=Fp8([32, 32]), moe_intermediate_size=width)
    model = model.edited(tmp_path / "edited", tensors=transpose)
    assert tiny.errors(model, model.llm(), lengths=[12]).max() < EXACT


def test_compressed_tensors_unpacks_what_the_awq_writer_packed():
    from compressed_tensors.entrypoints.convert import AutoAWQConverter

    matrix, stored = torch.randn(16, 64), Awq(32)
    torch.manual_seed(0)
    tensors, _ = stored.encode("m.weight", matrix)
    torch.manual_seed(0)
    values, _, zeros, _ = quantize_matrix(matrix, stored.arguments)
    unpacked = AutoAWQConverter.reverse_awq_order(
        *AutoAWQConverter.unpack_awq(tensors["m.qweight"], tensors["m.qzeros"], 4), 4
    )
    assert [(codes & 15).T.sub(8).tolist() for codes in unpacked] == [values.tolist(), zeros.tolist()]


@pytest.fixture(scope="module")
def gptq(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("gptq"), "llama", stored=Gptq(4, 32, sym=True))


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        (None, lambda t: t[f"{UP}.g_idx"][:2].fill_(1), f"{UP}.g_idx permutes the groups"),
        (None, lambda t: t[f"{UP}.bias"].fill_(1), f"{UP}.bias is not all zero"),
        (None, lambda t: t[f"{UP}.scales"][2, 5].fill_(torch.nan), f"{UP}.scales holds NaN"),
        (None, lambda t: t.pop(f"{UP}.scales"), f"{UP}.scales is missing; config.json implies the shape [3, 70]"),
        (None, lambda t: t["model.norm.weight"][0].fill_(torch.inf), "model.norm.weight holds NaN or infinity"),
        (lambda c: c["quantization_config"].update(checkpoint_format="gptq_v2"), None, "says symmetric"),
        (lambda c: c["quantization_config"].update(group_size=64), None, "scales has the shape [3, 96]"),
        (lambda c: c["quantization_config"].update(dynamic={"+:.*up_proj": {"bits": 8}}), None, "implies [24, 70]"),
    ],
)
def test_tensors_that_would_give_wrong_output_are_refused(tmp_path, gptq, config, tensors, message):
    with pytest.raises(CheckpointError) as caught:
        gptq.edited(tmp_path / "model", config, tensors).llm()
    assert message in str(caught.value)
