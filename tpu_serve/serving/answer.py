"""One sequence of a call: reads what the engine generates for it as thought, text and tool calls."""

from dataclasses import dataclass

from tpu_serve.engine.request import Generation, Request
from tpu_serve.outputs import CompletionOutput
from tpu_serve.serving.call import Choice
from tpu_serve.serving.thoughts import ThoughtParser
from tpu_serve.serving.tool_calls import ToolCallParser


@dataclass
class Answer:
    index: int
    generation: Generation
    score_only: bool
    thoughts: ThoughtParser | None = None
    tools: ToolCallParser | None = None
    named_tool: bool = False  # then a call ends with "stop", as at OpenAI and in vLLM
    last_token_at: float | None = None
    finished: bool = False

    @property
    def request(self) -> Request:
        return self.generation.request

    def read(self, news: CompletionOutput, now: float) -> Choice:
        choice = Choice(self.index, self.request, first=self.last_token_at is None)
        self.last_token_at, self.finished = now, news.finish_reason is not None
        if self.score_only:
            choice.finish_reason = "length"
            return choice
        choice.text, choice.token_ids, choice.logprobs = news.text, news.token_ids, news.logprobs or []
        choice.finish_reason, choice.stop_reason = news.finish_reason, news.stop_reason
        if self.thoughts:
            choice.reasoning, choice.text = self.thoughts.push(choice.text, self.finished)
        if self.tools:
            choice.text, choice.tool_calls = self.tools.push(choice.text, self.finished)
            if choice.finish_reason == "stop" and self.tools.count and not self.named_tool:
                choice.finish_reason = "tool_calls"
        return choice
