"""Runs a thread for each replica, and passes changes between those and the requests' readers.

They are threads and not tasks, so that they work the same under any number of event loops, or none.
"""

import contextlib
import copy
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future

from surefoot.core.config import EngineConfig
from surefoot.core.errors import EngineUnavailable, SurefootError
from surefoot.core.messages import EngineInfo, Vocabulary
from surefoot.frontend.replicas.replica import State
from surefoot.frontend.requests.dispatcher import Dispatcher
from surefoot.frontend.requests.group import RequestGroup
from surefoot.frontend.requests.readers import Readers
from surefoot.frontend.requests.state import RequestState
from surefoot.frontend.requests.stats import Stats
from surefoot.frontend.supervision.launcher import Launcher
from surefoot.frontend.supervision.replica_thread import ReplicaThread
from surefoot.frontend.supervision.stop_matcher import StopMatcher
from surefoot.system.interrupts import held_interrupt

_CLOSE_SECONDS = 30
_SHOW_SECONDS = 0.1


class Supervisor:
    """Any thread changes the dispatcher under `lock`. Only a replica's own talks to its engine."""

    def __init__(self, config: EngineConfig) -> None:
        self.lock = threading.Lock()  # Guards the next three, and the dispatcher's requests.
        self.dispatcher = Dispatcher(config.data_parallel_size, defers_slow_stops=True)
        self.readers = Readers()
        self.error: EngineUnavailable | None = None  # Once it is set, all threads end.
        self.config = config
        self.launcher = Launcher(config)
        self.vocabulary: Vocabulary | None = None
        # The two stages of the first start. If that fails, they raise its error.
        self.loaded: Future[EngineInfo] = Future()  # The first replica has loaded the model.
        self._started: Future[None] = Future()  # All are ready.

        self._has_output = threading.Condition(self.lock)
        self._stop_matcher = StopMatcher(self.dispatcher, self.lock, self.notify)
        self._threads = [ReplicaThread(self, replica) for replica in self.dispatcher.replicas]
        self._starting = len(self._threads)
        for thread in self._threads:
            thread.start()

    @property
    def info(self) -> EngineInfo:
        """Waits until the first replica has loaded the model."""
        return self.loaded.result()

    @property
    def ready(self) -> bool:
        states = {replica.state for replica in self.dispatcher.replicas}
        return not self.error and bool(states & {State.SERVING, State.DORMANT})

    @property
    def pids(self) -> list[int | None]:
        return [thread.pid for thread in self._threads]

    def finish_start(self, vocabulary: Vocabulary) -> None:
        """Gives the first engines the vocabulary, and returns when all are ready."""
        self.vocabulary = vocabulary
        self._wake_all()
        self._started.result()

    def close(self) -> None:
        # Takes no lock, and is bounded, since a finalizer may call it in a thread that holds it.
        self.error = self.error or EngineUnavailable("The engine has been shut down.")
        self._wake_all()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads if threading.current_thread() not in self._threads else ():
            thread.join(max(deadline - time.monotonic(), 0))
        self.launcher.close()

    @contextlib.contextmanager
    def changing(self) -> Iterator[Dispatcher]:
        """Holds the lock, and then passes the changes on."""
        with self.lock:
            yield self.dispatcher
            self.notify()

    def wait(self, outcome: Future[None]) -> None:
        """A first Ctrl-C waits too, since the engines go on with the change."""
        with held_interrupt():
            try:
                outcome.result()
            except KeyboardInterrupt:
                self.close()  # Or they might serve other weights than the caller believes.
                raise

    def run(self, group: RequestGroup, show: Callable[[], None]) -> None:
        """As `InlineEngine.run`."""
        with held_interrupt() as interrupts:
            try:
                with self.changing() as dispatcher:
                    self._require_running()
                    dispatcher.admit(group)
                while group.unfinished and not interrupts:
                    with self._has_output:
                        self._has_output.wait_for(lambda: not group.unfinished, _SHOW_SECONDS)
                    show()
            finally:
                with self.lock:
                    self.abort(group.requests)
        self._require_running()

    def abort(self, requests: Iterable[RequestState]) -> None:
        """The caller holds the lock."""
        self.dispatcher.abort(requests)
        self.notify()

    def stats(self) -> list[Stats]:
        with self.lock:
            return list(map(self.dispatcher.stats, self.dispatcher.replicas))

    # The rest is for the replicas' threads.

    def notify(self) -> None:
        """Wakes whoever has work after a change. The caller holds the lock."""
        dispatcher, caller = self.dispatcher, threading.current_thread()
        self._wake_readers()
        self._stop_matcher.wake()
        dispatcher.dispatch()
        for thread, replica in zip(self._threads, dispatcher.replicas, strict=True):
            # Only once, since a wake-up lets other threads have the GIL while this has the lock.
            has_news = not thread.expects_commands and dispatcher.has_commands(replica)
            if thread is not caller and (has_news or replica.state is State.DORMANT):
                thread.expects_commands = True
                thread.wake()

    def report_loaded(self, info: EngineInfo) -> None:
        with self.lock:
            if not self.loaded.done():
                self.loaded.set_result(info)

    def report_started(self) -> None:
        with self.lock:
            self._starting -= 1
            if not (self._starting or self._started.done()):
                self._started.set_result(None)

    def end(self, error: SurefootError) -> None:
        """Ends all replicas. Every open request fails with the first reason that was given."""
        with self.lock:
            self.error = self.error or EngineUnavailable(str(error))
            self.dispatcher.abort(self.dispatcher.unfinished_requests(), self.error)
            self.dispatcher.orders.close(self.error)
            self._wake_readers()
            self._stop_matcher.close()
            for stage in (self.loaded, self._started):
                if not stage.done():
                    stage.set_exception(error)
        self._wake_all()

    def _require_running(self) -> None:
        if self.error:
            raise copy.copy(self.error)

    def _wake_all(self) -> None:
        for thread in self._threads:
            thread.wake()

    def _wake_readers(self) -> None:
        deltas, urgent = self.dispatcher.take_groups_with_output()
        self.readers.wake(deltas, urgent)
        if urgent:
            self._has_output.notify_all()
