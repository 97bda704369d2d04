"""The thread that runs one replica's process, watches it, and replaces it when it fails."""

import contextlib
import logging
import socket
import threading
import time
from typing import TYPE_CHECKING, NoReturn

from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError, EngineUnavailable, SurefootError
from surefoot.core.messages import Done, EngineInfo, StepResult
from surefoot.frontend.control.queue import OutOfStep
from surefoot.frontend.replicas.replica import Replica, State
from surefoot.frontend.requests.stats import Stats, StatsLog
from surefoot.frontend.supervision.process import EngineDied, EngineProcess
from surefoot.frontend.supervision.protocol import Pong, Ready
from surefoot.frontend.supervision.restarts import MAX_PAUSE_SECONDS, RestartPolicy
from surefoot.frontend.supervision.watchdog import Watchdog
from surefoot.system.channel import Failure
from surefoot.system.children import LOADING_PATIENCE

if TYPE_CHECKING:
    from surefoot.frontend.supervision.supervisor import Supervisor

logger = logging.getLogger(__name__)

# To wake up costs the front far more than a token does, and on a CPU it takes a core from the
# engine. So the results of steps that are quicker than this are left to collect for this long.
BATCHING_SECONDS = 1 / 60
# But not if they are large: they might fill the socket's buffer, which would block the engine.
BATCHING_BYTES = 4096
# With many streams, the replicas' threads would crowd the event loop out, and each stream gets a
# chunk only every few steps anyway. So results also collect for a time that grows with the streams.
REST_PER_SEQUENCE = 1 / 40_000
MAX_REST_SECONDS = 0.05  # What this may add to the time to a first token.
MAX_REST_BYTES = 2**16  # After a larger read there is no rest, lest the socket's buffer fill.


class _Closed(Exception):
    """Unwinds the thread once the supervisor has ended."""


