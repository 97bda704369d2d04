"""Rank 0 of several. It decides everything, and has the followers repeat its passes."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from surefoot.backends import uses_gpu
from surefoot.backends.cpu.threads import pinned, rank_cpus
from surefoot.backends.ops import Backend
from surefoot.backends.ranks import Group, Meeting, Seat, open_group
from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError, SurefootError
from surefoot.workers.loading import check_sizes, shards_draft
from surefoot.workers.local import LocalWorker
from surefoot.workers.peers import Peers
from surefoot.workers.ranks.executor import Executor
from surefoot.workers.ranks.followers import Crew
from surefoot.workers.ranks.messages import (
    Allocate,
    Arrived,
    Assignment,
    Hello,
    Loaded,
    Meet,
    Ready,
)
from surefoot.workers.ranks.processes import ProcessExecutor
from surefoot.workers.ranks.ray.executor import RayExecutor
from surefoot.workers.ranks.sharded import ShardedRunner
from surefoot.workers.sizing import Room, pool_pages
from surefoot.workers.worker import Runner

logger = logging.getLogger(__name__)


class Leader:
    """A `Worker`. `surefoot.workers.start.open_worker` describes the arguments."""

    def __init__(
        self, config: EngineConfig, on_loss: Callable[[SurefootError], None], taps: Sequence[int]
    ) -> None:
        check_sizes(config)
        crew = Crew(_executor(config), config.watchdog_timeout, on_loss)
        self._dismiss = weakref.finalize(self, crew.close)
        try:
            with crew.in_step():
                shares = _shares([Hello.here(), *crew.gather(Hello)])
                with pinned(*shares[0]) as threads:
                    self._local = LocalWorker(config, taps, _Leading(crew, shares, threads))
                crew.gather(Ready)
        except BaseException:
            self._dismiss()
            raise
        crew.begin(self._local.progress)

        local, cpus = self._local, rank_cpus(*shares[0])
        self.info = local.info
        self.target = ShardedRunner("target", local.target, crew, cpus)
        self.head, self.states = local.head, local.states
        self.draft: Runner | None = local.draft
        if local.draft and shards_draft(self.info.config):
            self.draft = ShardedRunner("draft", local.draft, crew, cpus)

    def progress(self) -> int:
        return self._local.progress()

    def close(self) -> None:
        self._dismiss()
        self._local.close()
        self.states = None


def _executor(config: EngineConfig) -> Executor:
    if config.distributed_executor_backend == "ray":
        return RayExecutor(config, uses_gpu(config))
    return ProcessExecutor(config.tensor_parallel_size)


def _shares(hellos: list[Hello]) -> list[tuple[int, int]]:
    return [(hellos[:rank].count(own), hellos.count(own)) for rank, own in enumerate(hellos)]


class _Leading(Peers):
    def __init__(self, crew: Crew, shares: list[tuple[int, int]], threads: int) -> None:
        super().__init__(0, crew.posts[0].gpu, threads)
        self._crew = crew
        self._shares = shares

    def meet(self, config: EngineConfig, fingerprint: str, backend: Backend) -> Group:
        crew, posts = self._crew, self._crew.posts
        hosts = {post.host for post in posts}
        shared = len(hosts) == 1 and os.environ.get("SUREFOOT_SHARED_MEMORY") != "0"
        with contextlib.closing(Meeting(posts[0].host)) as meeting:
            seats = [
                Seat(rank, len(posts), meeting.address, post.host, shared)
                for rank, post in enumerate(posts)
            ]
            config = _with_absolute_paths(config)
            for rank in range(1, len(posts)):
                crew.send(
                    rank, Assignment(config, seats[rank], self._shares[rank], posts[rank].gpu)
                )
            for rank, arrived in enumerate(crew.gather(Arrived), 1):
                if arrived.fingerprint != fingerprint:
                    raise ConfigError(
                        f"Rank {rank} on {posts[rank].host} has other weights, another kind of "
                        "device or another version of Surefoot than rank 0."
                    )
            crew.broadcast(Meet())
            group = open_group(seats[0], backend)
        crew.interrupt = group.close
        logger.info(
            "%d ranks on %s exchange through %s.",
            len(posts),
            ", ".join(sorted(hosts)),
            group.transport,
        )
        return group

    def pool_pages(self, config: EngineConfig, room: Room, context: int) -> int:
        rooms = [room, *(loaded.room for loaded in self._crew.gather(Loaded))]
        pages = pool_pages(config, rooms, context)
        self._crew.broadcast(Allocate(pages))
        return pages


def _with_absolute_paths(config: EngineConfig) -> EngineConfig:
    """An actor does not share our working directory."""
    names = ("model", "speculative_model", "download_dir")
    paths = {name: getattr(config, name) for name in names}
    found = {name: os.path.abspath(p) for name, p in paths.items() if p and os.path.exists(p)}
    return replace(config, **found)
