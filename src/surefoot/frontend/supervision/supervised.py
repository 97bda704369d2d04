"""The engine behind the server and `AsyncLLMEngine`. The model runs in a child process."""

import asyncio
import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from surefoot.core.config import EngineConfig
from surefoot.core.errors import EngineUnavailable, InvalidRequest, Overloaded
from surefoot.frontend.requests.dispatcher import RequestGroup
from surefoot.frontend.requests.inputs import Prompt, Request
from surefoot.frontend.requests.outputs import RequestOutput
from surefoot.frontend.requests.params import RequestOutputKind, SamplingParams
from surefoot.frontend.requests.processor import InputProcessor
from surefoot.frontend.requests.size_limit import SizeLimit
from surefoot.frontend.requests.stats import Stats
from surefoot.frontend.supervision.supervisor import Supervisor
from surefoot.frontend.text.model_text import load_texts
from surefoot.frontend.text.template import Chat

LIGHT = 2048  # Characters or ids that take less time to prepare than to hand to a thread and back.
GRAMMAR_THREADS = 4

T = TypeVar("T")


class SupervisedEngine:
    """Usable from any event loop, also from several in turn or at once."""

    def __init__(self, config: EngineConfig) -> None:
        """Returns when the engine is ready."""
        self._supervisor = Supervisor(config)  # First, so that both processes load at once.
        self._finalizer = weakref.finalize(self, self._supervisor.close)
        try:
            texts = load_texts(config)
            self.info = self._supervisor.loaded.result()
            self._processor = InputProcessor(texts, self.info)
            self._supervisor.begin(self._processor.vocabulary())
        except BaseException:
            self.shutdown()
            raise
        self.tokenizer = texts.tokenizer
        self.default_sampling_params = texts.sampling_defaults
        self._arrivals = 0
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS, "surefoot-grammar")

    async def submit(self, requests: Sequence[Request], interval: int = 1) -> "OutputStream":
        """Admits all of `requests` or none. `interval` is as in `RequestGroup`.

        Raises `InvalidRequest`, `Overloaded` or `EngineUnavailable`. While the engine is being
        replaced, requests are admitted, and wait.
        """
        sequences = sum(map(_sequences, requests))
        with self._supervisor.lock:
            self._require_room(sequences)
            arrival = self._arrivals
            self._arrivals += len(requests)
        if sequences <= 16 and len(requests) == 1 and _is_light(requests[0]):
            jobs = self._processor.jobs(requests, arrival)
        else:
            compiles = any(map(_compiles, requests))
            jobs = await self.prepare(lambda: self._processor.jobs(requests, arrival), compiles)
        order = RequestGroup(jobs, SizeLimit(jobs, self.info), interval)
        with self._supervisor.changing() as dispatcher:
            self._require_room(sequences)
            dispatcher.admit(order)
        return OutputStream(self, order)

    async def prepare(self, work: Callable[[], T], compiles: bool) -> T:
        """Runs `work` in a thread. Grammars can take seconds, so only they wait for one another."""
        threads = self._grammar_threads if compiles else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)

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
        queued = len(dispatcher.orders) - config.max_num_seqs
        if config.max_queued_requests is not None and queued >= config.max_queued_requests:
            raise Overloaded(f"The queue is full: {queued} requests are waiting. Try again later.")

    async def tokenize(self, prompt: str | Chat, add_special_tokens: bool | None = None) -> Prompt:
        """Renders and tokenizes as `submit` does, but without regard to the context length."""
        if _is_light_prompt(prompt):
            return self._processor.tokenize(prompt, add_special_tokens)
        return await asyncio.to_thread(self._processor.tokenize, prompt, add_special_tokens)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends requests with the finish reason "abort". Unknown ids are ignored."""
        ids = {request_id} if isinstance(request_id, str) else set(request_id)
        with self._supervisor.changing() as dispatcher:
            dispatcher.abort(job for job in dispatcher.all_jobs() if job.request_id in ids)

    async def abort_all(self) -> None:
        with self._supervisor.changing() as dispatcher:
            dispatcher.abort(dispatcher.all_jobs())

    async def reset_prefix_cache(self) -> None:
        """No later request finds a prefix cached, but for those of requests that are running."""
        with self._supervisor.changing() as dispatcher:
            dispatcher.flush_cache()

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
        return len(self._supervisor.dispatcher.orders)

    @property
    def pid(self) -> int | None:
        """Of the engine's present process."""
        return self._supervisor.pid

    def stats(self) -> Stats:
        return self._supervisor.stats()

    def shutdown(self) -> None:
        """Ends the engine's process. Unfinished requests raise `EngineUnavailable`."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


class OutputStream:
    """The outputs of requests that were submitted together, for one reader.

    To cancel a wait for the next output loses nothing. If one request fails, its error is raised
    and the others are aborted.
    """

    def __init__(self, engine: SupervisedEngine, order: RequestGroup) -> None:
        self.prompts = [job.prompt for job in order.jobs]
        self._engine = engine  # Which shuts down when nothing refers to it.
        self._supervisor = engine._supervisor
        self._order = order

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        order = self._order
        while await self._has_news():
            with self._supervisor.lock:
                job = next(iter(order.news))
                del order.news[job]
                output = None if job.error else job.take()
            if job.error:
                self.close()
                raise copy.copy(job.error)  # Others may be raising it too.
            if output:
                return output
        raise StopAsyncIteration

    async def _has_news(self) -> bool:
        """Waits for news, or for the end."""
        supervisor, order = self._supervisor, self._order
        while True:
            with supervisor.lock:
                if order.news or not order.unfinished:
                    return bool(order.news)
                waiter = supervisor.waiters[order] = asyncio.get_running_loop().create_future()
            await waiter

    async def results(self) -> list[RequestOutput]:
        """Waits for the end, and returns all of each request. To cancel this aborts them."""
        with self:
            final = {output.prompt_index: output async for output in self if output.finished}
        # Finished jobs no longer change, so they need no lock.
        return [
            final[job.index]
            if job.index in final and job.params.output_kind is not RequestOutputKind.DELTA
            else job.whole()
            for job in self._order.jobs
        ]

    def close(self) -> None:
        """Aborts whatever is unfinished."""
        if self._order.unfinished:
            with self._supervisor.changing() as dispatcher:
                dispatcher.abort(self._order.jobs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _sequences(request: Request) -> int:
    params = request.params
    return params.best_of or params.n if isinstance(params, SamplingParams) else 1


def _compiles(request: Request) -> bool:
    params = request.params
    return isinstance(params, SamplingParams) and bool(
        params.structured_outputs or params.stop_regex
    )


def _is_light(request: Request) -> bool:
    """Whether it can be prepared on the event loop without holding up other streams."""
    params = request.params
    return (
        isinstance(params, SamplingParams)
        and not (_compiles(request) or params.bad_words)
        and len(params.logit_bias or ()) + len(params.allowed_token_ids or ()) <= 256
        and _is_light_prompt(request.prompt)
    )


def _is_light_prompt(prompt: object) -> bool:
    return isinstance(prompt, str | list) and len(prompt) <= LIGHT
