"""What each layer keeps between passes, and the memory that holds it.

Layers that keep the same kind of thing form a group, whose memory the engine hands out as one:

- Paged: keys and values for every token, under `Span.pages`.
- Windowed: the same for layers with a sliding window, under `Span.window_pages`.
- Recurrent: one state for a whole sequence, in the slot `Span.state`.

A layer that borrows another's keys and values keeps nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from surefoot.backends.ops import Backend, KVCache, Recurrent, RecurrentCache
from surefoot.core.batch import pages_for


class Paged(NamedTuple):
    kv_heads: int
    head_dim: int
    window: int | None = None
    latent_dim: int = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.kv_heads, self.head_dim, self.latent_dim


class Borrowed(NamedTuple):
    layer: int  # An earlier one, with the same window.


Kept = Paged | Borrowed | Recurrent
LayerCaches = tuple[Any, ...]  # One `KVCache` or `RecurrentCache` for each thing that is kept.


class GroupBytes(NamedTuple):
    """The size of one unit of each group, over all of its layers."""

    page: int = 0
    window_page: int = 0
    state: int = 0
    draft_row: int = 0  # What the recurrent layers keep of a draft row, to replay it.


def group_bytes(ops: Backend, keeps: Sequence[Sequence[Kept]]) -> GroupBytes:
    kept = [each for layer in keeps for each in layer]
    paged = [each for each in kept if isinstance(each, Paged)]
    recurrent = [each for each in kept if isinstance(each, Recurrent)]
    return GroupBytes(
        page=sum(ops.page_bytes(*p.shape) for p in paged if p.window is None),
        window_page=sum(ops.page_bytes(*p.shape) for p in paged if p.window),
        state=4 * sum(each.state_floats for each in recurrent),
        draft_row=4 * sum(each.row_floats for each in recurrent),
    )


def longest_window(keeps: Sequence[Sequence[Kept]]) -> int:
    """Zero if no layer has one."""
    windows = [each.window for layer in keeps for each in layer if isinstance(each, Paged)]
    return max(filter(None, windows), default=0)


class Caches:
    """One model's caches. Each starts with `scratch` slots for draft rows.

    Without `window_pages`, layers with a window lie under `Span.pages` like the rest.
    """

    def __init__(
        self,
        ops: Backend,
        keeps: Sequence[Sequence[Kept]],
        pages: int,
        scratch: int = 0,
        window_pages: int = 0,
        states: int = 1,
    ) -> None:
        self.layers: list[LayerCaches] = []
        self.paged: list[KVCache] = []
        self.windowed: list[KVCache] = []
        self.recurrent: list[RecurrentCache] = []

        def allocate(kept: Kept) -> Any:
            if isinstance(kept, Borrowed):
                return self.layers[kept.layer][0]
            if isinstance(kept, Recurrent):
                self.recurrent.append(ops.recurrent_cache(kept, states, scratch))
                return self.recurrent[-1]
            windowed = kept.window and window_pages
            group, size = (self.windowed, window_pages) if windowed else (self.paged, pages)
            group.append(ops.kv_cache(pages_for(scratch) + size, *kept.shape))
            return group[-1]

        for layer in keeps:
            self.layers.append(tuple(map(allocate, layer)))
