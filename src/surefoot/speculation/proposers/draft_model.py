"""Proposes what a smaller model with the same tokenizer would draw, given the same noise."""

import logging
from bisect import bisect

from msgspec.structs import replace

from surefoot.core.batch import PAGE_SIZE, Span, pages_for
from surefoot.core.draws import Draw
from surefoot.core.sequence import Seq
from surefoot.speculation.calibration import Offer
from surefoot.speculation.control.costs import Work
from surefoot.speculation.temperature_scaling import TemperatureScaling
from surefoot.speculation.tree import Node, Scratch, Tree
from surefoot.workers.worker import LOGIT_ROWS, Ranker

logger = logging.getLogger(__name__)

_COLD = 0.1  # Below this temperature the noise hardly matters, and the runners-up would underflow.
_ODDS = 12.0  # That the target's token is among the draft's candidates.
_GRADES = (0.02, 0.08, 0.25, 0.55, 0.85)  # Chances are trusted grade by grade.


class DraftModel:
    """Its KV lies under the target's page ids, so it follows the prefix cache and preemption."""

    def __init__(
        self, runner: Ranker, marks: bytearray, scratch: range, max_chain_rows: int
    ) -> None:
        self._runner = runner
        self._marks = marks  # How many slots of each page are filled.
        self._scratch_slots = scratch
        self._scratch = Scratch(scratch)
        self._max_chain_rows = max_chain_rows
        self._scaling = TemperatureScaling()
        self._reported_not_finite = False
        # Of each node that was expanded in this step.
        self._shares: dict[tuple[Tree, tuple[int, ...]], dict[int, float]] = {}

    def backlog(self, seq: Seq) -> int | None:
        if len(seq.tokens) > self._runner.context:
            return None
        return len(seq.tokens) - self._filled(seq)

    def prepare(self, behind: list[Seq]) -> Work:
        self._scratch, self._shares = Scratch(self._scratch_slots), {}
        chains = self._chains(behind, hold_back=1)
        self._forward(chains)
        return Work.of(list(chains.values()), outputs=0)

    def can_expand(self, node: Node) -> bool:
        return True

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

    def learn(self, tree: Tree, tokens: list[int]) -> None:
        for depth, token in enumerate(tokens):
            if shares := self._shares.pop((tree, tuple(tokens[:depth])), None):
                self._scaling.learn(shares, token)

    def forget(self, seq: Seq) -> None:
        pass  # Its KV goes with the target's pages.

    def flush(self) -> None:
        pass

    def _chain_start(self, seq: Seq) -> int | None:
        """Where it goes on reading, if it can. The last token must run, to give logits."""
        return min(self._filled(seq), len(seq.tokens) - 1)

    def _filled(self, seq: Seq) -> int:
        for index, page in enumerate(seq.pages):
            if self._marks[page] < PAGE_SIZE:
                return index * PAGE_SIZE + self._marks[page]
        return len(seq.pages) * PAGE_SIZE

    def _fits(self, node: Node) -> bool:
        return (
            len(node.tree.seq.tokens) + len(node.path) <= self._runner.context
            and node.path[-1] < self._runner.vocab_size
            and self._scratch.fits(node)
        )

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
        for span in spans.values():
            end = span.start + len(span.tokens)
            for index in range(span.start // PAGE_SIZE, pages_for(end)):
                page = span.pages[index]
                self._marks[page] = max(self._marks[page], min(end - index * PAGE_SIZE, PAGE_SIZE))

    def _offers(self, rows: dict[Node, int]) -> dict[Node, list[Offer]]:
        nodes, offers = list(rows), {}
        for start in range(0, len(nodes), LOGIT_ROWS):
            group = nodes[start : start + LOGIT_ROWS]
            self._runner.project([rows[node] for node in group])
            draws = [self._draw(row, node) for row, node in enumerate(group)]
            rankings = self._runner.rank(draws, group[0].tree.limits.branching)
            for node, draw, ranking in zip(group, draws, rankings, strict=True):
                # Under a grammar or a list of allowed tokens, there may simply be no candidate.
                if not ranking.tokens and draw.allowed is None:
                    self._report_not_finite()
                shares = self._scaling.shares(ranking, draw.sampling.temperature or 1.0)
                self._shares[node.tree, node.path] = shares
                offers[node] = _graded(shares, sum(ranking.chances))
        return offers

    def _report_not_finite(self) -> None:
        if not self._reported_not_finite:
            self._reported_not_finite = True
            logger.warning(
                "The speculative model's logits are not finite, so it drafts nothing where that "
                "happens. Replies are unaffected. Its weights may be damaged, or overflow --dtype "
                "or --speculative-quantization: try --speculative-quantization none."
            )

    def _draw(self, row: int, node: Node) -> Draw:
        draw = node.tree.rules.draw(row, node.path)
        sampling = draw.sampling
        if sampling.temperature and (sampling.temperature < _COLD or sampling.top_k == 1):
            sampling = replace(sampling, temperature=0.0)
        size = min(draw.vocab_size, self._runner.vocab_size)
        return replace(draw, sampling=sampling, vocab_size=size, report=None)


def _graded(shares: dict[int, float], mass: float) -> list[Offer]:
    grades: dict[int, dict[int, float]] = {}
    for token, share in shares.items():
        grades.setdefault(bisect(_GRADES, share), {})[token] = _ODDS * mass * share
    return [(f"draft {grade}", odds) for grade, odds in grades.items()]
