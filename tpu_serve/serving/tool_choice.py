"""Turns a chat's `tool_choice` into a grammar where one is needed. A forced call is JSON, so its schema holds."""

import json
from collections.abc import Sequence

from tpu_serve.engine.grammar import json_rule, lark_of, nested_rule, tag_rule
from tpu_serve.engine.text.tokenizer import Tokenizer
from tpu_serve.errors import RequestError
from tpu_serve.sampling_params import StructuredOutputsParams
from tpu_serve.serving.call import Chat, Function, note_ignored
from tpu_serve.serving.tool_formats import CLOSE, OPEN


def may_call_tools(chat: Chat, parser: str | None) -> bool:
    names = [tool.function.name for tool in chat.tools]
    if len(set(names)) < len(names):
        raise RequestError("two tools have the same name")
    if chat.tool_name is not None and chat.tool_name not in names:
        raise RequestError(f"tool_choice names {chat.tool_name!r}, which is not among the tools")
    if chat.tool_choice == "required" and not names:
        raise RequestError("tool_choice is 'required', but there are no tools")
    if names and chat.tool_choice == "auto" and not parser:
        raise RequestError(
            "tool_choice 'auto' needs a server that was started with --tool-call-parser; "
            "'required' and a named tool work without"
        )
    return bool(names) and chat.tool_choice != "none"


def with_tool_calls(
    wanted: StructuredOutputsParams | None, chat: Chat, tokenizer: Tokenizer
) -> StructuredOutputsParams | None:
    """`wanted` is the form of an answer in text. Under `auto`, a JSON answer leaves the model free to call instead."""
    functions = [tool.function for tool in chat.tools if chat.tool_name in (None, tool.function.name)]
    calls = 'call ("\\n" call)*' if chat.parallel_tool_calls and chat.tool_name is None else "call"
    is_json = wanted and (wanted.json is not None or wanted.json_object)
    if chat.tool_choice == "required":
        if wanted and not is_json:
            raise RequestError("a forced tool call cannot also follow a regex, a choice or a grammar")
        start = f"start: {calls}"
    elif wanted and is_json:
        start = f"start: {calls} | answer\nanswer: {nested_rule(lark_of(wanted))}"
    else:
        if any(function.strict for function in functions):
            note_ignored("tools.function.strict", "under tool_choice auto the model writes its calls freely")
        return wanted
    return StructuredOutputsParams(grammar=f"{start}\n{_call_rules(functions, tokenizer)}")


def _call_rules(functions: Sequence[Function], tokenizer: Tokenizer) -> str:
    options = " | ".join(f"tool_{i}" for i in range(len(functions)))
    rules = [f'call: {tag_rule(OPEN, tokenizer)} "\\n" ({options}) "}}\\n" {tag_rule(CLOSE, tokenizer)}']
    for i, function in enumerate(functions):
        head = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": '
        schema = {**(function.parameters or {"additionalProperties": False}), "type": "object"}
        rules.append(f"tool_{i}: {json.dumps(head, ensure_ascii=False)} {json_rule(schema)}")
    return "\n".join(rules)
