"""Finds stop strings and stop patterns in a growing text, and says how much of it is safe to send.

The text is examined after every token that could complete a stop, so nothing depends on how tokens
were grouped into steps. The tokens between are read together, when their text is asked for.
"""

import re
import time
from bisect import bisect_left
from collections.abc import Sequence, Set
from itertools import filterfalse
from typing import Any, NamedTuple

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.text.detokenizer import REPLACEMENT, Detokenizer
from surefoot.frontend.text.tokenizer import Tokenizer

FEW_STRINGS = 16  # Searching for this many costs about as much as detokenizing.
LOOKBEHIND = 64  # Characters that a pattern can see before its match.
# Each sample's budget of CPU time for patterns, which may backtrack without end.
PATTERN_SECONDS, PATTERN_SECONDS_PER_TOKEN = 0.25, 0.002


class Headers(NamedTuple):
    """Of the messages that make up a reply, as in Harmony."""

    starts: tuple[str, ...]
    end: str
    thought: re.Pattern[str]  # Is found in the header of a message that is reasoning.


class ReasoningMarkers(NamedTuple):
    """Delimit the reasoning with which a reply may begin. Stops apply only to what follows it."""

    opening: str
    closing: str
    begun: bool  # Whether the prompt ends with the opening.
    # With these, the opening and the closing are any message's, and any message may be reasoning.
    headers: Headers | None = None


class Match(NamedTuple):
    """Sorts so that the first to be complete wins, and of those the longest."""

    end: int
    start: int
    text: str


class Stops:
    """A request's stop strings and compiled patterns, shared by its samples."""

    def __init__(self, strings: Sequence[str], patterns: Sequence[Any], tokenizer: Tokenizer):
        self.strings = sorted(set(strings))
        self.patterns = patterns
        self.is_slow = bool(patterns) or len(self.strings) > FEW_STRINGS
        # The special tokens that a stop spells. They can match even if the output skips them.
        self.special_ids: Set[int] = set()
        for text in (*self.strings, *(each.pattern.replace("\\", "") for each in patterns)):
            self.special_ids |= tokenizer.special_ids.intersection(tokenizer.encode(text, False))
        self.longest = max(map(len, self.strings), default=0)
        # Only a token with one of these can complete a stop. None if any token might.
        self.last_characters: Set[str] | None = None
        if not self.is_slow and REPLACEMENT not in "".join(self.strings):
            texts = *self.strings, *map(tokenizer.token_text, self.special_ids)
            # A token that has part of a character reads as the replacement character.
            self.last_characters = {REPLACEMENT, *(text[-1] for text in texts)}

    def begin_with(self, text: str) -> bool:
        """Whether some string starts with `text`."""
        index = bisect_left(self.strings, text)
        return index < len(self.strings) and self.strings[index].startswith(text)


