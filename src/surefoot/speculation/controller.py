"""Decides how much to speculate, from costs measured on this machine."""

import math
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

import numpy as np

from surefoot.core.sequence import Seq
from surefoot.speculation.costs import CostModel, Work
from surefoot.speculation.forest import Forest, Selection

Clock = Callable[[], float]

PROBE_SHARE = 0.003  # Of the engine's time, for each of the three accounts.
_MARGIN = (
    1.1  # On the price of draft rows, since the ones that are chosen are those that look good.
)


class Account:
    """Seconds that may be lost. It earns a share of all time, and whatever its spending saves."""

    def __init__(self) -> None:
        self.balance = math.inf

    def add(self, seconds: float, limit: float) -> None:
        # The floor keeps one stall of the machine from stopping speculation for long.
        self.balance = min(max(self.balance + seconds, -limit / 4), limit)


class Prices(NamedTuple):
    seconds: list[float]  # Of the step, by its number of draft rows. Prompts are left out.
    charged: list[float]  # The same, with the margin and the proposers' own time.


class Controller:
    """Speculation goes on while it has saved more time than it has lost, and else only probes."""

    def __init__(self, max_rows: int) -> None:
        self.costs = CostModel()
        self._max_rows = max_rows
        self._savings = Account()
        self._probes = Account()
        self._probe_sizes = cycle([(0.0, 0), (1.5, 4), (0.5, 0), (2.0, 16)])  # Factors and offsets.
        self._node_seconds = 0.0  # What the proposers spend on a node.
        self._plain_seconds = 0.0  # Of the last step that was priced, had it not speculated.
        self._saved = 0.0  # By this step's rows.

    def prices(self, streams: list[Seq], chain_rows: int) -> Prices | None:
        """None if this step is not to speculate at all."""
        if self._savings.balance < 0 or not self.costs.measured:
            return None
        count = len(streams)
        contexts = sum(len(seq.tokens) for seq in streams)
        self._plain_seconds = self.costs.seconds(Work(count, count, contexts, contexts, count))
        added = self.costs.added_seconds(chain_rows, contexts / count, self._max_rows)
        overhead = self._node_seconds * np.arange(len(added))
        return Prices(
            (self._plain_seconds + added).tolist(),
            (self._plain_seconds + _MARGIN * added + overhead).tolist(),
        )

    def decide(self, forest: Forest, best: Selection, prices: Prices) -> Selection:
        """The best selection, or now and then another size, lest only one size's cost be known."""
        seconds = prices.seconds
        chosen = best
        if self._probes.balance > 0:
            factor, offset = next(self._probe_sizes)
            chosen = forest.likeliest(min(int(factor * len(best.nodes)) + offset, self._max_rows))
            at_best = seconds[len(best.nodes)] * chosen.tokens / best.tokens
            lost = seconds[len(chosen.nodes)] - at_best
            self._probes.add(-max(lost, 0.05 * seconds[0]), 2 * seconds[0])
        self._saved = seconds[0] * best.tokens / len(forest.roots) - seconds[len(best.nodes)]
        return chosen

    def settle(self, seconds: float, overhead: float, nodes: int) -> None:
        """A step took `seconds`, of which the proposers spent `overhead` on `nodes` nodes."""
        if not self._plain_seconds:
            return
        earned, limit = PROBE_SHARE * seconds, 2 * self._plain_seconds
        self._probes.add(earned, limit)
        self._savings.add(earned + self._saved - overhead, limit)
        self._saved = 0.0
        if nodes:
            # It rises slowly, since a stall would otherwise price out the nodes that could lower it.
            spent = min(overhead / nodes, 2 * self._node_seconds or math.inf)
            self._node_seconds += 0.1 * (spent - self._node_seconds)
