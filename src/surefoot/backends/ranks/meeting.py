"""How ranks find each other and agree on a transport."""

import logging
import socket
from datetime import timedelta
from typing import TYPE_CHECKING

from torch.distributed import PrefixStore, Store, TCPStore

from surefoot.backends.ranks.distributed import DistributedGroup
from surefoot.backends.ranks.group import LOOPBACK, Group, Seat
from surefoot.backends.ranks.shared import SharedGroup, Unshareable

if TYPE_CHECKING:
    from surefoot.backends.ops import Backend

logger = logging.getLogger(__name__)

_PATIENCE = timedelta(seconds=60)


class Meeting:
    """Where ranks exchange their addresses. Rank 0 holds it until every group is open."""

    def __init__(self, host: str = LOOPBACK) -> None:
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        self.port: int = listener.getsockname()[1]
        self._store: Store | None = TCPStore(
            host, self.port, is_master=True, timeout=_PATIENCE, master_listen_fd=listener.detach()
        )

    def close(self) -> None:
        self._store = None


def open_group(seat: Seat, backend: "Backend") -> Group:
    """Returns once all ranks have come."""
    store = PrefixStore(seat.name, TCPStore(seat.leader, seat.port, timeout=_PATIENCE))
    group: Group | None = None
    if seat.shared_memory and SharedGroup.serves(backend):
        try:
            group = SharedGroup(seat, store, backend.isa)
        except Unshareable as reason:
            if seat.rank == 0:
                logger.warning("The ranks use gloo, which is slower than shared memory: %s", reason)
    group = group or DistributedGroup(seat, store, backend.device, _PATIENCE)

    # Rank 0 may close the meeting once it returns, so it is the last to need it.
    if seat.rank == 0:
        store.wait([f"done {rank}" for rank in range(1, seat.size)])
    else:
        store.set(f"done {seat.rank}", "")
    return group
