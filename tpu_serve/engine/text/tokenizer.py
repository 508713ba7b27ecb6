"""Loads the model's tokenizer and chat template. No Python code from the model's folder is run."""

import codecs
import inspect
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import jinja2

from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.engine.text.control_tokens import ControlTokens, RenderedChat, check_unicode
from tpu_serve.engine.text.detokenizer import ContextDecoder
from tpu_serve.engine.text.encoding import TextEncoder
from tpu_serve.engine.text.messages import Conversation, for_template
from tpu_serve.errors import CheckpointError, ConfigError, RequestError

# A prompt is tokenized at least this many tokens past its limit, so that the error for one that is slightly too long
# can give its length.
COUNTED_EXCESS = 4096


class Tokenizer:
    """Renders chats, and converts between text and token ids.

    `pretrained` is the transformers tokenizer, and `core` is the `tokenizers.Tokenizer` inside it.
    """

    def __init__(self, folder: Path) -> None:
        from transformers import PreTrainedTokenizerFast  # AutoTokenizer would import torch where it is installed

        if not (folder / "tokenizer.json").exists():
            raise CheckpointError(
                f"{folder} has no tokenizer.json; add it, or set skip_tokenizer_init to use token ids"
            )
        try:
            with _without_byte_order_marks(folder) as clean:
                self.pretrained = PreTrainedTokenizerFast.from_pretrained(clean)
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise CheckpointError(f"the tokenizer in {folder} cannot be loaded: {error}") from error
        if not self.pretrained.chat_template:  # a vision model may keep it in its processor's file
            self.pretrained.chat_template = (
                Folder(folder).read_json("chat_template.json", required=False).get("chat_template")
            )
        self.core = self.pretrained.backend_tokenizer
        self.core.no_truncation()  # some files carry the settings of their training run
        self.core.no_padding()
        added = self.core.get_added_tokens_decoder()
        self.added_tokens = {token.content: index for index, token in added.items()}
        self.special_tokens = frozenset(index for index, token in added.items() if token.special)
        special = frozenset(token.content for token in added.values() if token.special)
        # There is one `ControlTokens` for each chat template.
        self._control_tokens = lru_cache(8)(partial(ControlTokens, self.added_tokens, special))
        self._encoder, self.context_decoder = TextEncoder(self.core), ContextDecoder(self.core)

    def encode(
        self, text: str | RenderedChat, at_most: int, *, add_special_tokens: bool = True, limit: str = "max_model_len"
    ) -> list[int]:
        """Tokenizes a prompt or a rendered chat.

        A text of more than `at_most` tokens is refused without being read to its end. `limit` is the name that the
        error gives to that number.
        """
        stop_at = at_most + max(at_most // 4, COUNTED_EXCESS)
        if isinstance(text, str):
            check_unicode(text)
            tokens = self._encoder.raw(text, stop_at)
        else:
            tokens = self._encoder.chat(text, stop_at)
        if add_special_tokens:
            tokens = [*self._encoder.prefix, *tokens, *self._encoder.suffix]
        if len(tokens) > at_most:
            amount = "far more tokens" if len(tokens) >= stop_at else f"{len(tokens)} tokens, more"
            raise RequestError(f"the prompt is too long: it has {amount} than {limit} ({at_most})")
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self.core.decode(tokens, skip_special_tokens=False)

    def template(self, given: str | None, tools: Sequence[Any] | None) -> str:
        """Returns the given chat template, or else the model's. A model may have a separate one for use with tools."""
        try:
            return self.pretrained.get_chat_template(given or None, tools or None)
        except ValueError:
            raise RequestError("the model has no chat template; give one, or send a plain prompt") from None

    def render_chat(
        self,
        messages: Conversation,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> RenderedChat:
        """Applies the chat template. Given the result, `encode` keeps untrusted control tokens as plain text."""
        from transformers.utils.chat_template_utils import render_jinja_template

        if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
            raise RequestError("a conversation must be a list of one or more messages")
        template = self.template(chat_template, tools)
        if add_generation_prompt and continue_final_message:
            raise RequestError("continue_final_message needs add_generation_prompt=False")
        # The template's variables are passed as keyword arguments, so they must not collide with the parameters of
        # `render_jinja_template`. `documents` is exempt, since it is both a parameter and a variable.
        reserved = inspect.signature(render_jinja_template).parameters.keys() - {"documents"} | {"messages"}
        if taken := reserved & (variables or {}).keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(taken)}")
        variables = {**self.pretrained.special_tokens_map, **(variables or {})}

        def render(conversation: Conversation, documents: Any) -> str:
            rendered, _ = render_jinja_template(
                conversations=[conversation],
                tools=tools,
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **{**variables, "documents": documents},
            )
            return rendered[0]

        control_tokens = self._control_tokens(template)
        try:
            conversation = [for_template(message, template) for message in messages]
            return control_tokens.render(render, conversation, variables.get("documents"))
        except RequestError:
            raise
        except Exception as error:  # noqa: BLE001  (a template is a program, and odd messages can make it raise anything)
            reason = control_tokens.unmask(str(error))
            raise RequestError(f"the chat template refused the messages: {reason}") from None


@contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """Yields the folder, or a temporary copy of it if a JSON or Jinja file begins with a byte order mark.

    Editors on Windows add these marks, and transformers refuses them, even in config.json.
    """
    texts = {
        file: file.read_bytes() for kind in ("json", "jinja") for file in folder.glob(f"*.{kind}") if file.is_file()
    }
    marked = {file: text for file, text in texts.items() if text.startswith(codecs.BOM_UTF8)}
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as clean:
        for file in folder.iterdir():
            if file in marked:
                Path(clean, file.name).write_bytes(marked[file].removeprefix(codecs.BOM_UTF8))
            else:
                Path(clean, file.name).symlink_to(file.absolute())
        yield Path(clean)


def check_template(template: str) -> None:
    """Raises `ConfigError` if a chat template is empty or is not valid Jinja."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if not template.strip():
        raise ConfigError("the chat template is empty")
    try:
        render_jinja_template(conversations=[], chat_template=template)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"the chat template is not valid Jinja, on line {error.lineno}: {error}") from None
