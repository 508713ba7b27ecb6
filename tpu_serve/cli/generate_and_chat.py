"""The `generate` and `chat` commands. The model's text goes to stdout, and everything else to stderr."""

import argparse
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import tpu_serve
from tpu_serve.cli.flags import add_engine_flags, add_flags, given
from tpu_serve.config import EngineConfig
from tpu_serve.errors import RequestError, TpuServeError
from tpu_serve.sampling_params import SamplingParams

if TYPE_CHECKING:
    from tpu_serve.engine.llm import LLM

GENERATE_MAX_TOKENS = 256
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(arguments: argparse.Namespace) -> int:
    """Generate a completion of a prompt."""
    llm, params = _load_model(arguments, GENERATE_MAX_TOKENS)
    for prompt in arguments.prompt:
        _print_completion(llm, prompt, params)
    return 0


def chat(arguments: argparse.Namespace) -> int:
    """Chat with a model. Each line of input is one user message."""
    llm, params = _load_model(arguments, None)
    messages = [{"role": "system", "content": arguments.system_prompt}] if arguments.system_prompt else []
    for line in arguments.prompt or _input_lines():
        conversation = [*messages, {"role": "user", "content": line}]
        try:
            answer = _print_completion(llm, llm.render_chat(conversation), params)
        except RequestError as error:
            if arguments.prompt or not sys.stdin.isatty():
                raise
            print(f"error: {error}", file=sys.stderr)
        else:
            messages = [*conversation, {"role": "assistant", "content": answer}]
    return 0


def _load_model(arguments: argparse.Namespace, max_tokens: int | None) -> tuple["LLM", SamplingParams]:
    """Loads the model, and returns it with its default sampling parameters overridden by the flags."""
    overrides = {"max_tokens": max_tokens} | given(arguments, SamplingParams)
    SamplingParams(**overrides)  # validates the flags before the slow load
    settings = given(arguments, EngineConfig)
    if settings.get("skip_tokenizer_init"):
        raise RequestError("this command reads and writes text, so it cannot run with --skip-tokenizer-init")
    llm = tpu_serve.LLM(arguments.model, **settings)
    return llm, SamplingParams(**dict(llm.get_default_sampling_params()) | overrides)


def _print_completion(llm: "LLM", prompt: Any, params: SamplingParams) -> str:
    """Streams a completion to stdout, and returns its text."""
    text = ""
    for output in llm.stream(prompt, params):
        delta = output.outputs[0]
        text += delta.text
        # A model can be talked into printing escape sequences, which a terminal would obey.
        print(CONTROL_CHARACTERS.sub("", delta.text) if sys.stdout.isatty() else delta.text, end="", flush=True)
        if delta.finish_reason == "error":
            raise TpuServeError(delta.stop_reason)
    print(flush=True)
    return text


def _input_lines() -> Iterator[str]:
    """Yields the non-blank lines of stdin. On a terminal, it shows a prompt before each."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _add_shared_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")
    # --seed is the engine's flag, and seeds the sampling too.
    add_flags(parser, "sampling", SamplingParams, omit=("n", "seed", "logprobs", "prompt_logprobs"))
    add_engine_flags(parser)


def add_generate_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt", action="append", required=True, metavar="TEXT", help="The text to complete. May be repeated."
    )
    _add_shared_flags(parser)


def add_chat_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt",
        action="append",
        metavar="TEXT",
        help="A user message to send instead of reading stdin. May be repeated.",
    )
    parser.add_argument("--system-prompt", metavar="TEXT", help="The conversation's system message.")
    _add_shared_flags(parser)
