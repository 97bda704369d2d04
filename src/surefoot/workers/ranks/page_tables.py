"""Followers keep the page tables of the last pass, so rank 0 sends only the pages that are new.

A span comes with the number of the span in the last pass whose table it extends, or with -1.
`Span.window_pages` is sent whole.
"""

from array import array
from collections.abc import Sequence

from msgspec.structs import replace

from surefoot.core.batch import Batch


class SentTables:
    """Rank 0's record of what the followers have."""

    def __init__(self) -> None:
        # A sequence keeps one list of pages, so that list's identity is a hint at which table it
        # extends. Comparing the contents decides.
        self._last: dict[int, tuple[int, Sequence[int]]] = {}

    def shorten(self, batch: Batch) -> tuple[Batch, list[int]]:
        spans, extends = [], []
        for span in batch:
            number, known = self._last.get(id(span.pages), (-1, ()))
            if span.pages[: len(known)] != known:
                number, known = -1, ()
            spans.append(replace(span, pages=span.pages[len(known) :]))
            extends.append(number)
        self._last = {id(span.pages): (number, span.pages[:]) for number, span in enumerate(batch)}
        return spans, extends


class ReceivedTables:
    """A follower's page tables."""

    def __init__(self) -> None:
        self._last: list[array[int]] = []

    def restore(self, batch: Batch, extends: list[int]) -> Batch:
        self._last = [
            array("i", span.pages) if number < 0 else self._last[number] + array("i", span.pages)
            for span, number in zip(batch, extends, strict=True)
        ]
        return [replace(span, pages=pages) for span, pages in zip(batch, self._last, strict=True)]
