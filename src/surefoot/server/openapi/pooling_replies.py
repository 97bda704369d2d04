"""What the routes of pooling models answer with."""

from typing import Literal, NotRequired, TypedDict


class PoolingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class _Reply(TypedDict):
    id: str
    created: int
    model: str
    system_fingerprint: str
    metadata: dict[str, str]
    usage: PoolingUsage


class Embedding(TypedDict):
    index: int
    object: Literal["embedding"]
    embedding: list[float] | str


class Classification(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Pooled(TypedDict):
    index: int
    object: Literal["pooling"]
    data: list[float | list[float]] | str


class PairScore(TypedDict):
    index: int
    object: Literal["score"]
    score: float


class RankedText(TypedDict):
    text: str


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[RankedText]


class Embeddings(_Reply):
    object: Literal["list"]
    data: list[Embedding]


class Classifications(_Reply):
    object: Literal["list"]
    data: list[Classification]


class PooledInputs(_Reply):
    object: Literal["list"]
    data: list[Pooled]


class PairScores(_Reply):
    object: Literal["list"]
    data: list[PairScore]


class Ranking(_Reply):
    results: list[Ranked]
