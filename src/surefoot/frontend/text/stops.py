"""Finds stop strings and stop patterns in a growing text, and says how much of it is safe to send.

The text is examined after every token, so nothing depends on how tokens were grouped into steps.
"""

import math
import re
import time
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.text.detokenizer import Detokenizer

MAX_REPEATS = 20_000  # A pattern is compiled with its repeats written out.
LOOKBEHIND = 64  # Characters that a pattern can see before its match.
# Patterns run between all requests' steps, so each sample has a budget of CPU time for them.
PATTERN_SECONDS, PATTERN_SECONDS_PER_TOKEN = 0.25, 0.002


class Match(NamedTuple):
    """Sorts so that the first to be complete wins, and of those the longest."""

    end: int
    start: int
    text: str


class Stops:
    """A request's stop conditions, shared by its samples."""

    def __init__(self, strings: Sequence[str], patterns: Sequence[str]) -> None:
        self.strings = sorted(strings)
        self.patterns = [_compile(pattern) for pattern in patterns]

    def begin_with(self, text: str) -> bool:
        """Whether some string starts with `text`."""
        index = bisect_left(self.strings, text)
        return index < len(self.strings) and self.strings[index].startswith(text)


def _compile(pattern: str) -> Any:
    import regex  # type: ignore[import-untyped]  # Unlike `re`, it finds partial matches.

    def refuse(why: str) -> InvalidRequest:
        return InvalidRequest(f"The stop_regex {pattern[:80]!r} {why}.", "stop_regex")

    if re.search(r"\(\?\w*[xr]", pattern):
        raise refuse("uses the verbose or the reverse flag, which are not supported")
    counts = [max(int(count), 1) for count in re.findall(r"\{(\d+)", pattern)]
    if math.prod(counts) * 2 ** len(re.findall(r"\)[+{]", pattern)) > MAX_REPEATS:
        raise refuse(f"repeats too much: its counts may multiply to {MAX_REPEATS} at most")
    try:
        compiled = regex.compile(pattern, cache_pattern=False)
        if compiled.match("", timeout=PATTERN_SECONDS):
            raise refuse("matches the empty text, so it would stop at once")
    except InvalidRequest:
        raise
    except Exception as error:  # Its parser also raises KeyError, RecursionError and others.
        raise refuse(f"is not valid: {error}") from None
    return compiled


class StopFinder:
    """Follows one sample's text."""

    def __init__(self, stops: Stops, text: Detokenizer) -> None:
        self._stops = stops
        self._text = text
        # No string, and no pattern, can match from before these positions.
        self._string_from = 0
        self._pattern_from = [0] * len(stops.patterns)
        self._passed = 0  # Matches that end by here came too early to count.
        self._seconds_left = PATTERN_SECONDS

    @property
    def safe(self) -> int:
        """The text before this is no part of any stop to come."""
        return min([self._text.settled, self._string_from, *self._pattern_from])

    def find(self, changed: int, too_early: bool) -> Match | None:
        """The stop, if any, that the text from `changed` on completes. Call it after each token."""
        if too_early:
            self._passed = self._text.length
        self._string_from = min(self._string_from, changed)  # Unsettled text may have changed.
        matches = self._find_strings(changed)
        if self._stops.patterns:
            self._pattern_from = [min(start, changed) for start in self._pattern_from]
            matches += self._find_patterns()
        return None if too_early else min(matches, default=None)

    def _find_strings(self, changed: int) -> list[Match]:
        text, start = self._text, self._string_from
        tail = text.read(start, text.length)
        matches = []
        for string in self._stops.strings:
            at = tail.find(string, max(changed - start - len(string) + 1, 0))
            if at >= 0:
                matches.append(Match(start + at + len(string), start + at, string))

        while tail and not self._stops.begin_with(tail):
            tail = tail[1:]
        self._string_from = text.length - len(tail)
        return matches

    def _find_patterns(self) -> list[Match]:
        deadline = time.thread_time() + self._seconds_left + PATTERN_SECONDS_PER_TOKEN
        try:
            found = [self._find_pattern(i, deadline) for i in range(len(self._pattern_from))]
        except TimeoutError:
            raise InvalidRequest("stop_regex takes too long to match.", "stop_regex") from None
        self._seconds_left = min(deadline - time.thread_time(), PATTERN_SECONDS)
        return [match for match in found if match]

    def _find_pattern(self, index: int, deadline: float) -> Match | None:
        def search(start: int, partial: bool) -> Match | None:
            if (seconds := deadline - time.thread_time()) <= 0:
                raise TimeoutError
            pattern = self._stops.patterns[index]
            found = pattern.search(window, start - offset, partial=partial, timeout=seconds)
            return Match(offset + found.end(), offset + found.start(), found[0]) if found else None

        start, end = self._pattern_from[index], self._text.length
        offset = max(start - LOOKBEHIND, 0)
        window = self._text.read(offset, end)
        while start < end and (match := search(start, partial=False)):
            if match.end > self._passed:
                return match
            start = match.start + 1
        match = search(min(start, end), partial=True)
        self._pattern_from[index] = match.start if match else end
        return None
