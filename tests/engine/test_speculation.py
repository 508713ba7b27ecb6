"""Drafts change nothing but the number of steps. The peers are transformers, and the engine without drafts."""

import itertools
from collections import Counter

import numpy as np
import pytest
import tiny
from fuzzing import fuzz
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from tiny import END, random_prompt, run

from engine.test_images import expected, noise
from tpu_serve import ConfigError, SamplingParams, StructuredOutputsParams
from tpu_serve.config import SpeculativeConfig, engine_config
from tpu_serve.engine.speculation import NgramProposer

NGRAM = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1, prompt_lookup_max=3)
# A random model does not repeat itself. Held to three letters it does, in part: drafts are both kept and rejected.
LETTERS = {64: 30, 65: 30, 66: 30}
PROMPTS = [[64 + token % 3 for token in random_prompt(length, length)] for length in (21, 2, 30, 9, 13)]
ASKED = dict(max_tokens=30, logit_bias=LETTERS, logprobs=2, prompt_logprobs=0)
PENALTIES = dict(repetition_penalty=1.1, frequency_penalty=0.6, presence_penalty=0.3)


@pytest.fixture(scope="module")
def drafting(qwen):
    """Its cache holds 100 tokens, in blocks of 4, and its vocabulary is split."""
    cache = dict(block_size=4, kv_cache_memory_bytes=100 * 2 * 128 * 4)
    return qwen.llm(speculative_config=NGRAM, max_model_len=80, tensor_parallel_size=2, async_scheduling=True, **cache)


def assert_same(drafting, plain, prompts, **params):
    counts = drafting._engine.speculation_stats
    drafted, accepted = counts.tokens, sum(counts.accepted_at)
    results = run(drafting, prompts, **params)
    for got, want in zip(results, run(plain, prompts, **params), strict=True):
        for ours, theirs in zip(got.outputs, want.outputs, strict=True):
            assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
            assert (ours.finish_reason, ours.stop_reason) == (theirs.finish_reason, theirs.stop_reason)
            assert list(map(list, ours.logprobs)) == list(map(list, theirs.logprobs))
        np.testing.assert_allclose(tiny.logprobs_of(got), tiny.logprobs_of(want), atol=1e-4)
    assert 0 < sum(counts.accepted_at) - accepted < counts.tokens - drafted
    return results


@fuzz(300)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 4), st.integers(0, 4), st.integers(1, 6))
def test_the_lookup_takes_the_first_place_of_the_longest_ending(tokens, shortest, more, most):
    sizes = dict(prompt_lookup_min=shortest, prompt_lookup_max=shortest + more)
    lookup = NgramProposer(SpeculativeConfig(method="ngram", num_speculative_tokens=most, **sizes))
    for known in (tokens[:end] for end in range(1, len(tokens) + 1, 2)):
        drafts = (
            known[place : place + most]
            for size in range(shortest + more, shortest - 1, -1)
            for place in range(size, len(known))
            if known[place - size : place] == known[-size:]
        )
        assert lookup.propose(known) == next(drafts, [])


@pytest.mark.parametrize(
    "params",
    [
        dict(),
        dict(temperature=1, seed=5, top_p=0.9, n=2),
        PENALTIES,
        PENALTIES | dict(temperature=0.7, seed=1),
        dict(stop=["abc", "ccc", "bba"], temperature=1, seed=2, min_tokens=9),
        dict(stop_token_ids=[66], temperature=1, seed=3, min_tokens=11),
        dict(logit_bias=LETTERS | {END: 60}, ignore_eos=False, min_tokens=13),
    ],
    ids=str,
)
def test_outputs_do_not_change(drafting, llm, params):
    assert_same(drafting, llm, PROMPTS, **ASKED | params)
    assert drafting._engine.scheduler.cache_usage == 0


def test_samples_have_the_models_distribution(qwen, drafting):
    prompt, letters, samples = [64, 65, 66, 64, 64, 65], list(LETTERS), 500

    def chance(output):
        rows = qwen.logprobs([*prompt, *output])[len(prompt) - 1 : -1, letters].astype(float)
        return special.softmax(rows / 2, axis=1)[range(3), list(map(letters.index, output))].prod()

    counts = drafting._engine.speculation_stats
    before = counts.accepted_at[1]
    asked = dict(n=samples, max_tokens=3, temperature=2, seed=0, logit_bias=dict.fromkeys(letters, 100))
    seen = Counter(tuple(output.token_ids) for output in run(drafting, [prompt], **asked)[0].outputs)
    outputs = list(itertools.product(letters, repeat=3))
    chances = np.array(list(map(chance, outputs)))
    assert stats.chisquare([seen[o] for o in outputs], samples * chances / chances.sum()).pvalue > 1e-3
    assert counts.accepted_at[1] > before


