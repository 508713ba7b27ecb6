"""With several steps in flight, each request gets what it would from one step at a time."""

import numpy as np
import pytest
import tiny
from tiny import random_prompt, run

from tpu_serve import ConfigError, SamplingParams, StructuredOutputsParams
from tpu_serve.config import EngineConfig, engine_config
from tpu_serve.planning.capacity import stage_layers

PROMPTS = [random_prompt(length, seed=length) for length in (30, 3, 45, 17, 22, 1)]
CRAMPED = dict(max_model_len=80, max_num_seqs=6, block_size=4)  # with KV caches of 100 tokens


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("three_layers"), num_hidden_layers=3)


@pytest.fixture(scope="module")
def whole(model):
    return model.llm()


@pytest.fixture(scope="module")
def staged(model):
    return model.llm(pipeline_parallel_size=3, kv_cache_memory_bytes=100 * 256 * 4, **CRAMPED)


@pytest.fixture(scope="module")
def ahead(model):
    return model.llm(async_scheduling=True, kv_cache_memory_bytes=3 * 100 * 256 * 4, **CRAMPED)


@pytest.fixture(params=["staged", "ahead"])
def busy(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    "params",
    [
        dict(),
        dict(temperature=1, seed=5, top_p=0.9, n=2),
        dict(repetition_penalty=1.5, frequency_penalty=0.7, presence_penalty=0.3, logit_bias={9: 4}),
        dict(structured_outputs=StructuredOutputsParams(regex="([a-f][0-9]){20}")),
        dict(temperature=1, seed=1, stop_token_ids=list(range(0, 300, 12)), min_tokens=3),
    ],
)
def test_through_chunks_and_preemptions(whole, busy, params):
    params = dict(max_tokens=24, logprobs=0, prompt_logprobs=0) | params
    before = busy._engine.scheduler.preemptions
    for got, want in zip(run(busy, PROMPTS, **params), run(whole, PROMPTS, **params), strict=True):
        assert [output.token_ids for output in got.outputs] == [output.token_ids for output in want.outputs]
        np.testing.assert_allclose(tiny.logprobs_of(got), tiny.logprobs_of(want), atol=1e-4)
    assert busy._engine.scheduler.preemptions > before


@pytest.mark.parametrize(("prompts", "sequences"), [([[1], [2], [3], [4], [5], [6]], 2), ([random_prompt(70, 9)], 1)])
def test_every_stage_has_a_step_before_the_first_is_read(staged, monkeypatch, prompts, sequences):
    """Decodes are spread over the steps, and a long prompt's chunks follow each other."""
    engine, events = staged._engine, []
    launch, commit = engine.runner.run, engine._commit
    monkeypatch.setattr(engine.runner, "run", lambda *step: events.append(len(step[0])) or launch(*step))
    monkeypatch.setattr(engine, "_commit", lambda *step: events.append("read") or commit(*step))
    run(staged, prompts)
    assert events[:7] == [sequences] * 3 + ["read", sequences] * 2


def test_a_single_stage_has_its_next_step_before_this_one_is_read(ahead, monkeypatch):
    engine, events = ahead._engine, []
    while engine._in_flight:
        engine.step()
    launch, commit = engine.runner.run, engine._commit
    monkeypatch.setattr(engine.runner, "run", lambda *step: events.append("run") or launch(*step))
    monkeypatch.setattr(engine, "_commit", lambda *step: events.append("read") or commit(*step))
    (result,) = run(ahead, [[7]], max_tokens=4)
    assert events == ["run", *["run", "read"] * 3, "read"]  # and no step is wasted past max_tokens
    (again,) = run(ahead, [[7, *result.outputs[0].token_ids]])
    assert again.num_cached_tokens == 4  # the block that a token completed before the host knew it


def test_a_request_that_is_dropped_in_flight_harms_no_other(model, busy):
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, frequency_penalty=0.01)
    kept, *dropped = (busy.stream({"prompt_token_ids": prompt}, params) for prompt in PROMPTS[1::2])
    pieces = [next(kept)]
    for stream in dropped:
        next(stream)
    assert busy._engine._in_flight
    for stream in dropped:
        stream.close()
    (newcomer,) = run(busy, [PROMPTS[0]])
    assert newcomer.outputs[0].token_ids == model.greedy(PROMPTS[0], 8)
    tokens = [token for piece in (*pieces, *kept) for token in piece.outputs[0].token_ids]
    assert tokens == busy.generate({"prompt_token_ids": PROMPTS[1]}, params, use_tqdm=False)[0].outputs[0].token_ids
    assert busy._engine.scheduler.cache_usage == 0


@pytest.mark.parametrize(
    ("layers", "stages", "want"), [(46, 4, [11, 12, 12, 11]), (94, 3, [31, 32, 31]), (7, 4, [2, 2, 2, 1])]
)
def test_the_even_partition_is_vllms(layers, stages, want):
    assert list(map(len, stage_layers(EngineConfig(pipeline_parallel_size=stages), layers))) == want


def test_the_partition_from_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "3, 8,27,8")
    assert engine_config(dict(pipeline_parallel_size=4)).pipeline_partition == [3, 8, 27, 8]
    assert engine_config(dict(pipeline_partition=[23, 23])).pipeline_partition == [23, 23]
    with pytest.raises(ConfigError, match=r"VLLM_PP_LAYER_PARTITION.*4 stage.*is 2"):
        engine_config(dict(pipeline_parallel_size=2))
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "3;8")
    with pytest.raises(ConfigError, match="VLLM_PP_LAYER_PARTITION is '3;8'"):
        engine_config({})
