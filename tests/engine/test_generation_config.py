"""Checks that every field of generation_config.json is applied, refused by name, or logged as having no effect."""

import json
import logging

import pytest
import servers
import tiny
import transformers

from tpu_serve import CheckpointError, ConfigError, SamplingParams
from tpu_serve.config import engine_config
from tpu_serve.engine.generation_config import GenerationConfig
from tpu_serve.engine.text.tokenizer import Tokenizer

PROMPT = tiny.random_prompt(9)


def read(fields, model=None, tokenizer=None, vocab_size=tiny.VOCAB, **settings):
    return GenerationConfig(fields, model or {}, engine_config(settings), vocab_size, tokenizer)


def with_file(qwen, folder, **fields):
    """Returns a copy of the model whose generation_config.json has these fields."""
    model = qwen.edited(folder / "model")
    (model.folder / "generation_config.json").write_text(json.dumps(fields))
    return model


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "tpu_serve")
    return caplog


def test_end_tokens_written_as_floats_stop_generation(tmp_path, qwen):
    answer = qwen.greedy(PROMPT, 4)
    with with_file(qwen, tmp_path, eos_token_id=[257.0, float(answer[3])], do_sample=False).llm() as llm:
        (output,) = llm.generate({"prompt_token_ids": PROMPT}, use_tqdm=False)[0].outputs
    assert (output.token_ids, output.finish_reason) == (answer[: answer.index(answer[3]) + 1], "stop")


@pytest.mark.parametrize("fields", [dict(eos_token_id=[256, 300]), dict(num_beams=4)], ids=str)
def test_an_invalid_file_is_refused_at_start_up(tmp_path, qwen, fields):
    with pytest.raises(CheckpointError, match=rf"generation_config\.json.* {min(fields)}"):
        with_file(qwen, tmp_path, **fields).llm()


@pytest.mark.parametrize("token", [300, -1, 2.5, "2", True, None, [2], float("nan"), float("inf")], ids=repr)
def test_an_invalid_end_token_is_refused(token):
    with pytest.raises(CheckpointError, match=r"^generation_config\.json: eos_token_id has"):
        read(dict(eos_token_id=[1, token]), generation_config="vllm")
    with pytest.raises(CheckpointError, match=r"^config\.json: eos_token_id has"):
        read({}, dict(eos_token_id=[token]))


def test_where_end_tokens_come_from(qwen, log):
    for absent in ({}, dict(eos_token_id=None), dict(eos_token_id=[])):
        assert read(absent, dict(eos_token_id=299.0)).end_tokens == {299}
    tokenizer = Tokenizer(qwen.folder)
    assert read(dict(eos_token_id=[0, 1]), dict(eos_token_id=1), tokenizer).end_tokens == {0, 1, tiny.END}
    assert log.messages == []
    assert read(dict(eos_token_id=1), dict(eos_token_id=999), tokenizer, vocab_size=256).end_tokens == {1}
    (line,) = log.messages
    assert "eos_token_id in config.json" in line and "the tokenizer's eos_token" in line


def test_the_fields_that_become_defaults(qwen):
    same = dict(temperature=0.6, top_p=0.9, top_k=20, min_p=0.1, repetition_penalty=1.1, presence_penalty=1.5)
    fields = same | dict(do_sample=True, min_new_tokens=20, stop_strings="User:", suppress_tokens=[7])
    expected = SamplingParams(**same, min_tokens=20, max_tokens=None, stop=["User:"], logit_bias={7: -100})
    assert read(fields, tokenizer=Tokenizer(qwen.folder)).defaults == expected
    with pytest.raises(ConfigError, match="stop_strings"):
        read(fields)
    greedy = dict(do_sample=False, temperature=0.6, max_new_tokens=5)
    assert read(greedy).defaults == SamplingParams(temperature=0, max_tokens=5)
    overrides = dict(temperature=0.3, max_new_tokens=None)
    assert read(greedy, override_generation_config=overrides).defaults == SamplingParams(temperature=0.3)
    assert read(greedy | dict(num_beams=4), generation_config="vllm").defaults == SamplingParams()


def test_no_field_of_transformers_is_silently_ignored(log):
    harmless = {"transformers_version", "_from_model_config", "bos_token_id", "pad_token_id", "use_cache"}
    harmless |= {"output_attentions", "output_hidden_states"}
    names = transformers.GenerationConfig().to_dict().keys() - harmless
    assert names
    for name in names:
        log.clear()
        try:
            read({name: {"a": "value that no field takes"}})
        except CheckpointError:
            continue
        assert name in log.text


def test_ordinary_files_load_with_one_line_in_the_log(log):
    neutral = dict(num_beams=1, typical_p=1.0, no_repeat_ngram_size=0, min_length=0, bad_words_ids=None)
    neutral |= dict(bos_token_id=1, pad_token_id=-1, use_cache=True)
    unused = dict(max_length=4096, length_penalty=1.0, chat_format="chatml")
    assert read(neutral | unused | dict(transformers_version="4.51.0")).defaults == SamplingParams()
    (line,) = log.messages
    assert line.endswith(f": {', '.join(sorted(unused))}.")


def test_only_the_override_caps_a_server(tmp_path, qwen):
    assert read(dict(max_new_tokens=9)).max_tokens_cap is None
    model, overrides = with_file(qwen, tmp_path, min_new_tokens=3), dict(max_new_tokens=9)
    flags = ["--override-generation-config", json.dumps(overrides), "--max-num-batched-tokens", "1"]
    with servers.Server(model.folder, *flags) as server:
        http = server.ready().http

        def post(**fields):
            return http.post("/v1/completions", json=dict(prompt="a") | fields).json()

        lengths = [post(max_tokens=n, ignore_eos=True)["usage"]["completion_tokens"] for n in (20, 9, 8, 2, None)]
        assert lengths == [9, 9, 8, 2, 9]
        assert post(logit_bias={tiny.END: 100})["usage"]["completion_tokens"] == 4
        assert "max_new_tokens" in post(min_tokens=10, max_tokens=20)["error"]["message"]
        reply = server.client.chat([dict(role="user", content="a")], max_tokens=20, ignore_eos=True)
        assert reply.usage.completion_tokens == 9
        (reply,) = server.vllm.Generate(servers.vllm_request(max_tokens=20))
        assert len(reply.complete.output_ids) == 9
    with model.llm(override_generation_config=overrides) as llm:  # vLLM's LLM takes it only as a default
        assert len(tiny.run(llm, [PROMPT], max_tokens=20)[0].outputs[0].token_ids) == 20
