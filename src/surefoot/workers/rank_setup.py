"""The two points of loading at which a rank must agree with the other ranks."""

from surefoot.backends.ops import Backend
from surefoot.backends.ranks import Group
from surefoot.core.config import EngineConfig
from surefoot.workers.sizing import CacheSizes, MemoryProfile, cache_sizes


class RankSetup:
    """For a single rank. With tensor parallelism, rank 0 and the followers each subclass it."""

    def __init__(self, rank: int = 0, gpu: int = 0, threads: int | None = None) -> None:
        self.rank = rank
        self.gpu = gpu
        self.threads = threads  # Unless the config says otherwise.

    def join_group(self, config: EngineConfig, fingerprint: str, backend: Backend) -> Group | None:
        """Called before the weights are loaded. All ranks must have the same fingerprint."""
        return None

    def cache_sizes(self, config: EngineConfig, profile: MemoryProfile, context: int) -> CacheSizes:
        """Called after the weights are loaded. All ranks get the same sizes."""
        return cache_sizes(config, [profile], context)
