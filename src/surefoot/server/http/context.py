"""The HTTP request that the running task serves, for its log lines and its trace."""

import re
import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field

from surefoot.frontend.supervision.supervised import OutputStream

# No space, quote or backslash, so that an id cannot pass for another part of a log line.
_USABLE_ID = re.compile(r"[!#-&(-\[\]-~]{1,200}")


@dataclass
class RequestContext:
    id: str  # The reply's X-Request-Id.
    streams: list[OutputStream] = field(default_factory=list)  # What it asked of the engine.


current_request: ContextVar[RequestContext] = ContextVar("current_request")


def new_context(offered_id: str) -> RequestContext:
    return RequestContext(offered_id if _USABLE_ID.fullmatch(offered_id) else uuid.uuid4().hex)


def note_stream(stream: OutputStream) -> None:
    if context := current_request.get(None):
        context.streams.append(stream)
