"""Proposes what a smaller model with the same tokenizer would draw, given the same noise."""

from collections.abc import Iterable

from msgspec.structs import replace

from surefoot.core.batch import PAGE_SIZE, Span, pages_for
from surefoot.core.sequence import Seq
from surefoot.speculation.calibration import Offer
from surefoot.speculation.control.costs import Work
from surefoot.speculation.proposers.model_drafter import ModelDrafter
from surefoot.speculation.tree import Node
from surefoot.workers.worker import Ranker


class DraftModel(ModelDrafter):
    """Its KV lies under the target's page ids, so it follows the prefix cache and preemption."""

    def __init__(
        self, runner: Ranker, marks: bytearray, scratch: range, max_chain_rows: int
    ) -> None:
        super().__init__(runner, scratch)
        self._marks = marks  # How many slots of each page are filled.
        self._max_chain_rows = max_chain_rows

    def backlog(self, seq: Seq) -> int | None:
        if len(seq.tokens) > self._runner.context:
            return None
        return len(seq.tokens) - self._filled(seq)

    def prepare(self, behind: list[Seq]) -> Work:
        super().prepare(behind)
        chains = self._chains(behind, hold_back=1)
        self._forward(chains)
        return Work.of(list(chains.values()), outputs=0)

    def expand(self, nodes: list[Node]) -> dict[Node, list[Offer]]:
        wanted: dict[Seq, list[Node]] = {}
        for node in nodes:
            wanted.setdefault(node.tree.seq, []).append(node)
        chains = self._chains([seq for seq, own in wanted.items() if not own[0].path], hold_back=0)

        spans: dict[Seq, Span] = {}
        rows: dict[Node, int] = {}
        row = 0
        for seq, own in wanted.items():
            chain = chains.get(seq) or Span(seq.pages, self._filled(seq), ())
            row += len(chain.tokens)
            branches = []
            for node in own if chain.start + len(chain.tokens) == len(seq.tokens) else ():
                if not node.path:
                    rows[node] = row - 1
                elif self._fits(node):
                    branches.append(self._scratch.branch(node))
                    rows[node] = row
                    row += 1
            if chain.tokens or branches:
                spans[seq] = replace(chain, branches=branches)
        self._forward(spans)
        return self._offers(rows)

    def _chain_start(self, seq: Seq) -> int | None:
        """Where it goes on reading, if it can. The last token must run, to give logits."""
        return min(self._filled(seq), len(seq.tokens) - 1)

    def _filled(self, seq: Seq) -> int:
        for index, page in enumerate(seq.pages):
            if self._marks[page] < PAGE_SIZE:
                return index * PAGE_SIZE + self._marks[page]
        return len(seq.pages) * PAGE_SIZE

    def _chains(self, seqs: list[Seq], hold_back: int) -> dict[Seq, Span]:
        """As much of each backlog as one pass can take. A shared page gets one writer."""
        chains = {}
        rows = self._max_chain_rows
        written: set[int] = set()
        for seq in seqs:
            if (start := self._chain_start(seq)) is None:
                continue
            end = min(len(seq.tokens) - hold_back, start + rows)
            if start < end and written.isdisjoint(seq.pages):
                written.update(seq.pages[start // PAGE_SIZE : pages_for(end)])
                # A prompt may hold padding ids that only the target has.
                last = self._runner.vocab_size - 1
                chains[seq] = Span(seq.pages, start, [min(t, last) for t in seq.tokens[start:end]])
                rows -= end - start
        return chains

    def _forward(self, spans: dict[Seq, Span]) -> None:
        if spans:
            self._runner.forward(list(spans.values()))
        self._mark(spans.values())

    def _mark(self, filled: Iterable[Span]) -> None:
        for span in filled:
            end = span.start + len(span.tokens)
            for index in range(span.start // PAGE_SIZE, pages_for(end)):
                page = span.pages[index]
                self._marks[page] = max(self._marks[page], min(end - index * PAGE_SIZE, PAGE_SIZE))
