"""The page tables of one group of attention layers."""

from array import array
from collections.abc import Callable, Sequence

from surefoot.core.batch import PAGE_SIZE, pages_for
from surefoot.core.sequence import Seq
from surefoot.engine.cache.pool import Pool

CopySlots = Callable[[Sequence[int], Sequence[int]], None]


class PagedGroup:
    """The layers with full attention, or those with a sliding `window`.

    A running sequence holds the pages from the oldest that its next row can see. With a window,
    the earlier ones have been given back, and stay cached until they are evicted.
    """

    def __init__(self, pool: Pool, copy_slots: CopySlots, window: int = 0) -> None:
        self.pool = pool
        self._copy_slots = copy_slots
        self._window = window

    def table(self, seq: Seq) -> "array[int]":
        return seq.window_pages if self._window else seq.pages

    def cached_prefix(self, seq: Seq, limit: int) -> int:
        """How many of its first `limit` tokens are cached, without a gap."""
        index = 0
        while (tokens := self.pool.find(seq.page_key(index, limit))[0]) == PAGE_SIZE:
            index += 1
        return index * PAGE_SIZE + tokens

    def resumable(self, seq: Seq, limit: int) -> int:
        """The last position, up to `limit`, for which every token in the window is cached."""
        position, index = limit, pages_for(limit) - 1
        while index >= self._oldest_page(position):
            tokens, _ = self.pool.find(seq.page_key(index, position))
            if tokens < PAGE_SIZE:
                position = index * PAGE_SIZE + tokens
            index -= 1
        return position

    def fits(self, seq: Seq, position: int, spare: int) -> bool:
        """Whether it can resume at `position`, and leave `spare` pages available."""
        fresh = pages_for(self._needed(seq, position)) - position // PAGE_SIZE
        revived = sum(map(self.pool.is_evictable, self._cached_pages(seq, position)))
        return fresh + revived + spare <= self.pool.available

    def start(self, seq: Seq, position: int) -> None:
        """Share the whole pages before `position`, and copy the part of the next one."""
        index, part = divmod(position, PAGE_SIZE)
        _, source = self.pool.find(seq.page_key(index, position))
        cached, table = self._cached_pages(seq, position), self.table(seq)
        for page in cached:
            self.pool.hold(page)
        table.extend([0] * (index - len(cached)) + cached)
        self.extend(seq, self._needed(seq, position))
        # Copy now: `extend` may have evicted the source page, and the next pass could overwrite it.
        if part and source != table[index]:
            first, target = source * PAGE_SIZE, table[index] * PAGE_SIZE
            self._copy_slots(list(range(first, first + part)), list(range(target, target + part)))

    def make_ready(self, seq: Seq) -> bool:
        """Allocate what a running sequence must have before a step. False if pages run out."""
        needed = self._needed(seq, seq.computed)
        return self.extend(seq, needed) == needed

    def extend(self, seq: Seq, tokens: int) -> int:
        """Allocate pages for `tokens` tokens, while any are left. Returns how many have one."""
        table = self.table(seq)
        while len(table) * PAGE_SIZE < tokens and self.pool.available:
            table.append(self.pool.allocate())
        return min(tokens, len(table) * PAGE_SIZE)

    def copy_accepted(self, paths: list[tuple[Seq, list[int]]]) -> None:
        """Copy these scratch slots to the positions that follow each sequence's computed ones."""
        sources, targets = [], []
        for seq, slots in paths:
            table = self.table(seq)
            sources += slots
            for position in range(seq.computed, seq.computed + len(slots)):
                targets.append(table[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE)
        self._copy_slots(sources, targets)

    def publish_full(self, seq: Seq, index: int, key: bytes, merge: bool) -> None:
        table = self.table(seq)
        table[index] = self.pool.publish(table[index], key, merge)

    def publish_part(self, seq: Seq) -> None:
        index, part = divmod(seq.computed, PAGE_SIZE)
        if part:
            self.pool.publish_part(self.table(seq)[index], seq.page_key(index, seq.computed))

    def slide(self, seq: Seq, start: int) -> None:
        """Give back the pages that the window has left since position `start`."""
        behind = slice(self._oldest_page(start), self._oldest_page(seq.computed))
        self.pool.release(self.table(seq)[behind])

    def release(self, seq: Seq) -> None:
        table = self.table(seq)
        # The last page first, since it is of no use once an earlier one has been evicted.
        self.pool.release(reversed(table[self._oldest_page(seq.computed) :]))
        del table[:]

    def _needed(self, seq: Seq, position: int) -> int:
        # A window's pages come chunk by chunk, or a long prompt would need them all at once.
        return seq.chunk_ends(position + 1)[1] if self._window else len(seq.tokens)

    def _oldest_page(self, position: int) -> int:
        return max(position - self._window + 1, 0) // PAGE_SIZE if self._window else 0

    def _cached_pages(self, seq: Seq, position: int) -> list[int]:
        indices = range(self._oldest_page(position), position // PAGE_SIZE)
        return [self.pool.find(seq.page_key(index, position))[1] for index in indices]
