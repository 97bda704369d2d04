"""The KV pages, and the prefix cache that lives in them."""

from collections import OrderedDict
from collections.abc import Iterable

from surefoot.engine.cache.prefix_index import PrefixIndex


class Pool:
    """A page is held by sequences, or evictable (cached, with no holder), or free.

    A full page is shared by reference. A partly filled one is shared by copying its slots.
    """

    def __init__(self, size: int, first: int = 0) -> None:
        """The pages' ids start at `first`."""
        self.size = size
        self._end = first + size
        # How many slots of each page a draft has filled in its own KV. The pool only resets them.
        self.draft_marks = bytearray(self._end)
        self._ref_counts: dict[int, int] = {}
        self._cached = PrefixIndex()
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._free: list[int] = []
        self._never_used = first  # Pages from this one on are unwritten, so take no memory yet.

    @property
    def held(self) -> int:
        return len(self._ref_counts)

    @property
    def available(self) -> int:
        return self.size - len(self._ref_counts)

    def find(self, key: bytes) -> tuple[int, int]:
        """How many of the key's tokens are cached, and, if any, in which page."""
        return self._cached.longest(key)

    def is_evictable(self, page: int) -> bool:
        return page in self._evictable

    def allocate(self) -> int:
        """Hold a page for writing. One must be available."""
        if self._free:
            page = self._free.pop()
        elif self._never_used < self._end:
            page = self._never_used
            self._never_used += 1
        else:
            page = self._evict()
        self._ref_counts[page] = 1
        self.draft_marks[page] = 0
        return page

    def hold(self, page: int) -> None:
        """Share a cached page."""
        self._evictable.pop(page, None)
        self._ref_counts[page] = self._ref_counts.get(page, 0) + 1

    def release(self, pages: Iterable[int]) -> None:
        """Of those that stay cached, the first given is the first evicted."""
        for page in pages:
            self._ref_counts[page] -= 1
            if self._ref_counts[page] == 0:
                del self._ref_counts[page]
                if page in self._cached:
                    self._evictable[page] = None
                else:
                    self._free.append(page)

    def publish(self, page: int, key: bytes, merge: bool = True) -> int:
        """Cache a full page. Returns the page now held: with `merge`, an earlier equal one."""
        if self._cached.add(page, key) or not merge:
            return page
        _, first = self.find(key)
        self.hold(first)
        self.release([page])
        return first

    def publish_part(self, page: int, key: bytes) -> None:
        """Cache the beginning of a page. Its holder may go on to fill it."""
        self._cached.add(page, key)

    def flush(self) -> None:
        while self._evictable:
            self._free.append(self._evict())

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        self._cached.discard(page)
        return page
