"""However a request is scheduled, its output is the same; and the Python interface around that."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import tiny
import torch
from tiny import random_prompt, run

from tpu_serve import SamplingParams, TpuServeError

PROMPT = random_prompt(45, seed=7)
OTHERS = [random_prompt(length, seed=length) for length in (3, 30, 17, 50, 1, 22)]
SCORED = dict(max_tokens=24, logprobs=0, prompt_logprobs=0)


def greedy(max_tokens=24):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def streamed_tokens(outputs):
    return [token for output in outputs for token in output.outputs[0].token_ids]


@pytest.fixture(scope="module")
def answer(qwen):
    return qwen.greedy(PROMPT, 24)


@pytest.fixture(scope="module")
def cramped(qwen):
    """Its cache holds 100 tokens, in blocks of 4."""
    return qwen.llm(max_model_len=80, block_size=4, kv_cache_memory_bytes=100 * 2 * 256 * 4)


@pytest.mark.optimized
def test_alone_in_one_chunk_and_in_a_batch(qwen, answer):
    llm = qwen.llm(max_num_batched_tokens=256, max_num_seqs=8, enable_prefix_caching=False)
    alone, batched = run(llm, [PROMPT], max_tokens=24)[0], run(llm, [*OTHERS, PROMPT], max_tokens=24)[-1]
    assert tokens_of([alone, batched]) == [answer, answer]
    assert batched.num_cached_tokens == 0


def test_chunked_and_from_the_prefix_cache(qwen, answer):
    llm = qwen.llm(max_num_batched_tokens=4)
    chunked, cached = (run(llm, [PROMPT], max_tokens=24)[0] for _ in range(2))
    assert tokens_of([chunked, cached]) == [answer, answer]
    assert (chunked.num_cached_tokens, cached.num_cached_tokens) == (0, 32)

    # Generated tokens are cached too, but a prompt that fills its blocks must still compute its last token.
    longer = run(llm, [PROMPT + answer[:19]], max_tokens=5)[0]
    assert (longer.num_cached_tokens, longer.outputs[0].token_ids) == (48, answer[19:])
    assert run(llm, [[PROMPT[0] + 1, *PROMPT[1:]]])[0].num_cached_tokens == 0


def test_a_prefix_is_shared_within_one_step(qwen, answer):
    first, second = run(qwen.llm(max_num_batched_tokens=64), [PROMPT, PROMPT], max_tokens=24)
    assert tokens_of([first, second]) == [answer, answer]
    assert second.num_cached_tokens == 32


@pytest.mark.parametrize(
    "params",
    [
        dict(),
        dict(temperature=1, seed=5, top_p=0.9),
        dict(repetition_penalty=1.5, frequency_penalty=0.7, presence_penalty=0.3, logit_bias={9: 4}),
    ],
)
def test_after_preemption(llm, cramped, params):
    prompts = [OTHERS[1], OTHERS[0], PROMPT, OTHERS[2], OTHERS[5]]
    before = cramped._engine.scheduler.preemptions
    for got, want in zip(run(cramped, prompts, **SCORED, **params), run(llm, prompts, **SCORED, **params), strict=True):
        assert got.outputs[0].token_ids == want.outputs[0].token_ids
        np.testing.assert_allclose(tiny.logprobs_of(got), tiny.logprobs_of(want), atol=1e-4)
    assert cramped._engine.scheduler.preemptions > before


def test_a_cached_prompt_is_still_scored(qwen, llm):
    assert max(tiny.errors(qwen, llm, lengths=(50, 1)).max() for _ in range(2)) < 1e-4


def test_more_sequences_than_rows_of_logits(qwen):
    llm = qwen.llm(max_num_seqs=21, max_num_batched_tokens=50)
    assert tiny.errors(qwen, llm, lengths=[*range(1, 4)] * 8 + [49]).max() < 1e-4


def test_the_context_ends_a_completion(llm):
    output = run(llm, [random_prompt(120)], max_tokens=None)[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (8, "length")


def test_text_in_and_out(qwen, llm):
    tokenizer = llm.get_tokenizer()
    result = llm.generate("The tide, 潮", greedy(), use_tqdm=False)[0]
    assert (result.prompt, result.prompt_token_ids) == ("The tide, 潮", tokenizer.encode("The tide, 潮"))
    assert result.outputs[0].token_ids == qwen.greedy(result.prompt_token_ids, 24)
    assert result.outputs[0].text == tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)
    assert result.finished


def test_chat_uses_the_template(llm):
    messages = [{"role": "user", "content": "Hi"}]
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    want = llm.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True, greeting="!")["input_ids"]
    results = llm.chat([messages, in_parts], greedy(2), use_tqdm=False, chat_template_kwargs={"greeting": "!"})
    assert [result.prompt_token_ids for result in results] == [want, want]
    assert llm.chat(messages, greedy(2), use_tqdm=False)[0].prompt == "[user]Hi<|end|>[assistant]"


def test_generation_config_gives_defaults_and_end_tokens(tmp_path, qwen, answer):
    model = qwen.edited(tmp_path / "model")
    settings = f'{{"top_k": 1, "max_new_tokens": 20, "eos_token_id": [{tiny.END}, {answer[5]}]}}'
    (model.folder / "generation_config.json").write_text(settings)
    llm = model.llm()
    output = llm.generate({"prompt_token_ids": PROMPT}, use_tqdm=False)[0].outputs[0]
    assert output.token_ids == answer[: answer.index(answer[5]) + 1]
    assert (output.finish_reason, output.stop_reason) == ("stop", None)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=20)


def test_a_stream_adds_up_to_the_whole(llm):
    params = SamplingParams(n=2, seed=1, max_tokens=12, ignore_eos=True, logprobs=1)
    pieces = list(llm.stream("Tides", params))
    assert [piece.finished for piece in pieces] == [False] * 11 + [True]
    for whole in llm.generate("Tides", params, use_tqdm=False)[0].outputs:
        own = [output for piece in pieces for output in piece.outputs if output.index == whole.index]
        assert "".join(output.text for output in own) == whole.text
        assert [token for output in own for token in output.token_ids] == whole.token_ids
        assert own[-1].cumulative_logprob == pytest.approx(whole.cumulative_logprob, abs=1e-4)


def test_a_paused_stream_loses_nothing(llm, answer):
    stream = llm.stream({"prompt_token_ids": PROMPT}, greedy())
    first = next(stream)
    run(llm, OTHERS, max_tokens=30)
    assert streamed_tokens([first, *stream]) == answer


def test_an_abandoned_stream_frees_its_blocks(llm):
    stream = llm.stream({"prompt_token_ids": PROMPT}, greedy(80))
    next(stream)
    del stream
    run(llm, [[1]], max_tokens=1)
    assert llm._engine.scheduler.cache_usage == 0


def test_inside_a_running_event_loop_and_from_threads(llm, answer):
    async def cell():
        return tokens_of(run(llm, [PROMPT], max_tokens=24))

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda _: asyncio.run(cell()), range(6))) == [[answer]] * 6


@pytest.mark.parametrize(("state_consumed", "stages"), [(False, 1), (True, 2)])
def test_an_interrupt_leaves_no_unwritten_block_in_the_cache(qwen, answer, monkeypatch, state_consumed, stages):
    llm = qwen.llm(pipeline_parallel_size=stages)
    bystander = llm.stream({"prompt_token_ids": OTHERS[0]}, greedy())
    first = next(bystander)
    runner = llm._engine.runner
    real_run, steps = runner.run, iter(range(2))

    def interrupted(*step):
        if next(steps, None) is not None:
            return real_run(*step)
        if state_consumed:
            runner.worker.stages[-1].state.caches.popitem()[1].delete()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(runner, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run(llm, [PROMPT])
    assert tokens_of(run(llm, [PROMPT], max_tokens=24)) == [answer]
    assert streamed_tokens([first, *bystander]) == qwen.greedy(OTHERS[0], 24)


def test_nan_fails_its_request_alone(tmp_path, qwen, answer):
    model = qwen.edited(tmp_path / "model", tensors=lambda t: t["model.embed_tokens.weight"][299].fill_(torch.nan))
    assert 299 not in answer
    sick, well = run(model.llm(tensor_parallel_size=2), [[5, 299, 5], PROMPT], max_tokens=24)
    assert (sick.outputs[0].finish_reason, sick.outputs[0].token_ids) == ("error", [])
    assert well.outputs[0].token_ids == answer


def test_closing_frees_the_memory(qwen):
    def live_bytes():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    before = live_bytes()
    with qwen.llm() as llm:
        run(llm, [[1]], max_tokens=1)
        assert live_bytes() > before + 10**6
    assert live_bytes() <= before
    with pytest.raises(TpuServeError, match="closed"):
        run(llm, [[1]])


def test_a_request_is_freed_without_the_garbage_collector(llm, monkeypatch):
    """It may hold images, which a cycle would keep until a full collection."""
    intake, made = llm._engine.intake, weakref.WeakSet()

    def watched(*arguments, real=intake.request):
        made.add(request := real(*arguments))
        return request

    monkeypatch.setattr(intake, "request", watched)
    gc.disable()
    try:
        abandoned = llm.stream({"prompt_token_ids": PROMPT}, greedy(24))
        next(abandoned)
        assert len(made) == 1
        abandoned.close()
        del abandoned
        run(llm, OTHERS[:2], n=2)
        assert len(made) == 0
    finally:
        gc.enable()


def test_progress_bars(qwen, capsys):
    llm = qwen.llm(use_tqdm_on_load=True)
    assert "Loading: 100%" in capsys.readouterr().err
    llm.generate(["a", "b"], greedy(1))
    assert "2/2" in capsys.readouterr().err
    llm.generate(["a", "b"], greedy(1), use_tqdm=False)
    assert capsys.readouterr().err == ""


def test_max_model_len_shrinks_to_the_cache_and_says_so(qwen, caplog):
    qwen.llm(max_model_len=None, kv_cache_memory_bytes=70 * 2 * 256 * 4)
    assert "max_model_len is 64, not the model's 512" in caplog.text
