"""What a parser makes of generated text: events while it streams, and a `Reply` of them all."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct


class Reasoning(Struct, frozen=True):
    text: str


class Content(Struct, frozen=True):
    text: str


class CallStart(Struct, frozen=True):
    """Opens a tool call. Its `Arguments` follow, with no other event between them."""

    index: int
    id: str
    name: str
    free_text: bool = False  # Whether the arguments are a free-text tool's input, and not JSON.


class Arguments(Struct, frozen=True):
    """A piece of the text of the latest call's arguments."""

    index: int
    text: str


Event = Reasoning | Content | CallStart | Arguments


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # As the model wrote them: not valid JSON if it erred or was cut short.
    free_text: bool = False


@dataclass(frozen=True)
class Reply:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def join(cls, events: Iterable[Event]) -> "Reply":
        reasoning: list[str] = []
        content: list[str] = []
        calls: list[tuple[CallStart, list[str]]] = []
        for event in events:
            match event:
                case Reasoning(text):
                    reasoning.append(text)
                case Content(text):
                    content.append(text)
                case CallStart():
                    calls.append((event, []))
                case Arguments(index, text):
                    calls[index][1].append(text)
        return cls(
            "".join(reasoning),
            "".join(content),
            [
                ToolCall(call.id, call.name, "".join(pieces), call.free_text)
                for call, pieces in calls
            ],
        )
