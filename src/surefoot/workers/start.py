"""Opens the worker that a config asks for."""

from collections.abc import Callable

from surefoot.core.config import EngineConfig
from surefoot.core.errors import SurefootError
from surefoot.workers.worker import Worker


def open_worker(
    config: EngineConfig, on_loss: Callable[[SurefootError], None] = lambda error: None
) -> Worker:
    """If a rank is lost, `on_loss` is called at once in another thread, and later calls raise."""
    if config.tensor_parallel_size > 1:
        from surefoot.workers.leader import Leader

        return Leader(config, on_loss)

    from surefoot.workers.local import LocalWorker

    return LocalWorker(config)
