"""Speculation as the engine sees it: branches go out, and what became of them comes back."""

import logging
from bisect import bisect
from dataclasses import dataclass, field
from itertools import cycle
from typing import TYPE_CHECKING

from surefoot.core.batch import Batch, Branch
from surefoot.core.config import EngineConfig, max_draft_rows, max_rows, overlaps, scratch_lanes
from surefoot.core.draws import Draw, Sampling
from surefoot.core.errors import EngineUnavailable
from surefoot.core.sequence import Seq
from surefoot.sampling.rules import Rules
from surefoot.sampling.walk import Walk
from surefoot.speculation.calibration import Calibrator
from surefoot.speculation.control.controller import Company, Controller, Outcome
from surefoot.speculation.control.costs import Clock, CostModel, Work
from surefoot.speculation.control.drafting import Drafting, Effort, draft_fully
from surefoot.speculation.proposers.base import Drafter, Proposer
from surefoot.speculation.proposers.common import Common
from surefoot.speculation.proposers.draft_block import DraftBlock
from surefoot.speculation.proposers.draft_head import DraftHead
from surefoot.speculation.proposers.draft_model import DraftModel
from surefoot.speculation.proposers.forced import Forced
from surefoot.speculation.proposers.lookup import OwnLookup, SharedLookup
from surefoot.speculation.proposers.recurrent_draft import RecurrentDraft
from surefoot.speculation.proposers.recycling import SamePlace, SameToken
from surefoot.speculation.proposers.self_draft import SelfDraft, Spans
from surefoot.speculation.selection import TreeBuilder
from surefoot.speculation.tree import Limits, Node, Scratch, Tree
from surefoot.workers.worker import BlockRunner, Worker

if TYPE_CHECKING:
    from surefoot.engine.cache.states import StateCache

logger = logging.getLogger(__name__)

_RAW = Sampling()
# Guesses fare worse as the temperature rises. From each of these on, they have a record of their
# own, and this factor until they have one.
_TEMPERATURE_BANDS = {0.0: 1.0, 0.4: 0.8, 0.85: 0.5, 1.15: 0.2, 1.4: 0.1}
_BAND_STARTS = list(_TEMPERATURE_BANDS)
# How long the start may spend on timing each model's passes.
_TARGET_TRIAL_SECONDS, _DRAFT_TRIAL_SECONDS = 1.5, 0.25


def _band(temperature: float) -> int:
    return bisect(_BAND_STARTS, temperature) - 1


def _proposers(config: EngineConfig) -> list[Proposer]:
    proposers: list[Proposer] = [Forced()]
    if config.lookup:
        proposers += [OwnLookup(), SameToken(), SamePlace(), Common()]
        if config.shared_lookup:
            proposers.append(SharedLookup())
    return proposers


class _Harmless:
    """A block whose failure is logged, and otherwise ignored."""

    def __init__(self) -> None:
        self._level = logging.WARNING

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, EngineUnavailable):
            return False
        logger.log(self._level, "Speculation failed in a step. No output changes.", exc_info=error)
        self._level = logging.DEBUG
        return True


@dataclass
class Proposal:
    """The drafts of one step, and what they have cost so far."""

    effort: Effort
    branches: dict[int, list[Branch]] = field(default_factory=dict)  # By sequence id.
    nodes: dict[int, list[Node]] = field(default_factory=dict)  # The root, and then each branch.
    probing: bool = False
    node_seconds: float = 0.0  # What the proposers have spent, without the drafter.
    pass_seconds: float = 0.0  # What the target has spent,
    pass_resumed: float = 0.0  # and since when it has been running again.


