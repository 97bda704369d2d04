"""Proposes the target's own recent candidates after the same token (Token Recycling)."""

from collections import OrderedDict
from operator import itemgetter

from surefoot.core.draws import Ranking
from surefoot.speculation.proposer import Proposer
from surefoot.speculation.tree import Node
from surefoot.speculation.trust import Offer

_ENTRIES = 1 << 15
_KEPT = 10  # Candidates per entry.
_MEMORY = 8  # An entry is the mean of about this many rankings.
_KINDS = [f"recycled, seen {count}" for count in range(_MEMORY + 1)]

_Key = tuple[bytes, str]


class Recycling(Proposer):
    """Every verified row teaches it, the rejected ones too.

    A scope's sequences pool what they learn: what tends to follow one token says little of
    anybody's text.
    """

    wanted_candidates = 8

    def __init__(self) -> None:
        # The number of rankings seen, and their mean. Least recently written first.
        self._entries: OrderedDict[_Key, tuple[int, dict[int, float]]] = OrderedDict()

    def offer(self, node: Node) -> list[Offer]:
        entry = self._entries.get(_key(node))
        return [(_KINDS[entry[0]], entry[1])] if entry else []

    def study(self, node: Node, ranking: Ranking) -> None:
        key = _key(node)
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


def _key(node: Node) -> _Key:
    return node.tree.seq.scope, node.context[-1]
