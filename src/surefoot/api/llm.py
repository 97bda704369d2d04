"""The engine for scripts. A single replica runs in the caller's process."""

import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from surefoot.api.beam_search_types import (
    BeamSearchOutput,
    BeamSearchParams,
    as_beams,
    as_sampling_params,
)
from surefoot.api.control_methods import blocking
from surefoot.api.metric_types import Metric, snapshot
from surefoot.api.pooling import LoRARequests, PoolingMethods
from surefoot.core.config import EngineConfig
from surefoot.core.errors import EngineUnavailable
from surefoot.core.orders import FlushCache, Order
from surefoot.frontend.control.adapters import Adapters
from surefoot.frontend.control.controller import Controller
from surefoot.frontend.pooling.job import Job, Jobs, Result
from surefoot.frontend.requests.group import RequestGroup
from surefoot.frontend.requests.inputs import (
    Adapter,
    PromptType,
    Request,
    as_prompts,
    one_each,
    request_for,
)
from surefoot.frontend.requests.outputs import RequestOutput
from surefoot.frontend.requests.params import SamplingParams
from surefoot.frontend.requests.processor import InputProcessor
from surefoot.frontend.requests.state import RequestState
from surefoot.frontend.supervision.inline import InlineEngine
from surefoot.frontend.text.model_text import load_texts
from surefoot.frontend.text.template import Chat
from surefoot.options.args import engine_config

if TYPE_CHECKING:
    from surefoot.frontend.supervision.supervisor import Supervisor

logger = logging.getLogger(__name__)

_BAR_SECONDS = 0.25  # An update of the progress bar reads every request.

Params = SamplingParams | Sequence[SamplingParams] | None
Messages = Sequence[Mapping[str, Any]]


