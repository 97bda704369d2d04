"""Opens the worker that a config asks for."""

from surefoot.core.config import EngineConfig
from surefoot.workers.worker import Worker


def open_worker(config: EngineConfig) -> Worker:
    from surefoot.workers.local import LocalWorker

    return LocalWorker(config)
