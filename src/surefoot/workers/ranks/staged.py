"""The runner of a model in pipeline stages, on rank 0, which belongs to the last stage."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import astuple, replace

from surefoot.backends.ranks.link import Link
from surefoot.core.batch import Batch, Replay, Span, Step
from surefoot.core.config import EngineConfig, max_steps_in_flight, scratch_slots
from surefoot.workers.ranks.messages import CopySlots, Launch, Role
from surefoot.workers.ranks.page_tables import SentTables
from surefoot.workers.ranks.sharded import Peers, ShardedRunner
from surefoot.workers.runner import LocalRunner


class EarlierStages(NamedTuple):
    first: range  # The ranks of the first stage,
    middle: range  # and those of all others but the last.
    inlet: Link  # From the last but one.


class _Started(NamedTuple):
    """A pass that the earlier stages have been given."""

    copies: list[CopySlots]  # They come before it.
    step: Step
    launch: Launch  # For the last stage's other ranks, but for its updates.
    receive: Callable[[], None]


class StagedRunner(ShardedRunner):
    """A `surefoot.workers.worker.Pipeline`. What it inherits acts on the last stage alone."""

    _own: LocalRunner

    def __init__(
        self,
        role: Role,
        own: LocalRunner,
        peers: Peers,
        earlier: EarlierStages,
        config: EngineConfig,
        cache_owner: "StagedRunner | None" = None,
    ) -> None:
        super().__init__(role, own, peers, cache_owner)
        self._earlier, self._scratch = earlier, scratch_slots(config)
        self._tables = SentTables(max_steps_in_flight(config))
        # Like `_unsent`, for the earlier stages.
        self._updates: list[CopySlots | list[Replay]] = cache_owner._updates if cache_owner else []
        self._in_flight: deque[_Started] = deque()
        self._copies: list[CopySlots] = []  # Those that wait for the steps in flight.

    def forward(self, batch: Batch) -> None:
        self._finish(self._start(Step(batch)))

    def launch(self, step: Step) -> None:
        self._in_flight.append(self._start(step))

    def run_last_stage(self) -> None:
        self._finish(self._in_flight.popleft())

    def copy_slots(
        self, sources: Sequence[int], targets: Sequence[int], windowed: bool = False
    ) -> None:
        self._updates.append(copy := CopySlots(sources, targets, windowed))
        if self._in_flight and sources[0] not in self._scratch:
            self._copies.append(copy)
        else:
            super().copy_slots(sources, targets, windowed)

    def replay(self, replays: Sequence[Replay]) -> None:
        self._updates.append(list(replays))
        super().replay(replays)

    def _start(self, step: Step) -> _Started:
        followers, earlier = self._followers, self._earlier
        batch, extends = self._tables.shorten(step.batch)
        first = later = Launch(self._role, self._updates[:], Step(batch), extends)
        self._updates.clear()
        if any([span.images for span in batch]):
            later = replace(first, step=Step([_for_later(span) for span in batch]))
        with followers.in_lockstep():
            # First, or the sender might wait for us while we wait for it to read a long message.
            receive = self._own.expect(batch, earlier.inlet)
            followers.broadcast(first, earlier.first)
            if earlier.middle:
                followers.broadcast(later, earlier.middle)
        copies, self._copies = self._copies, []
        kept = replace(step, batch=[_for_later(span) for span in step.batch])
        last = replace(later, step=replace(step, batch=later.step.batch))
        return _Started(copies, kept, last, receive)

    def _finish(self, started: _Started) -> None:
        for copy in started.copies:
            super().copy_slots(*astuple(copy))
        updates = (self._cache_owner or self).take_unsent()
        with self._in_lockstep():
            started.receive()
            if ranks := self._peers.ranks:
                self._followers.broadcast(replace(started.launch, updates=updates), ranks)
            self._own.launch(started.step)


def _for_later(span: Span) -> Span:
    """Its page tables are the sequence's own, which change. Only the first stage needs pixels."""
    return replace(
        span,
        pages=span.pages[:],
        window_pages=None if span.window_pages is None else span.window_pages[:],
        images=span.images and [replace(image, pixels=b"") for image in span.images],
    )
