"""The `mp` executor: followers are children of rank 0, on private socket pairs.

Each is `python -m surefoot.workers.ranks.processes RANK_0_PID SOCKET_FD`.
"""

import gc
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

from surefoot.core.errors import EngineUnavailable
from surefoot.system.children import Child, cause_of_death, live_as_long_as, spawn
from surefoot.system.ray_context import ray_context
from surefoot.workers.ranks.executor import RankLocation


class ProcessExecutor:
    def __init__(self, size: int) -> None:
        gpus = map(ray_context().gpu, range(size))
        self.locations = [RankLocation("127.0.0.1", gpu) for gpu in gpus]
        self.sockets: list[socket.socket] = []
        self._children: list[Child] = []
        # A child dies with the thread that started it, and the caller's may end at any time.
        self._parent = ThreadPoolExecutor(1, "surefoot-parent")
        try:
            for rank in range(1, size):
                self._parent.submit(self._start, rank).result()
        except BaseException:
            self.close()
            raise

    def cause_of_death(self, rank: int) -> str:
        return cause_of_death(self._children[rank - 1])

    def close(self) -> None:
        for child in self._children:
            child.kill()
        for child in self._children:
            child.wait()
        for connection in self.sockets:
            connection.close()
        self._parent.shutdown()

    def _start(self, rank: int) -> None:
        try:
            ours, theirs = socket.socketpair()
            self.sockets.append(ours)
            with theirs:
                self._children.append(spawn(__name__, [theirs.fileno()]))
        except OSError as error:
            raise EngineUnavailable(f"Rank {rank} cannot be started: {error}") from None


if __name__ == "__main__":
    live_as_long_as(int(sys.argv[1]))
    gc.disable()  # Imports and loading make little garbage, but many objects to search for it.
    from surefoot.workers.ranks.follower import follow

    follow(socket.socket(fileno=int(sys.argv[2])))
