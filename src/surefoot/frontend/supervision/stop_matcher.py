"""The thread that searches for stop patterns, and for long lists of stop strings.

One token can take it a quarter of a second, so it does not hold the supervisor's lock meanwhile.
The engine does not wait for it: tokens that turn out to follow a stop are dropped.
"""

import threading
from collections.abc import Callable

from surefoot.frontend.requests.dispatcher import Dispatcher


class StopMatcher:
    def __init__(
        self, dispatcher: Dispatcher, lock: threading.Lock, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called, under the lock, whenever an update has been applied."""
        self._dispatcher = dispatcher
        self._on_change = on_change
        self._has_work = threading.Condition(lock)
        self._closed = False
        threading.Thread(target=self._run, name="surefoot-stops", daemon=True).start()

    def wake(self) -> None:
        """The caller holds the lock."""
        if self._dispatcher.has_unmatched:
            self._has_work.notify()

    def close(self) -> None:
        """The caller holds the lock."""
        self._closed = True
        self._has_work.notify()

    def _run(self) -> None:
        while not self._closed:
            self._match_next()

    def _match_next(self) -> None:
        with self._has_work:
            self._has_work.wait_for(lambda: self._closed or self._dispatcher.has_unmatched)
            if not (sequence := self._dispatcher.next_unmatched()):
                return
        request, sample = sequence
        try:
            sample.find_stop(sample.unmatched[0])
            with self._has_work:
                self._dispatcher.apply_matched(request, sample)
                self._on_change()
        except Exception as error:
            with self._has_work:
                self._dispatcher.fail(request, error)
                self._on_change()
