"""The points of loading at which a rank must agree with the other ranks."""

from collections.abc import Sequence

from surefoot.backends.ops import Backend
from surefoot.backends.ranks import Group
from surefoot.core.config import EngineConfig
from surefoot.models.stage import ALL_LAYERS, Stage
from surefoot.workers.sizing import CacheSizes, MemoryProfile, cache_sizes


class RankSetup:
    """For a single rank. With several, rank 0 and the followers each subclass it."""

    def __init__(
        self, rank: int = 0, gpu: int = 0, threads: int | None = None, stage: Stage = ALL_LAYERS
    ) -> None:
        self.rank = rank
        self.stage = stage
        self.gpu = gpu
        self.threads = threads  # Unless the config says otherwise.

    def join_group(self, config: EngineConfig, fingerprint: str, backend: Backend) -> Group | None:
        """Called before the weights are loaded. All ranks must have the same fingerprint."""
        return None

    def agree_on_taps(self, own: Sequence[int]) -> Sequence[int]:
        """Called once the weights are loaded. All ranks get the taps that rank 0 keeps."""
        return own

    def cache_sizes(self, config: EngineConfig, profile: MemoryProfile, context: int) -> CacheSizes:
        """Called last. All ranks get the same sizes."""
        return cache_sizes(config, [profile], context)
