"""Takes tool calls out of an answer as its text arrives. How the text is split makes no difference.

A call is released once it is whole and well formed. Anything else stays in the text, tags and all.
"""

import json
import uuid

from tpu_serve.serving.call import ToolCall
from tpu_serve.serving.thoughts import before_partial
from tpu_serve.serving.tool_formats import CLOSE, FORMATS, OPEN, Format, Schemas


class ToolCallParser:
    def __init__(self, format_name: str, schemas: Schemas, parallel: bool) -> None:
        self.count = 0
        self._own_format, self._schemas, self._parallel = FORMATS[format_name], schemas, parallel
        self._held = ""  # the call so far, or else what could begin one
        self._in_call = self._in_value = self._has_text = False
        self._scanned = 0
        self._space = ""  # kept back, since the space around calls is no content

    def push(self, new: str, final: bool) -> tuple[str, list[ToolCall]]:
        self._held += new
        text, calls = "", list[ToolCall]()
        while True:
            if not self._in_call:
                before, opened, self._held = self._held.partition(OPEN)
                if not opened:
                    safe = len(before) if final else before_partial(OPEN, before)
                    text, self._held = text + self._release(before[:safe]), before[safe:]
                    return text + (self._space if final and not self.count else ""), calls
                text += self._release(before)
                self._in_call, self._in_value, self._scanned = True, False, 0
            end = self._find_close()
            if end is None and not final:
                return text, calls
            written = self._held if end is None else self._held[: end + len(CLOSE)]
            call = self._read(written[: before_partial(CLOSE, written)], closed=end is not None)
            self._in_call, self._held = False, self._held[len(written) :]
            if call is None:
                text += self._release(OPEN + written)
            elif self._parallel or not self.count:
                calls.append(call)
                self.count += 1

    @property
    def _format(self) -> Format:
        """A forced call is JSON with every model."""
        return FORMATS["hermes"] if self._held.lstrip().startswith("{") else self._own_format

    def _find_close(self) -> int | None:
        for mark in self._format.marks.finditer(self._held, self._scanned):
            self._scanned = mark.end()
            if mark.lastgroup == "close" and not self._in_value:
                return mark.start()
            moves = {"enter": True, "leave": False, "toggle": not self._in_value}
            self._in_value = moves.get(mark.lastgroup or "", self._in_value)
        self._scanned = max(self._scanned, len(self._held) - len(CLOSE))  # no mark is longer
        return None

    def _read(self, body: str, closed: bool) -> ToolCall | None:
        if self._format.needs_closing_tag and not closed:
            return None
        try:
            name, arguments = self._format.read(body, self._schemas)
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except ValueError:
            return None
        return ToolCall(self.count, f"call_{uuid.uuid4().hex[:24]}", name, written)

    def _release(self, new: str) -> str:
        text = self._space + new
        if not (solid := text.rstrip()):
            self._space = text
            return ""
        self._space, leading = text[len(solid) :], not self._has_text
        self._has_text = True
        return solid.lstrip() if leading and self.count else solid