class ReplicaThread(threading.Thread):
    def __init__(self, supervisor: "Supervisor", replica: Replica) -> None:
        super().__init__(name=f"surefoot-replica-{replica.index}", daemon=True)
        self.pid: int | None = None
        self.expects_commands = False  # Whether it has been woken for them, and not yet taken them.
        self._supervisor, self._dispatcher = supervisor, supervisor.dispatcher
        self._replica, self._config = replica, supervisor.config
        several = self._config.data_parallel_size > 1
        self._subject = f"Replica {replica.index}" if several else "The engine"
        self._prefix = f"{self._subject}: " if several else ""
        self._stats_log = StatsLog(self._stats, not self._config.disable_log_stats, self._prefix)
        self._waker, self._wakeup = socket.socketpair()
        self._waker.setblocking(False)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # A wake-up is pending already, or the thread has ended.
            self._waker.send(b"!")

    def run(self) -> None:
        """However it ends, the supervisor ends too."""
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
            self._supervisor.end(error)
            self._waker.close()
            self._wakeup.close()

    def _supervise(self) -> NoReturn:
        """Runs one engine after another, until the supervisor ends or none can be started."""
        process, restarts = self._start_first(), None
        while True:
            began = time.monotonic()
            with contextlib.closing(process):
                with self._supervisor.changing() as dispatcher:
                    dispatcher.join(self._replica, process.info)
                if restarts:
                    logger.info("%s is ready again.", self._subject)
                else:
                    restarts = RestartPolicy(process.info)
                    self._supervisor.report_started()
                try:
                    self._serve(process)
                except EngineDied as cause:
                    logger.error("%s %s. Starting another.", self._subject, cause)
                    note = process.crash_note()
                # Before the process is closed, which takes a while, so that others go on at once.
                with self._supervisor.changing() as dispatcher:
                    caused_by_request = dispatcher.recover(self._replica, note)
            if not process.machine_lost:  # A smaller engine would not have survived that.
                restarts.record_crash(time.monotonic() - began, caused_by_request)
            process = self._restart(restarts)

    def _start_first(self) -> EngineProcess:
        """The first replica settles all that the bits depend on, and the size of every pool."""
        if self._replica.index == 0:
            return self._start(self._config)
        if self._supervisor.loaded.exception():
            raise _Closed
        first = self._supervisor.info
        process = self._start(first.config)
        if process.info.fingerprint != first.fingerprint:
            process.close()
            raise ConfigError(
                f"{self._subject} has other weights, another kind of device or another version of "
                "Surefoot than replica 0."
            )
        return process

    def _restart(self, restarts: RestartPolicy) -> EngineProcess:
        """Gives up only when every replica has."""
        while True:
            self._await_waking()
            try:
                return restarts.restart(self._start, self._pause, self._dispatcher.orders)
            except EngineUnavailable as error:
                with self._supervisor.changing() as dispatcher:
                    self._replica.state = State.FAILED
                    if all(each.state is State.FAILED for each in dispatcher.replicas):
                        raise
                logger.error("%s%s It will be tried again.", self._prefix, error)
            restarts.reset()
            self._pause(MAX_PAUSE_SECONDS)

    def _await_waking(self) -> None:
        """An engine that died asleep is not replaced yet, since a trainer may have its memory."""
        while not self._supervisor.error:
            with self._supervisor.lock:
                orders = self._dispatcher.orders
                dormant = orders.asleep and not orders
                if dormant or self._replica.state is State.DORMANT:
                    self._replica.state = State.DORMANT if dormant else State.STARTING
            if not dormant:
                return
            self._sleep(60)

    def _start(self, config: EngineConfig) -> EngineProcess:
        try:
            process = self._supervisor.launcher.start(
                config, self._wakeup, self._replica.index, self._prefix
            )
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
        supervisor, sent_vocabulary = self._supervisor, False
        try:
            while not supervisor.error:
                if supervisor.vocabulary and not sent_vocabulary:
                    process.send([supervisor.vocabulary])
                    sent_vocabulary = True
                for message in process.receive(watchdog.check(process)):
                    match message:
                        case Pong():
                            watchdog.record(message)
                        case Failure():
                            raise message.error(self._prefix, f"{self._subject} failed to start: ")
                        case EngineInfo():
                            process.info = message
                            supervisor.report_loaded(message)
                        case Ready():
                            return
        except EngineDied as cause:
            subject = self._subject.lower()
            raise EngineUnavailable(f"While it was starting, {subject} {cause}.") from None
        raise _Closed

    def _serve(self, process: EngineProcess) -> NoReturn:
        """Sends the dispatcher's commands and gives it the results. Raises `EngineDied`."""
        supervisor, dispatcher, replica = self._supervisor, self._dispatcher, self._replica
        watchdog = Watchdog(self._config.watchdog_timeout)
        steps_are_quick, began, rests_until = False, 0.0, 0.0
        while not supervisor.error:
            with supervisor.lock:
                commands, self.expects_commands = dispatcher.take_commands(replica), False
                busy = dispatcher.expects_results(replica) or replica.state is State.STALLED
                # An order may take as long as a start, but a stalled engine must not hold it up.
                loads = dispatcher.orders.awaits(replica.index) and replica.state is State.SERVING
                patience = LOADING_PATIENCE if loads else 1
                may_wait = steps_are_quick and not commands and replica.all_in_mid_answer()
            process.send(commands)
            next_log, began = self._stats_log.update(busy), began or time.time()
            if process.has_unsent:
                may_wait, rests_until = False, 0.0
            if (rest := rests_until - time.monotonic()) > 0 and self._sleep(rest):
                continue
            if may_wait and self._sleep(BATCHING_SECONDS):
                steps_are_quick = False  # Read next time, however often the sleep is cut short.
                continue

            # An idle engine is not watched, so that neither process has to wake up.
            timeout = watchdog.check(process, patience) if busy else next_log
            results = self._receive(process, watchdog, timeout)
            if results:
                watchdog.record_step()
            elif not busy:
                watchdog.reset()
            seconds_per_step = (time.time() - began) / max(len(results), 1)
            steps_are_quick = bool(results) and seconds_per_step < BATCHING_SECONDS
            steps_are_quick &= process.bytes_last_read < BATCHING_BYTES
            with supervisor.lock:
                if supervisor.error:
                    break
                for count, result in enumerate(results, 1):
                    if isinstance(result, Done):
                        self._settle(result)
                    else:
                        dispatcher.apply(replica, result, began + count * seconds_per_step)
                self._mind_stall(watchdog.stalled)
                supervisor.notify()
            began, rests_until = 0.0, time.monotonic() + self._rest(process) * bool(results)
        raise _Closed

    def _rest(self, process: EngineProcess) -> float:
        """How long the next results are left to collect."""
        running = sum(each.stats.running for each in self._dispatcher.replicas)
        seconds = min(running * REST_PER_SEQUENCE, MAX_REST_SECONDS)
        is_worthwhile = seconds > BATCHING_SECONDS  # Less would hardly save a wake-up.
        return seconds if is_worthwhile and process.bytes_last_read < MAX_REST_BYTES else 0.0

    def _receive(
        self, process: EngineProcess, watchdog: Watchdog, timeout: float | None
    ) -> list[StepResult | Done]:
        results: list[StepResult | Done] = []
        for message in process.receive(timeout):
            match message:
                case StepResult() | Done():
                    results.append(message)
                case Pong():
                    watchdog.record(message)
                case Failure():  # The child exits next, which raises `EngineDied`.
                    logger.error("%s%s", self._prefix, message.message)
        return results

    def _settle(self, done: Done) -> None:
        try:
            self._dispatcher.orders.settle(self._replica.index, done)
        except OutOfStep as cause:
            reason = str(cause).removesuffix(".")
            raise EngineDied(f"could not catch up with the others ({reason})") from None

    def _mind_stall(self, stalled: bool) -> None:
        replica = self._replica
        if not stalled and replica.state is State.STALLED:
            logger.info("%s makes progress again.", self._subject)
            replica.state = State.SERVING
        elif stalled and replica.state is State.SERVING and self._dispatcher.evacuate(replica):
            logger.warning("%s has stalled. Its requests go on in the others.", self._subject)

    def _stats(self) -> Stats:
        with self._supervisor.lock:
            return self._dispatcher.stats(self._replica)

    def _sleep(self, seconds: float) -> bool:
        """Returns whether `wake` has cut it short."""
        self._wakeup.settimeout(seconds)
        try:
            self._wakeup.recv(4096)
        except TimeoutError:
            return False
        return True

    def _pause(self, seconds: float) -> None:
        """A sleep that only the supervisor's end cuts short."""
        deadline = time.monotonic() + seconds
        while not self._supervisor.error and (left := deadline - time.monotonic()) > 0:
            self._sleep(left)
        if self._supervisor.error:
            raise _Closed
