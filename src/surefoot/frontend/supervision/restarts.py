"""How the next engine is started after a crash: how soon, how large, and when to give up."""

import logging
from collections.abc import Callable
from typing import Protocol, TypeVar

from msgspec.structs import replace

from surefoot.core.batch import PAGE_SIZE
from surefoot.core.config import EngineConfig
from surefoot.core.errors import EngineUnavailable, NoRoom, SurefootError
from surefoot.core.messages import EngineInfo
from surefoot.core.orders import Source
from surefoot.frontend.control.queue import OrderQueue
from surefoot.frontend.supervision.crashes import CRASHES_BEFORE_ISOLATION

logger = logging.getLogger(__name__)

START_ATTEMPTS = 3
STABLE_SECONDS = 60.0  # An engine that lasts this long ends a streak of crashes.
MAX_PAUSE_SECONDS = 15.0
MIN_STEP_TOKENS = 64


class _Started(Protocol):
    """An `Engine`, or an `EngineProcess`."""

    info: EngineInfo

    def close(self) -> None: ...


E = TypeVar("E", bound=_Started)


class RestartPolicy:
    """Restarts at once, and with the same config, unless crashes come in a streak.

    A streak that no request explains is most likely a lack of memory. So each further crash in it
    halves the KV pool and the tokens in a step, and doubles the pause before the next start.
    """

    def __init__(self, first: EngineInfo) -> None:
        """`first` is of the first engine, whose config pins all that the bits depend on."""
        self._first = first
        self._streak = 0

    def record_crash(self, uptime: float, caused_by_request: bool = False) -> None:
        if caused_by_request:
            self._streak = 0
        elif uptime >= STABLE_SECONDS:
            self._streak = 1
        else:
            self._streak += 1

    def reset(self) -> None:
        self._streak = 0

    def restart(
        self,
        start: Callable[[EngineConfig], E],
        sleep: Callable[[float], object],
        orders: OrderQueue | None = None,
    ) -> E:
        """Returns the engine that `start` makes, or raises `EngineUnavailable`.

        It has the last weights that `orders` brought. A trainer may have overwritten those with
        the next, so if they are gone and an update is pending, it has that update's.
        """
        try:
            return self._start_same(start, sleep, orders)
        except EngineUnavailable:
            if orders is None or not (source := orders.next_source()):
                raise
            engine = start(self._first.config_for(source))
            if engine.info.vocab_size != self._first.vocab_size:
                engine.close()
                raise
            return engine

    def _follow(self, loaded: EngineInfo) -> None:
        """Takes over only its weights, since that engine may have had a smaller pool."""
        source = Source(loaded.config.model, loaded.config.revision)
        config = replace(self._first.config_for(source), mtp=loaded.config.mtp)
        self._first = replace(self._first, config=config, fingerprint=loaded.fingerprint)

    def _start_same(
        self,
        start: Callable[[EngineConfig], E],
        sleep: Callable[[float], object],
        orders: OrderQueue | None,
    ) -> E:
        for _ in range(START_ATTEMPTS):
            # The first crashes of a streak may yet turn out to be some request's.
            halvings = min(max(self._streak - CRASHES_BEFORE_ISOLATION, 0), 16)
            sleep(min(0.25 * (2**halvings - 1), MAX_PAUSE_SECONDS))
            if orders is not None and orders.loaded:  # The other replicas may have been updated.
                self._follow(orders.loaded)
            try:
                engine = start(self._smaller_config(halvings) if halvings else self._first.config)
            except SurefootError as error:
                cause = str(error)  # Not the error itself: its traceback may hold the weights.
                logger.error("%s", cause)
                if not isinstance(error, NoRoom):  # A smaller pool would need the same room.
                    self.record_crash(uptime=0)
                continue
            if engine.info.fingerprint == self._first.fingerprint:
                return engine
            engine.close()  # It would continue the open streams with other tokens.
            cause = "The model or its kernels have changed since they were loaded."
            break
        raise EngineUnavailable(f"The engine could not be started again. {cause}")

    def _smaller_config(self, halvings: int) -> EngineConfig:
        """The pool always keeps room for one whole context."""
        first = self._first
        pages = max(first.pages >> halvings, -(-first.context_limit // PAGE_SIZE))
        step = first.config.max_num_batched_tokens
        step = max(step >> halvings, min(step, MIN_STEP_TOKENS))
        logger.warning(
            "Crashes keep coming, so the next engine has a pool of %d tokens and steps of "
            "at most %d.",
            pages * PAGE_SIZE,
            step,
        )
        return replace(
            first.config,
            max_num_batched_tokens=step,
            max_total_tokens=pages * PAGE_SIZE,
            max_mamba_cache_size=max(first.states >> halvings, 2) if first.states else None,
        )
