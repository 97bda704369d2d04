"""What each route answers with.

These types only describe. Handlers build plain dictionaries, which a test holds to them.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from surefoot.frontend.requests.outputs import WeightVersionSpan
from surefoot.server import rl
from surefoot.server.openapi.anthropic_replies import AnthropicMessage, MessageEvent
from surefoot.server.openapi.openai_replies import (
    ChatCompletion,
    ChatCompletionChunk,
    Completion,
    DeletedResponse,
    ModelCard,
    ModelList,
    Response,
    ResponseEvent,
    WeightVersion,
)
from surefoot.server.openapi.pooling_replies import (
    Classifications,
    Embeddings,
    PairScores,
    PooledInputs,
    Ranking,
)
from surefoot.server.sglang import rl as sglang_rl

_Logprob = tuple[float | None, int, str | None]  # With the token's id and its text.


class FinishReason(TypedDict):
    type: Literal["stop", "length", "abort"]
    matched: NotRequired[int | str]
    length: NotRequired[int]
    message: NotRequired[str]
    status_code: NotRequired[None]


class MetaInfo(TypedDict):
    id: str
    finish_reason: FinishReason | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    num_retractions: int
    e2e_latency: NotRequired[float]
    weight_version: NotRequired[str]
    weight_versions: NotRequired[list[WeightVersionSpan]]
    spec_verify_ct: NotRequired[int]
    spec_accept_length: NotRequired[float]
    spec_accept_rate: NotRequired[float]
    input_token_logprobs: NotRequired[list[_Logprob]]
    input_top_logprobs: NotRequired[list[list[_Logprob] | None]]
    input_token_ids_logprobs: NotRequired[list[list[_Logprob] | None]]
    output_token_logprobs: NotRequired[list[_Logprob]]
    output_top_logprobs: NotRequired[list[list[_Logprob]]]
    output_token_ids_logprobs: NotRequired[list[list[_Logprob]]]


class Generation(TypedDict):
    """In a stream of several samples, it has an `index`."""

    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: NotRequired[int]


class ModelInfo(TypedDict):
    model_path: str
    tokenizer_path: str
    is_generation: bool
    has_image_understanding: bool
    served_model_name: str
    weight_version: str


class AdapterChange(TypedDict):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]


class Tokens(TypedDict):
    tokens: list[int]
    count: int
    max_model_len: int
    token_strs: list[str] | None


class Detokenized(TypedDict):
    """The same text, under vLLM's name and SGLang's."""

    prompt: str
    text: str


class TokenCount(TypedDict):
    input_tokens: int
    object: NotRequired[Literal["response.input_tokens"]]


class Load(TypedDict):
    server_load: int


class Version(TypedDict):
    version: str


class Outcome(TypedDict, total=False):
    """Of a route for RL. Each has the fields that it has in vLLM or SGLang."""

    success: bool
    status: str
    message: str
    new_version: str
    is_paused: bool
    is_sleeping: bool
    world_size: int


class Reply(NamedTuple):
    """With none of these, the body is empty."""

    json: Sequence[Any] = ()  # The types that it may have.
    events: Sequence[Any] = ()  # Those of the events' data, if the request asks for a stream.
    media_type: str | None = None  # Of a body that is not JSON.


# By a route's method and path. Where it has several, by the first.
REPLIES = {
    "POST /v1/chat/completions": Reply([ChatCompletion], [ChatCompletionChunk]),
    "POST /v1/completions": Reply([Completion], [Completion]),
    "POST /invocations": Reply([ChatCompletion, Completion], [ChatCompletionChunk, Completion]),
    "POST /v1/responses": Reply([Response], [ResponseEvent]),
    "POST /v1/responses/input_tokens": Reply([TokenCount]),
    "GET /v1/responses/{id}": Reply([Response]),
    "DELETE /v1/responses/{id}": Reply([DeletedResponse]),
    "GET /v1/models": Reply([ModelList]),
    "GET /v1/models/{id}": Reply([ModelCard]),
    "POST /v1/messages": Reply([AnthropicMessage], [MessageEvent]),
    "POST /v1/messages/count_tokens": Reply([TokenCount]),
    "POST /generate": Reply([Generation, list[Generation]], [Generation]),
    "POST /abort_request": Reply(),
    "GET /flush_cache": Reply(media_type="text/plain"),
    "GET /get_model_info": Reply([ModelInfo]),
    "GET /get_server_info": Reply([dict[str, Any]]),
    "POST /v1/load_lora_adapter": Reply(media_type="text/plain"),
    "POST /v1/unload_lora_adapter": Reply(media_type="text/plain"),
    "POST /load_lora_adapter": Reply([AdapterChange]),
    "POST /unload_lora_adapter": Reply([AdapterChange]),
    "POST /v1/embeddings": Reply([Embeddings]),
    "POST /classify": Reply([Classifications]),
    "POST /pooling": Reply([PooledInputs]),
    "POST /score": Reply([PairScores]),
    "POST /v1/rerank": Reply([Ranking]),
    "POST /tokenize": Reply([Tokens]),
    "POST /detokenize": Reply([Detokenized]),
    "GET /tokenizer_info": Reply([dict[str, Any]]),
    "GET /health/live": Reply(),
    "GET /health": Reply(),
    "GET /ping": Reply(),
    "GET /health_generate": Reply(),
    "GET /load": Reply([Load]),
    "GET /version": Reply([Version]),
    "GET /metrics": Reply(media_type="text/plain"),
    **{f"{r.methods[0]} {r.paths[0]}": Reply([Outcome]) for r in (*rl.ROUTES, *sglang_rl.ROUTES)},
    "GET /weight_info": Reply([WeightVersion]),
}
