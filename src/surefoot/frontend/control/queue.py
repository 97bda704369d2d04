"""The orders that wait for the engine, and those that each new engine must be given again."""

import copy
import logging
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from surefoot.core.errors import InvalidRequest, RequestFailed, SurefootError
from surefoot.core.messages import Done, EngineInfo
from surefoot.core.orders import FlushCache, Order, Reload, Source

logger = logging.getLogger(__name__)

MAX_CRASHES = 2  # An order fails once the engine has crashed this often while carrying it out.


@dataclass
class _Pending:
    order: Order
    keep: str | None = None
    forget: str | None = None
    replayed: bool = False
    crashes: int = 0
    outcome: Future[None] = field(default_factory=Future)


class OrderQueue:
    """The engine has one order at a time, and is sent no sequence while any is pending."""

    def __init__(self) -> None:
        self.in_engine = False  # Whether the first pending order has been sent.
        self.loaded: EngineInfo | None = None  # What the engine said after its last new weights.
        self.asleep = False  # Whether the last `Reload` left it without caches.
        self._error: SurefootError | None = None
        self._pending: deque[_Pending] = deque()
        self._kept: dict[str, Order] = {}

    def __bool__(self) -> bool:
        return bool(self._pending)

    def add(self, order: Order, keep: str | None = None, forget: str | None = None) -> Future[None]:
        """The future raises the order's error, if it has one. It cannot be cancelled.

        If the order succeeds, it is kept under the name `keep`, and given again to every engine
        that has been restarted or reloaded, until an order succeeds that names it in `forget`.
        """
        if self._error:
            raise copy.copy(self._error)
        self._pending.append(pending := _Pending(order, keep, forget))
        pending.outcome.set_running_or_notify_cancel()
        self._answer_for_sleeper()
        return pending.outcome

    def take(self) -> Order | None:
        """The next order, if the engine has answered the last."""
        if self.in_engine or not self._pending:
            return None
        self.in_engine = True
        return self._pending[0].order

    def next_source(self) -> Source | None:
        """That of the first update that is pending. Any thread may call it."""
        orders = [each.order for each in list(self._pending)]
        return next((o.source for o in orders if isinstance(o, Reload) and o.source), None)

    def settle(self, done: Done) -> None:
        order = self._pending[0].order
        if done.error:
            self._fail_first(done.error.exception())
        else:
            if isinstance(order, Reload):
                self.asleep = not order.caches
                self.loaded = done.info if order.source else self.loaded
            self._finish_first()
        if isinstance(order, Reload):  # Even one that has failed has made new runners.
            self.replay()
        self._answer_for_sleeper()

    def recover(self) -> None:
        """The engine is gone. The next gets the kept orders, and then those that were pending."""
        if self.in_engine:
            self._pending[0].crashes += 1
            if self._pending[0].crashes >= MAX_CRASHES:
                message = "The engine crashed each time that it tried this, so nothing has changed."
                self._fail_first(RequestFailed(message))
        self.in_engine = False
        self.replay()
        self._answer_for_sleeper()

    def replay(self) -> None:
        """Puts the kept orders first, unless they have to wait until the engine wakes."""
        if self.asleep:
            return
        crashes = {each.keep: each.crashes for each in self._pending if each.replayed}
        again = [
            _Pending(order, name, replayed=True, crashes=crashes.get(name, 0))
            for name, order in self._kept.items()
        ]
        self._pending = deque(again + [each for each in self._pending if not each.replayed])

    def fail_all(self, error: SurefootError) -> None:
        """The kept orders stay kept."""
        pending, self._pending, self.in_engine = self._pending, deque(), False
        for each in pending:
            each.outcome.set_exception(error)

    def close(self, error: SurefootError) -> None:
        """No engine will follow."""
        self._error = error
        self.fail_all(error)

    def _answer_for_sleeper(self) -> None:
        """A sleeping engine takes only a `Reload`. It holds nothing to drop."""
        while self.asleep and self._pending:
            if isinstance((first := self._pending[0]).order, Reload):
                return
            if first.forget is not None or isinstance(first.order, FlushCache):
                self._finish_first()
            else:
                self._fail_first(InvalidRequest("The engine is asleep. Wake it up first."))

    def _finish_first(self) -> None:
        pending, self.in_engine = self._pending.popleft(), False
        if pending.forget is not None:
            self._kept.pop(pending.forget, None)
        if pending.keep is not None:
            self._kept[pending.keep] = pending.order
        pending.outcome.set_result(None)

    def _fail_first(self, error: SurefootError) -> None:
        pending, self.in_engine = self._pending.popleft(), False
        if pending.replayed and pending.keep is not None:
            logger.error("The engine has lost %s: %s", pending.keep, error)
            del self._kept[pending.keep]
        pending.outcome.set_exception(error)
