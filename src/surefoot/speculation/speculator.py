"""Speculation as the engine sees it: branches go out, and what became of them comes back."""

import logging
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager

from surefoot.core.batch import Branch
from surefoot.core.config import EngineConfig
from surefoot.core.draws import Draw, Sampling
from surefoot.core.errors import EngineUnavailable
from surefoot.core.sequence import Seq
from surefoot.sampling.rules import Rules
from surefoot.sampling.verifier import Walk
from surefoot.speculation.common import Common
from surefoot.speculation.controller import Controller
from surefoot.speculation.costs import Clock, CostModel, Work
from surefoot.speculation.draft_head import DraftHead
from surefoot.speculation.draft_model import DraftModel
from surefoot.speculation.drafting import Drafting, draft_fully
from surefoot.speculation.forced import Forced
from surefoot.speculation.forest import Forest
from surefoot.speculation.lookup import OwnLookup, SharedLookup
from surefoot.speculation.proposer import Drafter, Proposer
from surefoot.speculation.recycling import Recycling
from surefoot.speculation.tree import Limits, Node, Scratch, Tree
from surefoot.speculation.trust import Trust
from surefoot.workers.worker import Worker, max_draft_rows, max_rows, scratch_slots

logger = logging.getLogger(__name__)

_RAW = Sampling()
# Guesses fare worse as the temperature rises. From each of these on, they have a record of their
# own, and this factor until they have one.
_TEMPERATURE_BANDS = {0.0: 1.0, 0.4: 0.8, 0.85: 0.5, 1.15: 0.2, 1.4: 0.1}


def _proposers(config: EngineConfig) -> list[Proposer]:
    proposers: list[Proposer] = [Forced()]
    if config.lookup:
        proposers += [OwnLookup(), Recycling(), Common()]
        if config.shared_lookup:
            proposers.append(SharedLookup())
    return proposers


