"""Tells an engine that has hung from one that is in a long step."""

import time

from surefoot.frontend.supervision.process import EngineDied, EngineProcess
from surefoot.frontend.supervision.protocol import Pong

# After this long without progress, an engine's sequences move to other replicas. A false alarm
# costs only the reading of their tokens, so this comes long before the engine is killed.
STALL_SECONDS = 2.0


class Watchdog:
    """Pings the child, which answers with a counter of its finished ops, even during a step.

    The engine has hung if that counter stands still, or no answer comes, for `timeout` seconds.
    Each check adds one interval to those seconds, however late it comes. So a front that was itself
    suspended does not take the gap for a hang.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._interval = min(timeout / 4, 0.5)
        self._progress: int | None = None
        self._last_step_stalled = 0.0
        self.reset()

    @property
    def stalled(self) -> bool:
        """A GPU shows no progress within a step, and a long prompt's steps grow longer."""
        return self._stalled_seconds >= max(STALL_SECONDS, 2 * self._last_step_stalled)

    def record_step(self) -> None:
        self._last_step_stalled = self._stalled_seconds
        self.reset()

    def reset(self) -> None:
        self._stalled_seconds = 0.0
        self._next_check = time.monotonic() + self._interval

    def record(self, pong: Pong) -> None:
        if pong.progress != self._progress:
            self._progress = pong.progress
            self.reset()

    def check(self, process: EngineProcess, patience: int = 1) -> float:
        """Raises `EngineDied` if the engine has hung. Returns the seconds until the next check."""
        now = time.monotonic()
        if now >= self._next_check:
            self._stalled_seconds += self._interval
            if self._stalled_seconds > (timeout := patience * self._timeout):
                raise EngineDied(f"made no progress for {timeout:g} s")
            self._next_check = now + self._interval
            process.ping()
        return self._next_check - now
