"""The engine behind the server and `AsyncLLMEngine`. Each replica runs in a child process."""

import asyncio
import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

from surefoot.core.config import EngineConfig
from surefoot.core.errors import EngineUnavailable, InvalidRequest, Overloaded
from surefoot.core.orders import FlushCache, Order
from surefoot.frontend.control.adapters import Adapters
from surefoot.frontend.control.controller import Controller
from surefoot.frontend.requests.cancellation import run_cancellable
from surefoot.frontend.requests.group import RequestGroup, WeightsId
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.requests.outputs import RequestOutput
from surefoot.frontend.requests.params import RequestOutputKind, SamplingParams
from surefoot.frontend.requests.processor import InputProcessor
from surefoot.frontend.requests.size_limit import InputLimit, OpenAnswers, SizeLimit
from surefoot.frontend.requests.stats import Stats, total
from surefoot.frontend.supervision.supervisor import Supervisor
from surefoot.frontend.text.model_text import load_texts
from surefoot.frontend.text.template import Chat

# A prompt of up to this many characters or ids is quicker to tokenize than to hand to a thread.
SMALL_PROMPT = 2048
# Many, so that a few slow requests, such as those with large grammars, hold up no others.
PREPARE_THREADS = 32

T = TypeVar("T")


class SupervisedEngine:
    """Usable from any event loop, also from several in turn or at once."""

    def __init__(self, config: EngineConfig) -> None:
        """Returns when the engine is ready."""
        self._supervisor = Supervisor(config)  # First, so that both processes load at once.
        self._finalizer = weakref.finalize(self, self._supervisor.close)
        try:
            texts = load_texts(config)
            self.info = self._supervisor.info
            self._processor = InputProcessor(texts, self.info)
            self._supervisor.finish_start(self._processor.vocabulary())
            self.adapters = Adapters(config)
            self.adapters.start(self._control_blocking)
        except BaseException:
            self._finalizer()
            raise
        self.controller = Controller(self._supervisor, self.info)
        self._close_controller = weakref.finalize(self, self.controller.close)
        self.tokenizer = texts.tokenizer
        self.render, self.image_list = self._processor.render, self._processor.image_list
        self.default_sampling_params = texts.sampling_defaults
        self._arrivals = 0
        self._open_answers = OpenAnswers()
        self._threads = ThreadPoolExecutor(PREPARE_THREADS, "surefoot-prepare")
        # Images may wait long for a host or for their turn to be decoded, and text must not.
        self._image_threads = ThreadPoolExecutor(PREPARE_THREADS, "surefoot-images")
        # A change may wait long for a download or the engine, and must take no one else's thread.
        self._adapter_thread = ThreadPoolExecutor(1, "surefoot-adapters")

    async def submit(self, requests: Sequence[Request], interval: int = 1) -> "OutputStream":
        """Calls `process`, in a thread unless the request is small, and then `admit`."""
        arrival = self._arrive(requests)
        if len(requests) == 1 and _is_small(requests[0]):
            return self.admit(self._process(requests, interval, arrival))
        work = partial(self._process, requests, interval, arrival)
        return self.admit(await self.prepare(work, any(request.images for request in requests)))

    def process(self, requests: Sequence[Request], interval: int = 1) -> RequestGroup:
        """Checks and tokenizes, in the caller's thread. `interval` is as in `RequestGroup`."""
        return self._process(requests, interval, self._arrive(requests))

    def admit(self, group: RequestGroup) -> "OutputStream":
        """Admits all of a group or none. While no engine runs, requests wait.

        Like `process`, it raises `InvalidRequest`, `Overloaded` or `EngineUnavailable`.
        """
        with self._supervisor.changing() as dispatcher:
            self._require_room(len(group.unsent))
            if group.size_limit:
                group.size_limit.open(self._open_answers)
            dispatcher.admit(group)
        return OutputStream(self, group)

    async def prepare(self, work: Callable[[], T], with_images: bool = False) -> T:
        """Runs `work` in a thread, until it is done or this is cancelled."""
        return await run_cancellable(work, self._image_threads if with_images else self._threads)

    def _arrive(self, requests: Sequence[Request]) -> int:
        """Refuses before any work is done if the queue is full. Returns the arrival number."""
        with self._supervisor.lock:
            self._require_room(sum(map(_sequences, requests)))
            self._arrivals += len(requests)
            return self._arrivals - len(requests)

    def _process(self, requests: Sequence[Request], interval: int, arrival: int) -> RequestGroup:
        inputs = InputLimit(self.info.context_limit)
        states = self._processor.process(requests, arrival, inputs)
        return RequestGroup(states, self.info, SizeLimit(states, self.info, inputs.size), interval)

    def _require_room(self, sequences: int) -> None:
        config, dispatcher = self.info.config, self._supervisor.dispatcher
        if self.error:
            raise EngineUnavailable(str(self.error))
        if sequences > config.max_queued_sequences:
            raise InvalidRequest(
                f"The request asks for {sequences} sequences (prompts times n); the limit is "
                f"{config.max_queued_sequences} (--max-queued-sequences).",
                "n",
            )
        if dispatcher.sequences + sequences > config.max_queued_sequences:
            raise Overloaded(
                f"The queue is full: it holds {dispatcher.sequences} of at most "
                f"{config.max_queued_sequences} sequences. Try again later."
            )
        queued = len(dispatcher.groups) - config.max_running
        if config.max_queued_requests is not None and queued >= config.max_queued_requests:
            raise Overloaded(f"The queue is full: {queued} requests are waiting. Try again later.")

    async def tokenize(
        self, prompt: str | Chat, add_special_tokens: bool | None = None, with_images: bool = False
    ) -> list[int]:
        """Renders and tokenizes as `submit` does, but without regard to the context length."""
        if _is_small_prompt(prompt):
            return self._processor.tokenize(prompt, add_special_tokens)
        work = partial(self._processor.tokenize, prompt, add_special_tokens)
        return await self.prepare(work, with_images)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends requests with the finish reason "abort". Unknown ids are ignored."""
        ids = {request_id} if isinstance(request_id, str) else set(request_id)
        with self._supervisor.lock:
            unfinished = self._supervisor.dispatcher.unfinished_requests()
            self._supervisor.abort(each for each in unfinished if each.request_id in ids)

    async def abort_all(self) -> None:
        with self._supervisor.lock:
            self._supervisor.abort(self._supervisor.dispatcher.unfinished_requests())

    async def reset_prefix_cache(self) -> None:
        """Forgets all cached prefixes, except those of the requests that are running."""
        await self.control(FlushCache())

    async def control(
        self, order: Order, keep: str | None = None, forget: str | None = None
    ) -> None:
        """Has the engine carry out an order, as `OrderQueue.add` describes.

        If it cannot, this raises `InvalidRequest` or `RequestFailed`, and nothing has changed.
        """
        await asyncio.wrap_future(self._order(order, keep, forget))

    async def change_adapters(self, change: Callable[..., T], *arguments: Any) -> T:
        """Runs a method of `adapters` in a thread. Once begun, it cannot be cancelled."""
        work = self._adapter_thread.submit(change, self._control_blocking, *arguments)
        return await asyncio.wrap_future(work)

    def _control_blocking(self, order: Order, keep: str | None, forget: str | None) -> None:
        self._order(order, keep, forget).result()

    def _order(self, order: Order, keep: str | None, forget: str | None) -> Future[None]:
        with self._supervisor.changing() as dispatcher:
            return dispatcher.orders.add(order, keep, forget)

    async def check_health(self) -> None:
        if not self.ready:
            raise EngineUnavailable(str(self.error or "The engine is being restarted."))

    @property
    def ready(self) -> bool:
        return self._supervisor.ready

    @property
    def error(self) -> EngineUnavailable | None:
        """Why the engine will never serve again, if that is so."""
        return self._supervisor.error

    @property
    def num_requests(self) -> int:
        return len(self._supervisor.dispatcher.groups)

    @property
    def pid(self) -> int | None:
        """The id of the first replica's process. It changes with each restart."""
        return self.pids[0]

    @property
    def pids(self) -> list[int | None]:
        return self._supervisor.pids

    def stats(self) -> Stats:
        return total(self.replica_stats())

    def replica_stats(self) -> list[Stats]:
        return self._supervisor.stats()

    def shutdown(self) -> None:
        """Ends the engines' processes. Unfinished requests raise `EngineUnavailable`."""
        self._finalizer()
        self._close_controller()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