class Speculator:
    """In each step the engine calls `propose`, then `study` for each group, then `settle`."""

    def __init__(
        self, config: EngineConfig, worker: Worker, draft_marks: bytearray, clock: Clock
    ) -> None:
        self.proposers = _proposers(config)
        self._worker = worker
        self._clock = clock
        self._limits = Limits.of(config)
        self._max_rows = max_draft_rows(config)
        self._scratch = scratch_slots(config, worker.info.pages)
        self._adaptive = config.speculation and config.speculative_policy == "adaptive"
        self._trusts = [Trust(prior) for prior in _TEMPERATURE_BANDS.values()]
        self._drafter: Drafter | None = None
        if worker.draft:
            rows = config.max_num_batched_tokens
            self._drafter = DraftModel(worker.draft, draft_marks, self._scratch, rows)
        elif worker.head:
            self._drafter = DraftHead(worker.head, draft_marks, self._scratch, max_rows(config))
        self._controller: Controller | None = None
        self._drafting: Drafting | None = None
        self._has_failed = False

        # Of the current step.
        self._nodes: dict[int, list[Node]] = {}  # By sequence: the root, and then each branch.
        self._began = self._proposed = 0.0
        self._pricing_seconds = self._growing_seconds = self._studying_seconds = 0.0

    def calibrate(self) -> None:
        """Time the models. The adaptive policy needs this before the first step."""
        if not self._adaptive:
            return
        worker, clock = self._worker, self._clock
        target, draft = worker.target, worker.draft or worker.head
        costs = CostModel.measure(target, self._scratch, clock)
        self._controller = Controller(costs, self._max_rows)
        if draft and self._drafter:
            costs = CostModel.measure(draft, self._scratch, clock)
            self._drafting = Drafting(self._drafter, costs, clock)

    def propose(self, chains: list[tuple[Rules, int]]) -> dict[int, list[Branch]]:
        """The branches to verify after each chain, by sequence id."""
        branches: dict[int, list[Branch]] = {}
        self._nodes = {}  # The last step may have been dropped before it was settled.
        self._began = self._clock()
        self._pricing_seconds = self._growing_seconds = self._studying_seconds = 0.0
        # A first token never waits for drafts.
        streams = [
            rules
            for rules, count in (chains if self._max_rows and self._limits.depth else ())
            if rules.seq.generated and count == rules.seq.pending and rules.seq.remaining > 1
        ]
        if streams:
            with self._harmless():
                nodes = self._select(streams, sum(count for _, count in chains))
                scratch = Scratch(self._scratch)
                for node in nodes:
                    seq_id = node.tree.seq.id
                    if node.path:
                        branches.setdefault(seq_id, []).append(scratch.branch(node))
                    self._nodes.setdefault(seq_id, []).append(node)
        self._proposed = self._clock()
        return branches

    def study(self, walks: list[Walk]) -> None:
        """Learn from walks that have ended, while the target still has their logits."""
        if not self._nodes:
            return
        started = self._clock()
        with self._harmless():
            nodes, draws = [], []
            for walk in walks:
                if own := self._nodes.get(walk.update.id):
                    own[0].learn(walk.update.tokens)
                    if self._drafter:
                        self._drafter.learn(own[0].tree, walk.update.tokens)
                    nodes += own
                    rows = range(walk.root_logits, walk.root_logits + len(own))
                    draws += [Draw(row, 0, _RAW, walk.rules.vocab_size) for row in rows]
            students = [proposer for proposer in self.proposers if proposer.wanted_candidates]
            if students and draws:
                count = max(student.wanted_candidates for student in students)
                rankings = list(zip(nodes, self._worker.target.rank(draws, count), strict=True))
                # The likeliest paths last, so that they weigh most.
                for node, ranking in reversed(rankings):
                    for student in students:
                        student.study(node, ranking)
        self._studying_seconds += self._clock() - started

    def settle(self, walks: list[Walk]) -> None:
        """End the step, and learn what it cost."""
        nodes, self._nodes = sum(map(len, self._nodes.values())), {}
        if self._controller is None:
            return
        ended = self._clock()
        # While speculation rests, so does the measuring, except in the long steps of prompts.
        if nodes or any(len(walk.span.tokens) > 1 for walk in walks):
            work = Work.of([walk.span for walk in walks], sum(walk.outputs for walk in walks))
            self._controller.costs.record(work, ended - self._proposed - self._studying_seconds)
        if nodes:
            own_seconds = self._pricing_seconds + self._clock() - ended
            self._controller.charge(
                own_seconds, self._growing_seconds + self._studying_seconds, nodes
            )
        self._controller.earn(ended - self._began)
        if self._drafting:
            self._drafting.earn(ended - self._began)

    def forget(self, seq: Seq) -> None:
        for proposer in self.proposers if self._max_rows else ():
            with self._harmless():
                proposer.forget(seq)
        if self._drafting:
            self._drafting.forget(seq)

    def flush(self) -> None:
        for proposer in self.proposers:
            with self._harmless():
                proposer.flush()

    def _select(self, streams: list[Rules], chain_rows: int) -> list[Node]:
        """The roots, and then the nodes that get a row."""
        if self._controller is None:
            forest = self._plant(streams)
            if self._drafter:
                return forest.roots + draft_fully(self._drafter, forest, self._max_rows).nodes
            return forest.roots + forest.likeliest(self._max_rows).nodes

        prices = self._controller.prices([rules.seq for rules in streams], chain_rows)
        if prices is None:
            return []
        started = self._clock()
        forest = self._plant(streams)
        selection = forest.select(prices.charged)
        self._pricing_seconds = started - self._began
        self._growing_seconds = self._clock() - started
        if self._drafting:
            selection = self._drafting.grow(forest, selection, prices.charged)
        return forest.roots + self._controller.decide(forest, selection, prices).nodes

    def _plant(self, streams: list[Rules]) -> Forest:
        trees = [Tree(rules, self._trust(rules.seq), self._limits) for rules in streams]
        return Forest(trees, self.proposers)

    def _trust(self, seq: Seq) -> Trust:
        return self._trusts[bisect(list(_TEMPERATURE_BANDS), seq.submit.sampling.temperature) - 1]

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except EngineUnavailable:
            raise
        except Exception:
            level = logging.DEBUG if self._has_failed else logging.WARNING
            logger.log(level, "Speculation failed in a step. No output changes.", exc_info=True)
            self._has_failed = True
