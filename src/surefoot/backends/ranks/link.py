"""The one-way connection from a pipeline stage to the next."""

from collections.abc import Callable

import torch
from torch import Tensor

from surefoot.backends.ranks.distributed import DistributedGroup


class Link:
    """Rank 1 of a group of two sends, and rank 0 receives, in order. Both compute meanwhile."""

    def __init__(self, pair: DistributedGroup, device: torch.device) -> None:
        self.transport = pair.transport
        self._pair = pair
        self._nothing = torch.empty(0, device=device)
        self._await_sent: Callable[[], None] = lambda: None

    def send(self, states: Tensor) -> None:
        """Waits only for the transfer before this one."""
        self._await_sent()
        sent = states.flatten().clone()  # The next pass overwrites its result.
        self._await_sent = self._pair.post(self._nothing, sent, [0, 0], [len(sent), 0])

    def expect(self, rows: int, width: int) -> Callable[[], Tensor]:
        """Starts to receive the next transfer. Returns what waits for it."""
        received = self._nothing.new_empty(rows * width)
        wait = self._pair.post(received, self._nothing, [0, len(received)], [0, 0])

        def arrival() -> Tensor:
            wait()
            return received.view(rows, width)

        return arrival
