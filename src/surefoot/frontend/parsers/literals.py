"""Strings and other values, written as JSON or as Python prints them, read while they stream."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from surefoot.frontend.parsers.scanner import Reading, Scanner, Sink

_QUOTES = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_WORD = re.compile(r"[\w.+-]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_BRACKETS = {"(": "[", "[": "[", "{": "{", ")": "]", "]": "]", "}": "}"}
_REPLACEMENT = "\ufffd"


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaping(sink: Sink) -> Sink:
    """A sink for text, which passes it on as the inside of a JSON string."""
    return lambda text: sink(quote(text)[1:-1])


def read_string(text: Scanner, sink: Sink) -> Reading[bool]:
    """Pass on the text of the string that comes next, and say whether the string was closed."""
    mark = yield from text.next()
    while True:
        yield from text.run(_QUOTES[mark], sink)
        if (character := (yield from text.next())) != "\\":
            return character == mark
        sink((yield from _read_escape(text)))


def _read_escape(text: Scanner) -> Reading[str]:
    """As in Python, an unknown escape keeps its backslash."""
    letter = yield from text.next()
    if letter not in _HEX_DIGITS:
        return _ESCAPES.get(letter, "\\" + letter)
    digits = yield from text.ahead(_HEX_DIGITS[letter])
    if not re.fullmatch(f"[0-9a-fA-F]{{{_HEX_DIGITS[letter]}}}", digits):
        return "\\" + letter
    yield from text.take(digits)
    code = int(digits, 16)
    if 0xD800 <= code < 0xDC00:  # JSON writes a character past U+FFFF as two escapes.
        low = yield from text.ahead(6)
        if re.fullmatch(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}", low):
            yield from text.take(low)
            return str(json.loads(f'"\\u{code:04x}{low}"'))
    return _REPLACEMENT if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)


def read_literal(text: Scanner, sink: Sink) -> Reading[bool]:
    """Pass on one value as JSON, without checking it, and say whether it reached its end."""
    depth, comma = 0, ""  # A comma waits for what follows, since Python allows a trailing one.
    while True:
        yield from text.spaces()
        character = yield from text.peek()
        if not character or (not depth and character in ",)]}"):
            return False
        if character == ",":
            yield from text.next()
            comma = ", "
            continue
        sink("" if character in ")]}" else comma)
        comma = ""
        if character in _QUOTES:
            sink('"')
            if not (yield from read_string(text, escaping(sink))):
                return False
            sink('"')
        elif word := (yield from text.run(_WORD)):
            word = _PYTHON_WORDS.get(word, word)
            sink(quote(word) if depth and (yield from text.sees(":")) else word)
            if depth and (yield from text.spaces()) and (yield from text.peek()) not in ",)]}":
                sink(" ")  # Or "1 2" would become 12.
        else:
            yield from text.next()
            sink(": " if character == ":" else _BRACKETS.get(character, character))
            depth += (character in "([{") - (character in ")]}")
        if not depth:
            return True


def to_json(value: str) -> str | None:
    """The JSON for a text that is one whole value. None if it is not."""
    text, pieces = Scanner(), list[str]()
    text.extend(value)
    text.end()

    def read() -> Reading[None]:
        yield from read_literal(text, pieces.append)
        yield from text.until(pieces.append)

    def spellings() -> Iterator[str]:
        yield value
        next(read(), None)
        yield "".join(pieces)

    for spelt in spellings():
        with suppress(ValueError, RecursionError):
            json.dumps(json.loads(spelt), allow_nan=False)
            return spelt.strip()
    return None


def read_only_string(text: Scanner, sink: Sink) -> Reading[None]:
    """Pass on the text of `{"key": "text"}`. What has another form is passed on as it is."""
    if (yield from text.take("{")):
        yield from text.spaces()
        yield from text.json_value()
        yield from text.spaces()
        yield from text.take(":")
        yield from text.spaces()
        if (yield from text.sees('"')):
            yield from read_string(text, sink)
            return
    sink(text.drain())
    yield from text.until(sink)
