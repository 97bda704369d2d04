"""Wakes the tasks that wait for output, at a pace that leaves the event loop time for new requests.

Sending a delta costs far more than a token does. So streams in mid-answer take turns, a few at a
time, and each then gets all that it has gained. A first or last token never waits for a turn.
"""

import asyncio
import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Container, Mapping

from surefoot.frontend.requests.group import RequestGroup

MAX_DELTAS_PER_SECOND = 10_000  # Over all streams of an event loop.
DELTAS_AT_ONCE = 32  # The loop polls its sockets between these, and so answers within a few ms.

_Waiter = asyncio.Future[None]


class Readers:
    """Its caller holds the supervisor's lock."""

    def __init__(self) -> None:
        self._waiters: dict[RequestGroup, _Waiter] = {}
        self._turns: dict[asyncio.AbstractEventLoop, _Turns] = {}

    def wait(self, group: RequestGroup) -> _Waiter:
        """Done when the group has output, which it must not have yet."""
        waiter = self._waiters[group] = asyncio.get_running_loop().create_future()
        return waiter

    def wake(self, deltas: Mapping[RequestGroup, int], urgent: Container[RequestGroup]) -> None:
        """Makes one call into each event loop. `deltas` has the `urgent` groups too."""
        by_loop: defaultdict[asyncio.AbstractEventLoop, dict[_Waiter, int]] = defaultdict(dict)
        for group, count in deltas.items():
            # One that waits for its turn stays known, since its next output may be urgent.
            waiter = self._waiters.pop(group, None) if group in urgent else self._waiters.get(group)
            if waiter:
                by_loop[waiter.get_loop()][waiter] = 0 if group in urgent else count
        for loop, waiters in by_loop.items():
            if loop not in self._turns:
                self._turns = {k: v for k, v in self._turns.items() if not k.is_closed()}
                self._turns[loop] = _Turns()
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(self._turns[loop].add, waiters)


class _Turns:
    """Lives in one event loop's thread."""

    def __init__(self) -> None:
        self._queue: OrderedDict[_Waiter, int] = OrderedDict()  # With the deltas each will send.
        self._booked_until = 0.0  # When the deltas so far will have had their share of time.
        self._timer: asyncio.TimerHandle | None = None

    def add(self, waiters: Mapping[_Waiter, int]) -> None:
        """Those with no count are woken at once."""
        for waiter, deltas in waiters.items():
            if waiter.done():
                continue
            if deltas:
                self._queue[waiter] = self._queue.get(waiter, 0) + deltas
            else:
                waiter.set_result(None)
        if not self._timer:
            self._wake_next()

    def _wake_next(self) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        booked = max(self._booked_until - now, 0) * MAX_DELTAS_PER_SECOND
        while self._queue and booked < DELTAS_AT_ONCE:
            waiter, deltas = self._queue.popitem(last=False)
            if not waiter.done():
                waiter.set_result(None)
                booked += deltas
        self._booked_until = now + booked / MAX_DELTAS_PER_SECOND
        self._timer = loop.call_at(self._booked_until, self._wake_next) if self._queue else None
