"""The thread that runs the engine's process, watches it, and replaces it when it fails.

It is a thread and not a task, so that it works the same under any number of event loops, or none.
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
from typing import NoReturn

from surefoot.core.config import EngineConfig
from surefoot.core.errors import EngineUnavailable, SurefootError
from surefoot.core.messages import Done, EngineInfo, StepResult, Vocabulary
from surefoot.frontend.requests.dispatcher import Dispatcher, RequestGroup
from surefoot.frontend.requests.state import RequestState
from surefoot.frontend.requests.stats import Stats, StatsLog
from surefoot.frontend.supervision.process import EngineDied, EngineProcess
from surefoot.frontend.supervision.protocol import Pong, Ready
from surefoot.frontend.supervision.restarts import RestartPolicy
from surefoot.frontend.supervision.stop_matcher import StopMatcher
from surefoot.frontend.supervision.watchdog import Watchdog
from surefoot.system.channel import Failure
from surefoot.system.children import LOADING_PATIENCE

logger = logging.getLogger(__name__)

# To wake up costs the front far more than a token does, and on a CPU it takes a core from the
# engine. So the results of steps that are quicker than this are left to collect for this long.
BATCHING_SECONDS = 1 / 60
# But not if they are large: they might fill the socket's buffer, which would block the engine.
BATCHING_BYTES = 4096


class _Closed(Exception):
    """Unwinds the thread after `close`."""


class Supervisor:
    """Other threads change the dispatcher under `lock`. Only this thread talks to the child."""

    def __init__(self, config: EngineConfig) -> None:
        self.lock = threading.Lock()  # Guards the next three, and the dispatcher's requests.
        self.dispatcher = Dispatcher(defers_slow_stops=True)
        self.readers: dict[RequestGroup, asyncio.Future[None]] = {}  # Those that await output.
        self.error: EngineUnavailable | None = None  # Set once the thread has ended.
        self.pid: int | None = None
        # The two stages of the first start. If that fails, they raise its error.
        self.loaded: Future[EngineInfo] = Future()
        self._started: Future[None] = Future()

        self._config = config
        self._cwd = os.getcwd()  # A restart must find a relative path where the first start did.
        self._vocabulary: Vocabulary | None = None
        self._restarting = self._closing = False
        self._stats_log = StatsLog(self.stats, enabled=not config.disable_log_stats)
        self._waker, self._wakeup = socket.socketpair()
        self._waker.setblocking(False)
        self._stop_matcher = StopMatcher(self.dispatcher, self.lock, self._notify)
        self._thread = threading.Thread(target=self._run, name="surefoot-supervisor", daemon=True)
        self._thread.start()

    @property
    def ready(self) -> bool:
        return not (self._restarting or self.error)

    def finish_start(self, vocabulary: Vocabulary) -> None:
        """Gives the first engine the vocabulary, and returns when it is ready."""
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
        """For other threads: holds the lock, and then wakes this thread to send the changes."""
        with self.lock:
            yield self.dispatcher
        self._wake()

    def wait(self, outcome: Future[None]) -> None:
        outcome.result()

    def abort(self, requests: Iterable[RequestState]) -> None:
        """The caller holds the lock."""
        self.dispatcher.abort(requests)
        self._notify()

    def stats(self) -> Stats:
        with self.lock:
            stats = copy.deepcopy(self.dispatcher.stats)
            stats.running = min(stats.running, self.dispatcher.sequences)
            stats.waiting = self.dispatcher.sequences - stats.running
        return stats

    def _notify(self) -> None:
        """Passes on what another thread has changed, to the readers and to the engine."""
        self._wake_readers()
        if self.dispatcher.has_commands:
            self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # A wake-up is pending already, or the thread has ended.
            self._waker.send(b"!")

    def _run(self) -> None:
        """The thread. However it ends, every open request fails with the reason."""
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
                self.dispatcher.orders.close(self.error)
                self._wake_readers()
                self._stop_matcher.close()
            self._waker.close()
            self._wakeup.close()
            for stage in (self.loaded, self._started):
                if not stage.done():
                    stage.set_exception(error)

    def _supervise(self) -> None:
        """Runs one engine after another, until `close` or until none can be started."""
        process = self._start(self._config)
        self._started.set_result(None)
        restarts = RestartPolicy(process.info)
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
                caused_by_request = self.dispatcher.recover(note)
                self._wake_readers()
            restarts.record_crash(time.monotonic() - began, caused_by_request)
            self._await_waking()
            process = restarts.restart(self._start, self._pause, self.dispatcher.orders)
            self._restarting = False

    def _await_waking(self) -> None:
        """An engine that died asleep is not replaced yet, since a trainer may have its memory."""
        while not self._closing:
            with self.lock:
                orders = self.dispatcher.orders
                self._restarting = not orders.asleep or bool(orders)
                self._wake_readers()
            if self._restarting:
                return
            self._sleep(60)

    def _start(self, config: EngineConfig) -> EngineProcess:
        try:
            process = EngineProcess(config, self._cwd, self._wakeup)
        except OSError as error:
            raise EngineUnavailable(f"The engine's process cannot be started: {error}") from None
        self.pid = process.pid
        try:
            self._await_ready(process)
        except BaseException:
            process.close()
            raise
        return process

    def _await_ready(self, process: EngineProcess) -> None:
        """The child sends `EngineInfo` once it has loaded, gets the vocabulary, and is `Ready`."""
        watchdog = Watchdog(self._config.watchdog_timeout * LOADING_PATIENCE)
        sent_vocabulary = False
        try:
            while not self._closing:
                if self._vocabulary and not sent_vocabulary:
                    process.send([self._vocabulary])
                    sent_vocabulary = True
                for message in process.receive(watchdog.check(process)):
                    match message:
                        case Pong():
                            watchdog.record(message)
                        case Failure():
                            raise message.error("", "The engine failed to start: ")
                        case EngineInfo():
                            process.info = message
                            if not self.loaded.done():
                                self.loaded.set_result(message)
                        case Ready():
                            return
        except EngineDied as cause:
            raise EngineUnavailable(f"While it was starting, the engine {cause}.") from None
        raise _Closed

    def _serve(self, process: EngineProcess) -> NoReturn:
        """Sends the dispatcher's commands and gives it the results. Raises `EngineDied`."""
        watchdog = Watchdog(self._config.watchdog_timeout)
        steps_are_quick = False
        while not self._closing:
            with self.lock:
                commands = self.dispatcher.take_commands()
                busy = self.dispatcher.expects_results
                patience = LOADING_PATIENCE if self.dispatcher.orders.in_engine else 1
                may_wait = steps_are_quick and not commands and self.dispatcher.all_in_mid_answer()
            process.send(commands)
            next_log, began = self._stats_log.update(busy), time.time()
            if may_wait and self._sleep(BATCHING_SECONDS):
                steps_are_quick = False  # Read next time, however often the sleep is cut short.
                continue

            # An idle engine is not watched, so that neither process has to wake up.
            timeout = watchdog.check(process, patience) if busy else next_log
            results = _receive(process, watchdog, timeout)
            if results or not busy:
                watchdog.reset()
            seconds_per_step = (time.time() - began) / max(len(results), 1)
            steps_are_quick = bool(results) and seconds_per_step < BATCHING_SECONDS
            steps_are_quick &= process.bytes_last_read < BATCHING_BYTES
            with self.lock:
                for count, result in enumerate(results, 1):
                    if isinstance(result, Done):
                        self.dispatcher.orders.settle(result)
                    else:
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

    def _pause(self, seconds: float) -> None:
        """A sleep that only `close` cuts short."""
        deadline = time.monotonic() + seconds
        while not self._closing and (left := deadline - time.monotonic()) > 0:
            self._sleep(left)
        if self._closing:
            raise _Closed

    def _wake_readers(self) -> None:
        """Wakes the streams that have output, with one call into each event loop."""
        by_loop = defaultdict(list)
        for group in self.dispatcher.take_groups_with_output():
            if waiter := self.readers.pop(group, None):
                by_loop[waiter.get_loop()].append(waiter)
        for loop, waiters in by_loop.items():
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(_resolve, waiters)


def _receive(
    process: EngineProcess, watchdog: Watchdog, timeout: float | None
) -> list[StepResult | Done]:
    results: list[StepResult | Done] = []
    for message in process.receive(timeout):
        match message:
            case StepResult() | Done():
                results.append(message)
            case Pong():
                watchdog.record(message)
            case Failure():  # The child exits next, which raises `EngineDied`.
                logger.error("%s", message.message)
    return results


def _resolve(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
