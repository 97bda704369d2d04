"""The orders that wait for the engines, and what each new engine must be told to catch up."""

import copy
import logging
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from msgspec.structs import replace

from surefoot.core.errors import InvalidRequest, RequestFailed, SurefootError
from surefoot.core.messages import Done, EngineInfo
from surefoot.core.orders import FlushCache, LoadAdapter, Order, Reload, Source, UnloadAdapter

logger = logging.getLogger(__name__)

MAX_CRASHES = 2  # An order fails once this many engines have crashed on it, and none has answered.
_CRASHED = "The engine crashed each time that it tried this, so nothing has changed."


class OutOfStep(Exception):
    """An engine cannot be brought to the others' state. It must be replaced."""


@dataclass
class _Pending:
    order: Order
    keep: str | None = None
    forget: str | None = None
    crashes: int = 0
    answers: dict[int, Done] = field(default_factory=dict)  # By replica.
    outcome: Future[None] = field(default_factory=Future)


@dataclass
class _Engine:
    info: EngineInfo  # As of its last answer.
    holds: Reload = field(default_factory=Reload)  # Whether it has its weights and its caches.
    # Orders for it alone, which go first. It gets no sequence until it has answered them.
    catch_up: deque[_Pending] = field(default_factory=deque)
    sent: _Pending | None = None


