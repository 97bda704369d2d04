"""Bounds the time that speculation can lose, whatever was predicted."""

_FIRST_PASSES = 8  # The balance at start, in passes of one row. It outlasts some bad luck.
_LOSS_SHARE = 0.01  # Of the engine's time.
_SAVED_STEPS = 32  # Savings are capped at this many plain steps, so old gains excuse few losses.


class LossBudget:
    """The seconds that may still be lost. Whatever it pays for stops while it is overdrawn.

    An overdraft counts only up to the size of the largest earlier one. So one stall of the machine
    does not stop speculation for long, and all that is ever ignored adds up to one overdraft.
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
        """Add a share of a step's `seconds`. `owed` has been spent, and will be charged later."""
        self.seconds += self._share * seconds
        surplus = self.seconds - owed - _SAVED_STEPS * plain_seconds
        if surplus > 0:
            self.seconds -= surplus
            # Once savings beyond the cap have made up for a stall, another can be ignored.
            self._largest_overdraft = max(self._largest_overdraft - surplus, 0.0)
