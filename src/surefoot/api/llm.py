"""The engine for scripts. The model runs in the caller's process."""

import contextlib
import gc
import logging
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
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
from surefoot.core.errors import EngineUnavailable, RankLost
from surefoot.core.messages import StepResult
from surefoot.core.orders import FlushCache, Order
from surefoot.frontend.control.adapters import Adapters
from surefoot.frontend.control.controller import Controller
from surefoot.frontend.pooling.job import Job, Jobs, Result
from surefoot.frontend.requests.dispatcher import Dispatcher, RequestGroup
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
from surefoot.frontend.requests.stats import Stats
from surefoot.frontend.supervision.crashes import CrashNote
from surefoot.frontend.supervision.restarts import RestartPolicy
from surefoot.frontend.text.model_text import load_texts
from surefoot.frontend.text.template import Chat
from surefoot.options.args import engine_config

if TYPE_CHECKING:
    from surefoot.engine.engine import Engine

logger = logging.getLogger(__name__)

Params = SamplingParams | Sequence[SamplingParams] | None
Messages = Sequence[Mapping[str, Any]]


class LLM(PoolingMethods):
    """`keywords` are the flags of `surefoot serve`, with underscores. Threads take turns."""

    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        config = engine_config({"model": model, **keywords})
        self._texts = load_texts(config)
        self._engine: Engine | None = _start(config)
        self._info = self._engine.info
        self._processor = InputProcessor(self._texts, self._info)
        self._engine.handle(self._processor.vocabulary())
        self._dispatcher = Dispatcher()
        self._arrivals = 0
        self._closed = False
        self._lock = threading.RLock()
        self._controller = Controller(_Host(self), self._info)
        self._adapters = Adapters(config)
        try:
            self._adapters.start(self._control)
        except BaseException:
            self.close()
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
            return list(snapshot(self._dispatcher.stats, self._info))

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
            self._drop_engine()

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
            self._run(group, use_tqdm)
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
            _Host(self).wait(self._dispatcher.orders.add(order, keep, forget))

    def _require_open(self) -> None:
        if self._closed:
            raise EngineUnavailable("This LLM has been closed.")

    def _run(self, group: RequestGroup, use_tqdm: bool) -> None:
        """Runs the orders, then the group. If a rank is lost, it recovers as the server would."""
        dispatcher, restarts = self._dispatcher, RestartPolicy(self._info)
        with _progress_bar(group, dispatcher.stats, use_tqdm) as show, _held_interrupt() as held:
            try:
                if not self._engine:  # The last call was cut short.
                    self._restart(restarts)
                dispatcher.admit(group)
                while True:
                    began, note = time.monotonic(), CrashNote()
                    try:
                        self._drive(group, note, held, show)
                        break
                    except RankLost as error:
                        # Nothing may keep the error: its traceback holds the old weights and KV.
                        logger.error("%s Starting the ranks again.", str(error))
                    self._drop_engine()
                    gc.collect()
                    caused_by_request = dispatcher.recover(note)
                    restarts.record_crash(time.monotonic() - began, caused_by_request)
                    self._restart(restarts)
            except BaseException:
                # It may have been cut short anywhere, so the next call starts afresh.
                self._drop_engine()
                dispatcher.orders.fail_all(EngineUnavailable("The call was cut short."))
                dispatcher.orders.replay()
                self._dispatcher = Dispatcher()
                self._dispatcher.stats = dispatcher.stats
                self._dispatcher.orders = dispatcher.orders
                self._dispatcher.weights = dispatcher.weights
                raise

    def _drive(
        self, group: RequestGroup, note: CrashNote, interrupts: list[int], show: Callable[[], None]
    ) -> None:
        engine, dispatcher = self._engine, self._dispatcher
        assert engine
        while True:
            if interrupts:
                dispatcher.abort(group.requests)
            done = None
            for command in dispatcher.take_commands():
                done = engine.handle(command)
            if done:  # An order comes last.
                dispatcher.orders.settle(done)
                continue
            if not group.unfinished:
                break
            dispatcher.apply(engine.step(note.record))
            show()
        dispatcher.apply(StepResult([], engine.load()))
        dispatcher.take_groups_with_output()

    def _restart(self, restarts: RestartPolicy) -> None:
        def start(config: EngineConfig) -> "Engine":
            with contextlib.ExitStack() as on_failure:
                engine = on_failure.enter_context(contextlib.closing(_start(config)))
                engine.handle(self._processor.vocabulary())
                on_failure.pop_all()
            return engine

        self._engine = restarts.restart(start, time.sleep, self._dispatcher.orders)

    def _drop_engine(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.close()


class _Host:
    """Lets the controller drive an `LLM`, whose lock its caller holds, without keeping it alive."""

    def __init__(self, llm: LLM) -> None:
        self._llm: LLM = weakref.proxy(llm)

    def changing(self) -> contextlib.nullcontext[Dispatcher]:
        return contextlib.nullcontext(self._llm._dispatcher)

    def wait(self, outcome: Future[None]) -> None:
        if not outcome.done():
            self._llm._run(RequestGroup([], self._llm._info), use_tqdm=False)
        outcome.result()


def _start(config: EngineConfig) -> "Engine":
    from surefoot.engine.engine import Engine

    return Engine(config)


@contextlib.contextmanager
def _held_interrupt() -> Iterator[list[int]]:
    """Defers a first Ctrl-C until the block ends. The yielded list has it in the meantime."""
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        held.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield held
        return
    signal.signal(signal.SIGINT, hold)
    try:
        yield held
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if held:
        raise KeyboardInterrupt


@contextlib.contextmanager
def _progress_bar(group: RequestGroup, stats: Stats, shown: bool) -> Iterator[Callable[[], None]]:
    if not shown or not group.requests:
        yield lambda: None
        return
    from tqdm.auto import tqdm

    tokens_before = stats.generation_tokens
    with tqdm(total=len(group.requests), desc="Prompts", unit="prompt", miniters=0) as bar:

        def show() -> None:
            rate = (stats.generation_tokens - tokens_before) / (time.monotonic() - began)
            bar.set_postfix_str(f"{rate:.1f} tokens/s", refresh=False)
            bar.update(len(group.requests) - group.unfinished - bar.n)

        began = time.monotonic()
        yield show
