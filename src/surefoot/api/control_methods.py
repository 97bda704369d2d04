"""Gives `LLM` and `AsyncLLMEngine` the methods of the `Controller`, with their signatures."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from surefoot.frontend.control.controller import Controller, in_own_thread

P = ParamSpec("P")
T = TypeVar("T")


def blocking(method: Callable[Concatenate[Controller, P], T]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        with self._lock:
            self._require_open()
            return method(self._controller, *arguments, **keywords)

    return call


def awaited(
    method: Callable[Concatenate[Controller, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return await in_own_thread(lambda: method(self._engine.controller, *arguments, **keywords))

    return call
