"""Finds the cached page that shares the most tokens with a given one."""

from bisect import bisect_left, insort

from surefoot.core.sequence import key_tokens


class PrefixIndex:
    """Cached pages by key: a hash of all earlier pages, followed by the page's own tokens.

    The keys are kept sorted, so the longest partial match of a key is one of its two neighbours.
    """

    def __init__(self) -> None:
        self._sorted: list[bytes] = []
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def longest(self, key: bytes) -> tuple[int, int]:
        """How many of the key's tokens some page begins with, and, if any, which page."""
        if key in self._pages:
            return key_tokens(key), self._pages[key]
        place = bisect_left(self._sorted, key)
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        matches = [(key_tokens(_common(key, other)), self._pages[other]) for other in neighbours]
        return max(matches, default=(0, -1))

    def add(self, page: int, key: bytes) -> bool:
        """Give a page its key, unless another page has all of those tokens."""
        self.discard(page)
        if self.longest(key)[0] == key_tokens(key):
            return False
        insort(self._sorted, key)
        self._pages[key], self._keys[page] = page, key
        return True

    def discard(self, page: int) -> None:
        if key := self._keys.pop(page, None):
            del self._sorted[bisect_left(self._sorted, key)], self._pages[key]


def _common(a: bytes, b: bytes) -> bytes:
    """Their common beginning."""
    length = min(len(a), len(b))
    difference = int.from_bytes(a[:length]) ^ int.from_bytes(b[:length])
    return a[: length - (difference.bit_length() + 7) // 8]
