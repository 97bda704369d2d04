"""Reads text that is still arriving, so that a parser can be written as if it had all of it.

Each method is a generator, which yields when it needs more text. No decision depends on where the
pieces were cut, and text that has been read is never read again.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACES = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_OUTSIDE_STRINGS = re.compile(r'[^"{}\[\]<]*')
_SCALAR = re.compile(r"[\w.+-]*")


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._read: list[str] = []

    def extend(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def end(self) -> None:
        self._ended = True

    def drain(self) -> str:
        """What was read since the last drain and given to no sink. A failed parse hands it on."""
        text = "".join(self._read)
        self._read.clear()
        return text

    def peek(self) -> Reading[str]:
        """The next character, which stays unread. Empty at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def next(self) -> Reading[str]:
        """Read one character. Empty at the end."""
        yield from self.peek()
        return self._advance(1)

    def ahead(self, count: int) -> Reading[str]:
        """The next characters, which stay unread. Fewer at the end."""
        while len(self._text) - self._at < count and not self._ended:
            yield
        return self._text[self._at : self._at + count]

    def sees(self, literal: str) -> Reading[bool]:
        while True:
            ahead = self._text[self._at : self._at + len(literal)]
            if ahead == literal or self._ended or not literal.startswith(ahead):
                return ahead == literal
            yield

    def sees_any(self, literals: Iterable[str]) -> Reading[bool]:
        for literal in literals:
            if (yield from self.sees(literal)):
                return True
        return False

    def take(self, literal: str) -> Reading[bool]:
        """Read `literal` if it comes next."""
        if found := (yield from self.sees(literal)):
            self._advance(len(literal))
        return found

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Read a run of characters of one class."""
        pieces = []
        while self._at < len(self._text) or not self._ended:
            if self._at == len(self._text):  # As in `peek`, which would cost a generator per piece.
                yield
                continue
            match = characters.match(self._text, self._at)
            assert match, "the pattern must allow an empty run"
            pieces.append(self._advance(len(match[0]), sink))
            if self._at < len(self._text):
                break
        return "".join(pieces)

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def until(self, sink: Sink, *markers: str) -> Reading[str]:
        """Pass text to `sink` up to the first marker, which is read and returned, or to the end."""
        starts = "".join(re.escape(marker[0]) for marker in markers)
        plain = re.compile(f"[^{starts}]*" if markers else "(?s:.*)")
        while True:
            yield from self.run(plain, sink)
            for marker in markers:
                if (yield from self.take(marker)):
                    return marker
            if not self._advance(1, sink):
                return ""

    def json_value(self, sink: Sink | None = None) -> Reading[str]:
        """Read as far as one JSON value reaches, without checking it."""
        if (yield from self.peek()) not in ('"', "{", "["):
            return (yield from self.run(_SCALAR, sink))
        pieces: list[str] = []
        depth, in_string = 0, False
        # A tag outside of all strings means that the model left a bracket open.
        while (character := (yield from self.peek())) and character != "<":
            pieces.append(self._advance(1, sink))
            if character == "\\":
                yield from self.peek()
                pieces.append(self._advance(1, sink))
            elif character == '"':
                in_string = not in_string
            else:
                depth += 1 if character in "{[" else -1
            if not depth and not in_string:
                break
            pieces.append(
                (yield from self.run(_IN_STRING if in_string else _OUTSIDE_STRINGS, sink))
            )
        return "".join(pieces)

    def _advance(self, count: int, sink: Sink | None = None) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if text:
            (sink or self._read.append)(text)
        return text
