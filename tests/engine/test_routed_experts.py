"""The experts that a result names are those that transformers chooses."""

import numpy as np
import pytest
import tiny
import torch
from tiny import run

from engine.test_speculation import LETTERS, NGRAM, PROMPTS
from tpu_serve import ConfigError, SamplingParams


def expected(model, tokens):
    chosen = []
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
        for name, module in model.reference.named_modules()
        if name.endswith(".experts")
    ]
    model.logprobs(tokens)
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1).sort().values.numpy()


def assert_routes(model, results):
    for result in results:
        for output in result.outputs:
            want = expected(model, result.prompt_token_ids + output.token_ids[:-1])
            np.testing.assert_array_equal(np.sort(output.routed_experts), want)


def test_through_the_prefix_cache_drafts_and_preemption(qwen):
    cache = dict(max_model_len=80, block_size=4, kv_cache_memory_bytes=100 * 2 * 128 * 4, tensor_parallel_size=2)
    llm = qwen.llm(enable_return_routed_experts=True, speculative_config=NGRAM, async_scheduling=True, **cache)
    results = run(llm, PROMPTS, n=2, temperature=1, seed=0, max_tokens=30, logit_bias=LETTERS)
    results += run(llm, PROMPTS[-1:])
    assert_routes(qwen, results)
    assert results[-1].num_cached_tokens and llm._engine.scheduler.preemptions and llm._engine.speculation_stats.drafts


def test_dense_layers_are_left_out_and_a_stream_ends_with_them(tmp_path):
    model = tiny.write(tmp_path, "glm4_moe")
    llm = model.llm(enable_return_routed_experts=True)
    assert_routes(model, run(llm, PROMPTS[:2]))
    *earlier, last = (piece.outputs[0].routed_experts for piece in llm.stream("ab", SamplingParams(max_tokens=3)))
    assert earlier == [None, None] and last.shape == (4, 2, 3)


def test_layers_that_alternate_are_reported_in_order(tmp_path):
    model = tiny.write(tmp_path, num_hidden_layers=7, decoder_sparse_step=2)
    assert_routes(model, run(model.llm(enable_return_routed_experts=True), PROMPTS[:2]))


def test_refusals(qwen, tmp_path):
    with pytest.raises(ConfigError, match="pipeline stages"):
        qwen.llm(enable_return_routed_experts=True, pipeline_parallel_size=2)
    with pytest.raises(ConfigError, match="no experts"):
        tiny.write(tmp_path, "llama").llm(enable_return_routed_experts=True)
