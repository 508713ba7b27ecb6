"""The limits on a single call. admission.py limits all open calls together.

Each limit lies above real use, and bounds the memory or the time that a call can take.
"""

from typing import Any

from pydantic_core import from_json

from tpu_serve.errors import RequestError

HEADER_BYTES = 2**16
NESTING = 64  # levels of JSON
COMMAS, BRACKETS = 2**21, 2**19  # These bound the numbers of values and containers in JSON before it is parsed.
FIELDS = 2**19  # in a protobuf message, at all levels; COMMAS bounds the integers in its packed lists
CONTROL_MESSAGE_BYTES = 2**20  # the size of an RPC that carries no prompt, such as Abort
COMPLETIONS = 128  # the sampling parameter n
SEQUENCES = 1024  # prompts times n
PROMPT_TOKENS = 2**25  # over all sequences, each of which keeps its prompt and may echo it
MESSAGES = 16384
TOOLS = 1024
STOPS = 64
STOP_CHARACTERS = 1024
STOP_TOKENS = 1024
BIASES = 2**16  # entries in logit_bias
LOGPROBS = 2**23  # over all positions and sequences
GRAMMAR_CHARACTERS = 2**20
PIXEL_BYTES_PER_QUEUE_ENTRY = 2**22  # Decoded images take queue entries, since a small file can be a large image.
TOKENIZED = 2**20  # the tokens of a text that is only counted or will be truncated, and so need not fit the model


def check(what: str, amount: int, limit: int, advice: str = "") -> None:
    """Raises a RequestError that names `what` if the amount is over the limit."""
    if amount > limit:
        raise RequestError(f"{what} is {amount}, over the limit of {limit}{advice and '; '}{advice}")


def parse_object(what: str, text: str | bytes) -> dict[str, Any]:
    """Parses a client's JSON object within the limits on size and nesting. `what` names it in errors."""
    text = text.encode() if isinstance(text, str) else text
    check(f"the number of commas in {what}", text.count(b","), COMMAS)
    check(f"the number of opening brackets in {what}", text.count(b"[") + text.count(b"{"), BRACKETS)
    try:
        parsed = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"{what} is not valid JSON, or is nested too deeply: {error}") from None
    if not isinstance(parsed, dict):
        raise RequestError(f"{what} must be a JSON object")
    level: list[Any] = [parsed]
    for _ in range(NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise RequestError(f"{what} is nested more than {NESTING} levels deep")
    return parsed
