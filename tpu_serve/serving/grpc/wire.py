"""Counts the values in a protobuf message before it is parsed, since two bytes can become a hundred in memory."""

from typing import NoReturn

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from tpu_serve.errors import RequestError
from tpu_serve.serving import limits

VARINT, DELIMITED = 0, 2  # wire types
FIXED_BYTES = {1: 8, 5: 4}  # by wire type
CONTINUED = bytes(range(0x80, 0x100))  # the bytes that do not end a varint


def check_counts(data: bytes, descriptor: Descriptor) -> None:
    """Raises a RequestError if a serialized message has too many fields or packed integers, or is malformed."""
    position, fields, numbers = 0, 0, 0
    enclosing = [(descriptor, len(data))]  # the messages around the position, each with its end
    while position < len(data):
        while position >= enclosing[-1][1]:
            enclosing.pop()
        limits.check("the number of fields in the message", fields := fields + 1, limits.FIELDS)
        tag, position = _varint(data, position)
        if tag & 7 == VARINT:
            _, position = _varint(data, position)
        elif tag & 7 != DELIMITED:
            position += FIXED_BYTES.get(tag & 7) or _malformed()
        else:
            length, position = _varint(data, position)
            field, end = enclosing[-1][0].fields_by_number.get(tag >> 3), position + length
            if field and field.message_type:
                enclosing.append((field.message_type, end))
                continue
            if field and field.cpp_type != FieldDescriptor.CPPTYPE_STRING:
                numbers += len(data[position:end].translate(None, CONTINUED))
                limits.check("the number of integers in the message's lists", numbers, limits.COMMAS)
            position = end


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """Returns the varint at `start` and the position after it."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    return _malformed()


def _malformed() -> NoReturn:
    raise RequestError("the request is not a valid protobuf message")
