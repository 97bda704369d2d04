"""What starts the followers."""

import socket
from typing import NamedTuple, Protocol


class Post(NamedTuple):
    """Where a rank runs."""

    host: str  # The one address that it listens on.
    gpu: int  # Among those that its process sees.


class Executor(Protocol):
    """Once it has been made, each follower runs `surefoot.workers.ranks.follower.follow`."""

    posts: list[Post]  # Of all ranks,
    sockets: list[socket.socket]  # and to ranks 1 and up.

    def cause_of_death(self, rank: int) -> str:
        """Of a follower whose socket has ended, as in "exited with status 1"."""

    def close(self) -> None:
        """Ends every follower, even a frozen one."""
