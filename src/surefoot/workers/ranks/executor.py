"""The interface of what starts ranks 1 and up (the followers): child processes, or Ray actors."""

import socket
from typing import NamedTuple, Protocol


class RankLocation(NamedTuple):
    """Where a rank runs."""

    host: str  # The one address that it listens on.
    gpu: int  # Among those that its process sees.


class Executor(Protocol):
    """Once it has been made, each follower runs `surefoot.workers.ranks.follower.follow`."""

    locations: list[RankLocation]  # Of all ranks.
    sockets: list[socket.socket]  # From rank 0 to ranks 1 and up.

    def cause_of_death(self, rank: int) -> str:
        """Of a follower whose socket has ended, as in "exited with status 1"."""

    def close(self) -> None:
        """Ends every follower, even a frozen one."""