class OutputStream:
    """The outputs of requests that were submitted together, for one reader.

    A wait for the next output can be cancelled, and loses nothing. If one request fails, its error
    is raised and the others are aborted.
    """

    def __init__(self, engine: SupervisedEngine, group: RequestGroup) -> None:
        self.requests = group.requests
        self._engine = engine  # Keeps it alive: an engine shuts down once it is unreferenced.
        self._supervisor = engine._supervisor
        self._group = group

    @property
    def weights(self) -> WeightsId:
        """The latest that have served these requests."""
        return self._group.weights

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        supervisor, group = self._supervisor, self._group
        while True:
            with supervisor.lock:
                while group.with_output:
                    request = next(iter(group.with_output))
                    del group.with_output[request]
                    if request.error:
                        supervisor.abort(group.requests)
                        raise copy.copy(request.error)  # Others may be raising it too.
                    if output := request.take_output():
                        return output
                if not group.unfinished:
                    raise StopAsyncIteration
                waiter = supervisor.readers.wait(group)
            await waiter

    async def results(self) -> list[RequestOutput]:
        """Waits for each request's whole output. Cancelling this aborts the requests."""
        with self:
            final = {output.prompt_index: output async for output in self if output.finished}
        # Finished requests no longer change, so they need no lock.
        return [
            final[request.index]
            if request.index in final and request.params.output_kind is not RequestOutputKind.DELTA
            else request.whole()
            for request in self.requests
        ]

    def close(self) -> None:
        """Aborts whatever is unfinished."""
        if self._group.unfinished:
            with self._supervisor.lock:
                self._supervisor.abort(self.requests)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _sequences(request: Request) -> int:
    params = request.params
    return params.best_of or params.n if isinstance(params, SamplingParams) else 1


def _is_small(request: Request) -> bool:
    """Whether it can be prepared on the event loop without holding up other streams."""
    params = request.params
    return (
        isinstance(params, SamplingParams)
        and _sequences(request) <= 16
        and not request.images
        and not (params.structured_outputs or params.stop_regex or params.bad_words)
        and len(params.stop or ()) <= 4
        and len(params.logit_bias or ()) + len(params.allowed_token_ids or ()) <= 256
        and _is_small_prompt(request.prompt)
    )


def _is_small_prompt(prompt: object) -> bool:
    return isinstance(prompt, str | list) and len(prompt) <= SMALL_PROMPT
