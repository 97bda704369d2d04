"""Bounds the time that speculation can lose, whatever was predicted."""

_FIRST_PASSES = 8  # The balance at start, in passes of one row, so a few misses do not empty it.
_LOSS_SHARE = 0.01  # Of the engine's time.
_SAVED_STEPS = 32  # Savings are capped at this many plain steps, so old gains excuse few losses.


class LossBudget:
    """The seconds that speculation may still lose. Its owner stops while `seconds` is negative.

    A stall of the machine looks like a large loss, and should not stop speculation for long. So
    the balance never falls lower than the largest earlier overdraft. A first one of 5 s leaves it
    at 0, a second of 5 s at -5, and a third of 7 s at -5 too. That ignores 7 s in all: never
    more than the largest overdraft.
    """

    def __init__(self, pass_seconds: float, scale: float = 1.0) -> None:
        self.seconds = scale * _FIRST_PASSES * pass_seconds
        self._share = scale * _LOSS_SHARE
        self._largest_overdraft = 0.0

    def add(self, gain: float) -> None:
        """This many seconds were saved, or lost if the number is negative."""
        balance = self.seconds + gain
        self.seconds = max(balance, -self._largest_overdraft)
        self._largest_overdraft = max(self._largest_overdraft, -balance)

    def end_step(self, seconds: float, plain_seconds: float, owed: float) -> None:
        """Add a share of a step's `seconds`, and cap the savings.

        `owed` seconds have been spent but not yet charged, so the cap leaves room for them.
        """
        self.seconds += self._share * seconds
        surplus = self.seconds - owed - _SAVED_STEPS * plain_seconds
        if surplus > 0:
            self.seconds -= surplus
            # Once savings beyond the cap have made up for a stall, another can be ignored.
            self._largest_overdraft = max(self._largest_overdraft - surplus, 0.0)
