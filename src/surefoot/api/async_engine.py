"""vLLM's interface for asyncio programs."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from typing import Any, Self

from surefoot.api.control_methods import awaited
from surefoot.api.pooling import as_output, as_tensor
from surefoot.frontend.control.adapters import LoRARequest
from surefoot.frontend.control.controller import Controller
from surefoot.frontend.pooling.job import Jobs
from surefoot.frontend.pooling.types import PoolingOutput, PoolingParams, PoolingRequestOutput
from surefoot.frontend.requests.inputs import Adapter, PromptType, request_for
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
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncIterator[RequestOutput]:
        """Yields a request's outputs. Cancelling or closing the generator aborts the request."""
        request = request_for(prompt, sampling_params, request_id, priority)
        if lora_request is not None:
            request = replace(request, adapter=await self._adapter(lora_request))
        with await self._engine.submit([request]) as stream:
            async for output in stream:
                yield output

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        priority: int = 0,
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncIterator[PoolingRequestOutput[PoolingOutput]]:
        """Yields one output, as `LLM.encode` returns it."""
        engine, request = self._engine, request_for(prompt, SamplingParams(), request_id, priority)
        if lora_request is not None:
            request = replace(request, adapter=await self._adapter(lora_request))
        jobs = Jobs(engine.tokenizer, engine.info)
        job = await engine.prepare(lambda: jobs.pool([request], [pooling_params]))
        stream = await engine.submit(job.requests)
        await stream.results()
        (result,) = job.results(stream.requests)
        yield as_output(result, as_tensor(result.data))

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends requests with the finish reason "abort". Unknown ids are ignored."""
        await self._engine.abort(request_id)

    async def reset_prefix_cache(self) -> bool:
        await self._engine.reset_prefix_cache()
        return True

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Loads an adapter ahead of its first request."""
        await self._adapter(lora_request)
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        """Returns whether it was loaded. The requests that have begun with it still finish."""
        return await self._engine.change_adapters(self._engine.adapters.remove, lora_id)

    async def list_loras(self) -> set[int]:
        return {request.lora_int_id for request in self._engine.adapters.requested}

    is_paused = awaited(Controller.is_paused)
    pause_generation = awaited(Controller.pause_generation)
    resume_generation = awaited(Controller.resume_generation)
    is_sleeping = awaited(Controller.is_sleeping)
    sleep = awaited(Controller.sleep)
    wake_up = awaited(Controller.wake_up)
    release_memory_occupation = awaited(Controller.release_memory_occupation)
    resume_memory_occupation = awaited(Controller.wake_up)
    get_weight_version = awaited(Controller.get_weight_version)
    update_weight_version = awaited(Controller.update_weight_version)
    update_weights_from_disk = awaited(Controller.update_weights_from_disk)
    update_weights_from_tensor = awaited(Controller.update_weights_from_tensor)
    start_weight_update = awaited(Controller.start_weight_update)
    finish_weight_update = awaited(Controller.finish_weight_update)
    init_weights_update_group = awaited(Controller.init_weights_update_group)
    update_weights_from_distributed = awaited(Controller.update_weights_from_distributed)
    destroy_weights_update_group = awaited(Controller.destroy_weights_update_group)
    init_weight_transfer_engine = awaited(Controller.init_weight_transfer_engine)
    update_weights = awaited(Controller.update_weights)
    shutdown_weight_transfer_engine = awaited(Controller.shutdown_weight_transfer_engine)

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

    async def _adapter(self, request: LoRARequest) -> Adapter:
        adapters = self._engine.adapters
        return adapters.find(request) or await self._engine.change_adapters(adapters.fetch, request)


AsyncLLM = AsyncLLMEngine  # vLLM's newer name.
