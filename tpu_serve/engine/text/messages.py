"""Converts messages in OpenAI's format to the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_serve.errors import RequestError

Conversation = Sequence[Mapping[str, Any]]

ROLES = ("system", "user", "assistant", "tool")
IMAGE_PARTS = ("image_url", "image", "image_pil")  # each such part holds its image under a key named like its type


def images_of(messages: Any) -> list[Any]:
    """Returns the images of all the messages, in order, each as it was given (a URL, bytes or a PIL image)."""
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [_image(part) for part in parts if _part_type(part) in IMAGE_PARTS]


def for_template(message: Any, template: str) -> dict[str, Any]:
    """Validates a message, and returns a copy with its role, content and tool calls normalized for the template."""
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
    """Returns the role to give the template. An unknown role is refused, as most templates would drop the message."""
    if role in ROLES or f'"{role}"' in template or f"'{role}'" in template:
        return role
    if role == "developer":
        return "system"
    raise RequestError(f"the chat template knows no role {role!r}; use {', '.join(ROLES)}")


def text_of(content: str | list[Any]) -> str:
    """Returns the text of a message's content. Text parts are joined with newlines."""
    return (
        content
        if isinstance(content, str)
        else "\n".join(part["text"] for part in content if _part_type(part) == "text")
    )


def _content(content: Any) -> str | list[dict[str, str]]:
    """Returns the content as a string or, if it has images, as parts in which each image is only a placeholder."""
    if not isinstance(content, str | list):
        raise RequestError("a message's content must be a string or a list of parts")
    parts = [] if isinstance(content, str) else list(map(_part, content))
    return parts if {"type": "image"} in parts else text_of(content)


def _part(part: Any) -> dict[str, str]:
    if _part_type(part) in IMAGE_PARTS:
        return {"type": "image"}
    if _part_type(part) != "text" or not isinstance(part.get("text"), str):
        raise RequestError(f"a message's parts must be text or images; the type {_part_type(part)!r} is not supported")
    return {"type": "text", "text": part["text"]}


def _part_type(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else type(part).__name__


def _image(part: Mapping[str, Any]) -> Any:
    source = part.get(part["type"])
    if isinstance(source, Mapping) and source.get("detail") not in (None, "auto", "high"):
        raise RequestError("an image's detail must be auto or high; for fewer tokens, send a smaller image")
    if (source := source.get("url") if isinstance(source, Mapping) else source) is None:
        raise RequestError(f"a part of type {part['type']!r} has no image")
    return source


def _with_parsed_arguments(call: Any) -> dict[str, Any]:
    """Returns a tool call with its arguments as a dict. OpenAI's format sends them as a JSON string."""
    try:
        arguments = call["function"].get("arguments") or {}
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        return {**call, "function": {**call["function"], "arguments": {**parsed}}}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise RequestError(
            "each of a message's tool_calls needs a function whose arguments are a JSON object"
        ) from None
