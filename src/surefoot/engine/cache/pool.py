"""The KV pages, and the prefix cache that lives in them."""

from collections import OrderedDict
from collections.abc import Reversible

from surefoot.engine.cache.prefix_index import Stems


class Pool:
    """A page is held by sequences, or else idle (cached under its stem) or blank.

    A full page is shared by reference. Of any other, computed slots can be copied.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        # How many slots of each page a draft has filled in its own KV. The pool only resets them.
        self.draft_marks = bytearray(size)
        self._holders: dict[int, int] = {}
        self._cached = Stems()
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._blank: list[int] = []
        self._touched = 0  # Pages from here on were never written, and take no memory yet.

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def find(self, stem: bytes) -> tuple[int, int]:
        """How many of the stem's tokens are cached, and, if any, in which page."""
        return self._cached.longest(stem)

    def is_idle(self, page: int) -> bool:
        return page in self._idle

    def allocate(self) -> int:
        """Hold a page for writing. One must be available."""
        if self._blank:
            page = self._blank.pop()
        elif self._touched < self.size:
            page = self._touched
            self._touched += 1
        else:
            page = self._evict()
        self._holders[page] = 1
        self.draft_marks[page] = 0
        return page

    def hold(self, page: int) -> None:
        """Share a cached page."""
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, pages: Reversible[int]) -> None:
        # The last page first: it is of no use once an earlier one has been evicted.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._cached:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def publish(self, page: int, stem: bytes) -> int:
        """Cache a full page. Returns the page now held: an equal one, if that came first."""
        if self._cached.add(page, stem):
            return page
        _, first = self.find(stem)
        self.hold(first)
        self.release([page])
        return first

    def publish_part(self, page: int, stem: bytes) -> None:
        """Cache the beginning of a page. Its holder may go on to fill it."""
        self._cached.add(page, stem)

    def flush(self) -> None:
        while self._idle:
            self._blank.append(self._evict())

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        self._cached.discard(page)
        return page
