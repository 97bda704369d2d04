"""A process group on NCCL, whose errors leave the process alive. Rank 0's may be the user's."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import psutil
from torch import distributed
from torch.distributed import Store  # type: ignore[attr-defined]

from surefoot.backends.ranks.group import RankSpec
from surefoot.core.errors import RankLost

# Torch reads these as it makes a group. The user's own groups keep their settings.
_SETTINGS = {
    # Torch's watchdog only notes an error. If it aborted the kernels, a pass would seem to succeed.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",  # It would override that.
    # Two more ways in which torch's threads end the process.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # After an error, the watchdog sleeps four times this long, and holds up every collective.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",  # A graph cannot capture a wait on the host.
    # These keep asking the store, which is gone once the ranks have met.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
}
_environment_lock = threading.Lock()


def process_group(spec: RankSpec, store: Store, timeout: timedelta) -> Any:
    """It connects on first use, in a call that ignores the timeout and that nothing can end."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == spec.host for address in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # A port for diagnostics, open to any user.
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    with _environment(_SETTINGS):
        return distributed.ProcessGroupNCCL(store, spec.rank, spec.size, options)


def check(group: Any) -> None:
    """Raises if torch's watchdog has noted an error. It sees no collective inside a CUDA graph."""
    if (error := group.get_error().name) != "SUCCESS":
        raise RankLost(f"NCCL has failed with {error}. NCCL_DEBUG=WARN shows the cause.")


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    with _environment_lock:
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings:
                del os.environ[name]
            os.environ.update(before)
