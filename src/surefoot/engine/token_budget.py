"""How many rows a step may have: few enough that streams keep flowing, and that memory lasts."""

_ROW_BLOCK = 32  # Matmuls work on whole blocks of rows, so part of a block costs as much.
RECOVERY_STEPS = 64  # After running out of memory, the limit doubles after this many good steps.


class TokenBudget:
    """While sequences decode, prompt chunks are sized so that a step takes about `step_seconds`."""

    def __init__(self, max_rows: int, step_seconds: float) -> None:
        self._configured_rows = self._max_rows = max_rows
        self._step_seconds = step_seconds
        self._steps_until_growth = 0
        self._prompt_rows = 4.0 * _ROW_BLOCK  # How many fit into that time, by the last measure.
        self._decode_seconds = 0.0  # Of the last step that had no prompt in it.

    @property
    def short_of_memory(self) -> bool:
        """Whether memory has lately run out. Steps then go without drafts."""
        return self._steps_until_growth > 0

    @property
    def can_shrink(self) -> bool:
        return self._max_rows > 1

    def shrink(self, rows: int) -> None:
        """A step of this many rows has run out of memory."""
        self._max_rows = max(1, min(rows, self._max_rows) // 2)
        self._steps_until_growth = RECOVERY_STEPS

    def rows(self, streams: int) -> int:
        """How many rows the next step may have, if this many sequences await their next token."""
        if not streams:
            return self._max_rows
        blocks = (streams + max(int(self._prompt_rows), _ROW_BLOCK)) // _ROW_BLOCK
        return min(blocks * _ROW_BLOCK, self._max_rows)

    def record(self, prompt_rows: int, seconds: float) -> None:
        """A step with this many rows of prompts took this long."""
        if self.short_of_memory:
            self._steps_until_growth -= 1
            if not self.short_of_memory:
                self._max_rows = min(2 * self._max_rows, self._configured_rows)
                if self._max_rows < self._configured_rows:
                    self._steps_until_growth = RECOVERY_STEPS
        if not prompt_rows:
            self._decode_seconds = seconds
            return
        # If decoding alone takes that long, prompts get as much time again.
        allowed = max(self._step_seconds, 2 * self._decode_seconds)
        fitting = prompt_rows * allowed / max(seconds, 1e-6)
        # A small step is mostly fixed cost, so a quick one is no reason to shrink the chunks.
        self._prompt_rows = fitting if seconds > allowed else max(fitting, self._prompt_rows)
