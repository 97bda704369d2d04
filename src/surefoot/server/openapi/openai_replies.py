"""The shapes of OpenAI's replies, with the fields that vLLM and SGLang add."""

from typing import Any, Literal, NotRequired, TypedDict

from surefoot.frontend.requests.outputs import WeightVersionSpan


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: int | str


class Error(TypedDict):
    error: ErrorDetails


class ModelCard(TypedDict):
    """With OpenAI's fields, vLLM's and Anthropic's."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int
    input_modalities: list[Literal["text", "image"]]
    permission: list[Any]
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: str
    max_input_tokens: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
    has_more: bool
    first_id: str
    last_id: str


class CachedTokens(TypedDict):
    cached_tokens: int
    cache_write_tokens: NotRequired[int]


class DraftTokens(TypedDict):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: DraftTokens


class RankedLogprob(TypedDict):
    logprob: float
    rank: int | None
    decoded_token: str | None


_PromptLogprobs = list[dict[str, RankedLogprob] | None] | None  # By position, then by token id.


class WeightVersion(TypedDict):
    weight_version: str


class _Envelope(TypedDict):
    id: str
    created: int
    model: str
    system_fingerprint: str
    metadata: NotRequired[WeightVersion]
    usage: NotRequired[Usage]


class _Choice(TypedDict):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "abort"] | None
    stop_reason: NotRequired[int | str | None]
    matched_stop: NotRequired[int | str | None]
    weight_versions: NotRequired[list[WeightVersionSpan]]
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int] | None]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_logprobs: NotRequired[_PromptLogprobs]


class Completion(_Envelope):
    """A whole reply, or a chunk of a stream."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class FunctionCall(TypedDict):
    name: NotRequired[str]
    arguments: str


class CustomCall(TypedDict):
    name: NotRequired[str]
    input: str


class ToolCall(TypedDict, total=False):
    """In a stream it has an `index`, and only its first part has `id`, `type` and the name."""

    index: int
    id: str
    type: Literal["function", "custom"]
    function: FunctionCall
    custom: CustomCall


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning: str
    reasoning_content: str
    tool_calls: list[ToolCall]


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    response_token_ids: NotRequired[list[int]]


class ChatChunkChoice(_Choice):
    delta: AssistantMessage
    logprobs: ChatLogprobs | None


class _ChatEnvelope(_Envelope, total=False):
    prompt_token_ids: list[int]
    prompt_logprobs: _PromptLogprobs


class ChatCompletion(_ChatEnvelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatCompletionChunk(_ChatEnvelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class OutputPart(TypedDict):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: NotRequired[list[Any]]


class OutputItem(TypedDict):
    """Reasoning, a message, or a call of the kind of tool that `type` names."""

    type: str
    id: str
    status: Literal["in_progress", "completed", "incomplete"]
    role: NotRequired[Literal["assistant"]]
    content: NotRequired[list[OutputPart]]
    summary: NotRequired[list[Any]]
    call_id: NotRequired[str]
    name: NotRequired[str]
    namespace: NotRequired[str]
    arguments: NotRequired[str | dict[str, Any]]
    input: NotRequired[str]


class ReasoningTokens(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: CachedTokens
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class Response(TypedDict):
    """It repeats the request's settings."""

    weight_version: NotRequired[str]
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: dict[str, str] | None
    incomplete_details: dict[str, str] | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    temperature: float
    top_p: float
    instructions: str | None
    max_output_tokens: int | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[str, Any]
    reasoning: dict[str, Any]
    truncation: str
    metadata: dict[str, str]
    user: str | None
    store: bool
    previous_response_id: str | None


class ResponseEvent(TypedDict):
    """Which of the optional fields it has depends on `type`, as in OpenAI's protocol."""

    type: str
    sequence_number: int
    response: NotRequired[Response]
    output_index: NotRequired[int]
    item: NotRequired[OutputItem]
    item_id: NotRequired[str]
    content_index: NotRequired[int]
    part: NotRequired[OutputPart]
    delta: NotRequired[str]
    text: NotRequired[str]
    logprobs: NotRequired[list[Any]]
    name: NotRequired[str]
    arguments: NotRequired[str]
    input: NotRequired[str]


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool
