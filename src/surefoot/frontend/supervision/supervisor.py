"""The thread that runs the engine's process, watches it, and replaces it when it fails.

Being a thread, it works the same under any number of event loops, or none.
"""

import asyncio
import contextlib
import copy
import logging
import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from surefoot.core.config import EngineConfig
from surefoot.core.errors import EngineUnavailable, SurefootError
from surefoot.core.messages import EngineInfo, StepResult, Vocabulary
from surefoot.frontend.requests.dispatcher import Dispatcher, RequestGroup
from surefoot.frontend.requests.state import RequestState
from surefoot.frontend.requests.stats import Stats, summary
from surefoot.frontend.supervision.process import EngineDied, EngineProcess
from surefoot.frontend.supervision.protocol import Pong, Ready
from surefoot.frontend.supervision.recovery import START_ATTEMPTS, Restarts
from surefoot.frontend.supervision.stop_matcher import StopMatcher
from surefoot.frontend.supervision.watchdog import Watchdog
from surefoot.system.channel import Failure
from surefoot.system.children import LOADING_PATIENCE

logger = logging.getLogger(__name__)

LOG_SECONDS = 10.0
# Waking costs the front far more than a token does, and it shares the engine's cores. So steps
# that are quicker than this are read several at a time, as often as a screen is drawn.
BATCHING_SECONDS = 1 / 60
BATCHING_BYTES = 4096  # More might fill the socket's buffer meanwhile, and so hold the engine up.


class _Closed(Exception):
    pass


class Supervisor:
    def __init__(self, config: EngineConfig) -> None:
        self.lock = threading.Lock()  # Guards the dispatcher, its requests and the next two.
        self.waiters: dict[RequestGroup, asyncio.Future[None]] = {}
        self.error: EngineUnavailable | None = None
        self.dispatcher = Dispatcher(defers_slow_stops=True)
        # Each of these two fails if the first start does.
        self.loaded: Future[EngineInfo] = Future()
        self._started: Future[None] = Future()
        self.pid: int | None = None

        self._config = config
        self._cwd = os.getcwd()  # A restart must find a relative path where the first start did.
        self._vocabulary: Vocabulary | None = None
        self._restarting = self._closing = False
        self._logged: tuple[float, Stats] | None = None
        self._waker, self._wakeup = socket.socketpair()
        self._waker.setblocking(False)
        self._stop_matcher = StopMatcher(self.dispatcher, self.lock, self._announce)
        self._thread = threading.Thread(target=self._run, name="surefoot-supervisor", daemon=True)
        self._thread.start()

    @property
    def ready(self) -> bool:
        return not (self._restarting or self.error)

    def begin(self, vocabulary: Vocabulary) -> None:
        """Completes the first start, once the front has its tokenizer."""
        self._vocabulary = vocabulary
        self._wake()
        self._started.result()

    def close(self) -> None:
        self._closing = True
        self._wake()
        if threading.current_thread() is not self._thread:
            # Bounded, since a finalizer may call this in a thread that holds the lock.
            self._thread.join(30)

    @contextlib.contextmanager
    def changing(self) -> Iterator[Dispatcher]:
        """Lends the dispatcher to another thread, and then has the engine told of the changes."""
        with self.lock:
            yield self.dispatcher
        self._wake()

    def abort(self, requests: Iterable[RequestState]) -> None:
        """The caller holds the lock."""
        self.dispatcher.abort(requests)
        self._announce()

    def stats(self) -> Stats:
        with self.lock:
            stats = copy.deepcopy(self.dispatcher.stats)
            stats.running = min(stats.running, self.dispatcher.sequences)
            stats.waiting = self.dispatcher.sequences - stats.running
        return stats

    def _announce(self) -> None:
        """Passes on what another thread has changed, to the readers and to the engine."""
        self._wake_readers()
        if self.dispatcher.has_commands:
            self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # A wake-up is pending already, or the thread has ended.
            self._waker.send(b"!")

    def _run(self) -> None:
        error: SurefootError = EngineUnavailable("The engine has been shut down.")
        try:
            self._supervise()
        except _Closed:
            pass
        except SurefootError as failure:
            error = failure
        except Exception as failure:
            logger.exception("The engine's supervisor failed.")
            error = EngineUnavailable(f"The engine's supervisor failed: {failure!r}")
        finally:
            with self.lock:
                self.error = EngineUnavailable(str(error))
                self.dispatcher.abort(self.dispatcher.unfinished_requests(), self.error)
                self._wake_readers()
                self._stop_matcher.close()
            self._waker.close()
            self._wakeup.close()
            for stage in (self.loaded, self._started):
                if not stage.done():
                    stage.set_exception(error)

    def _supervise(self) -> None:
        process, first = self._start(self._config)
        self._started.set_result(None)
        restarts = Restarts()
        while True:
            began = time.monotonic()
            with contextlib.closing(process):
                try:
                    self._serve(process)
                except EngineDied as cause:
                    self._restarting = True
                    logger.error("The engine %s. Starting another.", cause)
                    note = process.crash_note()
            with self.lock:
                explained = self.dispatcher.recover(note)
                self._wake_readers()
            if explained:
                logger.error("A request crashed the engine each time it ran, and has been failed.")
            restarts.note_crash(time.monotonic() - began, explained)
            process = self._restart(first, restarts)
            self._restarting = False

    def _restart(self, first: EngineInfo, restarts: Restarts) -> EngineProcess:
        for _ in range(START_ATTEMPTS):
            self._back_off(restarts.pause())
            config = restarts.config(first)
            if config != first.config:
                logger.warning(
                    "Crashes keep coming, so the next engine has a pool of %d tokens and steps of "
                    "at most %d.",
                    config.max_total_tokens,
                    config.max_num_batched_tokens,
                )
            try:
                process, info = self._start(config)
            except SurefootError as error:
                logger.error("%s", error)
                cause = str(error)
                restarts.note_crash(uptime=0)
                continue
            if info.fingerprint == first.fingerprint:
                logger.info("The engine is ready again.")
                return process
            process.close()
            cause = "The model or its kernels have changed since the first start."
            break
        raise EngineUnavailable(f"The engine could not be started again. {cause}")

    def _start(self, config: EngineConfig) -> tuple[EngineProcess, EngineInfo]:
        try:
            process = EngineProcess(config, self._cwd, self._wakeup)
        except OSError as error:
            raise EngineUnavailable(f"The engine's process cannot be started: {error}") from None
        self.pid = process.pid
        try:
            return process, self._await_ready(process)
        except BaseException:
            process.close()
            raise

    def _await_ready(self, process: EngineProcess) -> EngineInfo:
        watchdog = Watchdog(self._config.watchdog_timeout * LOADING_PATIENCE)
        info, vocabulary = None, None
        try:
            while not self._closing:
                if vocabulary is None and (vocabulary := self._vocabulary):
                    process.send([vocabulary])
                for message in process.receive(watchdog.check(process)):
                    match message:
                        case Pong():
                            watchdog.record(message)
                        case Failure():
                            raise message.error("", "The engine failed to start: ")
                        case EngineInfo():
                            info = message
                            if not self.loaded.done():
                                self.loaded.set_result(info)
                        case Ready() if info:
                            return info
        except EngineDied as cause:
            raise EngineUnavailable(f"While it was starting, the engine {cause}.") from None
        raise _Closed

    def _serve(self, process: EngineProcess) -> None:
        watchdog = Watchdog(self._config.watchdog_timeout)
        steps_are_quick = False
        while not self._closing:
            with self.lock:
                commands = self.dispatcher.take_commands()
                busy = self.dispatcher.expects_results
                batching = steps_are_quick and not commands and self.dispatcher.all_in_mid_answer()
            process.send(commands)
            timeout, began = self._log(busy), time.time()
            if batching and self._sleep(BATCHING_SECONDS):
                steps_are_quick = False  # Or else frequent wake-ups could put the reading off.
                continue
            messages = process.receive(watchdog.check(process) if busy else timeout)
            results = [message for message in messages if isinstance(message, StepResult)]
            if results or not busy:
                watchdog.reset()
            for message in messages:
                if isinstance(message, Pong):
                    watchdog.record(message)
                elif isinstance(message, Failure):  # Its exit follows.
                    logger.error("%s", message.message)
            seconds_per_step = (time.time() - began) / max(len(results), 1)
            steps_are_quick = bool(results) and seconds_per_step < BATCHING_SECONDS
            steps_are_quick &= process.last_read < BATCHING_BYTES
            with self.lock:
                for count, result in enumerate(results, 1):
                    self.dispatcher.apply(result, began + count * seconds_per_step)
                self._wake_readers()
                self._stop_matcher.wake()
        raise _Closed

    def _sleep(self, seconds: float) -> bool:
        """Returns whether `_wake` has cut it short."""
        self._wakeup.settimeout(seconds)
        try:
            self._wakeup.recv(4096)
        except TimeoutError:
            return False
        return True

    def _back_off(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._closing and (left := deadline - time.monotonic()) > 0:
            self._sleep(left)
        if self._closing:
            raise _Closed

    def _log(self, busy: bool) -> float | None:
        """Writes the periodic line if it is due. Returns the seconds until one is, if any."""
        now = time.monotonic()
        if self._logged and now >= self._logged[0] + LOG_SECONDS:
            logger.info("%s", summary(self._logged[1], self.stats(), now - self._logged[0]))
            self._logged = None
        if busy and not self._logged and not self._config.disable_log_stats:
            self._logged = now, self.stats()
        return self._logged[0] + LOG_SECONDS - now if self._logged else None

    def _wake_readers(self) -> None:
        """With one call into each loop, however many of its streams have output."""
        by_loop = defaultdict(list)
        for group in self.dispatcher.take_groups_with_output():
            if waiter := self.waiters.pop(group, None):
                by_loop[waiter.get_loop()].append(waiter)
        for loop, waiters in by_loop.items():
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(_resolve, waiters)


def _resolve(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
