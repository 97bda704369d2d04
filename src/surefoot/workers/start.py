"""Opens the worker that a config asks for."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from surefoot.core.config import EngineConfig
from surefoot.core.errors import SurefootError

if TYPE_CHECKING:
    from surefoot.workers.local import LocalWorker
    from surefoot.workers.ranks.leader import Leader


def open_worker(
    config: EngineConfig,
    on_loss: Callable[[SurefootError], None] = lambda error: None,
    taps: Sequence[int] = (),
) -> "LocalWorker | Leader":
    """If a rank is lost, `on_loss` is called at once in another thread, and later calls raise.

    The target's states at `taps` are kept in the worker's `states`.
    """
    if config.ranks > 1:
        from surefoot.workers.ranks.leader import Leader

        return Leader(config, on_loss, taps)

    from surefoot.workers.local import LocalWorker

    return LocalWorker(config, taps)
