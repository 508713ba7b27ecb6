"""Sampling through the whole engine, against transformers' logits processors on the reference model's logits."""

from collections import Counter

import numpy as np
import pytest
import tiny
import torch
import transformers
from scipy import stats
from tiny import END, random_prompt, run

from tpu_serve import SamplingParams

PROMPT = random_prompt(12, seed=3)


@pytest.fixture(scope="module")
def wide(qwen):
    """Many sequences, and a vocabulary that is split unevenly."""
    return qwen.llm(max_num_seqs=64, max_num_batched_tokens=64, block_size=1, tensor_parallel_size=2)


def raw_logits(model, tokens):
    with torch.no_grad():
        return model.reference(torch.tensor([tokens])).logits[:, -1]


@pytest.mark.parametrize(
    "params",
    [
        dict(temperature=1.0),
        dict(temperature=0.5),
        dict(temperature=1.5, top_k=7),
        dict(temperature=0.8, top_p=0.4),
        dict(temperature=2.0, min_p=0.4),
        dict(temperature=1.7, min_p=0.1, top_k=20, top_p=0.6),
        dict(temperature=1e9, top_k=3),
        dict(temperature=1.0, top_k=10**12),
    ],
    ids=str,
)
def test_the_distribution(qwen, wide, params):
    logits = raw_logits(qwen, PROMPT).double()
    warpers = dict(
        temperature=transformers.TemperatureLogitsWarper,
        min_p=transformers.MinPLogitsWarper,
        top_k=transformers.TopKLogitsWarper,
        top_p=transformers.TopPLogitsWarper,
    )
    for name, warper in warpers.items():
        logits = warper(params[name])(None, logits) if name in params else logits
    expected = logits.softmax(-1)[0].numpy() * 2000

    outputs = run(wide, [PROMPT], n=2000, max_tokens=1, seed=0, **params)[0].outputs
    seen = np.bincount([output.token_ids[0] for output in outputs], minlength=tiny.VOCAB)
    common, rare = expected >= 10, (expected > 0) & (expected < 10)
    assert not seen[expected == 0].any()
    assert seen[common].all()
    pooled = [[*counts[common], *([counts[rare].sum()] if rare.any() else [])] for counts in (seen, expected)]
    assert stats.chisquare(*pooled).pvalue > 1e-3


@pytest.mark.parametrize(
    "params", [dict(top_k=1), dict(top_p=1e-60), dict(min_p=1.0), dict(temperature=1e-30)], ids=str
)
def test_extremes_are_greedy(qwen, llm, params):
    assert run(llm, [PROMPT], **dict(temperature=1) | params)[0].outputs[0].token_ids == qwen.greedy(PROMPT, 8)


@pytest.mark.parametrize("engine", ["llm", "wide"])
@pytest.mark.parametrize(
    "params",
    [
        dict(repetition_penalty=1.8),
        dict(repetition_penalty=0.4),
        dict(presence_penalty=-2.0),
        dict(frequency_penalty=1.1, logit_bias={7: 9.0, 290: 8.0}),
        dict(repetition_penalty=1.3, presence_penalty=0.8, frequency_penalty=0.2, logit_bias={7: 9.0, 290: 8.0}),
    ],
    ids=str,
)
def test_bias_then_penalties(request, qwen, engine, params):
    tokens = list(PROMPT)
    for _ in range(16):
        logits = raw_logits(qwen, tokens)
        for token, bias in params.get("logit_bias", {}).items():
            logits[0, token] += bias
        repetition = transformers.RepetitionPenaltyLogitsProcessor(params.get("repetition_penalty", 1.0))
        logits = repetition(torch.tensor([tokens]), logits)
        for token, count in Counter(tokens[len(PROMPT) :]).items():
            logits[0, token] -= params.get("presence_penalty", 0) + count * params.get("frequency_penalty", 0)
        tokens.append(int(logits.argmax()))
    plain = qwen.greedy(PROMPT, 16)
    assert tokens[len(PROMPT) :] != plain

    both = [SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, **own) for own in (params, {})]
    results = request.getfixturevalue(engine).generate([{"prompt_token_ids": PROMPT}] * 2, both, use_tqdm=False)
    assert [result.outputs[0].token_ids for result in results] == [tokens[len(PROMPT) :], plain]


