"""A reply as a series of blocks, each of thinking, text or one call.

Anthropic's messages and OpenAI's responses are both built this way, from the same steps whether
they are streamed or not.
"""

from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from surefoot.frontend.parsers import Arguments, CallStart, Content, Reasoning, ReplyPlan
from surefoot.frontend.requests.outputs import CompletionOutput, RequestOutput
from surefoot.frontend.supervision.supervised import OutputStream
from surefoot.server.chat.conversation import read_delta
from surefoot.server.http.encoding import Json, json_response, typed_frame
from surefoot.server.http.errors import ApiError
from surefoot.server.http.exchange import EventStream
from surefoot.server.http.routes import Answer
from surefoot.server.http.streaming import deltas
from surefoot.server.service import Service

Kind = Literal["thinking", "text", "call"]
_KINDS: dict[Any, Kind] = {
    Reasoning: "thinking",
    Content: "text",
    CallStart: "call",
    Arguments: "call",
}


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply:
    """Follows one sample. A subclass writes the events, and the whole reply."""

    def __init__(self, service: Service, plan: ReplyPlan) -> None:
        self.service = service
        self.blocks: list[Block] = []
        self.parser = plan.parser()

    def began(self, output: RequestOutput) -> Iterator[Json]:
        raise NotImplementedError

    def opened(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        raise NotImplementedError

    def closed(self, block: Block, whole: bool) -> Iterator[Json]:
        raise NotImplementedError

    async def result(self, output: RequestOutput, last: CompletionOutput) -> Json:
        raise NotImplementedError

    def ended(self, result: Json) -> Iterator[Json]:
        raise NotImplementedError

    def failed(self, error: ApiError) -> Iterator[Json]:
        raise NotImplementedError

    def frame(self, event: Json) -> bytes:
        return typed_frame(event)

    async def answer(self, stream: OutputStream, streamed: bool) -> Answer:
        if streamed:
            frames = self._frames(stream)
            return EventStream(stream, frames, lambda error: self._joined(self.failed(error)))
        with stream:
            [output] = await stream.results()
        [sample] = output.outputs
        list(self._events(sample))
        return json_response(await self.result(output, sample))

    async def _frames(self, stream: OutputStream) -> AsyncGenerator[bytes, None]:
        async for output, delta, first in deltas(stream):
            events = [*self.began(output)] if first else []
            events += self._events(delta)
            if delta.finish_reason:
                events += self.ended(await self.result(output, delta))
            yield self._joined(events)

    def _joined(self, events: Iterable[Json]) -> bytes:
        return b"".join(map(self.frame, events))

    def _events(self, delta: CompletionOutput) -> Iterator[Json]:
        if delta.finish_reason == "abort":  # Neither protocol has such a stop reason.
            raise ApiError(409, "The request was aborted through /abort_request, or by a pause.")
        for event in read_delta(self.parser, delta):
            kind = _KINDS[type(event)]
            if isinstance(event, CallStart):
                yield from self._open(Block(len(self.blocks), kind, event.id, event.name))
                continue
            if not self.blocks or self.blocks[-1].kind != kind:
                yield from self._open(Block(len(self.blocks), kind))
            self.blocks[-1].pieces.append(event.text)
            yield from self.grew(self.blocks[-1], event.text)
        if delta.finish_reason:
            if not self.blocks:  # Clients assume that there is a first block.
                yield from self._open(Block(0, "text"))
            is_whole = delta.finish_reason == "stop" and not self.parser.has_cut_call
            yield from self.closed(self.blocks[-1], is_whole)

    def _open(self, block: Block) -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1], True)
        self.blocks.append(block)
        yield from self.opened(block)


def made_by(last: CompletionOutput) -> Json:
    """The weights that drew the reply's last token."""
    return {"weight_version": last.weight_versions[-1].version} if last.weight_versions else {}
