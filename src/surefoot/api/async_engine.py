"""vLLM's interface for asyncio programs."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any, Self

from surefoot.frontend.requests.inputs import PromptType, request_for
from surefoot.frontend.requests.outputs import RequestOutput
from surefoot.frontend.requests.params import SamplingParams
from surefoot.frontend.supervision.supervised import SupervisedEngine
from surefoot.options.args import AsyncEngineArgs, engine_config


class AsyncLLMEngine:
    """The model runs in a child process. Usable from any event loop, also from several at once."""

    def __init__(self, engine_args: AsyncEngineArgs) -> None:
        """Returns when the engine is ready."""
        self._engine = SupervisedEngine(engine_config(vars(engine_args)))

    @classmethod
    def from_engine_args(
        cls, engine_args: AsyncEngineArgs, start_engine_loop: bool = True, usage_context: Any = None
    ) -> Self:
        """The last two are vLLM's, and have no effect."""
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        priority: int = 0,
    ) -> AsyncIterator[RequestOutput]:
        """Yields a request's outputs. Cancelling or closing the generator aborts the request."""
        request = request_for(prompt, sampling_params, request_id, priority)
        with await self._engine.submit([request]) as stream:
            async for output in stream:
                yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends requests with the finish reason "abort". Unknown ids are ignored."""
        await self._engine.abort(request_id)

    async def reset_prefix_cache(self) -> bool:
        await self._engine.reset_prefix_cache()
        return True

    async def get_tokenizer(self) -> Any:
        return self._engine.tokenizer.hf

    async def check_health(self) -> None:
        """Raises `EngineUnavailable` during a restart, and once the engine is gone."""
        await self._engine.check_health()

    def shutdown(self) -> None:
        """Ends the engine's process. Unfinished requests raise `EngineUnavailable`."""
        self._engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.shutdown)


AsyncLLM = AsyncLLMEngine  # vLLM's newer name.
