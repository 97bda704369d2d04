"""How ranks find each other and agree on a transport."""

import logging
import socket
import tempfile
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from surefoot.backends.ranks.distributed import DistributedGroup
from surefoot.backends.ranks.group import LOOPBACK, Address, Group, RankSpec
from surefoot.backends.ranks.shared import SharedGroup, Unshareable

if TYPE_CHECKING:
    from surefoot.backends.ops import Backend

logger = logging.getLogger(__name__)

_TIMEOUT = timedelta(seconds=60)
# After an error of NCCL, torch writes to the store, which would wait for its file to come back.
_GONE_TIMEOUT = timedelta(milliseconds=1)


class Rendezvous:
    """Where the ranks of one group exchange their addresses. Rank 0 holds it until they have."""

    def __init__(self, host: str = LOOPBACK) -> None:
        self.address: Address
        self._place: tempfile.TemporaryDirectory[str] | Store | None
        if host == LOOPBACK:
            # A TCPStore asks the DNS for its peers' names, and stalls where there is none.
            self._place = tempfile.TemporaryDirectory(prefix="surefoot-")
            self.address = f"{self._place.name}/rendezvous"
            return
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        self.address = host, listener.getsockname()[1]
        self._place = TCPStore(*self.address, is_master=True, master_listen_fd=listener.detach())

    def close(self) -> None:
        place, self._place = self._place, None
        if isinstance(place, tempfile.TemporaryDirectory):
            place.cleanup()


def open_group(
    spec: RankSpec, backend: "Backend", watch: Callable[[Group], None] = lambda group: None
) -> Group:
    """Returns once all ranks have come. If one has died, it may never return.

    `watch` gets the group as soon as it exists, since a GPU may already be waiting in it.
    """
    store = _connect(spec.rendezvous)
    group: Group | None = None
    if spec.shared_memory and SharedGroup.serves(backend):
        try:
            group = SharedGroup(spec, store, backend.isa)
        except Unshareable as reason:
            if spec.rank == 0:
                logger.warning("The ranks use gloo, which is slower than shared memory: %s", reason)
    group = group or DistributedGroup(spec, store, backend.device, _TIMEOUT)
    watch(group)

    # Rank 0 may close the rendezvous once it returns, so it is the last to need it.
    if spec.rank == 0:
        store.wait([f"done {rank}" for rank in range(1, spec.size)])
    else:
        store.set(f"done {spec.rank}", "")
    store.set_timeout(_GONE_TIMEOUT)
    return group


def _connect(address: Address) -> Store:
    if isinstance(address, tuple):
        return TCPStore(*address, timeout=_TIMEOUT)
    store = FileStore(address)
    store.set_timeout(_TIMEOUT)
    return store
