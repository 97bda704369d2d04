"""A run's elapsed time, not counting time in which the process was suspended."""

import threading
import time

_TICK_SECONDS = 0.25
_MAX_GAP_SECONDS = 5.0


class Clock:
    """Counts seconds. A suspension, as by Ctrl-Z, counts as 5 s at most."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._read_at = time.monotonic()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        # A thread reads the clock often, so a long gap means a suspension and not a long step.
        threading.Thread(target=self._tick, daemon=True).start()

    def __call__(self) -> float:
        with self._lock:
            now = time.monotonic()
            self._seconds += min(now - self._read_at, _MAX_GAP_SECONDS)
            self._read_at = now
            return self._seconds

    def add(self, seconds: float) -> None:
        with self._lock:
            self._seconds += seconds

    def close(self) -> None:
        self._closed.set()

    def _tick(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            self()
