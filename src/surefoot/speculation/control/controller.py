"""Decides how much to speculate, from costs measured on this machine."""

from bisect import bisect
from itertools import cycle
from typing import NamedTuple

import numpy as np

from surefoot.core.batch import PAGE_SIZE
from surefoot.speculation.control.costs import CostModel, Work
from surefoot.speculation.control.ledger import PROBE_SHARE, Bill
from surefoot.speculation.selection import Selection, TreeBuilder

_MARGIN = 1.25  # On the price of draft rows: those that are chosen look better than they are.
# What a probe may cost, against the best step. One that asks for more gets at least one more row.
_PROBES = (0.0, 1.15, 0.85, 1.5)


def _caution(streams: int) -> float:
    """How many times over speculation must repay its cost.

    Every stream waits for the longer step, but the gains go to a lucky few, and a batch ends only
    with its slowest stream. The more streams there are, the further that one is below the mean.
    """
    return float(streams**0.25)


class Prices(NamedTuple):
    seconds: list[float]  # Of the step, by its number of draft rows. Prompts are left out.
    charged: list[float]  # The same, with the margins and the proposers' own time.


class Controller:
    """Prices draft rows, and settles on how many a step gets."""

    def __init__(self, costs: CostModel, max_rows: int) -> None:
        self.costs = costs
        self._max_rows = max_rows
        self._probe_seconds = 0.0  # That may be lost by trying other numbers of rows.
        self._probes = cycle(_PROBES)
        self._node_seconds = 0.0  # What the proposers spend on a node.
        self._plain_seconds = 0.0  # Of the last step that was priced, had it not speculated.
        self._prices = Prices([], [])
        self._priced_for: tuple[int, ...] = ()

    def prices(self, streams: int, contexts: int, chain_rows: int) -> Prices:
        """For this many streams, which have this many tokens in all."""
        key = self.costs.version, streams, contexts // streams // PAGE_SIZE, chain_rows
        if key != self._priced_for:
            plain = self.costs.seconds(Work(streams, streams, contexts, contexts, streams))
            added = self.costs.added_seconds(chain_rows, contexts / streams, self._max_rows)
            overhead = self._node_seconds * np.arange(len(added))
            charged = _caution(streams) * (_MARGIN * added + overhead)
            self._prices = Prices((plain + added).tolist(), (plain + charged).tolist())
            self._plain_seconds, self._priced_for = plain, key
        return self._prices

    def decide(self, builder: TreeBuilder, best: Selection, bill: Bill) -> Selection:
        """The best selection, or now and then another size, lest only one size's cost be known."""
        seconds, size = bill.seconds, len(best.nodes)
        streams = len(builder.roots)
        gain = (best.tokens / streams - 1) / _caution(streams)
        bill.expected_gain = 1 + gain - seconds[size] / seconds[0]
        if self._probe_seconds < 0:
            return best
        factor = next(self._probes)
        other = max(bisect(seconds, factor * seconds[size]) - 1, size + 1 if factor > 1 else 0)
        probe = builder.likeliest(min(other, 2 * size + 16, self._max_rows))
        lost = seconds[len(probe.nodes)] - seconds[size] * probe.tokens / best.tokens
        self._probe_seconds -= max(lost, 0.02 * seconds[0])
        return probe

    def record_nodes(self, proposer_seconds: float, nodes: int) -> None:
        """The proposers spent this long on this many nodes."""
        # It is capped, lest one stall of the machine stop speculation for long.
        spent = min(proposer_seconds / nodes, 2 * self._node_seconds or self._plain_seconds / 100)
        self._node_seconds += 0.1 * (spent - self._node_seconds)

    def earn(self, seconds: float) -> None:
        """Put by a share of a step's time. Little is kept, so that little can be lost."""
        earned = self._probe_seconds + PROBE_SHARE * seconds
        self._probe_seconds = min(earned, self._plain_seconds / 4)
