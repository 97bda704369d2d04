"""Decides whether a step speculates, and prices its draft rows. See docs/speculation.md.

Predictions choose what to draft: `prices` goes to `TreeBuilder.select`, which takes the nodes that
give the most tokens per second. The wall clock then checks them: `record` books what the step
really gained in a `LossBudget`, and `wants_step` says no while that is used up.

In a pipeline, a step's seconds are those that its streams wait: from its start until it is
collected. Each micro-batch thus accounts for all of the wall clock.
"""

from typing import NamedTuple

import numpy as np

from surefoot.core.batch import PAGE_SIZE
from surefoot.speculation.control.budget import LossBudget
from surefoot.speculation.control.costs import CostModel, Work

# A factor on a draft row's price: choosing the likeliest guesses favours the overestimated ones.
_ROW_MARGIN = 1.25
# After this many speculating steps, a plain one is timed. Halfway there, one takes extra rows.
_PROBE_PERIOD = 64


def cost_weight(streams: int) -> float:
    """How many times over speculation must earn its cost.

    Every stream waits for a longer step, but the gains go to a lucky few, and a batch ends only
    with its slowest stream. The more streams there are, the further that one is below the mean.
    """
    return float(streams**0.25)


class Company(NamedTuple):
    """The other steps that shared a pipeline with a step. Their work is part of its wall time."""

    steps: int = 0  # The most at once.
    drafts: bool = False  # Whether any of them speculated,
    prompts: bool = False  # or read a prompt.

    def joined(self, steps: int, drafts: bool, prompts: bool) -> "Company":
        return Company(max(self.steps, steps), self.drafts or drafts, self.prompts or prompts)


ALONE = Company()


class Outcome(NamedTuple):
    """What a speculating step spent and gained."""

    work: Work  # The target's, draft rows included.
    streams: int
    drafted: int
    accepted: int
    seconds: float  # Of the whole step, without the drafter's reading of prompts.
    pass_seconds: float  # The part of that which went to the target's pass and draws.
    probing: bool = False  # As `Controller.probing`, when it began.
    company: Company = ALONE


class Controller:
    def __init__(self, costs: CostModel, max_rows: int, overlaps: bool) -> None:
        """`overlaps` says that plain steps hide the host's work behind the device's."""
        self.plain_seconds = costs.seconds(Work.decode(1, 0))  # At the latest step's load.
        self.budget = LossBudget(self.plain_seconds)
        self._costs = costs
        self._max_rows = max_rows
        self._overlaps = overlaps
        self._node_seconds = 5e-5  # What the proposers spend on a node, on average.
        # The baseline: the wall time of plain steps, over what the cost model says of them.
        self._plain_factor = 1.0
        self._baseline_streams = 0  # Of the latest plain step that was timed,
        self._steps_since_baseline = 0  # and the speculating steps since then.
        # A speculating step waits for the step before it, and the step after it waits too. This
        # says that the next plain step to be recorded is such a neighbour, and so was slowed.
        self._overlap_lost = False
        self._prices: list[float] = []
        self._priced_for: tuple[int, ...] = ()

    def wants_step(self, streams: int) -> bool:
        """Whether a plain step's time is known, and the budget covers the proposers' time.

        The engine speculates if this says so. So a plain step in flight is marked as slowed.
        """
        wanted = (
            self._steps_since_baseline < _PROBE_PERIOD
            and self._baseline_streams / 2 <= streams <= self._baseline_streams * 2
            and self.budget.seconds >= streams * self._node_seconds
        )
        self._overlap_lost |= wanted and self._overlaps
        return wanted

    @property
    def probing(self) -> bool:
        """Whether to take more rows than seem to pay, in case their price is out of date."""
        return self._steps_since_baseline == _PROBE_PERIOD // 2

    def prices(self, streams: int, contexts: int, rows: int) -> list[float]:
        """The step's seconds by its number of draft rows, with what those add weighted.

        `contexts` is the streams' total length. `rows` includes prompts, whose time is left out.
        """
        key = self._costs.version, streams, contexts // streams // PAGE_SIZE, rows
        if key != self._priced_for:
            added = self._costs.added_seconds(rows, contexts / streams, self._max_rows)
            added = _ROW_MARGIN * added + self._node_seconds * np.arange(len(added))
            plain = self._costs.seconds(Work.decode(streams, contexts))
            self._prices, self._priced_for = (plain + cost_weight(streams) * added).tolist(), key
        return self._prices

    def record_nodes(self, nodes: int, seconds: float) -> None:
        """The proposers spent this long on this many nodes."""
        spent = min(seconds / nodes, 2 * self._node_seconds)  # The machine may have stalled.
        self._node_seconds += 0.1 * (spent - self._node_seconds)

    def record_plain(
        self, work: Work, streams: int, seconds: float, company: Company = ALONE
    ) -> None:
        """A step without speculation took this long."""
        if self._overlap_lost or (company.drafts and not company.prompts):
            # Any difference from the baseline is speculation's doing. In a pipeline, the time of
            # a prompt would drown it, and `record` has charged an estimate instead.
            if self._overlap_lost or work.rows == work.spans:
                self.budget.add(self._baseline(work) - seconds)
            self._overlap_lost = False
            return
        if not company.prompts:
            self._costs.record(work, seconds)
        if streams:
            if not company.prompts:
                error = min(max(seconds / self._baseline(work), 0.5), 1.5)  # Against stalls.
                self._plain_factor *= 1 + 0.3 * (error - 1)
            self._baseline_streams, self._steps_since_baseline = streams, 0
            self.plain_seconds = self._baseline(Work.decode(streams, work.context * streams))

    def record(self, step: Outcome) -> None:
        """Book a speculating step: the time that its accepted tokens saved, less what it added."""
        work, streams, company = step.work, step.streams, step.company
        if not company.prompts:
            self._costs.record(work, step.pass_seconds, always=step.probing)
        self.plain_seconds = self._baseline(Work.decode(streams, work.context * streams))
        plain_work = work.without_drafts(step.drafted)
        added = step.seconds - step.pass_seconds
        if self._overlaps or (plain_work.rows == plain_work.spans and not company.prompts):
            added += max(step.pass_seconds - self._baseline(plain_work), 0.0)
        else:  # The noise in a prompt's time would drown what the draft rows add.
            added *= 1 + company.steps  # The others have waited for the proposers too.
            added += max(self._costs.seconds(work) - self._costs.seconds(plain_work), 0.0)
        saved = self.plain_seconds * step.accepted / streams
        self.budget.add(saved / cost_weight(streams) - added)
        self._steps_since_baseline += 1
        self._overlap_lost = self._overlaps

    def _baseline(self, work: Work) -> float:
        """The wall time of a plain step that does this work."""
        return self._plain_factor * self._costs.seconds(work)
