"""The parameters and outputs of pooling. Their first fields are vLLM's."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar, get_args

from surefoot.core.errors import InvalidRequest
from surefoot.core.pooling import Task
from surefoot.frontend.requests.params import integer

T = TypeVar("T")


@dataclass(kw_only=True)
class PoolingParams:
    task: Task | None = None  # By default, the model's own.
    dimensions: int | None = None  # An embedding is cut to these, before it is normalized.
    use_activation: bool | None = None  # Normalize, or apply the classifier's softmax or sigmoid.
    normalize: bool | None = None  # vLLM's earlier name for that.
    truncate_prompt_tokens: int | None = None  # Cuts a longer input to this. -1 is the context.
    truncation_side: Literal["left", "right"] = "right"  # Where tokens are dropped.

    prompt_name: str | None = None  # Of one of the model's prefixes, such as "query".
    instruction: str | None = None  # For a reranker whose template takes one.
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None  # With either, a pair is also cut to fit the context.

    def __post_init__(self) -> None:
        for name in ("dimensions", "max_tokens_per_query", "max_tokens_per_doc"):
            if getattr(self, name) is not None:
                setattr(self, name, integer(name, getattr(self, name), 1))
        if self.truncate_prompt_tokens not in (None, -1):
            limit = self.truncate_prompt_tokens
            self.truncate_prompt_tokens = integer("truncate_prompt_tokens", limit, 1)
        for name, allowed in (("task", get_args(Task)), ("truncation_side", ("left", "right"))):
            if getattr(self, name) not in (None, *allowed):
                raise InvalidRequest(f"{name} must be one of {', '.join(allowed)}.", name)
        if self.use_activation is None:
            self.use_activation = self.normalize


@dataclass(slots=True)
class PoolingOutput:
    data: Any  # A float32 tensor: a vector, or for a task on tokens, a row for each.


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int] = field(repr=False)
    num_cached_tokens: int = 0
    finished: bool = True
    error: str | None = None  # Why it failed. Its numbers are then NaN. Only `LLM` returns this.
