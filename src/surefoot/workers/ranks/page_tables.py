"""Followers keep the page tables of recent passes, so rank 0 sends only the pages that are new.

A span comes with the number of the span whose table it extends, counted from the last pass back,
or with -1. In a pipeline, a sequence returns only after the other steps in flight.
`Span.window_pages` is sent whole.
"""

from array import array
from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from surefoot.core.batch import Batch


class SentTables:
    """Rank 0's record of what the followers have."""

    def __init__(self, passes: int = 1) -> None:
        # A sequence keeps one list of pages, so that list's identity is a hint at which table it
        # extends. Comparing the contents decides.
        self._recent: deque[list[tuple[int, Sequence[int]]]] = deque(maxlen=passes)

    def shorten(self, batch: Batch) -> tuple[Batch, list[int]]:
        recent = list(enumerate([table for tables in self._recent for table in tables]))
        latest = {identity: (number, pages) for number, (identity, pages) in reversed(recent)}
        spans, extends = [], []
        for span in batch:
            number, known = latest.get(id(span.pages), (-1, ()))
            if span.pages[: len(known)] != known:
                number, known = -1, ()
            spans.append(replace(span, pages=span.pages[len(known) :]))
            extends.append(number)
        self._recent.appendleft([(id(span.pages), span.pages[:]) for span in batch])
        return spans, extends


class ReceivedTables:
    """A follower's page tables."""

    def __init__(self, passes: int = 1) -> None:
        """It must keep at least as many passes as rank 0 does."""
        self._recent: deque[list[array[int]]] = deque(maxlen=passes)

    def restore(self, batch: Batch, extends: list[int]) -> Batch:
        recent = [table for tables in self._recent for table in tables]
        tables = [
            array("i", span.pages) if number < 0 else recent[number] + array("i", span.pages)
            for span, number in zip(batch, extends, strict=True)
        ]
        self._recent.appendleft(tables)
        return [replace(span, pages=pages) for span, pages in zip(batch, tables, strict=True)]
