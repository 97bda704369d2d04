"""The rows of one forward pass."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from surefoot.core.images import Image

# Tokens per KV page. Slot `s` of the KV is token `s % PAGE_SIZE` of page `s // PAGE_SIZE`.
PAGE_SIZE = 32
ZERO_STATE = -1  # In place of a state's slot: the recurrent layers' state before the first token.


class Branch(Struct, frozen=True, gc=False):
    """A draft row: a token that may follow its span's chain, directly or through other drafts."""

    token: int
    # The scratch slots of its draft ancestors, oldest first, and then its own, which it writes.
    # The ancestors are rows of this span, or of an earlier pass of the same step.
    slots: Sequence[int]


class Span(Struct, frozen=True, gc=False):
    """The rows of one sequence: a chain, which may be empty, and then a tree of drafts.

    Chain row `i` is at position `start + i` and writes its KV into `pages`. A branch is at position
    `start + len(tokens) + len(branch.slots) - 1`.
    """

    pages: Sequence[int]  # Cover positions up to `start + len(tokens)`.
    start: int
    tokens: Sequence[int]  # The last may be a placeholder: see `Step`.
    branches: Sequence[Branch] = ()

    # If given, layers with a window use these in place of `pages`. Both are indexed by position,
    # but entries that lie wholly behind the window are stale, and must not be read.
    window_pages: Sequence[int] | None = None

    # For recurrent layers: the slot that holds their state after the tokens before `start`.
    state: int = ZERO_STATE
    # Pairs of a count of chain rows and the slot that gets the state after that many, in order.
    # Counts may repeat. Only the last slot may be `state` itself. If there are both a chain and
    # branches, the last pair is at the chain's end. Branches start from there, and change no state.
    saves: Sequence[tuple[int, int]] = ()

    # Ranges `[first, end)` of positions, each wholly within the chain, and no two overlapping. In
    # bidirectional layers, a row in such a range also sees the range's later rows.
    bidirectional: Sequence[tuple[int, int]] = ()

    rope_shift: int = 0  # A row is rotated as at its position minus this. Only M-RoPE needs it.
    images: Sequence[Image] = ()  # Those with tokens in the chain. No backend reads them.

    adapter: str = ""  # The digest of its LoRA adapter, if it has one.

    @property
    def rows(self) -> int:
        return len(self.tokens) + len(self.branches)

    def rope_shift_at(self, position: int) -> int:
        """`rope_shift` is that of the first row. It grows after each image."""
        return self.rope_shift + sum(
            each.rope_shift for each in self.images if each.end <= position
        )


# Rows are numbered span after span. No span reads a slot that another span of the batch writes.
Batch = Sequence[Span]


class Step(Struct, frozen=True):
    """The one command that a worker gets for a pass of the target.

    A negative token `~i` is a placeholder for draw `i` of the step before, which the worker still
    has on its device.
    """

    batch: Batch
    outputs: Sequence[int] = ()  # The rows to compute logits for.
    earlier_draws: int = 0  # How many draws that step had. Zero if there are no placeholders.


class Replay(Struct, frozen=True, gc=False):
    """Moves a recurrent state on by the accepted branches of a pass, given in order."""

    state: int
    slots: Sequence[int]  # The scratch slots of those branches.


def end_position(batch: Batch) -> int:
    """All of its rows' positions are below this."""
    ends = [
        s.start + len(s.tokens) + (max([len(b.slots) for b in s.branches]) if s.branches else 0)
        for s in batch
    ]
    return max(ends, default=0)


def single_rows(batch: Batch, rows: Sequence[int]) -> Batch:
    """Some rows of a batch, each as a span of its own, for layers that only read the KV."""
    places = [(span, index) for span in batch for index in range(span.rows)]
    spans = []
    for span, index in (places[row] for row in rows):
        chain = len(span.tokens)
        tokens = span.tokens[index : index + 1]
        branches = () if tokens else [span.branches[index - chain]]
        start = span.start + min(index, chain)
        row = Span(span.pages, start, tokens, branches, span.window_pages)
        images = [image for image in span.images if tokens and image.start <= start < image.end]
        spans.append(replace(row, rope_shift=span.rope_shift_at(start), images=images))
    return spans


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
