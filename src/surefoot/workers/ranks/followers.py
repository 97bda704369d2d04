"""Rank 0's connections to the other ranks, and the thread that watches them for faults."""

import contextlib
import os
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import Any, TypeVar

from msgspec import Struct

from surefoot.backends.ranks import Group
from surefoot.core.errors import RankLost, SurefootError
from surefoot.system.channel import Channel, Failure, Log, frame
from surefoot.system.children import LOADING_PATIENCE
from surefoot.system.threads import call_in_thread
from surefoot.workers.ranks.executor import Executor
from surefoot.workers.ranks.messages import HEARTBEAT_SECONDS, Heartbeat, ToLeader

_CAUSE_SECONDS = 2.0  # A collective may notice a death this long before the watcher does.
_CONNECT_POLL_SECONDS = 0.1

M = TypeVar("M", bound=Struct)
T = TypeVar("T")


class Followers:
    """The first fault of any rank ends all followers. From then on, every call raises its error."""

    def __init__(
        self, executor: Executor, timeout: float, on_loss: Callable[[SurefootError], None]
    ) -> None:
        self.locations = executor.locations
        self._groups: list[Group] = []
        self._executor = executor
        self._timeout = max(timeout, 3 * HEARTBEAT_SECONDS)
        self._on_loss = on_loss
        self._channels = {
            rank: Channel(connection, ToLeader)
            for rank, connection in enumerate(executor.sockets, 1)
        }
        self._answers: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()
        self._progress: Callable[[], int] | None = None  # Known once all ranks have loaded.
        self._reported = dict.fromkeys(self._channels, 0)
        self._waiting = self._loading = False
        self._error: SurefootError | None = None
        self._ended = threading.Event()
        self._pid = os.getpid()
        self._watcher = threading.Thread(target=self._run, name="surefoot-followers", daemon=True)
        self._watcher.start()

    def send(self, rank: int, message: Struct) -> None:
        self._channels[rank].send(message)

    def broadcast(self, message: Struct, ranks: range | None = None) -> None:
        """To these ranks, or else to all."""
        data = frame(message)
        for rank in self._channels if ranks is None else ranks:
            self._channels[rank].send(data)

    def progress(self) -> int:
        """The sum of the followers' own, as of their last heartbeats."""
        return sum(self._reported.values())

    def gather(self, kind: type[M]) -> list[M]:
        """Waits for the next answer of each follower."""
        answers: dict[int, M] = {}
        while len(answers) < len(self._channels):
            if (item := self._answers.get()) is None:
                raise self._error or RankLost("The ranks have been shut down.")
            rank, answers[rank] = item
            assert isinstance(answers[rank], kind)
        return [answers[rank] for rank in self._channels]

    def connect(self, work: Callable[[], T]) -> T:
        """Runs the work of joining groups, which may wait for ever if a rank is lost meanwhile.

        Nothing can end NCCL's set-up, so it gets a thread of its own, which is then left behind.
        """
        outcome = call_in_thread(work, "surefoot-connect")
        limit = self._timeout * LOADING_PATIENCE
        for _ in range(round(limit / _CONNECT_POLL_SECONDS)):
            wait([outcome], _CONNECT_POLL_SECONDS)
            self._check()
            if outcome.done():
                return outcome.result()
        raise RankLost(f"The ranks have not connected within {limit:g} s.")

    def watch(self, group: Group) -> None:
        """An error in the group is a fault, and any fault closes it, which ends rank 0's wait."""
        self._groups.append(group)
        if self._error:
            group.close()

    def begin(self, progress: Callable[[], int]) -> None:
        """Loading is over. From now on, work that does not raise `progress` has hung."""
        self._progress = progress

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Surrounds whatever may wait for the other ranks."""
        self._check()
        self._waiting = True
        try:
            yield
        finally:
            self._waiting = False
        self._check()  # A GPU's collective that was cut short leaves garbage, and no error.

    @contextlib.contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """Surrounds work that all ranks do together.

        After an error they would wait in different collectives, so any error ends them all.
        """
        with self.waiting():
            try:
                yield
            except SurefootError as error:
                self._end(error)
                raise
            except Exception as error:
                self._ended.wait(_CAUSE_SECONDS)
                raise self._end(RankLost(f"Rank 0 failed: {error!r}")) from error

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Surrounds work that may take as long as a start, and that counts no ops."""
        self._check()
        self._loading = True
        try:
            yield
        finally:
            self._loading = False

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._end(RankLost("The ranks have been shut down."))
            if threading.current_thread() is not self._watcher:
                self._watcher.join()

    def _check(self) -> None:
        if os.getpid() != self._pid:
            raise RankLost("The ranks belong to the process that this one was forked from.")
        if self._error:
            raise self._error

    def _end(self, error: SurefootError) -> SurefootError:
        """Returns the first error, which is the cause of any others."""
        self._error = self._error or error
        self._ended.set()
        self._answers.put(None)
        for channel in self._channels.values():
            with contextlib.suppress(OSError):
                channel.socket.shutdown(socket.SHUT_RDWR)  # Wakes whoever waits on it.
        return self._error

    def _run(self) -> None:
        try:
            self._watch()
        except Exception as fault:
            error = fault if isinstance(fault, SurefootError) else RankLost(repr(fault))
            if not self._error:
                self._on_loss(error)
            self._end(error)
        finally:
            for group in self._groups:
                group.close()
            self._executor.close()

    def _watch(self) -> None:
        """Counts missed checks, not wall time, so that pausing this process blames no rank."""
        silent = dict.fromkeys(self._channels, 0.0)
        stalled, progress = 0.0, 0
        with selectors.DefaultSelector() as selector:
            for rank, channel in self._channels.items():
                selector.register(channel.socket, selectors.EVENT_READ, rank)
            while not self._error:
                check = time.monotonic() + HEARTBEAT_SECONDS
                while not self._error and (left := check - time.monotonic()) > 0:
                    for key, _ in selector.select(left):
                        self._receive(key.data)
                        silent[key.data] = 0.0

                for group in self._groups:
                    group.check()
                patient = self._loading or not self._progress
                limit = self._timeout * (LOADING_PATIENCE if patient else 1)
                for rank in silent:
                    silent[rank] += HEARTBEAT_SECONDS
                    if silent[rank] > limit:
                        raise RankLost(f"Rank {rank} has been silent for {limit:g} s.")
                if self._progress:
                    before, progress = progress, self._progress()
                    stuck = self._waiting and progress == before
                    stalled = stalled + HEARTBEAT_SECONDS if stuck else 0.0
                    if stalled > limit + HEARTBEAT_SECONDS:  # A silent rank is named first.
                        raise RankLost(f"The ranks have made no progress for {limit:g} s.")

    def _receive(self, rank: int) -> None:
        try:
            messages = self._channels[rank].read()
        except EOFError:
            raise self._error or RankLost(
                f"Rank {rank} {self._executor.cause_of_death(rank)}."
            ) from None
        for message in messages:
            match message:
                case Heartbeat():
                    self._reported[rank] = message.progress
                case Log():
                    message.write(f"Rank {rank}: ")
                case Failure():
                    error = message.error(f"Rank {rank}: ", f"Rank {rank} failed: ")
                    raise RankLost(str(error)) if self._progress else error
                case _:
                    self._answers.put((rank, message))
