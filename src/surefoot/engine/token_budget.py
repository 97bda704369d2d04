"""Sizes steps: by measured time, so that streams flow while prompts come in, and by memory."""

STEP_SECONDS = 0.5
_ROW_BLOCK = 32  # Matmuls work on whole blocks of rows, so a part of one costs as much.
LEAN_STEPS = 64  # Steps that must succeed before a shrunken step doubles again.


class Pacer:
    def __init__(self, max_rows: int) -> None:
        self._most_rows = self._max_rows = max_rows
        self._lean_steps = 0
        self._prompt_rows = 4.0 * _ROW_BLOCK
        self._stream_seconds = 0.0  # Of the last step that had no prompt in it.

    @property
    def lean(self) -> bool:
        """Whether memory has lately run out. Drafts are then the first thing to do without."""
        return self._lean_steps > 0

    def shrink(self, rows: int) -> None:
        """A step of this many rows has run out of memory."""
        self._max_rows = max(1, min(rows, self._max_rows) // 2)
        self._lean_steps = LEAN_STEPS

    def rows(self, streams: int) -> int:
        """How many rows the next step may have, if this many sequences await their next token."""
        if not streams:
            return self._max_rows
        blocks = (streams + max(int(self._prompt_rows), _ROW_BLOCK)) // _ROW_BLOCK
        return min(blocks * _ROW_BLOCK, self._max_rows)

    def record(self, prompt_rows: int, seconds: float) -> None:
        if self.lean:
            self._lean_steps -= 1
            if not self.lean:
                self._max_rows = min(2 * self._max_rows, self._most_rows)
                self._lean_steps = LEAN_STEPS * (self._max_rows < self._most_rows)
        if not prompt_rows:
            self._stream_seconds = seconds
            return
        # Where the streams alone fill a step, prompts get as much time again.
        allowed = max(STEP_SECONDS, 2 * self._stream_seconds)
        fitting = prompt_rows * allowed / max(seconds, 1e-6)
        # A small step is mostly fixed cost: that it was quick is no reason to shrink.
        self._prompt_rows = fitting if seconds > allowed else max(fitting, self._prompt_rows)
