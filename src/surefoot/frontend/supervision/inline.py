"""One engine in the caller's own process and thread, as `LLM` runs it."""

import contextlib
import gc
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from surefoot.core.config import EngineConfig
from surefoot.core.errors import EngineUnavailable, RankLost
from surefoot.core.messages import StepResult, Vocabulary
from surefoot.frontend.control.queue import OutOfStep
from surefoot.frontend.requests.dispatcher import Dispatcher
from surefoot.frontend.requests.group import RequestGroup
from surefoot.frontend.requests.stats import Stats
from surefoot.frontend.supervision.crashes import CrashNote
from surefoot.frontend.supervision.restarts import RestartPolicy
from surefoot.system.interrupts import held_interrupt

if TYPE_CHECKING:
    from surefoot.engine.engine import Engine

logger = logging.getLogger(__name__)


class InlineEngine:
    """It has the methods of a `Supervisor` that `LLM` needs. One thread at a time may call them."""

    def __init__(self, config: EngineConfig) -> None:
        self._engine: Engine | None = _open(config)
        self.info = self._engine.info
        self._dispatcher = Dispatcher()
        self._dispatcher.join(self._dispatcher.replicas[0], self.info)

    def finish_start(self, vocabulary: Vocabulary) -> None:
        assert self._engine
        self._vocabulary = vocabulary
        self._engine.handle(vocabulary)

    def changing(self) -> contextlib.nullcontext[Dispatcher]:
        return contextlib.nullcontext(self._dispatcher)

    def wait(self, outcome: Future[None]) -> None:
        if not outcome.done():
            self.run(RequestGroup([], self.info), lambda: None)
        outcome.result()

    def run(self, group: RequestGroup, show: Callable[[], None]) -> None:
        """Returns when the group has finished, and calls `show` meanwhile. Ctrl-C aborts it."""
        with held_interrupt() as interrupts:
            self._run(group, show, interrupts)

    def stats(self) -> list[Stats]:
        return list(map(self._dispatcher.stats, self._dispatcher.replicas))

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.close()

    def _run(self, group: RequestGroup, show: Callable[[], None], interrupts: list[int]) -> None:
        """If a rank is lost, it recovers as the server would."""
        dispatcher, restarts = self._dispatcher, RestartPolicy(self.info)
        try:
            if not self._engine:  # The last call was cut short.
                self._restart(restarts)
            dispatcher.admit(group)
            while True:
                began, note = time.monotonic(), CrashNote()
                try:
                    return self._drive(group, note, show, interrupts)
                except (RankLost, OutOfStep) as error:
                    # Nothing may keep the error: its traceback holds the old weights and KV.
                    logger.error("%s Starting the engine again.", str(error))
                self.close()
                gc.collect()
                caused_by_request = dispatcher.recover(dispatcher.replicas[0], note)
                restarts.record_crash(time.monotonic() - began, caused_by_request)
                self._restart(restarts)
        except BaseException:
            # It may have been cut short anywhere, so the next call starts afresh.
            self.close()
            dispatcher.orders.fail_all(EngineUnavailable("The call was cut short."))
            self._dispatcher = Dispatcher()
            self._dispatcher.replicas[0].stats = dispatcher.replicas[0].stats
            self._dispatcher.orders = dispatcher.orders
            self._dispatcher.weights = dispatcher.weights
            raise

    def _drive(
        self, group: RequestGroup, note: CrashNote, show: Callable[[], None], interrupts: list[int]
    ) -> None:
        engine, dispatcher, [replica] = self._engine, self._dispatcher, self._dispatcher.replicas
        assert engine
        while True:
            if interrupts:
                dispatcher.abort(group.requests)
            done = None
            for command in dispatcher.take_commands(replica):
                done = engine.handle(command)
            if done:  # An order comes last.
                dispatcher.orders.settle(replica.index, done)
            elif group.unfinished:
                dispatcher.apply(replica, engine.step(note.record))
                show()
            else:
                break
        dispatcher.apply(replica, StepResult([], engine.load()))
        dispatcher.take_groups_with_output()

    def _restart(self, restarts: RestartPolicy) -> None:
        def start(config: EngineConfig) -> "Engine":
            with contextlib.ExitStack() as on_failure:
                engine = on_failure.enter_context(contextlib.closing(_open(config)))
                engine.handle(self._vocabulary)
                on_failure.pop_all()
            return engine

        self._engine = restarts.restart(start, time.sleep, self._dispatcher.orders)
        self._dispatcher.join(self._dispatcher.replicas[0], self._engine.info)
        logger.info("The engine is ready again.")


def _open(config: EngineConfig) -> "Engine":
    from surefoot.engine.engine import Engine

    return Engine(config)
