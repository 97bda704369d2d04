"""Proposes what the target would draw with its weights rounded to 4 bits."""

from collections.abc import Callable

from surefoot.core.batch import Batch, Branch
from surefoot.core.sequence import Seq
from surefoot.speculation.calibration import Offer
from surefoot.speculation.proposers.model_drafter import ModelDrafter
from surefoot.speculation.tree import Node
from surefoot.workers.worker import Ranker

# `CacheManager.spans`
Spans = Callable[[list[tuple[Seq, int]], dict[int, list[Branch]]], Batch]


class SelfDraft(ModelDrafter):
    """It reads the target's KV and recurrent states, so it keeps nothing, and reads no prompt.

    Even a root is a branch here. So its rows write only to scratch slots, and leave no trace.
    """

    def __init__(self, runner: Ranker, scratch: range, spans: Spans) -> None:
        super().__init__(runner, scratch)
        self._spans = spans

    def backlog(self, seq: Seq) -> int | None:
        return 1 if seq.pending == 1 and len(seq.tokens) <= self._runner.context else None

    def expand(self, nodes: list[Node]) -> dict[Node, list[Offer]]:
        branches: dict[Seq, dict[Node, Branch]] = {}
        for node in nodes:
            if self._fits(node):
                branches.setdefault(node.tree.seq, {})[node] = self._scratch.branch(node)
        if not branches:
            return {}
        drafts = {seq.id: list(own.values()) for seq, own in branches.items()}
        self._runner.forward(self._spans([(seq, 0) for seq in branches], drafts))
        ordered = [node for own in branches.values() for node in own]
        return self._offers({node: row for row, node in enumerate(ordered)})
