"""The HTTP request that the running task serves, for its errors, its log lines and its trace."""

import re
import uuid
from contextvars import ContextVar

from starlette.datastructures import Headers

from surefoot.frontend.supervision.supervised import OutputStream

# Visible ASCII with no quote or backslash, so that an id cannot pass for another part of a log.
_USABLE_ID = re.compile(r"[!#-&(-\[\]-~]{1,200}")


class RequestContext:
    def __init__(self, headers: Headers) -> None:
        offered = headers.get("x-request-id", "")
        self.id = offered if _USABLE_ID.fullmatch(offered) else uuid.uuid4().hex
        self.from_anthropic_client = "anthropic-version" in headers
        self.streams: list[OutputStream] = []  # What it has asked of the engine.


current_request: ContextVar[RequestContext] = ContextVar("current_request")


def note_stream(stream: OutputStream) -> None:
    if context := current_request.get(None):
        context.streams.append(stream)
