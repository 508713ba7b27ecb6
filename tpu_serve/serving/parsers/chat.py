"""Runs the reasoning parser and then the tool-call parser over one chat completion."""

from tpu_serve.engine.reasoning import ReasoningState
from tpu_serve.serving.call import Chat, Choice
from tpu_serve.serving.parsers.reasoning import ReasoningParser
from tpu_serve.serving.parsers.tool_formats import ToolFormat


class ChatParser:
    """Parses one completion of `chat`. `tool_format` is None if the model may not call tools."""

    def __init__(self, chat: Chat, reasoning: ReasoningState, tool_format: ToolFormat | None) -> None:
        self._reasoning = ReasoningParser(reasoning)
        self._tools = tool_format.parser(chat.tool_schemas(), chat.parallel_tool_calls) if tool_format else None
        self._has_named_tool = chat.tool_name is not None

    def parse(self, choice: Choice) -> None:
        """Moves the reasoning and the tool calls out of `choice.text` and into their own fields."""
        final = choice.finish_reason is not None
        choice.reasoning, choice.text = self._reasoning.push(choice.text, final)
        if self._tools:
            choice.text, choice.tool_calls = self._tools.push(choice.text, final)
            # The call of a named tool finishes with "stop", as it does at OpenAI and in vLLM.
            if choice.finish_reason == "stop" and self._tools.num_calls and not self._has_named_tool:
                choice.finish_reason = "tool_calls"
