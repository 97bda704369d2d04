"""Decides how many passes a draft model or head runs in a step, and which prompts it reads."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from surefoot.core.messages import Update
from surefoot.core.sequence import Seq
from surefoot.speculation.control.budget import LossBudget
from surefoot.speculation.control.controller import Controller, cost_weight
from surefoot.speculation.control.costs import Clock, CostModel, Work
from surefoot.speculation.proposers.base import Drafter
from surefoot.speculation.selection import Selection, TreeBuilder
from surefoot.speculation.tree import Node

# A drafter's backlog is the tokens that it has yet to read. One step leaves at most about this
# many. For more, such as a prompt, it must catch up in passes of their own.
_USUAL_BACKLOG = 12
_FADE = 0.025  # The decay of `_Benefit`'s sums at each draft pass.
_IDLE_FADE = 0.004  # Their decay at each step, with or without a pass.


@dataclass
class _Benefit:
    """Predicts what a draft pass will add, from what earlier ones did.

    A drafter helps only where a node's best candidate so far is wrong, so a pass adds at most the
    sum of its nodes' `_missed` in expected tokens. `ratio` is the share of that which passes
    have achieved, net of their rows' price. It returns to 1 as the sums decay, so a drafter that
    has been out of use gets another try.
    """

    gained: float = 0.0
    missed: float = 0.0

    @property
    def ratio(self) -> float:
        return max(self.gained + 2, 0.0) / (self.missed + 2)

    def record(self, gained: float, missed: float, fade: float) -> None:
        self.gained = (1 - fade) * self.gained + gained
        self.missed = (1 - fade) * self.missed + missed


@dataclass
class Effort:
    """What the drafter has put into one step."""

    catch_up_seconds: float = 0.0
    spent_seconds: float = 0.0  # On its other passes, and on the target's rows that they added.
    token_seconds: float = 0.0  # What one more token is worth.
    lookup_only: Selection | None = None  # Lookup's own, if the drafter has changed it.
    # How many steps wait for each of its passes. In a pipeline, those in flight do too.
    waiting_steps: int = 1


def draft_fully(drafter: Drafter, builder: TreeBuilder, rows: int) -> Selection:
    """The fixed policy: every node that has a row is expanded, up to the limit on depth."""
    backlogs = _backlogs(drafter, builder)
    drafter.prepare([seq for seq, backlog in backlogs.items() if backlog > _USUAL_BACKLOG])
    selection = builder.likeliest(rows)
    for _ in range(max(root.tree.max_depth for root in builder.roots)):
        nodes = _unexpanded(drafter, builder, selection, backlogs)
        if not nodes:
            break
        _expand(drafter, nodes)
        selection = builder.likeliest(rows)
    return selection


class Drafting:
    """The adaptive policy. The drafter has a loss budget of its own, so that lookup's gains cannot
    hide its losses. That is credited only with the tokens that lookup alone would have missed.
    """

    def __init__(
        self, drafter: Drafter, costs: CostModel, controller: Controller, clock: Clock
    ) -> None:
        self.budget = LossBudget(controller.plain_seconds, scale=0.5)
        # Reading a prompt pays off only over the answer. So its time is charged when the answer
        # ends. Until then it is owed, and counts against reading further prompts.
        self.owed_seconds = 0.0
        self._owed: dict[Seq, float] = {}
        self._catching_up: set[Seq] = set()  # Partly read, so their reading may go on.
        self._drafter = drafter
        self._costs = costs
        self._controller = controller
        self._clock = clock
        self._benefits: defaultdict[Hashable, _Benefit] = defaultdict(_Benefit)
        self._usual_length = 64.0  # A moving mean of the answers' lengths.
        self._effort = Effort()  # Of the step that is being drafted for.

    def grow(
        self,
        builder: TreeBuilder,
        selection: Selection,
        prices: list[float],
        load: Hashable,
        effort: Effort,
    ) -> Selection:
        """Improve on lookup's selection, and fill in `effort`.

        What passes achieve is learnt for each kind of `load`.
        """
        if self.budget.seconds <= 0:
            return selection
        started, best, self._effort = self._clock(), selection, effort
        weight = cost_weight(len(builder.roots))
        effort.token_seconds = prices[len(selection.nodes)] / selection.tokens / weight
        benefit = self._benefits[load]
        benefit.record(0.0, 0.0, _IDLE_FADE)
        try:
            if backlogs := self._worthwhile(builder, benefit.ratio):
                best = self._expand(builder, selection, prices, self._catch_up(backlogs), benefit)
        finally:  # A drafter that raises has taken time too.
            rows = (prices[len(best.nodes)] - prices[len(selection.nodes)]) / weight
            passes = self._clock() - started - effort.catch_up_seconds
            effort.spent_seconds = effort.waiting_steps * passes + rows
        effort.lookup_only = None if best is selection else selection
        return best

    def record(self, effort: Effort, updates: list[Update]) -> None:
        """Book a speculating step: the tokens that lookup alone would have missed, and the cost."""
        gained = 0
        if effort.lookup_only:
            emitted = {update.id: tuple(update.tokens) for update in updates}
            gained = sum([update.accepted for update in updates])
            for node in effort.lookup_only.nodes:  # Its sequence may have been aborted.
                gained -= emitted.get(node.tree.seq.id, ())[: len(node.path)] == node.path
        self.budget.add(gained * effort.token_seconds - effort.spent_seconds)

    def forget(self, seq: Seq) -> None:
        self._catching_up.discard(seq)
        if owed := self._owed.pop(seq, 0.0):
            self.owed_seconds -= owed
            # The drafter's gains went to both budgets, so both pay. The main one pays no more
            # than the drafter's has, so that a drafter's loss does not stop lookup.
            self._controller.budget.add(-min(owed, max(self.budget.seconds, 0.0)))
            self.budget.add(-owed)
        if seq.generated:
            self._usual_length += 0.25 * (seq.generated - self._usual_length)

    def _worthwhile(self, builder: TreeBuilder, ratio: float) -> dict[Seq, int]:
        """The backlogs that the tokens still to come should earn back, and the budget allows."""
        backlogs = _backlogs(self._drafter, builder)
        roots = [root for root in builder.roots if root.tree.seq in backlogs]
        if not roots:
            return {}
        # `saved` estimates the seconds that drafting saves while each stream advances by a token:
        # the worth of one pass over the roots, less its cost with a typical backlog of two tokens.
        reach = self._drafter.reach
        gained = ratio * _missed(roots, reach)
        usual = self._costs.seconds(_work(roots, dict.fromkeys(backlogs, 2), reach))
        saved = gained * self._effort.token_seconds - self._effort.waiting_steps * usual
        saved /= max(gained / len(roots), 1.0)  # A block's pass serves several tokens.
        chosen, available = {}, self.budget.seconds - self.owed_seconds
        for seq, backlog in backlogs.items() if saved > 0 else ():
            if backlog > _USUAL_BACKLOG:
                cost = self._costs.seconds(self._drafter.catch_up_work(backlog, len(seq.tokens)))
                # An answer that has outlasted the usual one is taken to be half done.
                left = min(seq.remaining, max(self._usual_length - seq.generated, seq.generated))
                affordable = available > 0 or seq in self._catching_up
                if cost > left * saved / len(roots) or not affordable:
                    continue
                available -= cost
            chosen[seq] = backlog
        return chosen

    def _catch_up(self, backlogs: dict[Seq, int]) -> dict[Seq, int]:
        """Read long backlogs, in one pass. Returns the backlogs of the sequences that are ready."""
        started = self._clock()
        behind = [seq for seq, backlog in backlogs.items() if backlog > _USUAL_BACKLOG]
        work = self._drafter.prepare(behind)
        if not work.rows:
            return {seq: backlog for seq, backlog in backlogs.items() if seq not in behind}
        seconds = self._effort.catch_up_seconds = self._clock() - started
        self._costs.record(work, seconds, always=True)
        left = backlogs | {seq: self._drafter.backlog(seq) or 0 for seq in behind}
        read = {seq: backlogs[seq] - left[seq] for seq in behind if left[seq] < backlogs[seq]}
        total = sum(read.values())  # More than the pass's rows, if they share a prompt.
        for seq, rows in read.items():
            self._owed[seq] = self._owed.get(seq, 0.0) + seconds * rows / total
        self.owed_seconds += seconds
        self._catching_up = {seq for seq in read if left[seq] > _USUAL_BACKLOG}
        return {seq: backlog for seq, backlog in left.items() if backlog <= _USUAL_BACKLOG}

    def _expand(
        self,
        builder: TreeBuilder,
        selection: Selection,
        prices: list[float],
        backlogs: dict[Seq, int],
        benefit: _Benefit,
    ) -> Selection:
        """Run passes while the tokens that the next should add are worth more than its time."""
        began = started = self._clock()
        weight = cost_weight(len(builder.roots)) * self._effort.waiting_steps
        reach = self._drafter.reach
        while True:
            rate = selection.tokens / (weight * (started - began) + prices[len(selection.nodes)])
            nodes = _unexpanded(self._drafter, builder, selection, backlogs)
            missed, work = _missed(nodes, reach), _work(nodes, backlogs, reach)
            if not nodes or benefit.ratio * missed < rate * weight * self._costs.seconds(work):
                return selection
            _expand(self._drafter, nodes)
            before, selection = selection, builder.select(prices, weight * (self._clock() - began))
            ended = self._clock()
            self._costs.record(work, ended - started)
            started = ended
            dearer = prices[len(selection.nodes)] - prices[len(before.nodes)]
            benefit.record(selection.tokens - before.tokens - rate * dearer, missed, _FADE)


def _backlogs(drafter: Drafter, builder: TreeBuilder) -> dict[Seq, int]:
    seqs = [root.tree.seq for root in builder.roots]
    return {seq: backlog for seq in seqs if (backlog := drafter.backlog(seq)) is not None}


def _unexpanded(
    drafter: Drafter, builder: TreeBuilder, selection: Selection, seqs: dict[Seq, int]
) -> list[Node]:
    return [
        node
        for node in builder.roots + selection.nodes
        if not (node.drafted or node.is_leaf) and node.tree.seq in seqs and drafter.can_expand(node)
    ]


def _missed(nodes: list[Node], reach: int) -> float:
    """Of the `reach` tokens after each node, how many its first candidates are expected to miss."""
    missed = 0.0
    for node in nodes:
        missed += reach * node.path_chance
        chance, end = node.path_chance, node
        while end.candidates and len(end.path) < len(node.path) + reach:
            best, token = end.candidates[0]
            chance *= best
            missed -= chance
            if token not in end.children:
                break
            end = end.children[token]
    return missed


def _work(nodes: list[Node], backlogs: dict[Seq, int], reach: int) -> Work:
    """Of the pass that expands these nodes. A root takes a row for each token of its backlog."""
    rows = attended = 0
    for node in nodes:
        seq = node.tree.seq
        count = reach if node.path else reach - 1 + backlogs[seq]
        rows += count
        attended += count * len(seq.tokens)
    seqs = {node.tree.seq for node in nodes}
    read = sum([len(seq.tokens) for seq in seqs])
    return Work(rows, reach * len(nodes), attended, read, len(seqs))


def _expand(drafter: Drafter, nodes: list[Node]) -> None:
    offers = drafter.expand(nodes)
    for node in nodes:
        node.drafted = True
        if node in offers:
            node.add(offers[node])
