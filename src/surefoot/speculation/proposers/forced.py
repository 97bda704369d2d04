"""Proposes the tokens that a grammar forces."""

from surefoot.core.sequence import Seq
from surefoot.speculation.calibration import Offer
from surefoot.speculation.proposers.base import Proposer
from surefoot.speculation.tree import Node

_ODDS = 200.0


class Forced(Proposer):
    """Asks the grammar at the root only: following a guess and stepping back copies its parser."""

    def __init__(self) -> None:
        self._forced: dict[int, tuple[int, ...]] = {}

    def offer(self, node: Node) -> list[Offer]:
        rules, depth = node.tree.rules, len(node.path)
        if rules.grammar is None:
            return []
        if not depth:
            self._forced[rules.seq.id] = tuple(rules.grammar.forced(rules.output(())))
        forced = self._forced[rules.seq.id]
        if depth < len(forced) and node.path == forced[:depth]:
            return [("forced", {forced[depth]: _ODDS})]
        return []

    def forget(self, seq: Seq) -> None:
        self._forced.pop(seq.id, None)
