"""The runners of sharded models, on rank 0. They have the followers repeat each of their passes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from surefoot.backends.cpu.threads import confined
from surefoot.core.batch import Batch, Replay, Step
from surefoot.core.draws import Draw, Drawn, PendingDraws, Ranking, Report, Score
from surefoot.core.pooling import Pool
from surefoot.workers.ranks.followers import Followers
from surefoot.workers.ranks.messages import CopySlots, Launch, Project, Role
from surefoot.workers.ranks.page_tables import SentTables
from surefoot.workers.worker import HeadRunner, Ranker, Runner


class Peers(NamedTuple):
    """Rank 0's place among the ranks of its stage."""

    followers: Followers
    ranks: range  # The others.
    cpus: set[int]  # Its own.


class _Sharded:
    """Logits are gathered on rank 0, so only it samples."""

    def __init__(self, role: Role, own: Ranker, peers: Peers) -> None:
        self.vocab_size = own.vocab_size
        self.context = own.context
        self.recurrent = own.recurrent
        self._role = role
        self._own = own
        self._peers = peers
        self._followers = peers.followers
        self._tables = SentTables()

    def project(self, rows: Sequence[int]) -> None:
        with self._in_lockstep():
            self._followers.broadcast(Project(self._role, rows), self._peers.ranks)
            self._own.project(rows)

    def rank(self, draws: Sequence[Draw], count: int) -> list[Ranking]:
        with self._followers.waiting():
            return self._own.rank(draws, count)

    def _broadcast(self, step: Step, updates: list[CopySlots | list[Replay]]) -> None:
        if ranks := self._peers.ranks:
            batch, extends = self._tables.shorten(step.batch)
            launch = Launch(self._role, updates, replace(step, batch=batch), extends)
            self._followers.broadcast(launch, ranks)

    @contextlib.contextmanager
    def _in_lockstep(self) -> Iterator[None]:
        # Pinned to its cores for this call alone, since the thread may be the user's own.
        with self._followers.in_lockstep(), confined(self._peers.cpus):
            yield


class ShardedRunner(_Sharded):
    _own: Runner

    def __init__(
        self,
        role: Role,
        own: Runner,
        peers: Peers,
        cache_owner: "ShardedRunner | None" = None,
    ) -> None:
        super().__init__(role, own, peers)
        self._cache_owner = cache_owner
        self.asynchronous = own.asynchronous
        self._unsent: list[CopySlots | list[Replay]] = []

    def forward(self, batch: Batch) -> None:
        self.launch(Step(batch))

    def launch(self, step: Step) -> None:
        with self._in_lockstep():
            self._broadcast(step, (self._cache_owner or self).take_unsent())
            self._own.launch(step)

    # Only a pass reads the caches, so the followers can change theirs when they get the next one.

    def copy_slots(
        self, sources: Sequence[int], targets: Sequence[int], windowed: bool = False
    ) -> None:
        self._unsent.append(CopySlots(sources, targets, windowed))
        with self._in_lockstep():
            self._own.copy_slots(sources, targets, windowed)

    def replay(self, replays: Sequence[Replay]) -> None:
        self._unsent.append(list(replays))
        with self._in_lockstep():
            self._own.replay(replays)

    def take_unsent(self) -> list[CopySlots | list[Replay]]:
        updates, self._unsent = self._unsent, []
        return updates

    # A GPU only queues its work, so these are where it waits for the other ranks.

    def draw(self, draws: Sequence[Draw]) -> PendingDraws:
        with self._followers.waiting():
            return _WatchedDraws(self._own.draw(draws), self._followers)

    def score(
        self, rows: Sequence[int], tokens: Sequence[int], report: Report
    ) -> list[Score | None]:
        with self._followers.waiting():
            return self._own.score(rows, tokens, report)

    def pool(self, asks: Sequence[Pool]) -> list[bytes]:
        with self._followers.waiting():
            return self._own.pool(asks)


class ShardedHead(_Sharded):
    """A head that reads the target's KV, of which each rank has a part."""

    def __init__(self, own: HeadRunner, target: ShardedRunner, peers: Peers) -> None:
        super().__init__("head", own, peers)
        self.stages, self.depth = own.stages, own.depth
        self.attends, self.borrows = own.attends, own.borrows
        self._target = target

    def forward(self, batch: Batch) -> None:
        with self._in_lockstep():
            self._broadcast(Step(batch), self._target.take_unsent())
            self._own.forward(batch)


class _WatchedDraws(NamedTuple):
    """Waiting for these ends with an error if a rank is lost meanwhile."""

    pending: PendingDraws
    followers: Followers

    @property
    def tokens(self) -> Any:
        return self.pending.tokens

    def result(self) -> list[Drawn]:
        with self.followers.waiting():
            return self.pending.result()
