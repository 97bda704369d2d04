"""An estimate of a replica's prefix cache, from what was sent there. The engine reports nothing."""

import time
from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from surefoot.core.batch import PAGE_SIZE
from surefoot.core.messages import Submit


def page_keys(submit: Submit, tokens: Sequence[int], known: Sequence[int] = ()) -> list[int]:
    """A hash for each full page of `tokens`, which also covers all that lies before the page.

    `known` are those of a prefix. A collision can cost only a cache miss, so the hash is weak.
    """
    images = defaultdict(list)
    for image in submit.images:
        images[image.start // PAGE_SIZE].append(image.key)
    keys = list(known)
    key = keys[-1] if keys else hash((submit.cache_salt, submit.adapter))
    for page in range(len(keys), len(tokens) // PAGE_SIZE):
        start = page * PAGE_SIZE
        keys.append(key := hash((key, *tokens[start : start + PAGE_SIZE], *images.get(page, ()))))
    return keys


@dataclass(slots=True)
class _Page:
    used_at: float
    uses: int = 0


class Prefixes:
    """Keeps as many pages as the engine has, and evicts as it does: least recently used first."""

    def __init__(self, pages: int = 0) -> None:
        self._capacity = pages
        self._pages: OrderedDict[int, _Page] = OrderedDict()

    def match(self, keys: Sequence[int]) -> int:
        """How many of the first pages are cached."""
        return bisect_left(keys, True, key=lambda key: key not in self._pages)

    def uses(self, key: int) -> int:
        """How many prompts have had this page as the last that was cached."""
        return self._pages[key].uses

    def evicts(self) -> tuple[int, float]:
        """What a new prefix would cost here: least with many free pages, and then with old ones."""
        oldest = next(iter(self._pages.values()), None)
        return len(self._pages) - self._capacity, oldest.used_at if oldest else 0.0

    def count_use(self, key: int) -> None:
        self._pages[key].uses += 1

    def add(self, keys: Sequence[int]) -> None:
        pages, now = self._pages, time.monotonic()
        for key in reversed(keys):  # So no page is evicted before those that follow it.
            if page := pages.get(key):
                page.used_at = now
                pages.move_to_end(key)
            else:
                pages[key] = _Page(now)
        while len(pages) > self._capacity:
            pages.popitem(last=False)

    def clear(self) -> None:
        self._pages.clear()