class Speculator:
    """Before each step the engine asks `wants_step`, and after it calls `record_step`.

    In between, a step that speculates calls `propose`, and then `study` for each group of logits.
    In a pipeline, other steps are proposed meanwhile.
    """

    def __init__(
        self,
        config: EngineConfig,
        worker: Worker,
        draft_marks: bytearray,
        draft_states: "StateCache",
        spans: Spans,
        clock: Clock,
    ) -> None:
        self.proposers = _proposers(config)
        self._worker = worker
        self._clock = clock
        self._limits = Limits.of(config)
        self._max_rows = max_draft_rows(config)
        self._scratch, *tree_lanes = scratch_lanes(config)
        self._tree_lanes = cycle(tree_lanes or [self._scratch])
        self._adaptive = config.speculation and config.speculative_policy == "adaptive"
        self._calibrators = [Calibrator(prior) for prior in _TEMPERATURE_BANDS.values()]
        self._drafter: Drafter | None = None
        if worker.draft and config.self_draft:
            self._drafter = SelfDraft(worker.draft, self._scratch, spans)
        elif worker.draft:
            rows = config.max_num_batched_tokens
            arguments = worker.draft, draft_marks, self._scratch, rows
            recurrent = worker.draft.recurrent
            self._drafter = (
                RecurrentDraft(*arguments, draft_states) if recurrent else DraftModel(*arguments)
            )
        elif isinstance(worker.head, BlockRunner):
            block = DraftBlock(worker.head, draft_marks, self._scratch, max_rows(config))
            self._drafter = block
            self.proposers.append(block)
        elif worker.head:
            self._drafter = DraftHead(worker.head, draft_marks, self._scratch, max_rows(config))
        self._controller: Controller | None = None
        self._drafting: Drafting | None = None
        self._overlaps = overlaps(config)
        self._harmless = _Harmless()

    def measure_costs(self) -> None:
        """Time the models. The adaptive policy needs this before the first step."""
        if not self._adaptive:
            return
        worker, clock = self._worker, self._clock
        target, draft = worker.target, worker.draft or worker.head
        costs = CostModel.measure(target, self._scratch, clock, _TARGET_TRIAL_SECONDS)
        self._controller = Controller(costs, self._max_rows, self._overlaps)
        if draft and self._drafter:
            costs = CostModel.measure(draft, self._scratch, clock, _DRAFT_TRIAL_SECONDS)
            self._drafting = Drafting(self._drafter, costs, self._controller, clock)

    def wants_step(self, streams: int) -> bool:
        """Whether to call `propose` in the next step, which then has no placeholders."""
        if not (streams and self._max_rows and self._limits.depth):
            return False
        return self._controller is None or self._controller.wants_step(streams)

    def propose(self, chains: list[tuple[Rules, int]], rows: int, in_flight: int) -> Proposal:
        """Drafts to follow these chains, in a step that has `rows` rows without them."""
        proposal = Proposal(Effort(waiting_steps=1 + in_flight))
        # A first token never waits for drafts.
        streams = [
            rules
            for rules, count in chains
            if rules.seq.generated and count == rules.seq.pending and rules.seq.remaining > 1
        ]
        if streams:
            with self._harmless:
                nodes = self._select(streams, rows, proposal)
                scratch = Scratch(next(self._tree_lanes))
                for node in nodes:
                    seq_id = node.tree.seq.id
                    own = proposal.branches.setdefault(seq_id, [])
                    if node.path:
                        own.append(scratch.branch(node))
                    proposal.nodes.setdefault(seq_id, []).append(node)
        proposal.pass_resumed = self._clock()
        return proposal

    def study(self, proposal: Proposal, walks: list[Walk]) -> None:
        """Learn from walks that have ended, while the target still has their logits."""
        started = self._clock()
        proposal.pass_seconds += started - proposal.pass_resumed
        with self._harmless:
            nodes, draws = [], []
            for walk in walks:
                if own := proposal.nodes.get(walk.update.id):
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
        proposal.pass_resumed = self._clock()
        proposal.node_seconds += proposal.pass_resumed - started

    def record_step(
        self,
        batch: Batch,
        outputs: int,
        streams: int,
        seconds: float,
        company: Company,
        proposal: Proposal | None,
        walks: list[Walk],
    ) -> None:
        """Learn what a step cost by the wall clock, whether or not it speculated."""
        controller, drafting = self._controller, self._drafting
        if controller is None:
            return
        with self._harmless:
            work = Work.of(batch, outputs)
            if proposal is None:
                controller.record_plain(work, streams, seconds, company)
            else:
                if nodes := sum(map(len, proposal.nodes.values())):
                    controller.record_nodes(nodes, proposal.node_seconds)
                updates = [walk.update for walk in walks]
                outcome = Outcome(
                    work,
                    streams,
                    drafted=sum([len(span.branches) for span in batch]),
                    accepted=sum([update.accepted for update in updates]),
                    seconds=seconds - proposal.effort.catch_up_seconds,
                    pass_seconds=proposal.pass_seconds + self._clock() - proposal.pass_resumed,
                    probing=proposal.probing,
                    company=company,
                )
                controller.record(outcome)
                if drafting:
                    drafting.record(proposal.effort, updates)
        owed = drafting.owed_seconds if drafting else 0.0
        controller.budget.end_step(seconds, controller.plain_seconds, owed)
        if drafting:
            drafting.budget.end_step(seconds, controller.plain_seconds, owed)

    def forget(self, seq: Seq) -> None:
        for proposer in self._all_proposers() if self._max_rows else ():
            with self._harmless:
                proposer.forget(seq)
        if self._drafting:
            self._drafting.forget(seq)

    def flush(self) -> None:
        for proposer in self._all_proposers():
            with self._harmless:
                proposer.flush()

    def _all_proposers(self) -> list[Proposer | Drafter]:
        return [*self.proposers, self._drafter] if self._drafter else [*self.proposers]

    def _select(self, streams: list[Rules], chain_rows: int, proposal: Proposal) -> list[Node]:
        """The roots, and then the nodes that get a row."""
        if self._controller is None:
            builder = self._start_trees(streams)
            if self._drafter:
                return builder.roots + draft_fully(self._drafter, builder, self._max_rows).nodes
            return builder.roots + builder.likeliest(self._max_rows).nodes

        count = len(streams)
        contexts = sum([len(rules.seq.tokens) for rules in streams])
        prices = self._controller.prices(count, contexts, chain_rows)
        started = self._clock()
        builder = self._start_trees(streams)
        selection = builder.select(prices)
        proposal.node_seconds = self._clock() - started
        if self._drafting:
            temperature = sum([rules.seq.submit.sampling.temperature for rules in streams]) / count
            # The drafter's gains are averaged apart for each temperature and number of streams.
            load = _band(round(temperature, 6)), count.bit_length()
            with self._harmless:
                selection = self._drafting.grow(builder, selection, prices, load, proposal.effort)
        proposal.probing = self._controller.probing
        if proposal.probing:
            selection = builder.likeliest(min(len(selection.nodes) * 5 // 4 + 1, self._max_rows))
        return builder.roots + selection.nodes

    def _start_trees(self, streams: list[Rules]) -> TreeBuilder:
        trees = [
            Tree(
                rules, self._calibrators[_band(rules.seq.submit.sampling.temperature)], self._limits
            )
            for rules in streams
        ]
        return TreeBuilder(trees, self.proposers)