class LLM(PoolingMethods):
    """`keywords` are the flags of `surefoot serve`, with underscores. Threads take turns."""

    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        config = engine_config({"model": model, **keywords})
        self._texts = load_texts(config)
        self._engine = _start(config)
        if config.data_parallel_size > 1:  # Its threads would keep it alive.
            weakref.finalize(self, self._engine.close)
        self._arrivals = 0
        self._closed = False
        self._lock = threading.RLock()
        try:
            self._info = self._engine.info
            self._processor = InputProcessor(self._texts, self._info)
            self._engine.finish_start(self._processor.vocabulary())
            self._controller = Controller(self._engine, self._info)
            self._adapters = Adapters(config)
            self._adapters.start(self._control)
        except BaseException:
            self._engine.close()
            raise

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        priority: Sequence[int] | None = None,
        lora_request: LoRARequests = None,
    ) -> list[RequestOutput]:
        """Returns one output per prompt, in order.

        If any request is invalid, none runs. One that fails while running has the finish reason
        "error", and the others are unharmed.
        """
        given = as_prompts(prompts if prompt_token_ids is None else prompt_token_ids)
        return self._complete(given, sampling_params, use_tqdm, priority, lora_request)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequests = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them."""
        several = (
            bool(messages) and isinstance(messages, Sequence) and isinstance(messages[0], list)
        )
        conversations: Any = messages if several else [messages]
        chats = [
            Chat(
                conversation,
                tools,
                chat_template,
                chat_template_kwargs,
                add_generation_prompt,
                continue_final_message,
            )
            for conversation in conversations
        ]
        return self._complete(chats, sampling_params, use_tqdm, None, lora_request)

    def beam_search(
        self,
        prompts: Sequence[PromptType],
        params: BeamSearchParams,
        *,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
        lora_request: LoRARequests = None,
    ) -> list[BeamSearchOutput]:
        """`concurrency_limit` is vLLM's, and has no effect: the engine takes what it can hold."""
        outputs = self.generate(
            prompts, as_sampling_params(params), use_tqdm, lora_request=lora_request
        )
        return [as_beams(output, self._texts.tokenizer) for output in outputs]

    def get_metrics(self) -> list[Metric]:
        """The totals since the start, under the names that the server's /metrics gives them."""
        with self._lock:
            replicas = enumerate(self._engine.stats())
            return [metric for i, stats in replicas for metric in snapshot(stats, self._info, i)]

    def get_tokenizer(self) -> Any:
        return self._texts.tokenizer.hf

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own, which apply when a call gives none."""
        return SamplingParams(**self._texts.sampling_defaults)

    def reset_prefix_cache(self) -> bool:
        self._control(FlushCache())
        return True

    is_sleeping = blocking(Controller.is_sleeping)
    sleep = blocking(Controller.sleep)
    wake_up = blocking(Controller.wake_up)
    release_memory_occupation = blocking(Controller.release_memory_occupation)
    resume_memory_occupation = blocking(Controller.wake_up)
    get_weight_version = blocking(Controller.get_weight_version)
    update_weight_version = blocking(Controller.update_weight_version)
    update_weights_from_disk = blocking(Controller.update_weights_from_disk)
    update_weights_from_tensor = blocking(Controller.update_weights_from_tensor)
    start_weight_update = blocking(Controller.start_weight_update)
    finish_weight_update = blocking(Controller.finish_weight_update)
    init_weights_update_group = blocking(Controller.init_weights_update_group)
    update_weights_from_distributed = blocking(Controller.update_weights_from_distributed)
    destroy_weights_update_group = blocking(Controller.destroy_weights_update_group)
    init_weight_transfer_engine = blocking(Controller.init_weight_transfer_engine)
    update_weights = blocking(Controller.update_weights)
    shutdown_weight_transfer_engine = blocking(Controller.shutdown_weight_transfer_engine)

    def close(self) -> None:
        """Frees the weights and the cache."""
        with self._lock:
            self._closed = True
            self._controller.close()
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _complete(
        self,
        prompts: Sequence[PromptType | Chat],
        params: Params,
        use_tqdm: bool,
        priority: Sequence[int] | None,
        lora_request: LoRARequests,
    ) -> list[RequestOutput]:
        params = self.get_default_sampling_params() if params is None else params
        all_params = one_each("sampling_params", params, len(prompts))
        priorities = one_each("priority", 0 if priority is None else priority, len(prompts))
        requests = [
            request_for(prompt, all_params[i], "", priorities[i])
            for i, prompt in enumerate(prompts)
        ]
        return [request.whole() for request in self._serve(requests, use_tqdm, lora_request)]

    def _pool(
        self, make: Callable[[Jobs], Job], use_tqdm: bool, lora: LoRARequests
    ) -> list[Result]:
        job = make(Jobs(self._texts.tokenizer, self._info))
        return job.results(self._serve(job.requests, use_tqdm, lora))

    def _serve(
        self, requests: Sequence[Request], use_tqdm: bool, lora_request: LoRARequests
    ) -> Sequence[RequestState]:
        with self._lock:
            self._require_open()
            if self._controller.is_sleeping():
                raise EngineUnavailable("This LLM is asleep. Call wake_up() first.")
            adapters = self._adapters_for(lora_request, len(requests))
            requests = [
                replace(request, request_id=str(self._arrivals + i), adapter=adapters[i])
                for i, request in enumerate(requests)
            ]
            group = RequestGroup(self._processor.process(requests, self._arrivals), self._info)
            self._arrivals += len(requests)
            with _progress_bar(group, use_tqdm) as show:
                self._engine.run(group, show)
        for request in group.requests:
            if request.error:
                logger.warning("Prompt %d failed: %s", request.index, request.error)
        return group.requests

    def _adapters_for(self, given: LoRARequests, prompts: int) -> list[Adapter | None]:
        """Each is fetched once, however many prompts name it."""
        wanted = one_each("lora_request", given, prompts)
        distinct = {id(each): each for each in wanted if each is not None}
        found = {key: self._adapters.fetch(self._control, each) for key, each in distinct.items()}
        return [found.get(id(each)) for each in wanted]

    def _control(self, order: Order, keep: str | None = None, forget: str | None = None) -> None:
        """As `SupervisedEngine.control`."""
        with self._lock:
            self._require_open()
            with self._engine.changing() as dispatcher:
                outcome = dispatcher.orders.add(order, keep, forget)
            self._engine.wait(outcome)

    def _require_open(self) -> None:
        if self._closed:
            raise EngineUnavailable("This LLM has been closed.")


def _start(config: EngineConfig) -> "InlineEngine | Supervisor":
    if config.data_parallel_size == 1:
        return InlineEngine(config)
    from surefoot.frontend.supervision.supervisor import Supervisor

    return Supervisor(config)


@contextlib.contextmanager
def _progress_bar(group: RequestGroup, shown: bool) -> Iterator[Callable[[], None]]:
    if not shown or not group.requests:
        yield lambda: None
        return
    from tqdm.auto import tqdm

    began = due = time.monotonic()
    with tqdm(total=len(group.requests), desc="Prompts", unit="prompt", miniters=0) as bar:

        def show() -> None:
            nonlocal due
            if (now := time.monotonic()) >= due or not group.unfinished:
                tokens = sum(request.generated_tokens for request in group.requests)
                bar.set_postfix_str(f"{tokens / (now - began):.1f} tokens/s", refresh=False)
                bar.update(len(group.requests) - group.unfinished - bar.n)
                due = now + _BAR_SECONDS

        yield show
