"""Grows the trees with a drafter, pass by pass, for as long as another pass should pay."""

from collections import defaultdict
from dataclasses import dataclass

from surefoot.core.sequence import Seq
from surefoot.speculation.control.costs import Clock, CostModel, Work
from surefoot.speculation.control.ledger import PROBE_SHARE, Bill, Ledger
from surefoot.speculation.proposers.base import Drafter
from surefoot.speculation.selection import Selection, TreeBuilder
from surefoot.speculation.tree import Node

_USUAL_BACKLOG = 12  # What a step leaves. More is an investment, read in a pass of its own.
_STEADY_BACKLOG = 2  # What a pass reads, on average, once the drafter keeps up.
_YIELD_MEMORY = 40  # In passes.
_PROBE_MEMORY = 4  # Probes are so rare that what came before them is stale.


@dataclass
class _Yield:
    """The expected tokens that drafting added, net of their rows, per unit of doubt that it met."""

    gained: float = 2.0
    doubt: float = 2.0

    @property
    def ratio(self) -> float:
        return self.gained / self.doubt

    def record(self, gained: float, doubt: float, memory: int) -> None:
        kept = 1 - 1 / memory
        self.gained, self.doubt = (
            max(kept * self.gained + gained, 0.0),
            kept * self.doubt + doubt,
        )


@dataclass
class _Loan:
    """A sequence's catching up. It is judged when the sequence ends, or falls behind again."""

    ledger: Ledger
    saved_seconds: float = 0.0
    in_use: bool = False  # Whether the catching up is done.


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
    """The adaptive policy. It weighs tokens against seconds at the rate that the step now has."""

    def __init__(self, drafter: Drafter, costs: CostModel, clock: Clock) -> None:
        self._drafter = drafter
        self._clock = clock
        self._costs = costs
        self._yields: defaultdict[Ledger, _Yield] = defaultdict(_Yield)
        self._loans: dict[Seq, _Loan] = {}
        self._probe_seconds = 0.0
        self._usual_length = 64.0  # Of an answer.

    def earn(self, seconds: float) -> None:
        self._probe_seconds += PROBE_SHARE * seconds

    def repay(self, seqs: list[Seq], saved_seconds: float) -> None:
        """Share what the drafter saved in a step among the sequences that it has caught up on."""
        loans = [loan for seq in seqs if (loan := self._loans.get(seq)) and loan.in_use]
        for loan in loans:
            loan.saved_seconds += saved_seconds / len(loans)

    def forget(self, seq: Seq) -> None:
        self._close_loan(seq)
        if seq.generated:
            self._usual_length += 0.25 * (seq.generated - self._usual_length)

    def grow(
        self,
        builder: TreeBuilder,
        selection: Selection,
        seconds: list[float],
        ledger: Ledger,
        bill: Bill,
    ) -> Selection:
        backlogs = self._affordable(_backlogs(self._drafter, builder), ledger)
        if not backlogs:
            return selection
        earnings = self._yields[ledger]
        rate = selection.tokens / seconds[len(selection.nodes)]
        chosen = self._worthwhile(builder, backlogs, earnings.ratio / rate)
        probing = not chosen
        chosen = chosen or self._probe(backlogs)
        if not chosen:
            return selection
        backlogs = self._prepare(chosen, ledger, bill)

        began = self._clock()
        row_seconds = self._row_seconds(backlogs)
        while True:
            started = self._clock()
            rate = selection.tokens / (started - began + seconds[len(selection.nodes)])
            nodes = _unexpanded(self._drafter, builder, selection, backlogs)
            nodes = _doubtful(nodes, rate * row_seconds / max(earnings.ratio, 1e-3))
            doubt, work = sum(node.miss_chance for node in nodes), _work(nodes, backlogs)
            if not nodes or not (
                probing or earnings.ratio * doubt > rate * self._costs.seconds(work)
            ):
                return selection
            _expand(self._drafter, nodes)
            before, selection = selection, builder.select(seconds, self._clock() - began)
            self._costs.record(work, self._clock() - started)
            dearer = seconds[len(selection.nodes)] - seconds[len(before.nodes)]
            memory = _PROBE_MEMORY if probing else _YIELD_MEMORY
            earnings.record(selection.tokens - before.tokens - rate * dearer, doubt, memory)
            probing = False

    def _worthwhile(
        self, builder: TreeBuilder, backlogs: dict[Seq, int], seconds_per_doubt: float
    ) -> dict[Seq, int]:
        """The sequences whose tokens still to come will repay their backlog."""
        roots = [root for root in builder.roots if root.tree.seq in backlogs]
        gain = seconds_per_doubt * sum(root.miss_chance for root in roots)
        # Later passes save more, but a step yields more than one token too. The two about cancel.
        steady = _work(roots, dict.fromkeys(backlogs, _STEADY_BACKLOG))
        per_token = (gain - self._costs.seconds(steady)) / len(roots)
        if per_token <= 0:
            return {}
        return {
            seq: backlog
            for seq, backlog in backlogs.items()
            if per_token * self._expected_tokens(seq) > self._catch_up_seconds(seq, backlog)
        }

    def _probe(self, backlogs: dict[Seq, int]) -> dict[Seq, int]:
        """The sequence that is cheapest to try, if enough time has been put by for it."""
        seq, backlog = min(backlogs.items(), key=lambda item: item[1])
        length = len(seq.tokens)
        cost = self._costs.seconds(Work(backlog, 1, backlog * length, length, 1))
        if cost > self._probe_seconds:
            return {}
        self._probe_seconds = 0.0
        return {seq: backlog}

    def _affordable(self, backlogs: dict[Seq, int], ledger: Ledger) -> dict[Seq, int]:
        """While earlier catching up has not been repaid, none is begun."""
        for seq, backlog in backlogs.items():
            if backlog > _USUAL_BACKLOG and seq in self._loans and self._loans[seq].in_use:
                self._close_loan(seq)
        if ledger.catching_up.is_open:
            return backlogs
        return {s: n for s, n in backlogs.items() if n <= _USUAL_BACKLOG or s in self._loans}

    def _prepare(self, backlogs: dict[Seq, int], ledger: Ledger, bill: Bill) -> dict[Seq, int]:
        """Catch up. Returns the backlogs of the sequences that are then ready."""
        started = self._clock()
        behind = [seq for seq, backlog in backlogs.items() if backlog > _USUAL_BACKLOG]
        work = self._drafter.prepare(behind)
        if work.rows:
            bill.invested_seconds = self._clock() - started
            self._costs.record(work, bill.invested_seconds)
            left = {seq: self._drafter.backlog(seq) or 0 for seq in behind}
            read = {seq: backlogs[seq] - left[seq] for seq in behind if left[seq] < backlogs[seq]}
            total = sum(read.values())  # More than the pass's rows, if they share a prompt.
            for seq, rows in read.items():
                loan = self._loans.setdefault(seq, _Loan(ledger))
                loan.saved_seconds -= bill.invested_seconds * rows / total
                loan.in_use = left[seq] <= _USUAL_BACKLOG
            backlogs = backlogs | left
        return {seq: backlog for seq, backlog in backlogs.items() if backlog <= _USUAL_BACKLOG}

    def _close_loan(self, seq: Seq) -> None:
        if (loan := self._loans.pop(seq, None)) and loan.ledger.step_seconds:
            loan.ledger.catching_up.book(loan.saved_seconds / loan.ledger.step_seconds)

    def _expected_tokens(self, seq: Seq) -> float:
        """An answer that has outlasted the usual one is taken to be half done."""
        return min(seq.remaining, max(self._usual_length - seq.generated, seq.generated))

    def _catch_up_seconds(self, seq: Seq, backlog: int) -> float:
        if backlog <= _USUAL_BACKLOG:
            return 0.0
        length = len(seq.tokens)
        return self._costs.seconds(Work(backlog, 0, backlog * (length - backlog / 2), length, 1))

    def _row_seconds(self, backlogs: dict[Seq, int]) -> float:
        if not backlogs:
            return 0.0
        context = sum(len(seq.tokens) for seq in backlogs) / len(backlogs)
        return float(self._costs.added_seconds(len(backlogs), context, 8)[8]) / 8


