"""What all drafters share: their logits become offers, ranked with the target's own noise."""

import logging
from bisect import bisect

from msgspec.structs import replace

from surefoot.core.draws import Draw, Ranking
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


class ModelDrafter:
    """A `Drafter` but for `backlog` and `expand`."""

    reach = 1

    def __init__(self, runner: Ranker, scratch: range) -> None:
        self._runner = runner
        self._scratch_slots = scratch
        self._scratch = Scratch(scratch)
        self._scaling = TemperatureScaling()
        self._reported_not_finite = False

    def catch_up_work(self, backlog: int, length: int) -> Work:
        return Work(backlog, 0, backlog * (length - backlog / 2), length, 1)

    def prepare(self, behind: list[Seq]) -> Work:
        self._scratch = Scratch(self._scratch_slots)
        return Work.of([], outputs=0)

    def can_expand(self, node: Node) -> bool:
        return True

    def learn(self, tree: Tree, tokens: list[int]) -> None:
        for depth, token in enumerate(tokens):
            if shares := tree.shares.get(tuple(tokens[:depth])):
                self._scaling.learn(shares, token)

    def forget(self, seq: Seq) -> None:
        pass  # Any KV of its own goes with the target's pages.

    def flush(self) -> None:
        pass

    def _fits(self, node: Node) -> bool:
        return (
            len(node.tree.seq.tokens) + len(node.path) <= self._runner.context
            and node.token < self._runner.vocab_size
            and self._scratch.fits(node)
        )

    def _offers(self, rows: dict[Node, int]) -> dict[Node, list[Offer]]:
        nodes, offers = list(rows), {}
        for start in range(0, len(nodes), LOGIT_ROWS):
            group = nodes[start : start + LOGIT_ROWS]
            self._runner.project([rows[node] for node in group])
            draws = [self._draw(row, node) for row, node in enumerate(group)]
            rankings = self._runner.rank(draws, group[0].tree.limits.branching)
            for node, draw, ranking in zip(group, draws, rankings, strict=True):
                node.tree.shares[node.path], offers[node] = self._judge(draw, ranking)
        return offers

    def _judge(self, draw: Draw, ranking: Ranking) -> tuple[dict[int, float], list[Offer]]:
        """The candidates' shares, and their offers."""
        # Under a grammar or a list of allowed tokens, there may simply be no candidate.
        if not ranking.tokens and draw.allowed is None:
            self._report_not_finite()
        shares = self._scaling.shares(ranking, draw.sampling.temperature or 1.0)
        return shares, _graded(shares, sum(ranking.chances))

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
