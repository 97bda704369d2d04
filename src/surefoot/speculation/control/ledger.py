"""Bounds what speculation can lose, whatever was predicted: by the clock and the tokens kept."""

from dataclasses import dataclass

from surefoot.core.messages import Update
from surefoot.speculation.selection import Selection

PROBE_SHARE = 0.003  # Of the engine's time, for each of three kinds of probe.


class Account:
    """Time that may yet be lost, counted in plain steps: a `share` of the time that passes, a
    `grant` that outlasts bad luck at the start, and earlier gains up to a `reserve`.

    One large loss may be a stall of the machine, so it is pardoned. The next is not, until the
    first has been worked off.
    """

    def __init__(self, share: float, grant: float, reserve: float = 32.0) -> None:
        self._share, self._grant, self._reserve = share, grant, reserve
        self._balance = grant
        self._pardoned = 0.0

    @property
    def is_open(self) -> bool:
        return self._balance >= 0

    def earn(self, steps: float) -> None:
        """This much time has passed."""
        if self._pardoned or self._balance < self._grant:
            self._add(self._share * steps, max(self._grant, self._balance))

    def book(self, gain: float) -> None:
        if gain < -1 and not self._pardoned:
            self._pardoned, gain = -1 - gain, -1
        self._add(gain, self._reserve)

    def _add(self, amount: float, most: float) -> None:
        self._balance += amount
        if self._balance > most:
            self._pardoned = max(self._pardoned - (self._balance - most), 0.0)
            self._balance = most


class _Error:
    """Measured seconds over predicted ones. A stall hardly moves it; a lasting change soon does."""

    def __init__(self, factor: float = 1.0) -> None:
        self.factor = self._last = factor

    def record(self, factor: float) -> None:
        self.factor += 0.25 * (min(factor, 1.5 * max(self.factor, self._last)) - self.factor)
        self._last = factor


@dataclass
class Bill:
    """What one step was predicted to cost, and what it then spent and gained."""

    streams: int
    seconds: list[float]  # By its number of draft rows.
    alone: bool  # Whether the streams have the step to themselves, so that it can be timed.
    allowed: bool = False  # To speculate.
    expected_gain: float = 0.0  # Of the best selection, in plain steps.
    rows: int = 0
    accepted: int = 0
    own_seconds: float = 0.0  # All that speculation spent outside the target's pass,
    drafter_seconds: float = 0.0  # the drafter's part of that,
    invested_seconds: float = 0.0  # and the part of this in which it caught up.
    undrafted: Selection | None = None  # What the drafter started from, if it changed anything,
    undrafted_accepted: int = 0  # and how much of that came true.

    def count(self, updates: list[Update]) -> None:
        self.rows = sum(update.drafted for update in updates)
        self.accepted = sum(update.accepted for update in updates)
        if self.undrafted:
            said = {update.id: tuple(update.tokens) for update in updates}
            self.undrafted_accepted = sum(
                said[node.tree.seq.id][: len(node.path)] == node.path
                for node in self.undrafted.nodes
            )


class Ledger:
    """The accounts of one kind of work. The drafter has its own, lest lookup's gains pay for it."""

    def __init__(self) -> None:
        # Expected gains are steadier than real ones, so this account can be much tighter.
        self.prospects = Account(PROBE_SHARE, grant=0.25, reserve=8.0)
        # It pays for the drafter's passes too, so it gets more, or they would leave lookup none.
        self.speculating = Account(share=0.01, grant=5.0)
        self.drafting = Account(share=0.005, grant=3.0)
        self.catching_up = Account(share=0.005, grant=3.0)
        self.step_seconds = 0.0  # Of a plain step.
        self._plain, self._with_drafts = _Error(), _Error()
        self._has_baseline = False

    def allows(self, bill: Bill) -> bool:
        """The first step that can be timed is a plain one, for the others to be held against."""
        return self.speculating.is_open and (self._has_baseline or not bill.alone)

    def settle(self, bill: Bill, pass_seconds: float) -> float:
        """Returns the seconds that the drafter has saved in this step, its catching up aside."""
        if bill.alone:
            self._time(bill, pass_seconds)
        step = self.step_seconds = self._seconds(bill, 0)
        if not bill.allowed:
            return 0.0
        seconds = self._seconds(bill, bill.rows)
        spent = seconds + bill.own_seconds - bill.invested_seconds
        self.speculating.book(1 + bill.accepted / bill.streams - spent / step)

        # The drafter weighs its own time. The cap is for stalls of the machine.
        overhead = min((bill.own_seconds - bill.drafter_seconds) / step, 0.5)
        self.prospects.book(bill.expected_gain - overhead)

        saved = bill.invested_seconds - bill.drafter_seconds
        if bill.undrafted:
            without = self._seconds(bill, len(bill.undrafted.nodes))
            more = (bill.accepted - bill.undrafted_accepted) / bill.undrafted.tokens
            saved += without * (1 + more) - seconds
        self.drafting.book(saved / step)
        return saved

    def earn(self, seconds: float) -> None:
        if self.step_seconds:
            steps = seconds / self.step_seconds
            for account in (self.prospects, self.speculating, self.drafting, self.catching_up):
                account.earn(steps)

    def _time(self, bill: Bill, seconds: float) -> None:
        factor = max(seconds, 1e-9) / bill.seconds[bill.rows]
        if bill.rows:
            self._with_drafts.record(factor)
        elif self._has_baseline:
            self._plain.record(factor)
        else:
            self._plain, self._with_drafts = _Error(factor), _Error(factor)
            self._has_baseline = True

    def _seconds(self, bill: Bill, rows: int) -> float:
        plain = self._plain.factor * bill.seconds[0]
        return max(self._with_drafts.factor * bill.seconds[rows], plain) if rows else plain
