"""The shapes of Anthropic's replies."""

from typing import Any, Literal, NotRequired, TypedDict

_StopReason = Literal[
    "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
]


class AnthropicErrorDetails(TypedDict):
    type: str
    message: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetails


class ContentBlock(TypedDict):
    type: Literal["thinking", "text", "tool_use"]
    thinking: NotRequired[str]
    signature: NotRequired[str]
    text: NotRequired[str]
    id: NotRequired[str]
    name: NotRequired[str]
    input: NotRequired[dict[str, Any]]


class MessageUsage(TypedDict):
    """`input_tokens` leaves out the tokens that were read from the cache."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class AnthropicMessage(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    stop_reason: _StopReason | None
    stop_sequence: str | None
    usage: MessageUsage
    weight_version: NotRequired[str]


class MessageDelta(TypedDict, total=False):
    """More of a block's text, or the reason why the message ended."""

    type: Literal["thinking_delta", "text_delta", "input_json_delta"]
    thinking: str
    text: str
    partial_json: str
    stop_reason: _StopReason
    stop_sequence: str | None


class MessageEvent(TypedDict):
    """Which of the optional fields it has depends on `type`, as in Anthropic's protocol."""

    type: str
    message: NotRequired[AnthropicMessage]
    index: NotRequired[int]
    content_block: NotRequired[ContentBlock]
    delta: NotRequired[MessageDelta]
    usage: NotRequired[MessageUsage]
    weight_version: NotRequired[str]
