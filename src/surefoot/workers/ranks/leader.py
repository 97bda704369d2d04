"""Rank 0 of several. It decides everything, and has the followers repeat its passes."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from surefoot.backends import uses_gpu
from surefoot.backends.cpu.threads import confined, pinned, rank_cpus
from surefoot.backends.ops import Backend
from surefoot.backends.ranks import Group, Rendezvous
from surefoot.backends.ranks.group import Address
from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError, SurefootError
from surefoot.core.messages import EngineInfo
from surefoot.core.orders import OpenCaches, WorkerOrder
from surefoot.models.stage import Stage
from surefoot.workers.head_states import StateStore
from surefoot.workers.loading import plan_stages, shards_draft
from surefoot.workers.local import LocalWorker
from surefoot.workers.rank_setup import RankSetup
from surefoot.workers.ranks.executor import Executor
from surefoot.workers.ranks.followers import Followers
from surefoot.workers.ranks.layout import Connections, assign_seats, connect
from surefoot.workers.ranks.messages import (
    Allocate,
    Assignment,
    BackendOpen,
    Commit,
    Committed,
    Hello,
    Joined,
    JoinGroup,
    Loaded,
    Prepared,
    Ready,
    Taps,
)
from surefoot.workers.ranks.processes import ProcessExecutor
from surefoot.workers.ranks.ray.executor import RayExecutor
from surefoot.workers.ranks.sharded import Peers, ShardedHead, ShardedRunner
from surefoot.workers.ranks.staged import EarlierStages, StagedRunner
from surefoot.workers.sizing import CacheSizes, MemoryProfile, cache_sizes
from surefoot.workers.worker import HeadRunner, Runner

logger = logging.getLogger(__name__)


class Leader:
    """A `Worker`. `surefoot.workers.start.open_worker` describes the arguments."""

    def __init__(
        self, config: EngineConfig, on_loss: Callable[[SurefootError], None], taps: Sequence[int]
    ) -> None:
        stages = plan_stages(config)
        followers = Followers(_executor(config), config.watchdog_timeout, on_loss)
        self._stop_followers = weakref.finalize(self, followers.close)
        try:
            with followers.in_lockstep():
                shares = core_shares([Hello.here(), *followers.gather(Hello)])
                with pinned(*shares[0]) as threads:
                    setup = _LeaderSetup(followers, shares, threads, stages)
                    self._local = LocalWorker(config, taps, setup)
                followers.gather(Ready)
        except BaseException:
            self._stop_followers()
            raise
        local = self._local  # The watcher must not keep this object alive.
        followers.begin(lambda: local.progress() + followers.progress())

        self._followers, self._cpus = followers, rank_cpus(*shares[0])
        self._inlet = setup.connections.inlet
        self._shard_runners()

    @property
    def info(self) -> EngineInfo:
        return self._local.info

    @property
    def states(self) -> StateStore | None:
        return self._local.states

    def control(self, order: WorkerOrder) -> None:
        followers, agreed = self._followers, False
        with followers.loading(), confined(self._cpus):
            followers.broadcast(order)
            try:
                try:
                    commit = self._local.prepare(order)
                finally:
                    answers = followers.gather(Prepared)
                for rank, answer in enumerate(answers, 1):
                    if refusal := answer.error:
                        raise refusal.exception(f"Rank {rank}: ")
                agreed = True
            finally:
                followers.broadcast(Commit(agreed))
            with followers.in_lockstep():
                commit()
                followers.gather(Committed)
        if isinstance(order, OpenCaches):
            self._shard_runners()

    def has_adapter(self, digest: str) -> bool:
        return self._local.has_adapter(digest)

    def progress(self) -> int:
        return self._local.progress() + self._followers.progress()

    def close(self) -> None:
        self._stop_followers()
        self._local.close()

    def _shard_runners(self) -> None:
        local, config = self._local, self.info.config
        size, ranks = config.tensor_parallel_size, config.ranks
        peers = Peers(self._followers, range(1, size), self._cpus)
        self.target: ShardedRunner
        self.draft: Runner | None = local.draft
        self_draft = local.draft if config.self_draft else None
        if self._inlet:
            earlier = EarlierStages(
                range(ranks - size, ranks), range(size, ranks - size), self._inlet
            )
            arguments = peers, earlier, config
            self.target = target = StagedRunner("target", local.target, *arguments)
            if self_draft:
                self.draft = StagedRunner("draft", self_draft, *arguments, target)
        else:
            self.target = ShardedRunner("target", local.target, peers)
            if self_draft:
                self.draft = ShardedRunner("draft", self_draft, peers, self.target)
        if local.draft and not self_draft and shards_draft(config):
            self.draft = ShardedRunner("draft", local.draft, peers)
        self.head: HeadRunner | None = local.head
        if local.head and local.head.borrows:
            self.head = ShardedHead(local.head, self.target, peers)


def _executor(config: EngineConfig) -> Executor:
    if config.distributed_executor_backend == "ray":
        return RayExecutor(config, uses_gpu(config))
    return ProcessExecutor(config.ranks)


def core_shares(hellos: list[Hello]) -> list[tuple[int, int]]:
    """For each rank: its index among the ranks that have the same cores, and their number."""
    return [(hellos[:rank].count(own), hellos.count(own)) for rank, own in enumerate(hellos)]


class _LeaderSetup(RankSetup):
    def __init__(
        self, followers: Followers, shares: list[tuple[int, int]], threads: int, stages: list[Stage]
    ) -> None:
        super().__init__(0, followers.locations[0].gpu, threads, stages[-1])
        self.connections = Connections()
        self._followers = followers
        self._core_shares = shares
        self._stages = stages

    def join_group(self, config: EngineConfig, fingerprint: str, backend: Backend) -> Group | None:
        followers, locations = self._followers, self._followers.locations
        hosts = [location.host for location in locations]
        with contextlib.ExitStack() as places:

            def new_rendezvous() -> Address:
                return places.enter_context(contextlib.closing(Rendezvous(hosts[0]))).address

            seats = assign_seats(self._stages, hosts, new_rendezvous)
            config = _with_absolute_paths(config)
            for rank in range(1, len(locations)):
                followers.send(
                    rank,
                    Assignment(config, seats[rank], self._core_shares[rank], locations[rank].gpu),
                )
            for rank, arrived in enumerate(followers.gather(BackendOpen), 1):
                if arrived.fingerprint != fingerprint:
                    raise ConfigError(
                        f"Rank {rank} on {locations[rank].host} has other weights, another kind of "
                        "device or another version of Surefoot than rank 0."
                    )
            followers.broadcast(JoinGroup())

            def meet() -> Connections:
                connections = connect(seats[0], backend, followers.watch)
                followers.gather(Joined)
                return connections

            self.connections = group, inlet, _ = followers.connect(meet)
        where = ", ".join(sorted(set(hosts)))
        if group:
            logger.info("%d ranks on %s exchange through %s.", group.size, where, group.transport)
        if inlet:
            logger.info(
                "%d stages on %s begin at layers %s, and are linked through %s.",
                *(len(self._stages), where, [s.first for s in self._stages], inlet.transport),
            )
        return group

    def agree_on_taps(self, own: Sequence[int]) -> Sequence[int]:
        self._followers.broadcast(Taps(own))
        return own

    def cache_sizes(self, config: EngineConfig, profile: MemoryProfile, context: int) -> CacheSizes:
        profiles = [profile, *(loaded.profile for loaded in self._followers.gather(Loaded))]
        sizes = cache_sizes(config, profiles, context)
        self._followers.broadcast(Allocate(sizes))
        return sizes


def _with_absolute_paths(config: EngineConfig) -> EngineConfig:
    """An actor does not share our working directory."""
    names = ("model", "speculative_model", "download_dir")
    paths = {name: getattr(config, name) for name in names}
    found = {name: os.path.abspath(p) for name, p in paths.items() if p and os.path.exists(p)}
    return replace(config, **found)
