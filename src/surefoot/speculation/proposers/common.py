"""Proposes the tokens that the target picks most often: the last resort, for rows that are free."""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from surefoot.core.draws import Ranking
from surefoot.speculation.calibration import Offer
from surefoot.speculation.proposers.base import Proposer
from surefoot.speculation.tree import Node

_SCOPES = 64
_OFFERED = 8
_COUNTED = 64  # The rest are dropped at each recount.
_RECOUNT_ROWS = 64
_FADE = 0.98  # At each recount.


@dataclass
class _Tally:
    counts: dict[int, float] = field(default_factory=dict)
    total: float = 0.0
    news: list[int] = field(default_factory=list)
    offers: list[Offer] = field(default_factory=list)

    def recount(self) -> None:
        counts = Counter({token: _FADE * count for token, count in self.counts.items()})
        counts.update(self.news)
        self.total = _FADE * self.total + len(self.news)
        self.news = []
        best = counts.most_common(_COUNTED)
        self.counts = dict(best)
        self.offers = [("common", {token: count / self.total for token, count in best[:_OFFERED]})]


class Common(Proposer):
    wanted_candidates = 1

    def __init__(self) -> None:
        self._tallies: OrderedDict[bytes, _Tally] = OrderedDict()  # By scope, oldest first.

    def offer(self, node: Node) -> list[Offer]:
        tally = self._tallies.get(node.tree.seq.scope)
        return tally.offers if tally else []

    def study(self, node: Node, ranking: Ranking) -> None:
        scope = node.tree.seq.scope
        tally = self._tallies.get(scope)
        if tally is None:
            tally = self._tallies[scope] = _Tally()
            if len(self._tallies) > _SCOPES:
                self._tallies.popitem(last=False)
        tally.news += ranking.tokens[:1]
        if len(tally.news) >= _RECOUNT_ROWS:
            tally.recount()
            self._tallies.move_to_end(scope)

    def flush(self) -> None:
        self._tallies.clear()