def _backlogs(drafter: Drafter, builder: TreeBuilder) -> dict[Seq, int]:
    seqs = (root.tree.seq for root in builder.roots)
    return {seq: backlog for seq in seqs if (backlog := drafter.backlog(seq)) is not None}


def _unexpanded(
    drafter: Drafter, builder: TreeBuilder, selection: Selection, seqs: dict[Seq, int]
) -> list[Node]:
    return [
        node
        for node in builder.roots + selection.nodes
        if not (node.drafted or node.is_leaf) and node.tree.seq in seqs and drafter.can_expand(node)
    ]


def _doubtful(nodes: list[Node], least: float) -> list[Node]:
    """The roots, the nodes with at least this much doubt, and the nodes that lead to those."""
    kept = []
    parents = set()
    for node in reversed(nodes):
        if not node.path or node.miss_chance >= least or (node.tree, node.path) in parents:
            kept.append(node)
            parents.add((node.tree, node.path[:-1]))
    return kept[::-1]


def _work(nodes: list[Node], backlogs: dict[Seq, int]) -> Work:
    rows = attended = 0
    for node in nodes:
        seq = node.tree.seq
        count = 1 if node.path else min(backlogs[seq], _USUAL_BACKLOG)
        rows += count
        attended += count * len(seq.tokens)
    seqs = {node.tree.seq for node in nodes}
    return Work(rows, len(nodes), attended, sum(len(seq.tokens) for seq in seqs), len(seqs))


def _expand(drafter: Drafter, nodes: list[Node]) -> None:
    offers = drafter.expand(nodes)
    for node in nodes:
        node.drafted = True
        if node in offers:
            node.add(offers[node])