def test_with_stages_and_preemption_in_flight(qwen, llm):
    cache = dict(max_model_len=80, block_size=4, kv_cache_memory_bytes=100 * 256 * 4)
    staged = qwen.llm(speculative_config=NGRAM, pipeline_parallel_size=2, **cache)
    assert_same(staged, llm, PROMPTS, **ASKED | PENALTIES)
    assert staged._engine.scheduler.preemptions


def test_cached_blocks_hold_what_was_accepted(qwen, drafting):
    tokens = PROMPTS[3] + run(drafting, [PROMPTS[3]], max_tokens=40, logit_bias=LETTERS)[0].outputs[0].token_ids
    (again,) = run(drafting, [tokens], max_tokens=1, logprobs=0)
    assert again.num_cached_tokens == 48
    ((token, got),) = again.outputs[0].logprobs[0].items()
    assert got.logprob == pytest.approx(qwen.logprobs(tokens)[-1, token], abs=1e-4)


def test_a_stream_gets_several_tokens_a_step_up_to_the_end_of_the_context(drafting):
    params = SamplingParams(temperature=0, max_tokens=None, logit_bias={64: 100})
    pieces = [piece.outputs[0] for piece in drafting.stream({"prompt_token_ids": [1, 2, 64, 64]}, params)]
    assert "".join(piece.text for piece in pieces) == "a" * 76
    assert pieces[-1].finish_reason == "length"
    assert [len(piece.token_ids) for piece in pieces[3:-1]] == [4] * (len(pieces) - 4)


def test_a_structured_output_gets_no_drafts_beside_one_that_does(drafting, llm):
    guided = SamplingParams(temperature=0, max_tokens=30, structured_outputs=StructuredOutputsParams(regex="(ab|c)+"))
    params = [guided, SamplingParams(temperature=0, max_tokens=30, logit_bias=LETTERS)]
    got, want = ([r.outputs for r in each.generate(["abcab"] * 2, params, use_tqdm=False)] for each in (drafting, llm))
    assert got == want
    before = drafting._engine.speculation_stats.drafts
    assert drafting.generate("abcab", guided, use_tqdm=False)[0].outputs == want[0]
    assert drafting._engine.speculation_stats.drafts == before


def test_a_draft_right_after_an_image(tmp_path):
    model, images = tiny.write(tmp_path, "qwen3_vl_moe"), [noise(16, 16), noise(16, 16, seed=1)]
    llm = model.llm(speculative_config=NGRAM | dict(prompt_lookup_max=5), max_num_batched_tokens=64, max_num_seqs=1)
    prompt = {"prompt": "<|look|><|image|>aaaa<|look|><|image|>", "multi_modal_data": {"image": images}}
    params = SamplingParams(temperature=0, max_tokens=4, logit_bias={64: 100}, logprobs=0, prompt_logprobs=0)
    (result,) = llm.generate(prompt, params, use_tqdm=False)
    want = expected(model, result.prompt_token_ids, result.outputs[0].token_ids, images)
    np.testing.assert_allclose(tiny.logprobs_of(result), want, atol=2e-4)
    assert llm._engine.speculation_stats.accepted_at == [1, 1, 1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (NGRAM | dict(method="eagle"), "speculative_config.method should be 'ngram', but is 'eagle'"),
        (NGRAM | dict(model="draft"), "speculative_config.model is not a supported option"),
        (dict(method="ngram"), "speculative_config.num_speculative_tokens is missing"),
        (NGRAM | dict(num_speculative_tokens=0), "num_speculative_tokens should be greater"),
        (NGRAM | dict(prompt_lookup_min=4), "prompt_lookup_min is 4, which is more than prompt_lookup_max, 3"),
    ],
)
def test_refusals(config, message):
    with pytest.raises(ConfigError, match=message):
        engine_config(dict(speculative_config=config))
