"""Finds the page that goes on longest with given tokens."""

from bisect import bisect_left, insort

from surefoot.core.sequence import stem_tokens


class Stems:
    """Pages by their stems (see `Seq.stem`). Sorted, a stem's best match is its neighbour."""

    def __init__(self) -> None:
        self._sorted: list[bytes] = []
        self._pages: dict[bytes, int] = {}
        self._stems: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._stems

    def longest(self, stem: bytes) -> tuple[int, int]:
        """How many of the stem's tokens some page begins with, and, if any, which page."""
        if stem in self._pages:
            return stem_tokens(len(stem)), self._pages[stem]
        place = bisect_left(self._sorted, stem)
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        matches = [(stem_tokens(_common(stem, other)), self._pages[other]) for other in neighbours]
        return max(matches, default=(0, -1))

    def add(self, page: int, stem: bytes) -> bool:
        """Give a page its stem, unless another page has all of those tokens."""
        self.discard(page)
        if self.longest(stem)[0] == stem_tokens(len(stem)):
            return False
        insort(self._sorted, stem)
        self._pages[stem], self._stems[page] = page, stem
        return True

    def discard(self, page: int) -> None:
        if stem := self._stems.pop(page, None):
            del self._sorted[bisect_left(self._sorted, stem)], self._pages[stem]


def _common(a: bytes, b: bytes) -> int:
    """The length of their common beginning."""
    length = min(len(a), len(b))
    difference = int.from_bytes(a[:length]) ^ int.from_bytes(b[:length])
    return length - (difference.bit_length() + 7) // 8