class StopFinder:
    """Follows one sample's tokens, with a text of its own, so that it can run in another thread.

    `safe` and `match` are positions in the sample's text, which lacks the `skipped` tokens.
    """

    def __init__(
        self,
        stops: Stops,
        tokenizer: Tokenizer,
        skipped: Set[int],
        continues: bool,
        min_tokens: int,
        reasoning: ReasoningMarkers | None,
    ) -> None:
        self.match: Match | None = None
        self.tokens = 0  # How many have been read. None is read after a match.

        self._stops = stops
        self._safe = 0
        self._token_text = tokenizer.token_text
        self._passed: list[int] = []  # Taken by `try_pass`, and not yet in the text.
        self._last_characters = stops.last_characters
        if reasoning and stops.last_characters:
            markers = reasoning.opening, reasoning.closing
            self._last_characters = {*stops.last_characters, *(each[-1] for each in markers)}
        self._min_tokens = min_tokens
        self._extra_ids = stops.special_ids & skipped  # In this text, but not in the sample's.
        # For each of them: where it ends in this text, and where it would be in the sample's.
        self._extras = [(0, 0)]
        skipped = skipped - self._extra_ids if self._extra_ids else skipped
        self._text = Detokenizer(tokenizer, skipped, continues)
        self._reader = _ReasoningReader(reasoning, self._text) if reasoning else None
        self._reasoning = self._reader  # None within the answer.
        self._answer_start = 0
        # No string, and no pattern, can match from before these positions.
        self._string_from = 0
        self._pattern_from = [0] * len(stops.patterns)
        self._ignored_end = 0  # Matches that end by here came within `min_tokens`.
        self._seconds_left = PATTERN_SECONDS

    @property
    def safe(self) -> int:
        """The text before this is no part of any stop to come."""
        if self._passed:
            self._read_passed()
            self._find_safe()
        return self._safe

    def try_pass(self, token: int) -> bool:
        """Takes the sample's next token, but only if it is plain that it completes no stop."""
        if (
            not self._last_characters
            or not self._last_characters.isdisjoint(self._token_text(token))
            or self.tokens < self._min_tokens
            # Between the reasoning and the answer, any token may release text that has a stop.
            or (self._reasoning and self._reasoning.state != "reasoning")
        ):
            return False
        self._passed.append(token)
        self.tokens += 1
        return True

    def read(self, tokens: Sequence[int], ends: bool) -> None:
        """Takes the sample's next tokens, and whether they are its last."""
        text = self._text
        for token in filterfalse(self.try_pass, tokens):
            if self._passed:
                self._read_passed()
            before, changed = text.length, text.extend([token])
            if token in self._extra_ids:
                self._extras.append((text.length, self._in_sample(before)))
            self.tokens += 1
            if self.tokens <= self._min_tokens:
                self._ignored_end = text.length
            if self._look(changed):
                return
        if ends and self._reasoning and self._reasoning.state == "undecided":
            self._reasoning.state = "answer"
            if self._look(0):
                return
        if not self._passed:
            self._find_safe()

    def _read_passed(self) -> None:
        tokens, self._passed = self._passed, []
        self._look(self._text.extend(tokens))

    def _find_safe(self) -> None:
        if self._reasoning:
            safe = min(self._text.settled, self._reasoning.at)
        else:
            safe = min(self._text.settled, self._string_from, *self._pattern_from)
        self._safe = self._in_sample(safe) if self._extra_ids else safe

    def _look(self, changed: int) -> bool:
        """Whether the text from `changed` on completes a stop."""
        matches: list[Match] = []
        if reasoning := self._reasoning:
            closing = reasoning.read()
            if closing and closing.text in self._stops.strings:  # Stop after the reasoning.
                matches.append(closing)
            elif reasoning.state == "answer":
                self._reasoning = None
                changed = self._answer_start = self._string_from = reasoning.at
                self._pattern_from = [changed] * len(self._pattern_from)
        if not self._reasoning:
            changed = max(changed, self._answer_start)
            matches += self._find_strings(changed)
            if self._stops.patterns:
                matches += self._find_patterns(changed)
            if self._reader and (closing := self._reader.leave_answer()):
                self._reasoning = self._reader
                matches = [each for each in matches if each.end <= closing.start or each == closing]
        if not matches or self.tokens <= self._min_tokens:
            return False
        end, start, text = min(matches)
        self.match = Match(self._in_sample(end), self._in_sample(start), text)
        return True

    def _in_sample(self, position: int) -> int:
        index = bisect_left(self._extras, (position + 1,))
        end, place = self._extras[index - 1]
        place += position - end
        return min(place, self._extras[index][1]) if index < len(self._extras) else place

    def _find_strings(self, changed: int) -> list[Match]:
        text, start = self._text, min(self._string_from, changed)  # Unsettled text may change.
        tail, old = text.read(start, text.length), max(changed, self._ignored_end) - start
        matches = []
        for string in self._stops.strings:
            if string in tail and (at := tail.find(string, max(old - len(string) + 1, 0))) >= 0:
                matches.append(Match(start + at + len(string), start + at, string))

        tail = tail[max(len(tail) - self._stops.longest, 0) :]
        while tail and not self._stops.begin_with(tail):
            tail = tail[1:]
        self._string_from = text.length - len(tail)
        return matches

    def _find_patterns(self, changed: int) -> list[Match]:
        starts = self._pattern_from = [min(start, changed) for start in self._pattern_from]
        offset = max(min(starts) - LOOKBEHIND, self._answer_start)
        window = self._text.read(offset, self._text.length)
        seconds = self._seconds_left + PATTERN_SECONDS_PER_TOKEN
        deadline = time.thread_time() + seconds
        matches = []
        try:
            for index in range(len(starts)):
                if match := self._find_pattern(index, window, offset, deadline):
                    matches.append(match)
        except TimeoutError:
            raise InvalidRequest("stop_regex takes too long to match.", "stop_regex") from None
        self._seconds_left = min(deadline - time.thread_time(), PATTERN_SECONDS)
        return matches

    def _find_pattern(self, index: int, window: str, offset: int, deadline: float) -> Match | None:
        pattern, start = self._stops.patterns[index], self._pattern_from[index]
        end = offset + len(window)
        cut = max(start - LOOKBEHIND - offset, 0)
        window, offset = window[cut:], offset + cut
        while True:
            if (seconds := deadline - time.thread_time()) <= 0:
                raise TimeoutError
            # A complete match is preferred to a partial one, wherever each of them starts.
            found = pattern.search(window, start - offset, partial=True, timeout=seconds)
            if not found or found.partial or offset + found.start() == end:
                self._pattern_from[index] = offset + found.start() if found else end
                return None
            if offset + found.end() > self._ignored_end:
                return Match(offset + found.end(), offset + found.start(), found[0])
            start = offset + found.start() + 1


