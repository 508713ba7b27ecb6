"""Applies a chat's `tool_choice`: checks it, and constrains the output with a grammar where one is needed."""

from tpu_serve.engine.grammar import lark_of, nested_rule
from tpu_serve.engine.text.tokenizer import Tokenizer
from tpu_serve.errors import RequestError
from tpu_serve.sampling_params import StructuredOutputsParams
from tpu_serve.serving.call import Chat, warn_ignored
from tpu_serve.serving.parsers.tool_formats import ToolFormat


def may_call_tools(chat: Chat, parser_name: str | None) -> bool:
    """Returns whether the model may call a tool in this chat, or raises if the chat's tool settings conflict."""
    names = [tool.function.name for tool in chat.tools]
    if len(set(names)) < len(names):
        raise RequestError("two tools have the same name")
    if chat.tool_name is not None and chat.tool_name not in names:
        raise RequestError(f"tool_choice names {chat.tool_name!r}, which is not among the tools")
    if chat.tool_choice == "required" and not names:
        raise RequestError("tool_choice is 'required', but there are no tools")
    if names and chat.tool_choice == "auto" and not parser_name:
        raise RequestError(
            "tool_choice 'auto' needs a server that was started with --tool-call-parser; "
            "'required' and a named tool work without"
        )
    return bool(names) and chat.tool_choice != "none"


def constraint_with_tools(
    requested: StructuredOutputsParams | None, chat: Chat, tool_format: ToolFormat, tokenizer: Tokenizer
) -> StructuredOutputsParams | None:
    """Combines the structured output that the client requested with the grammar of the chat's tool calls.

    `required` and a named tool allow only calls. Under `auto`, a request for JSON allows either that JSON or calls,
    and any other request is returned unchanged.
    """
    calls = 'call ("\\n" call)*' if chat.parallel_tool_calls and chat.tool_name is None else "call"
    is_json = requested and (requested.json is not None or requested.json_object)
    if chat.tool_choice == "required":
        if requested and not is_json:
            raise RequestError("a forced tool call cannot also follow a regex, a choice or a grammar")
        start = f"start: {calls}"
    elif requested and is_json:
        start = f"start: {calls} | answer\nanswer: {nested_rule(lark_of(requested))}"
    else:
        if any(tool.function.strict for tool in chat.tools):
            warn_ignored("tools.function.strict", "under tool_choice auto the model writes its calls freely")
        return requested
    schemas = {name: schema for name, schema in chat.tool_schemas().items() if chat.tool_name in (None, name)}
    return StructuredOutputsParams(grammar=f"{start}\n{tool_format.grammar(schemas, tokenizer)}")
