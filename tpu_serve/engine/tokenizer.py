"""Text to tokens, through the model's own tokenizer and chat template. No code of the model's is run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from tpu_serve.errors import CheckpointError, RequestError

Conversation = Sequence[Mapping[str, Any]]


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import PreTrainedTokenizerFast  # AutoTokenizer would import torch where it is installed

        if not (folder / "tokenizer.json").exists():
            raise CheckpointError(
                f"{folder} has no tokenizer.json; add it, or set skip_tokenizer_init to use token ids"
            )
        try:
            self.pretrained = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise CheckpointError(f"the tokenizer in {folder} cannot be loaded: {error}") from error
        self.core = self.pretrained.backend_tokenizer
        self.core.no_truncation()  # some files carry the settings of their training run
        self.core.no_padding()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode at character {error.start}") from None
        return self.core.encode(text, add_special_tokens=add_special_tokens).ids

    def token_text(self, token: int) -> str:
        return self.core.decode([token], skip_special_tokens=False)

    def render_chat(
        self,
        messages: Conversation,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
            raise RequestError("a conversation must be a list of one or more messages")
        if not (chat_template or self.pretrained.chat_template):
            raise RequestError("the model has no chat template; pass chat_template, or send a plain prompt")
        if add_generation_prompt and continue_final_message:
            raise RequestError("continue_final_message needs add_generation_prompt=False")
        conversation = [_with_text_content(message) for message in messages]
        try:
            rendered, _ = render_jinja_template(
                conversations=[conversation],
                tools=tools,
                chat_template=self.pretrained.get_chat_template(chat_template, tools),
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **{**self.pretrained.special_tokens_map, **_template_variables(variables or {})},
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"the chat template refused the messages: {error}") from None
        return rendered[0]


def _template_variables(variables: Mapping[str, Any]) -> Mapping[str, Any]:
    for name in ("messages", "conversations", "chat_template", "return_assistant_tokens_mask"):
        if name in variables:
            raise RequestError(f"chat_template_kwargs cannot set {name}")
    return variables


def _with_text_content(message: Any) -> dict[str, Any]:
    """Templates of text models expect a string where OpenAI's format allows a list of parts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("each message must be a dict with a role and a content")
    content = message.get("content")
    if content is None and message["role"] == "assistant":  # as beside tool calls
        content = ""
    if isinstance(content, list):
        for part in content:
            if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
                kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
                raise RequestError(f"this model reads only text, but a message has a part of type {kind!r}")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError("a message's content must be a string or a list of text parts")
    return {**message, "content": content}