class OrderQueue:
    """Orders go one at a time, each to all replicas at once. If one refuses, the others undo it."""

    def __init__(self) -> None:
        self.loaded: EngineInfo | None = None  # What the engines said after their last new weights.
        self._first: EngineInfo | None = None
        self._holds = Reload()  # What the last `Reload` left them with.
        self._kept: dict[str, _Pending] = {}
        self._pending: deque[_Pending] = deque()
        self._engines: dict[int, _Engine] = {}  # Those that run, by replica.
        self._error: SurefootError | None = None

    def __bool__(self) -> bool:
        return bool(self._pending)

    @property
    def asleep(self) -> bool:
        return not self._holds.caches

    @property
    def served(self) -> EngineInfo:
        """Describes the weights that requests expect. An engine must have joined."""
        assert self._first
        return self.loaded or self._first

    def add(self, order: Order, keep: str | None = None, forget: str | None = None) -> Future[None]:
        """The future raises the order's error, if it has one. It cannot be cancelled.

        If the order succeeds, it is kept under the name `keep`, and given again to every engine
        that has been restarted or reloaded, until an order succeeds that names it in `forget`.
        """
        if self._error:
            raise copy.copy(self._error)
        self._pending.append(pending := _Pending(order, keep, forget))
        pending.outcome.set_running_or_notify_cancel()
        self._answer_for_sleepers()
        return pending.outcome

    def is_current(self, replica: int) -> bool:
        """Whether its engine has the weights and the adapters that requests expect."""
        return replica in self._engines and not self._engines[replica].catch_up

    def awaits(self, replica: int) -> bool:
        """Whether its engine has been sent an order, and has not answered."""
        return replica in self._engines and self._engines[replica].sent is not None

    def has_next(self, replica: int) -> bool:
        return self._next(replica) is not None

    def take(self, replica: int) -> Order | None:
        """The next order for its engine, if that has answered the last."""
        if pending := self._next(replica):
            self._engines[replica].sent = pending
        return pending.order if pending else None

    def next_source(self) -> Source | None:
        """That of the first pending update, if no engine runs. Any thread may call it."""
        orders = [] if self._engines else [each.order for each in list(self._pending)]
        return next((o.source for o in orders if isinstance(o, Reload) and o.source), None)

    def join(self, replica: int, info: EngineInfo) -> None:
        """A new engine is ready. It first catches up, and then gets the orders that are pending."""
        self._first, engine, source = self._first or info, _Engine(info), self.next_source()
        if source and source.model == info.config.model and not self._has_served_weights(engine):
            self.loaded = info  # The old weights were gone, so it has started with the update's.
        self._engines[replica] = engine
        first = self._pending[0].order if self._pending else None
        # It catches up after a `Reload` anyway, and should not load its weights twice.
        if not (isinstance(first, Reload) and (first.source or self._has_served_weights(engine))):
            self._catch_up(engine)

    def leave(self, replica: int) -> None:
        if not (engine := self._engines.pop(replica, None)):
            return
        # What another engine holds is not to blame.
        if (fatal := engine.sent) and not (engine.catch_up and self._any_is_current()):
            fatal.crashes += 1
            if engine.catch_up and fatal.crashes >= MAX_CRASHES:
                self._lose(fatal, RequestFailed(_CRASHED))
        if self._pending:
            self._pending[0].answers.pop(replica, None)
            self._conclude()

    def settle(self, replica: int, done: Done) -> None:
        """Raises `OutOfStep`."""
        engine = self._engines[replica]
        pending, engine.sent, engine.info = engine.sent, None, done.info
        assert pending
        if isinstance(order := pending.order, Reload) and not done.error:
            engine.holds = replace(order, source=None)
        if not engine.catch_up or pending is not engine.catch_up[0]:
            pending.answers[replica] = done
            return self._conclude()
        if done.error and (isinstance(order, Reload) or self._any_is_current()):
            raise OutOfStep(done.error.message)
        if isinstance(order, Reload) and not self._has_served_weights(engine):
            raise OutOfStep("The files of the weights have changed.")
        engine.catch_up.popleft().crashes = 0
        if done.error:
            self._lose(pending, done.error.exception())

    def fail_all(self, error: SurefootError) -> None:
        """No engine runs. The kept orders stay kept."""
        pending, self._pending, self._engines = self._pending, deque(), {}
        for each in pending:
            each.outcome.set_exception(error)

    def close(self, error: SurefootError) -> None:
        """No engine will follow."""
        self._error = error
        self.fail_all(error)

    def _next(self, replica: int) -> _Pending | None:
        if (engine := self._engines.get(replica)) is None or engine.sent:
            return None
        if engine.catch_up:
            return engine.catch_up[0]
        first = self._pending[0] if self._pending else None
        return first if first and replica not in first.answers else None

    def _conclude(self) -> None:
        """Ends the first order, once every engine that runs has answered it."""
        pending = self._pending[0]
        answers, order = pending.answers, pending.order
        decided = answers or pending.crashes >= MAX_CRASHES
        if not decided or answers.keys() != self._engines.keys():
            return
        error = _refusal(answers) if answers else RequestFailed(_CRASHED)
        if isinstance(order, Reload):
            if not error:
                self._holds = replace(order, source=None)
                self.loaded = next(iter(answers.values())).info if order.source else self.loaded
            for engine in self._engines.values():  # Even a `Reload` that fails makes new runners.
                self._catch_up(engine)
        elif error and isinstance(order, LoadAdapter) and pending.keep not in self._kept:
            for replica in (replica for replica, done in answers.items() if not done.error):
                self._engines[replica].catch_up.append(_Pending(UnloadAdapter(order.files.digest)))
        self._end_first(error)
        self._answer_for_sleepers()

    def _catch_up(self, engine: _Engine) -> None:
        if not self._has_served_weights(engine):
            source = Source(self.served.config.model, self.served.config.revision)
            engine.catch_up.append(_Pending(replace(self._holds, source=source)))
        elif engine.holds != self._holds:
            engine.catch_up.append(_Pending(self._holds))
        if not self.asleep:
            engine.catch_up += self._kept.values()

    def _any_is_current(self) -> bool:
        return any(map(self.is_current, self._engines))

    def _has_served_weights(self, engine: _Engine) -> bool:
        served, own = self.served, engine.info
        return (own.fingerprint, own.config.model) == (served.fingerprint, served.config.model)

    def _answer_for_sleepers(self) -> None:
        """A sleeping engine takes only a `Reload`. It holds nothing to drop."""
        while self.asleep and self._pending:
            if isinstance((first := self._pending[0]).order, Reload):
                return
            needless = first.forget is not None or isinstance(first.order, FlushCache)
            refusal = InvalidRequest("The engine is asleep. Wake it up first.")
            self._end_first(None if needless else refusal)

    def _end_first(self, error: SurefootError | None) -> None:
        pending = self._pending.popleft()
        if error:
            return pending.outcome.set_exception(error)
        if pending.forget is not None:
            self._kept.pop(pending.forget, None)
        if pending.keep is not None:
            self._kept[pending.keep] = _Pending(pending.order, pending.keep)
        pending.outcome.set_result(None)

    def _lose(self, kept: _Pending, error: SurefootError) -> None:
        if kept.keep is not None and kept.keep in self._kept:
            del self._kept[kept.keep]
            logger.error("The engine has lost %s: %s", kept.keep, error)


def _refusal(answers: dict[int, Done]) -> SurefootError | None:
    refusals = {replica: done.error for replica, done in answers.items() if done.error}
    for replica, refusal in refusals.items():
        return refusal.exception(f"Replica {replica}: " if len(refusals) < len(answers) else "")
    if len({done.info.fingerprint for done in answers.values()}) > 1:
        return InvalidRequest("The replicas have found different weights under that name.")
    return None
