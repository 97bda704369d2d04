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
from surefoot.backends.ranks import Group, RankSpec, Rendezvous, open_group
from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError, SurefootError
from surefoot.core.messages import EngineInfo
from surefoot.core.orders import OpenCaches, WorkerOrder
from surefoot.workers.head_states import StateStore
from surefoot.workers.loading import check_sizes, shards_draft
from surefoot.workers.local import LocalWorker
from surefoot.workers.rank_setup import RankSetup
from surefoot.workers.ranks.executor import Executor
from surefoot.workers.ranks.followers import Followers
from surefoot.workers.ranks.messages import (
    Allocate,
    Assignment,
    BackendOpen,
    Commit,
    Committed,
    Hello,
    JoinGroup,
    Loaded,
    Prepared,
    Ready,
)
from surefoot.workers.ranks.processes import ProcessExecutor
from surefoot.workers.ranks.ray.executor import RayExecutor
from surefoot.workers.ranks.sharded import ShardedHead, ShardedRunner
from surefoot.workers.sizing import CacheSizes, MemoryProfile, cache_sizes
from surefoot.workers.worker import HeadRunner, Runner

logger = logging.getLogger(__name__)


class Leader:
    """A `Worker`. `surefoot.workers.start.open_worker` describes the arguments."""

    def __init__(
        self, config: EngineConfig, on_loss: Callable[[SurefootError], None], taps: Sequence[int]
    ) -> None:
        check_sizes(config)
        followers = Followers(_executor(config), config.watchdog_timeout, on_loss)
        self._stop_followers = weakref.finalize(self, followers.close)
        try:
            with followers.in_lockstep():
                shares = core_shares([Hello.here(), *followers.gather(Hello)])
                with pinned(*shares[0]) as threads:
                    self._local = LocalWorker(
                        config, taps, _LeaderSetup(followers, shares, threads)
                    )
                followers.gather(Ready)
        except BaseException:
            self._stop_followers()
            raise
        followers.begin(self._local.progress)

        self._followers, self._cpus = followers, rank_cpus(*shares[0])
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
        return self._local.progress()

    def close(self) -> None:
        self._stop_followers()
        self._local.close()

    def _shard_runners(self) -> None:
        local, followers, cpus = self._local, self._followers, self._cpus
        self.target = ShardedRunner("target", local.target, followers, cpus)
        self.head: HeadRunner | None = local.head
        if local.head and local.head.borrows:
            self.head = ShardedHead(local.head, self.target, followers, cpus)
        self.draft: Runner | None = local.draft
        if local.draft and self.info.config.self_draft:
            self.draft = ShardedRunner("draft", local.draft, followers, cpus, self.target)
        elif local.draft and shards_draft(self.info.config):
            self.draft = ShardedRunner("draft", local.draft, followers, cpus)


def _executor(config: EngineConfig) -> Executor:
    if config.distributed_executor_backend == "ray":
        return RayExecutor(config, uses_gpu(config))
    return ProcessExecutor(config.tensor_parallel_size)


def core_shares(hellos: list[Hello]) -> list[tuple[int, int]]:
    """For each rank: its index among the ranks that have the same cores, and their number."""
    return [(hellos[:rank].count(own), hellos.count(own)) for rank, own in enumerate(hellos)]


class _LeaderSetup(RankSetup):
    def __init__(self, followers: Followers, shares: list[tuple[int, int]], threads: int) -> None:
        super().__init__(0, followers.locations[0].gpu, threads)
        self._followers = followers
        self._core_shares = shares

    def join_group(self, config: EngineConfig, fingerprint: str, backend: Backend) -> Group:
        followers, locations = self._followers, self._followers.locations
        hosts = {location.host for location in locations}
        shared = len(hosts) == 1 and os.environ.get("SUREFOOT_SHARED_MEMORY") != "0"
        with contextlib.closing(Rendezvous(locations[0].host)) as rendezvous:
            specs = [
                RankSpec(rank, len(locations), rendezvous.address, location.host, shared)
                for rank, location in enumerate(locations)
            ]
            config = _with_absolute_paths(config)
            for rank in range(1, len(locations)):
                followers.send(
                    rank,
                    Assignment(config, specs[rank], self._core_shares[rank], locations[rank].gpu),
                )
            for rank, arrived in enumerate(followers.gather(BackendOpen), 1):
                if arrived.fingerprint != fingerprint:
                    raise ConfigError(
                        f"Rank {rank} on {locations[rank].host} has other weights, another kind of "
                        "device or another version of Surefoot than rank 0."
                    )
            followers.broadcast(JoinGroup())
            group = followers.connect(lambda: open_group(specs[0], backend, followers.watch))
        logger.info(
            "%d ranks on %s exchange through %s.",
            len(locations),
            ", ".join(sorted(hosts)),
            group.transport,
        )
        return group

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
