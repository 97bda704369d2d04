"""Replies as bytes: JSON bodies and the frames of server-sent events."""

from collections.abc import Iterator
from typing import Any

import msgspec
from starlette.responses import Response

from surefoot.frontend.requests.cancellation import check_cancelled

Json = dict[str, Any]

encode = msgspec.json.Encoder(enc_hook=list).encode  # An iterator becomes an array.

LOWEST_LOGPROB = -9999.0  # Stands for minus infinity, which JSON lacks.
DONE = b"data: [DONE]\n\n"


def json_response(content: Any, status: int = 200) -> Response:
    return Response(encode(content), status, media_type="application/json")


def encode_into(buffer: bytearray, data: Any) -> None:
    """Appends what `encode` gives, a part at a time, for data that may take hundreds of MiB.

    Other threads run in between, it can be cancelled, and no iterator's items exist all at once.
    """
    if isinstance(data, dict):
        buffer += b"{"
        for i, (key, value) in enumerate(data.items()):
            buffer += b"%b%b:" % (b"," if i else b"", encode(key))
            encode_into(buffer, value)
        buffer += b"}"
    elif isinstance(data, Iterator) or (type(data) is list and data and type(data[0]) is not int):
        buffer += b"["
        for i, item in enumerate(data):
            check_cancelled()
            buffer += b"," if i else b""
            encode_into(buffer, item)
        buffer += b"]"
    else:
        buffer += encode(data)


def packed(data: Any) -> msgspec.Raw:
    """A small part of a large reply, encoded now, so that `encode_into` takes it in one piece."""
    return msgspec.Raw(encode(data))


def frame(data: Any) -> bytes:
    return b"data: %b\n\n" % encode(data)


def typed_frame(data: dict[str, Any]) -> bytes:
    """A frame that is named after its data's `type`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))