class _ReasoningReader:
    """Finds where the answer starts, as the reply's parser will: after newlines, or a header."""

    def __init__(self, markers: ReasoningMarkers, text: Detokenizer) -> None:
        self.state = "reasoning" if markers.begun else "undecided"
        self.at = 0  # The answer, and the closing while it is awaited, start here or later.
        self._markers = markers
        self._text = text
        self._blank_end = 0  # Of the whitespace with which the text, or a message, begins.

    def read(self) -> Match | None:
        """Reads the new text. Returns the closing, if that has just been completed."""
        if headers := self._markers.headers:
            return self._read_messages(headers)
        opening, closing, *_ = self._markers
        text, found = self._text, None
        if self.state == "undecided":
            head = self._head()
            if head.startswith(opening):
                self.state, self.at = "reasoning", self._blank_end + len(opening)
            elif not opening.startswith(head):
                self.state = "answer"
        if self.state == "reasoning" and (found := self._find(closing)):
            self.state = "closed"
        if self.state == "closed":
            rest = text.read(self.at, text.length).lstrip("\n")
            self.at = text.length - len(rest)
            if rest:
                self.state = "answer"
        return found

    def leave_answer(self) -> Match | None:
        """The marker that ends the answer's message, if it has one and that has come."""
        return self._end_message() if self._markers.headers else None

    def _read_messages(self, headers: Headers) -> Match | None:
        found = self._end_message() if self.state == "reasoning" else None
        if self.state == "undecided":
            head = self._head()
            if self.at:  # Whitespace after a message is dropped.
                self.at = self._blank_end
            if head.startswith(headers.starts):
                self.state = "header"
            elif not any(start.startswith(head) for start in headers.starts):
                self.state = "answer"
        if self.state == "header" and self._find(headers.end):
            header = self._text.read(self._blank_end, self.at)
            self.state = "reasoning" if headers.thought.search(header) else "answer"
        return found

    def _end_message(self) -> Match | None:
        """The next message's opening ends one too, since the model may leave the closing out."""
        opening, closing, *_ = self._markers
        if found := self._find(closing, opening):
            self.state = "undecided" if found.text == closing else "header"
            self._blank_end = self.at
        return found

    def _head(self) -> str:
        """The text, or the message, without the whitespace with which it begins."""
        head = self._text.read(self._blank_end, self._text.length).lstrip()
        self._blank_end = self._text.length - len(head)
        return head

    def _find(self, *markers: str) -> Match | None:
        """Moves `at` past the first marker, or else to where one may yet start."""
        tail = self._text.read(self.at, self._text.length)
        if found := [(tail.index(marker), marker) for marker in markers if marker in tail]:
            index, marker = min(found)
            self.at += index + len(marker)
            return Match(self.at, self.at - len(marker), marker)
        tail = tail[-max(map(len, markers)) :]
        while not any(marker.startswith(tail) for marker in markers):
            tail = tail[1:]
        self.at = self._text.length - len(tail)
        return None
