"""What a request is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple, NotRequired, TypedDict

from surefoot.core.errors import InvalidRequest
from surefoot.core.messages import ThinkingBudget
from surefoot.core.pooling import Method, Pooling
from surefoot.frontend.requests.params import SamplingParams
from surefoot.frontend.text.stops import ReasoningMarkers
from surefoot.frontend.text.template import Chat


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


# As vLLM takes it: text, ids, a `TextPrompt` or a `TokensPrompt`.
PromptType = str | Sequence[int] | Mapping[str, Any]
_OPTIONAL = ("cache_salt", "multi_modal_data")


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter. The engine keeps it for as long as anything refers to this object."""

    name: str
    path: str
    digest: str
    loaded_at: int


class PoolingRequest(NamedTuple):
    """A `Pooling` for a prompt whose length is not yet known."""

    method: Method
    skip: int = 0  # How many of the first tokens are left out.
    second_segment: int | None = None

    def of(self, length: int) -> Pooling:
        skip = min(self.skip, length - 1)
        first = {"last": length - 1, "all": 0}.get(self.method, skip)
        end = first + 1 if self.method == "cls" else length
        return Pooling(self.method, first, end, self.second_segment)


@dataclass(frozen=True)
class Request:
    prompt: str | Sequence[int] | Chat
    params: SamplingParams = field(default_factory=SamplingParams)
    request_id: str = ""  # For `abort`, and returned in the outputs. Need not be unique.
    add_special_tokens: bool | None = None  # By default, for text but not for a chat.
    cache_salt: str | None = None
    priority: int = 0  # Lower is admitted first.
    thinking_budget: ThinkingBudget | None = None
    reasoning: ReasoningMarkers | None = None  # Stop strings and patterns pass over it.
    pooling: PoolingRequest | None = None
    adapter: Adapter | None = None
    images: Sequence[Any] = ()  # For the prompt's placeholders or marks. A chat has its own.


def as_prompts(given: Any) -> list[Any]:
    """One prompt or several, as a list."""
    if given is None:
        raise InvalidRequest("No prompts were given.", "prompt")
    prompts = [given] if isinstance(given, str | bytes | Mapping | Integral) else list(given)
    return [prompts] if prompts and isinstance(prompts[0], Integral) else prompts


def one_each(name: str, given: Any, prompts: int) -> Sequence[Any]:
    if not isinstance(given, Sequence):
        return [given] * prompts
    if len(given) != prompts:
        raise InvalidRequest(f"There are {prompts} prompts, but {len(given)} of {name}.", name)
    return given


def request_for(
    prompt: PromptType | Chat, params: SamplingParams, request_id: str, priority: int = 0
) -> Request:
    if not isinstance(prompt, Mapping):
        return Request(prompt, params, request_id, priority=priority)
    content = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if content is None or prompt.keys() - {"prompt", "prompt_token_ids", *_OPTIONAL}:
        raise InvalidRequest(
            'A prompt given as a dict holds "prompt" or "prompt_token_ids", and may hold '
            f'"cache_salt" and "multi_modal_data". This one has the keys {list(prompt)}.',
            "prompt",
        )
    salt, images = prompt.get("cache_salt"), _images(prompt.get("multi_modal_data") or {})
    return Request(content, params, request_id, None, salt, priority, images=images)


def _images(data: Any) -> Sequence[Any]:
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        raise InvalidRequest('multi_modal_data must be a dict whose only key is "image".', "prompt")
    given = data.get("image")
    return () if given is None else given if isinstance(given, list | tuple) else [given]
