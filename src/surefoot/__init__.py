"""Surefoot: an LLM inference and serving engine whose features all combine.

Names are imported on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot.core.errors import (
        CheckpointError,
        ConfigError,
        EngineUnavailable,
        InvalidRequest,
        Overloaded,
        RequestFailed,
        SurefootError,
    )
    from surefoot.frontend.args import AsyncEngineArgs, EngineArgs
    from surefoot.frontend.async_engine import AsyncLLMEngine
    from surefoot.frontend.llm import LLM
    from surefoot.frontend.outputs import CompletionOutput, Logprob, RequestOutput
    from surefoot.frontend.params import RequestOutputKind, SamplingParams
    from surefoot.frontend.structured import StructuredOutputsParams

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
    "AsyncEngineArgs": "frontend.args",
    "AsyncLLMEngine": "frontend.async_engine",
    "CheckpointError": "core.errors",
    "CompletionOutput": "frontend.outputs",
    "ConfigError": "core.errors",
    "EngineArgs": "frontend.args",
    "EngineUnavailable": "core.errors",
    "InvalidRequest": "core.errors",
    "LLM": "frontend.llm",
    "Logprob": "frontend.outputs",
    "Overloaded": "core.errors",
    "RequestFailed": "core.errors",
    "RequestOutput": "frontend.outputs",
    "RequestOutputKind": "frontend.params",
    "SamplingParams": "frontend.params",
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
