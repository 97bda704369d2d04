"""The sequences that wait for their first admission."""

import heapq
from collections import OrderedDict

from surefoot.core.sequence import Seq


class Queue:
    """Ordered by priority, and then in turns across requests. No operation scans it."""

    def __init__(self) -> None:
        # By priority, request and sequence id. An empty level goes when it reaches the front.
        self._levels: dict[int, OrderedDict[int, OrderedDict[int, Seq]]] = {}
        self._priorities: list[int] = []  # A heap of the levels' keys.
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, seq: Seq) -> None:
        priority = seq.submit.priority
        if priority not in self._levels:
            self._levels[priority] = OrderedDict()
            heapq.heappush(self._priorities, priority)
        self._levels[priority].setdefault(seq.submit.request, OrderedDict())[seq.id] = seq
        self._size += 1

    def first(self) -> Seq:
        while not (level := self._levels[self._priorities[0]]):
            del self._levels[heapq.heappop(self._priorities)]
        siblings = next(iter(level.values()))
        return next(iter(siblings.values()))

    def remove(self, seq: Seq) -> None:
        """Take a sequence out, which ends its request's turn."""
        level, request = self._levels[seq.submit.priority], seq.submit.request
        del level[request][seq.id]
        if level[request]:
            level.move_to_end(request)
        else:
            del level[request]
        self._size -= 1
