"""Replies as bytes: JSON bodies and the frames of server-sent events."""

from typing import Any

import msgspec
from starlette.responses import Response

Json = dict[str, Any]

encode = msgspec.json.Encoder().encode

LOWEST_LOGPROB = -9999.0  # Stands for minus infinity, which JSON lacks.
DONE = b"data: [DONE]\n\n"


def json_response(content: Any, status: int = 200) -> Response:
    return Response(encode(content), status, media_type="application/json")


def packed(data: Any) -> msgspec.Raw:
    """A part of a large reply, encoded now: as objects it takes several times the memory."""
    return msgspec.Raw(encode(data))


def frame(data: Any) -> bytes:
    return b"data: %b\n\n" % encode(data)


def typed_frame(data: dict[str, Any]) -> bytes:
    """A frame that is named after its data's `type`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))
