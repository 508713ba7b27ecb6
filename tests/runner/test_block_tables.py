"""Block tables stay on the devices, and the host sends only the entries that change."""

import numpy as np
import pytest
from full_size import BLOCK_FP8, QWEN3_VL, absent, plan_for
from tiny import random_prompt, run

from tpu_serve import ConfigError
from tpu_serve.planning.report import describe
from tpu_serve.runner import runner
from tpu_serve.runner.batch import NO_SLOT, BatchLayout
from tpu_serve.runner.step import trace_step


def test_each_entry_is_sent_once_in_the_batch_or_ahead_of_it(qwen, monkeypatch):
    """With blocks of one token, the long prompt's entries fit neither a batch nor one command."""
    monkeypatch.setattr(runner, "ENTRIES_PER_COMMAND", 64)
    llm, in_batches, ahead = qwen.llm(block_size=1, enable_prefix_caching=False), [], []
    engine = llm._engine
    (stage,) = engine.runner.worker.stages

    def noting_batch(bucket, packed, hidden, real=stage.step):
        in_batches.append((BatchLayout(engine.plan, bucket).unpack(packed).table_entries[0][:, 0] != NO_SLOT).sum())
        return real(bucket, packed, hidden)

    def noting_command(spec, entries, real=stage.update_block_table):
        ahead.append((entries[:, 0] != NO_SLOT).sum())
        return real(spec, entries)

    monkeypatch.setattr(stage, "step", noting_batch)
    monkeypatch.setattr(stage, "update_block_table", noting_command)
    for prompt, in_first_batch, commands in [(random_prompt(100), 0, [64, 36]), (random_prompt(10, 1), 10, [])]:
        in_batches.clear(), ahead.clear()
        (result,) = run(llm, [prompt], max_tokens=5)
        assert result.outputs[0].token_ids == qwen.greedy(prompt, 5)
        assert ahead == commands and np.trim_zeros(in_batches[1:], "f") == [1] * 4 and in_batches[0] == in_first_batch


def long_context(folder, **settings):
    return plan_for(folder, QWEN3_VL, BLOCK_FP8, absent("v7x:2x2x1"), dict(tensor_parallel_size=4), **settings)


def test_a_long_context_with_many_sequences_keeps_small_blocks_and_a_small_batch(tmp_path):
    plan, short = long_context(tmp_path), long_context(tmp_path, max_model_len=1024)
    assert (plan.limits.sequences, plan.cache_size.max_model_len, plan.cache_size.block_size) == (256, 262144, 128)
    assert BatchLayout(plan, 256).size == BatchLayout(short, 256).size
    lowered = trace_step(plan, plan.stages[0], 256).lower(lowering_platforms=("tpu",)).as_text()
    assert 'kernel_name = "paged_attention"' in lowered and "256x1x2048xi32" in lowered
    assert long_context(tmp_path, block_size=16).fits


def test_the_tables_count_against_the_memory_even_when_they_alone_are_too_much(tmp_path):
    roomy = describe(long_context(tmp_path, kv_cache_memory_bytes=10**10))
    memory, table = roomy.bytes_per_device, 256 * 2048 * 4
    left = roomy.usable_bytes - (memory.total - memory.kv_cache)
    assert long_context(tmp_path, kv_cache_memory_bytes=left).fits
    tight = describe(long_context(tmp_path, kv_cache_memory_bytes=left + table // 2))
    assert not tight.fits and tight.bytes_per_device.buffers == memory.buffers


def test_one_sequences_row_must_fit_smem(tmp_path):
    model = QWEN3_VL | dict(text_config=QWEN3_VL["text_config"] | dict(max_position_embeddings=2**21))
    with pytest.raises(ConfigError, match=r"block_size 16.*one sequence of 2097152 tokens.*SMEM; 128 would do"):
        plan_for(tmp_path, model, BLOCK_FP8, absent("v7x:2x2x1"), dict(block_size=16, max_model_len=2**21))
