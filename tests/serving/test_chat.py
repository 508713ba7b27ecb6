"""Tests reasoning and tool calls on real servers, with a model whose weights make it recite a script."""

import json

import pytest
import servers
import tiny
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tpu_serve.v1 import inference_pb2 as pb

REASONING, TEXT = "Is 潮 < 🌊?", "Let me look."
CALLS = [("tide", {"port": "Århus 🌊", "days": 2}), ("time", {})]
SCRIPTS = {
    ("hermes", "qwen3"): f"<think>{REASONING}</think>\n\n{TEXT}\n"
    '<tool_call>\n{"name": "tide", "arguments": {"port": "Århus 🌊", "days": 2}}\n</tool_call>\n'
    '<tool_call>\n{"name": "time", "arguments": {}}',
    ("glm45", "glm45"): f"\n<think>{REASONING}</think>\n{TEXT}\n"
    "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Århus 🌊</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n<tool_call>time</tool_call>",
    ("qwen3_coder", "deepseek_r1"): f"{REASONING}</think>{TEXT}\n\n"
    "<tool_call>\n<function=tide>\n<parameter=port>\nÅrhus 🌊\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=time>\n</function>\n</tool_call>",
}
TIDE = dict(type="object", properties=dict(port=dict(type="string"), days=dict(type="integer")))
TOOLS = [dict(name="tide", parameters=TIDE), dict(name="time")]
MESSAGES = [dict(role="user", content="When?")]
TEMPLATE = """{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}
{%- for call in m.tool_calls %} {{ call.function.arguments.port }}{% endfor %}<|end|>{% endfor %}{{ cue }}"""


def write_reciter(folder, script):
    """Writes a model that always generates `script`.

    Its layers add nothing, and its head maps each token to the next. Token boundaries fall inside tags and characters.
    """
    ((text, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(script)
    vocabulary = {c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))} | {"<|end|>": tiny.END}
    pieces = ["^"]
    for character in text:  # Each piece is the shortest string that is not already a piece.
        pieces += [] if pieces[-1] in pieces[:-1] else [""]
        pieces[-1] += character
    pieces[-2:] = [pieces[-2] + pieces[-1]]
    chain = [vocabulary.setdefault(piece, len(vocabulary)) for piece in pieces]
    config = transformers.AutoConfig.for_model(
        "qwen3_moe", **tiny.COMMON | tiny.FAMILIES["qwen3_moe"] | dict(vocab_size=400)
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, tensor in model.named_parameters():
        if "o_proj" in name or "down_proj" in name or "lm_head" in name:
            tensor.zero_()
    model.lm_head.weight[[*chain[1:], tiny.END]] = model.model.embed_tokens.weight[chain] * 100
    model.save_pretrained(folder)
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>").save_pretrained(folder)


def summary(choice):
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]
    return choice.message.reasoning, choice.message.content, calls, choice.finish_reason


@pytest.mark.parametrize("parsers", SCRIPTS, ids="+".join)
def test_reasoning_text_and_calls_streamed_or_not(tmp_path, parsers):
    write_reciter(tmp_path, SCRIPTS[parsers])
    (tmp_path / "my template.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", parsers[0], "--reasoning-parser", parsers[1]]
    flags += ["--chat-template", tmp_path / "my template.jinja", "--default-chat-template-kwargs", '{"cue": "^"}']
    flags += ["--override-generation-config", '{"temperature": 0}', "--max-num-batched-tokens", "1"]
    with servers.Server(tmp_path, *flags) as server:
        chat, tools = server.ready().openai.chat.completions, [dict(type="function", function=tool) for tool in TOOLS]
        fields = dict(model=str(tmp_path), messages=MESSAGES, tools=tools)
        (unstreamed,) = chat.create(**fields).choices
        assert summary(unstreamed) == (REASONING, TEXT, CALLS, "tool_calls")
        assert unstreamed.message.reasoning_content == REASONING
        with chat.stream(**fields) as stream:  # The openai package accumulates the deltas itself.
            assert summary(stream.get_final_completion().choices[0]) == summary(unstreamed)

        (over_grpc,) = server.client.chat(MESSAGES, tools=TOOLS).choices
        pieces = [reply.choices[0] for reply in server.client.chat_stream(MESSAGES, tools=TOOLS)]
        for parts in ([over_grpc], pieces):
            calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.tool_calls]
            reasoning, text = "".join(part.reasoning for part in parts), "".join(part.text for part in parts)
            assert (reasoning, text, calls) == summary(unstreamed)[:3]
            assert parts[-1].finish_reason == pb.FINISH_REASON_TOOL_CALLS

        (unparsed,) = chat.create(**fields, tool_choice="none").choices
        assert summary(unparsed) == (REASONING, SCRIPTS[parsers].partition("</think>")[2].lstrip(), [], "stop")
        (constrained,) = chat.create(**fields, extra_body=dict(structured_outputs=dict(choice=["Soon"]))).choices
        assert summary(constrained) == (REASONING, "Soon", [], "stop")
        (forced,) = chat.create(**fields, tool_choice=dict(type="function", function=dict(name="time"))).choices
        assert summary(forced) == (REASONING, None, [("time", {})], "stop")
        (reply,) = server.vllm.Generate(servers.vllm_request("^", regex="12", grammar_from_first_token=True))
        assert server.client.detokenize(reply.complete.output_ids) == "12"

        history = [
            dict(role="developer", content="Hi"),
            unstreamed.message.model_dump(),
            dict(role="tool", content="6:10"),
        ]
        tokens = server.http.post("/tokenize", json=dict(messages=history)).json()["tokens"]
        expected = f"nullsystem: Hi<|end|>assistant: {REASONING}{TEXT} Århus 🌊 <|end|>tool: 6:10<|end|>^"
        assert server.client.detokenize(tokens) == expected
