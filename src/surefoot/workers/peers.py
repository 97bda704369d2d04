"""What a rank settles with the others while it loads."""

from surefoot.backends.ops import Backend
from surefoot.backends.ranks import Group
from surefoot.core.config import EngineConfig
from surefoot.workers.sizing import Room, pool_pages


class Peers:
    """Those of a rank that is alone. Rank 0 and the followers each have their own kind."""

    def __init__(self, rank: int = 0, gpu: int = 0, threads: int | None = None) -> None:
        self.rank = rank
        self.gpu = gpu
        self.threads = threads  # Unless the config says otherwise.

    def meet(self, config: EngineConfig, fingerprint: str, backend: Backend) -> Group | None:
        """Called before the weights are loaded, with all that the bits depend on settled."""
        return None

    def pool_pages(self, config: EngineConfig, room: Room, context: int) -> int:
        """Called after they are."""
        return pool_pages(config, [room], context)
