"""Proposes the target's own recent candidates. Every verified row teaches, rejected ones too."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Hashable
from operator import itemgetter

from surefoot.core.draws import Ranking
from surefoot.speculation.calibration import Offer
from surefoot.speculation.proposers.base import Proposer
from surefoot.speculation.tree import Node

_ENTRIES = 1 << 15
_PLACES = 1 << 10  # They are passed within a few steps.
_KEPT = 10  # Candidates per entry.
_MEMORY = 8  # An entry is the mean of about this many rankings.
_KINDS = [f"recycled, seen {count}" for count in range(_MEMORY + 1)]


class _Recycling(Proposer):
    """Keeps the mean ranking of the rows that had the same key."""

    wanted_candidates = 8

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # The number of rankings seen, and their mean. Least recently written first.
        self._entries: OrderedDict[Hashable, tuple[int, dict[int, float]]] = OrderedDict()

    @abstractmethod
    def _key(self, node: Node) -> Hashable: ...

    def study(self, node: Node, ranking: Ranking) -> None:
        key = self._key(node)
        count, old = self._entries.pop(key, (0, {}))
        count = min(count + 1, _MEMORY)
        kept = 1 - 1 / count
        mean = {token: kept * chance for token, chance in old.items()}
        for token, chance in zip(ranking.tokens, ranking.chances, strict=True):
            mean[token] = mean.get(token, 0.0) + chance / count
        if len(mean) > _KEPT:
            mean = dict(sorted(mean.items(), key=itemgetter(1), reverse=True)[:_KEPT])
        self._entries[key] = count, mean
        if len(self._entries) > self._capacity:
            self._entries.popitem(last=False)

    def flush(self) -> None:
        self._entries.clear()


class SameToken(_Recycling):
    """The candidates after the same token (Token Recycling).

    A scope's sequences pool what they learn: what tends to follow one token says little of
    anybody's text.
    """

    def __init__(self) -> None:
        super().__init__(_ENTRIES)

    def _key(self, node: Node) -> Hashable:
        return node.tree.seq.scope, node.context[-1]

    def offer(self, node: Node) -> list[Offer]:
        entry = self._entries.get(self._key(node))
        return [(_KINDS[entry[0]], entry[1])] if entry else []


class SamePlace(_Recycling):
    """The candidates for the same place in the sequence, after guesses that were wrong.

    A wrong word often leaves the next one as it is, which Jacobi decoding relies on too.
    """

    def __init__(self) -> None:
        super().__init__(_PLACES)

    def _key(self, node: Node) -> Hashable:
        return node.tree.seq.id, node.tree.length + len(node.path)

    def offer(self, node: Node) -> list[Offer]:
        if not (entry := self._entries.get(self._key(node))):
            return []
        odds = dict(entry[1])
        odds.pop(ord(node.context[-1]), None)  # There the wrong guess had only put this token off.
        return [("later place" if node.path else "next place", odds)]

    def study(self, node: Node, ranking: Ranking) -> None:
        if node.path:  # A root's place is passed in its own step.
            super().study(node, ranking)
