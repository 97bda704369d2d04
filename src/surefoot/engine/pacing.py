"""Sizes prompt chunks by measured time, so that streams keep flowing while prompts come in."""

STEP_SECONDS = 0.5
_ROW_BLOCK = 32  # Matmuls work on whole blocks of rows, so a part of one costs as much.


class Pacer:
    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._prompt_rows = 4.0 * _ROW_BLOCK
        self._stream_seconds = 0.0  # Of the last step that had no prompt in it.

    def rows(self, streams: int) -> int:
        """How many rows the next step may have, if this many sequences await their next token."""
        if not streams:
            return self._max_rows
        blocks = (streams + max(int(self._prompt_rows), _ROW_BLOCK)) // _ROW_BLOCK
        return min(blocks * _ROW_BLOCK, self._max_rows)

    def record(self, prompt_rows: int, seconds: float) -> None:
        if not prompt_rows:
            self._stream_seconds = seconds
            return
        # Where the streams alone fill a step, prompts get as much time again.
        allowed = max(STEP_SECONDS, 2 * self._stream_seconds)
        fitting = prompt_rows * allowed / max(seconds, 1e-6)
        # A small step is mostly fixed cost: that it was quick is no reason to shrink.
        self._prompt_rows = fitting if seconds > allowed else max(fitting, self._prompt_rows)
