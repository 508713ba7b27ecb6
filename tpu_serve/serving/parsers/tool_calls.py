"""Extracts tool calls from streamed text, in whichever syntax a `ToolFormat` describes.

A call is emitted once it is complete and well formed. Anything else stays in the content, including its tags.
"""

import json
import uuid
from typing import TYPE_CHECKING, NamedTuple

from tpu_serve.serving.parsers import partial_tag_start

if TYPE_CHECKING:
    from tpu_serve.serving.parsers.tool_formats import Schemas, ToolFormat

MAX_MARKER_LENGTH = 32  # This many characters are scanned again, in case a marker was split between two pieces.


class ToolCall(NamedTuple):
    """One parsed call of a tool."""

    position: int  # its index among the completion's calls
    id: str
    name: str
    arguments: str  # a JSON object


class ToolCallParser:
    """Parses one completion. Unless `parallel` is set, calls after the first are dropped."""

    def __init__(self, tool_format: "ToolFormat", schemas: "Schemas", parallel: bool) -> None:
        self.num_calls = 0
        self._format, self._schemas, self._parallel = tool_format, schemas, parallel
        self._buffer = ""  # the body of the current call, or else text that could be the start of an opening tag
        self._in_call = self._in_value = self._has_content = False
        self._scanned = 0  # how much of the buffer has been searched for the closing tag
        self._whitespace = ""  # withheld until content follows it, because whitespace around calls is not content

    def push(self, delta: str, final: bool) -> tuple[str, list[ToolCall]]:
        """Takes the next piece of text, and returns the content and the calls that have become certain."""
        open_tag, close_tag = self._format.open_tag, self._format.close_tag
        self._buffer += delta
        content, calls = "", list[ToolCall]()
        while True:
            if not self._in_call:
                before, opened, self._buffer = self._buffer.partition(open_tag)
                if not opened:
                    certain = len(before) if final else partial_tag_start(open_tag, before)
                    content, self._buffer = content + self._emit(before[:certain]), before[certain:]
                    return content + (self._whitespace if final and not self.num_calls else ""), calls
                content += self._emit(before)
                self._in_call, self._in_value, self._scanned = True, False, 0
            end = self._find_close_tag()
            if end is None and not final:
                return content, calls
            raw = self._buffer if end is None else self._buffer[: end + len(close_tag)]
            call = self._parse_call(raw[: partial_tag_start(close_tag, raw)], closed=end is not None)
            self._in_call, self._buffer = False, self._buffer[len(raw) :]
            if call is None:
                content += self._emit(open_tag + raw)
            elif self._parallel or not self.num_calls:
                calls.append(call)
                self.num_calls += 1

    def _find_close_tag(self) -> int | None:
        """Returns the position of the call's closing tag. One inside an argument's value does not count."""
        for marker in self._format.format_of(self._buffer).markers.finditer(self._buffer, self._scanned):
            self._scanned = marker.end()
            if marker.lastgroup == "close" and not self._in_value:
                return marker.start()
            transitions = {"enter": True, "leave": False, "toggle": not self._in_value}
            self._in_value = transitions.get(marker.lastgroup or "", self._in_value)
        self._scanned = max(self._scanned, len(self._buffer) - MAX_MARKER_LENGTH)
        return None

    def _parse_call(self, body: str, closed: bool) -> ToolCall | None:
        tool_format = self._format.format_of(body)
        if tool_format.needs_close_tag and not closed:
            return None
        try:
            name, arguments = tool_format.parse_call(body, self._schemas)
            encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except ValueError:
            return None
        return ToolCall(self.num_calls, f"call_{uuid.uuid4().hex[:24]}", name, encoded)

    def _emit(self, delta: str) -> str:
        """Returns the part of `delta` that is certainly content, and withholds its trailing whitespace."""
        text = self._whitespace + delta
        if not (content := text.rstrip()):
            self._whitespace = text
            return ""
        self._whitespace, is_first = text[len(content) :], not self._has_content
        self._has_content = True
        return content.lstrip() if is_first and self.num_calls else content
