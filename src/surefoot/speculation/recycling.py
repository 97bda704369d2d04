"""Proposes the target's own recent candidates after the same token (Token Recycling)."""

from collections import OrderedDict
from collections.abc import Hashable
from operator import itemgetter

from surefoot.core.draws import Ranking
from surefoot.speculation.proposer import Proposer
from surefoot.speculation.tree import Node
from surefoot.speculation.trust import Offer

_ENTRIES = 1 << 15
_KEPT = 10  # Candidates per entry.
_MEMORY = 8  # An entry is the mean of about this many rankings.


class Recycling(Proposer):
    """Every verified row teaches it, the rejected ones too.

    It is keyed by a node's last `length` tokens. If `shared`, a scope's sequences pool what they
    learn; otherwise each keeps to its own.
    """

    wanted_candidates = 8

    def __init__(self, length: int, shared: bool) -> None:
        self._length = length
        self._shared = shared
        self._kinds = [f"recycled {length}, seen {count}" for count in range(_MEMORY + 1)]
        # The number of rankings seen, and their mean. Least recently written first.
        self._entries: OrderedDict[Hashable, tuple[int, dict[int, float]]] = OrderedDict()

    def offer(self, node: Node) -> list[Offer]:
        entry = self._entries.get(self._key(node))
        return [(self._kinds[entry[0]], entry[1])] if entry else []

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
        if len(self._entries) > _ENTRIES:
            self._entries.popitem(last=False)

    def flush(self) -> None:
        self._entries.clear()

    def _key(self, node: Node) -> Hashable:
        seq = node.tree.seq
        return seq.scope, None if self._shared else seq.id, node.context[-self._length :]
