"""The `generate` and `chat` commands. The model's text goes to stdout, and all else to stderr."""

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
    """Continue a prompt."""
    llm, params = _start(arguments, GENERATE_MAX_TOKENS)
    for prompt in arguments.prompt:
        _print_completion(llm, prompt, params)
    return 0


def chat(arguments: argparse.Namespace) -> int:
    """Talk with a model, a line a turn, until the input ends."""
    llm, params = _start(arguments, None)
    messages = [{"role": "system", "content": arguments.system_prompt}] if arguments.system_prompt else []
    for line in arguments.prompt or _lines():
        asked = [*messages, {"role": "user", "content": line}]
        try:
            answer = _print_completion(llm, llm.render_chat(asked), params)
        except RequestError as error:
            if arguments.prompt or not sys.stdin.isatty():
                raise
            print(f"error: {error}", file=sys.stderr)
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]
    return 0


def _start(arguments: argparse.Namespace, max_tokens: int | None) -> tuple["LLM", SamplingParams]:
    asked = {"max_tokens": max_tokens} | given(arguments, SamplingParams)
    SamplingParams(**asked)  # a mistake shows before the model loads
    settings = given(arguments, EngineConfig)
    if settings.get("skip_tokenizer_init"):
        raise RequestError("this command reads and writes text, so it cannot run with --skip-tokenizer-init")
    llm = tpu_serve.LLM(arguments.model, **settings)
    return llm, SamplingParams(**dict(llm.get_default_sampling_params()) | asked)


def _print_completion(llm: "LLM", prompt: Any, params: SamplingParams) -> str:
    text = ""
    for output in llm.stream(prompt, params):
        news = output.outputs[0]
        text += news.text
        # A model can be talked into printing escape sequences, which a terminal would obey.
        print(CONTROL_CHARACTERS.sub("", news.text) if sys.stdout.isatty() else news.text, end="", flush=True)
        if news.finish_reason == "error":
            raise TpuServeError(news.stop_reason)
    print(flush=True)
    return text


def _lines() -> Iterator[str]:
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
    parser.add_argument("--prompt", action="append", required=True, metavar="TEXT", help="The text to continue.")
    _add_shared_flags(parser)


def add_chat_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="Answer this, instead of reading input.")
    parser.add_argument("--system-prompt", metavar="TEXT", help="The conversation's system message.")
    _add_shared_flags(parser)
