"""Messages in OpenAI's format, as chat templates expect them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_serve.errors import RequestError

Conversation = Sequence[Mapping[str, Any]]

ROLES = ("system", "user", "assistant", "tool")
IMAGE_PARTS = ("image_url", "image", "image_pil")  # each has its image under the same name


def images_of(messages: Any) -> list[Any]:
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [_image(part) for part in parts if _kind(part) in IMAGE_PARTS]


def for_template(message: Any, template: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("each message must be a dict with a role and a content")
    fields = {name: value for name, value in message.items() if value is not None}
    fields["role"] = _role(message["role"], template)
    fields["content"] = _content(fields.get("content", "" if message["role"] in ("assistant", "tool") else None))
    if "reasoning" in fields:
        fields.setdefault("reasoning_content", fields["reasoning"])
    if "tool_calls" in fields:
        fields["tool_calls"] = [_with_parsed_arguments(call) for call in fields["tool_calls"]]
    return fields


def _role(role: str, template: str) -> str:
    """Most templates drop a message whose role they do not know."""
    if role in ROLES or f'"{role}"' in template or f"'{role}'" in template:
        return role
    if role == "developer":
        return "system"
    raise RequestError(f"the chat template knows no role {role!r}; use {', '.join(ROLES)}")


def text_of(content: str | list[Any]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if _kind(part) == "text")


def _content(content: Any) -> str | list[dict[str, str]]:
    """A string, unless it has images. Then the template sees only where they are."""
    if not isinstance(content, str | list):
        raise RequestError("a message's content must be a string or a list of parts")
    parts = [] if isinstance(content, str) else list(map(_part, content))
    return parts if {"type": "image"} in parts else text_of(content)


def _part(part: Any) -> dict[str, str]:
    if _kind(part) in IMAGE_PARTS:
        return {"type": "image"}
    if _kind(part) != "text" or not isinstance(part.get("text"), str):
        raise RequestError(f"a message's parts must be text or images; the type {_kind(part)!r} is not supported")
    return {"type": "text", "text": part["text"]}


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else type(part).__name__


def _image(part: Mapping[str, Any]) -> Any:
    source = part.get(part["type"])
    if isinstance(source, Mapping) and source.get("detail") not in (None, "auto", "high"):
        raise RequestError("an image's detail must be auto or high; for fewer tokens, send a smaller image")
    if (source := source.get("url") if isinstance(source, Mapping) else source) is None:
        raise RequestError(f"a part of type {part['type']!r} has no image")
    return source


def _with_parsed_arguments(call: Any) -> dict[str, Any]:
    try:
        arguments = call["function"].get("arguments") or {}
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        return {**call, "function": {**call["function"], "arguments": {**parsed}}}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise RequestError(
            "each of a message's tool_calls needs a function whose arguments are a JSON object"
        ) from None
