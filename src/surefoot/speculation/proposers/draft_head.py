"""Proposes what a trained head would draw. It reads the target's states as well as its tokens."""

from msgspec.structs import replace

from surefoot.core.batch import PAGE_SIZE, Span
from surefoot.core.sequence import Seq
from surefoot.speculation.calibration import Offer
from surefoot.speculation.proposers.draft_model import DraftModel
from surefoot.speculation.tree import Node
from surefoot.workers.worker import HeadRunner


class DraftHead(DraftModel):
    """A draft model whose rows need their parents' results, so trees grow one level a pass."""

    def __init__(
        self, runner: HeadRunner, marks: bytearray, scratch: range, max_chain_rows: int
    ) -> None:
        super().__init__(runner, marks, scratch, max_chain_rows)
        self._head = runner

    def backlog(self, seq: Seq) -> int | None:
        # The last token's row reads the target's state at the token before.
        return super().backlog(seq) if seq.pending == 1 else None

    def can_expand(self, node: Node) -> bool:
        if self._head.depth is not None and len(node.path) >= self._head.depth:
            return False
        return not node.path or node.path[:-1] in node.tree.shares

    def expand(self, nodes: list[Node]) -> dict[Node, list[Offer]]:
        stages: dict[int, list[Node]] = {}
        for node in nodes:
            stages.setdefault(min(len(node.path), self._head.stages - 1), []).append(node)
        offers: dict[Node, list[Offer]] = {}
        for group in stages.values():
            offers |= super().expand(group)
        return offers

    def _forward(self, spans: dict[Seq, Span]) -> None:
        if self._head.borrows:
            spans = {
                seq: replace(span, window_pages=seq.window_pages or None)
                for seq, span in spans.items()
            }
        super()._forward(spans)

    def _filled(self, seq: Seq) -> int:
        if self._head.attends:
            return super()._filled(seq)
        last = len(seq.tokens) - 1  # No other token matters.
        return last + (self._marks[seq.pages[last // PAGE_SIZE]] > last % PAGE_SIZE)
