"""Lets work in a thread notice that nobody waits for its result any longer."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


async def run_cancellable(work: Callable[[], T], threads: Executor | None = None) -> T:
    """If this is cancelled, `work` never starts, or ends at its next `check_cancelled`."""
    context, cancelled = copy_context(), threading.Event()
    context.run(_cancelled.set, cancelled)
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, context.run, work)
    finally:
        cancelled.set()


def check_cancelled() -> None:
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise CancelledError
