"""Surefoot: an LLM inference and serving engine whose features all combine.

Names are imported on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot.api.async_engine import AsyncLLM, AsyncLLMEngine
    from surefoot.api.beam_search_types import (
        BeamSearchOutput,
        BeamSearchParams,
        BeamSearchSequence,
    )
    from surefoot.api.llm import LLM
    from surefoot.api.metric_types import Counter, Gauge, Histogram, Metric, Vector
    from surefoot.core.errors import (
        CheckpointError,
        ConfigError,
        EngineUnavailable,
        InvalidRequest,
        Overloaded,
        RequestFailed,
        SurefootError,
    )
    from surefoot.frontend.control.adapters import LoRARequest
    from surefoot.frontend.pooling.types import (
        ClassificationOutput,
        EmbeddingOutput,
        PoolingOutput,
        PoolingParams,
        PoolingRequestOutput,
        ScoringOutput,
    )
    from surefoot.frontend.requests.inputs import TextPrompt, TokensPrompt
    from surefoot.frontend.requests.outputs import (
        CompletionOutput,
        Logprob,
        RequestOutput,
        WeightVersionSpan,
    )
    from surefoot.frontend.requests.params import RequestOutputKind, SamplingParams
    from surefoot.frontend.structured import StructuredOutputsParams
    from surefoot.options.args import AsyncEngineArgs, EngineArgs

    __version__: str

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CheckpointError",
    "ClassificationOutput",
    "CompletionOutput",
    "ConfigError",
    "Counter",
    "EmbeddingOutput",
    "EngineArgs",
    "EngineUnavailable",
    "Gauge",
    "Histogram",
    "InvalidRequest",
    "LoRARequest",
    "Logprob",
    "Metric",
    "Overloaded",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestFailed",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "StructuredOutputsParams",
    "SurefootError",
    "TextPrompt",
    "TokensPrompt",
    "Vector",
    "WeightVersionSpan",
]

_HOMES = {
    "AsyncEngineArgs": "options.args",
    "AsyncLLM": "api.async_engine",
    "AsyncLLMEngine": "api.async_engine",
    "BeamSearchOutput": "api.beam_search_types",
    "BeamSearchParams": "api.beam_search_types",
    "BeamSearchSequence": "api.beam_search_types",
    "CheckpointError": "core.errors",
    "ClassificationOutput": "frontend.pooling.types",
    "CompletionOutput": "frontend.requests.outputs",
    "ConfigError": "core.errors",
    "Counter": "api.metric_types",
    "EmbeddingOutput": "frontend.pooling.types",
    "EngineArgs": "options.args",
    "EngineUnavailable": "core.errors",
    "Gauge": "api.metric_types",
    "Histogram": "api.metric_types",
    "InvalidRequest": "core.errors",
    "LLM": "api.llm",
    "LoRARequest": "frontend.control.adapters",
    "Logprob": "frontend.requests.outputs",
    "Metric": "api.metric_types",
    "Overloaded": "core.errors",
    "PoolingOutput": "frontend.pooling.types",
    "PoolingParams": "frontend.pooling.types",
    "PoolingRequestOutput": "frontend.pooling.types",
    "RequestFailed": "core.errors",
    "RequestOutput": "frontend.requests.outputs",
    "RequestOutputKind": "frontend.requests.params",
    "SamplingParams": "frontend.requests.params",
    "ScoringOutput": "frontend.pooling.types",
    "StructuredOutputsParams": "frontend.structured",
    "SurefootError": "core.errors",
    "TextPrompt": "frontend.requests.inputs",
    "TokensPrompt": "frontend.requests.inputs",
    "Vector": "api.metric_types",
    "WeightVersionSpan": "frontend.requests.outputs",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
