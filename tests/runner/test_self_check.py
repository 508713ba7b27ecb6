"""The check at start-up passes the real kernels, and names one that has been broken. Here they are interpreted."""

import jax.numpy as jnp
import pytest
from full_size import AWQ, BLOCK_FP8, INT8, QWEN3_30B, plan_for

from tpu_serve import ConfigError
from tpu_serve.engine import startup
from tpu_serve.pallas_kernels.tpu import experts, grouped_matmul, kv_stream, kv_write, paged_attention
from tpu_serve.runner.self_check import check_kernels, checks_of, run_checks

NARROW = QWEN3_30B | dict(vocab_size=300, hidden_size=256, num_hidden_layers=2, num_attention_heads=8, num_experts=8)
NARROW |= dict(moe_intermediate_size=128, max_position_embeddings=256)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantization", "settings"),
    [
        (BLOCK_FP8, dict(tensor_parallel_size=4, kv_cache_dtype="fp8")),
        (INT8, dict(tensor_parallel_size=8)),
        (AWQ | dict(group_size=32), {}),
    ],
)
def test_the_kernels_pass(tmp_path, caplog, quantization, settings):
    caplog.set_level("INFO")
    check_kernels(plan_for(tmp_path, NARROW, quantization, "cpu", settings, kernels="pallas"))
    assert "match their references in all" in caplog.text


BREAKS = {
    "paged_attention": (paged_attention, lambda real: lambda *a, scale, **k: real(*a, scale=scale * 1.2, **k)),
    "write_kv": (kv_write, lambda real: lambda rows, cache, layer, *a, **k: real(rows, cache, layer - 1, *a, **k)),
    "grouped_matmul": (grouped_matmul, lambda real: lambda *a, **k: real(*a, **k).at[40, 0].set(jnp.nan)),
    "routed_experts": (experts, lambda real: lambda *a, **k: real(*a[:4], a[4][:, ::-1], **k)),
}


@pytest.mark.slow
def test_a_wrong_block_table_row_is_caught_at_a_tpus_block_size(tmp_path, monkeypatch):
    model = NARROW | dict(max_position_embeddings=32768, num_attention_heads=2, num_key_value_heads=1, head_dim=64)
    plan = plan_for(tmp_path, model, None, "cpu", dict(kernels="pallas", block_size=128))
    checks, real = [check for check in checks_of(plan) if "attention" in check.name], kv_stream.KVStream._block_id
    run_checks(checks, plan.hardware.devices[0])

    def without_wrapping_around(stream, sequence, block):
        return real(stream, jnp.minimum(sequence, kv_stream.RING_ROWS - 1), block)

    def from_the_first_piece_only(stream, sequence, block):
        return real(stream, sequence, block % paged_attention.TABLE_ALIGNMENT)

    for mistake in (without_wrapping_around, from_the_first_piece_only):
        monkeypatch.setattr(kv_stream.KVStream, "_block_id", mistake)
        with pytest.raises(ConfigError, match="kernel paged_attention is wrong"):
            run_checks(checks, plan.hardware.devices[0])


def test_a_kernel_that_does_not_build_is_named(qwen, monkeypatch):
    def refused(*_, **__):
        raise NotImplementedError("Unsupported layout\nand pages of context")

    monkeypatch.setattr(paged_attention, "paged_attention", refused)
    monkeypatch.setattr(startup, "CHECKED_PLATFORMS", ("cpu",))
    with pytest.raises(ConfigError, match=r"paged_attention.*Unsupported layout\); start with --kernels xla"):
        qwen.llm(kernels="pallas")


@pytest.mark.slow
@pytest.mark.parametrize("kernel", BREAKS)
def test_a_wrong_kernel_stops_start_up_before_any_weight_is_read(qwen, monkeypatch, capsys, kernel):
    module, broken = BREAKS[kernel]
    monkeypatch.setattr(module, kernel, broken(getattr(module, kernel)))
    monkeypatch.setattr(startup, "CHECKED_PLATFORMS", ("cpu",))
    with pytest.raises(ConfigError, match=f"kernel {kernel} is wrong.*--kernels xla"):
        qwen.llm(kernels="pallas", use_tqdm_on_load=True)
    assert "Loading" not in capsys.readouterr().err
    qwen.llm(kernels="xla")
