"""Surefoot: an LLM inference and serving engine whose features all combine.

Names are imported on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot.api.async_engine import AsyncLLMEngine
    from surefoot.api.llm import LLM
    from surefoot.core.errors import (
        CheckpointError,
        ConfigError,
        EngineUnavailable,
        InvalidRequest,
        Overloaded,
        RequestFailed,
        SurefootError,
    )
    from surefoot.frontend.requests.outputs import CompletionOutput, Logprob, RequestOutput
    from surefoot.frontend.requests.params import RequestOutputKind, SamplingParams
    from surefoot.frontend.structured import StructuredOutputsParams
    from surefoot.options.args import AsyncEngineArgs, EngineArgs

    __version__: str

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "EngineArgs",
    "EngineUnavailable",
    "InvalidRequest",
    "Logprob",
    "Overloaded",
    "RequestFailed",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "SurefootError",
]

_HOMES = {
    "AsyncEngineArgs": "options.args",
    "AsyncLLMEngine": "api.async_engine",
    "CheckpointError": "core.errors",
    "CompletionOutput": "frontend.requests.outputs",
    "ConfigError": "core.errors",
    "EngineArgs": "options.args",
    "EngineUnavailable": "core.errors",
    "InvalidRequest": "core.errors",
    "LLM": "api.llm",
    "Logprob": "frontend.requests.outputs",
    "Overloaded": "core.errors",
    "RequestFailed": "core.errors",
    "RequestOutput": "frontend.requests.outputs",
    "RequestOutputKind": "frontend.requests.params",
    "SamplingParams": "frontend.requests.params",
    "StructuredOutputsParams": "frontend.structured",
    "SurefootError": "core.errors",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