def test_a_seed_fixes_the_output_in_any_batch_and_on_any_mesh(llm, wide):
    def sampled(engine, prompts, seed):
        return run(engine, prompts, temperature=1, top_k=50, seed=seed, max_tokens=12)[-1].outputs[0].token_ids

    alone = sampled(llm, [PROMPT], 11)
    assert sampled(llm, [[1, 2], [3], PROMPT], 11) == sampled(wide, [PROMPT], 11) == alone
    assert len({tuple(sampled(llm, [PROMPT], seed)) for seed in (11, 12, -11, 11 + 2**32, None, None)}) == 6


def test_nearby_seeds_share_no_completion_and_the_first_does_not_depend_on_n(llm):
    def sampled(seed, n):
        outputs = run(llm, [PROMPT], temperature=5, seed=seed, n=n, max_tokens=12)[0].outputs
        return [tuple(output.token_ids) for output in outputs]

    assert len({*sampled(0, 4), *sampled(1, 4), *sampled(2, 4)}) == 12
    assert sampled(1, 4)[:1] == sampled(1, 1)


def test_each_position_has_its_own_noise(llm):
    assert len(set(run(llm, [PROMPT], temperature=1e9, seed=0, max_tokens=12)[0].outputs[0].token_ids)) > 8


@pytest.mark.parametrize("engine", ["llm", "wide"])
def test_logprobs_are_raw_and_ranked(request, qwen, engine):
    llm = request.getfixturevalue(engine)
    result = run(llm, [PROMPT], temperature=3, seed=0, logit_bias={299: 5}, logprobs=20, prompt_logprobs=3)[0]
    output = result.outputs[0]
    tokens = PROMPT + output.token_ids
    assert result.prompt_logprobs[0] is None
    entries = result.prompt_logprobs[1:] + output.logprobs
    for position, (entry, want) in enumerate(zip(entries, qwen.logprobs(tokens[:-1]), strict=True), 1):
        order = np.argsort(-want).tolist()
        assert set(entry) == {tokens[position], *order[: 3 if position < len(PROMPT) else 20]}
        for token, found in entry.items():
            assert (found.logprob, found.rank) == (pytest.approx(want[token], abs=1e-4), order.index(token) + 1)
            assert found.decoded_token == llm.get_tokenizer().decode([token])
    assert output.cumulative_logprob == pytest.approx(tiny.logprobs_of(result)[len(PROMPT) - 1 :].sum())


@pytest.mark.parametrize(
    ("params", "length", "finish_reason", "stop_reason"),
    [
        (dict(logit_bias={END: 100}), 1, "stop", None),
        (dict(logit_bias={END: 100}, ignore_eos=True), 8, "length", None),
        (dict(logit_bias={END: 100}, min_tokens=5), 6, "stop", None),
        (dict(logit_bias={40: 100}, stop_token_ids=[40]), 1, "stop", 40),
        (dict(logit_bias={40: 100}, stop_token_ids=[40], min_tokens=3), 4, "stop", 40),
        (dict(logit_bias={40: 100}, stop="III"), 3, "stop", "III"),
        (dict(logit_bias={40: 100}, stop="III", min_tokens=5), 6, "stop", "III"),
        (dict(logit_bias={40: 100}, stop="III", max_tokens=3), 3, "stop", "III"),
    ],
)
def test_what_ends_a_completion(llm, params, length, finish_reason, stop_reason):
    output = run(llm, [PROMPT], **dict(ignore_eos=False) | params)[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason, output.stop_reason) == (length, finish_reason, stop_reason)


@pytest.mark.parametrize(
    ("params", "text"),
    [
        (dict(logit_bias={40: 100}, stop_token_ids=[40]), ""),
        (dict(logit_bias={40: 100}, stop_token_ids=[40], include_stop_str_in_output=True), "I"),
        (dict(logit_bias={40: 100}, stop="III"), ""),
        (dict(logit_bias={40: 100}, stop="III", include_stop_str_in_output=True), "III"),
        (dict(logit_bias={40: 100}, stop="IIx", max_tokens=2), "II"),
        (dict(logit_bias={END: 100}, max_tokens=2), ""),
        (dict(logit_bias={END: 100}, max_tokens=2, skip_special_tokens=False), "<|end|><|end|>"),
    ],
)
def test_what_the_text_keeps(llm, params, text):
    assert run(llm, [PROMPT], **params)[0].outputs[0].text == text
