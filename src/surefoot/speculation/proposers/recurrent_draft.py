"""A draft model with recurrent layers, whose states follow the tokens that it has read."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from surefoot.core.batch import PAGE_SIZE, Span
from surefoot.core.sequence import Seq
from surefoot.speculation.proposers.draft_model import DraftModel
from surefoot.workers.worker import Ranker

if TYPE_CHECKING:
    from surefoot.engine.cache.states import StateCache


class RecurrentDraft(DraftModel):
    """It often lags the target, so it has states and snapshots of its own.

    Only real tokens move a state on. Accepted drafts are read again with the next step's root.
    """

    def __init__(
        self,
        runner: Ranker,
        marks: bytearray,
        scratch: range,
        max_chain_rows: int,
        states: "StateCache",
    ) -> None:
        super().__init__(runner, marks, scratch, max_chain_rows)
        self._states = states

    def backlog(self, seq: Seq) -> int | None:
        states = self._states
        if states.position(seq) is None and not states.fits(seq, self._filled(seq)):
            return None
        return super().backlog(seq)

    def forget(self, seq: Seq) -> None:
        self._states.release(seq)

    def flush(self) -> None:
        self._states.flush()

    def _filled(self, seq: Seq) -> int:
        return self._resumable(seq, super()._filled(seq))

    def _chain_start(self, seq: Seq) -> int | None:
        states, limit = self._states, min(super()._filled(seq), len(seq.tokens) - 1)
        if states.position(seq) != self._resumable(seq, limit):
            states.release(seq)
            if not states.fits(seq, start := states.resumable(seq, limit)):
                return None
            states.start(seq, start)
            # Sequences share the draft's KV only in whole pages.
            states.snapshot_at(seq, (seq.prompt_length - 1) // PAGE_SIZE * PAGE_SIZE)
        return states.position(seq)

    def _forward(self, spans: dict[Seq, Span]) -> None:
        states, with_states = self._states, {}
        for seq, span in spans.items():
            state, saves = (
                states.plan(seq, len(span.tokens)) if span.tokens else (states.slot(seq), [])
            )
            with_states[seq] = replace(span, state=state, saves=saves)
        try:
            super()._forward(with_states)
        except BaseException:
            for seq in spans:
                states.discard(seq)
            raise
        for seq, span in spans.items():
            states.advance(seq, span.start + len(span.tokens))

    def _resumable(self, seq: Seq, limit: int) -> int:
        """The last position, up to `limit`, for which it has a state."""
        own = self._states.position(seq)
        if own is not None and own <= limit:
            return own
        return self._states.resumable(seq, min(limit, len(seq.tokens) - 1))
