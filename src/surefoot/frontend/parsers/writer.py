"""Turns what a parser finds into events."""

import secrets
import string
from collections.abc import Callable, Container

from msgspec.structs import replace

from surefoot.frontend.parsers.events import Arguments, CallStart, Content, Event, Reasoning
from surefoot.frontend.parsers.literals import read_only_string, to_json
from surefoot.frontend.parsers.scanner import Reading, Scanner


def random_id(length: int) -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


class Trailing:
    """Passes text on, but holds back trailing `layout` characters until more text follows."""

    def __init__(self, sink: Callable[[str], None], layout: str) -> None:
        self._sink = sink
        self._layout = layout
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if body := text.rstrip(self._layout):
            self._held.append(body)
            self.flush()
        self._held.append(text[len(body) :])

    def flush(self) -> None:
        text = "".join(self._held)
        self.drop()
        if text:
            self._sink(text)

    def drop(self) -> None:
        self._held.clear()


class Writer:
    """`new_id` is None if the reply can hold no calls. `free_text` names the free-text tools."""

    def __init__(self, new_id: Callable[[], str] | None, free_text: Container[str]) -> None:
        self._free_text = free_text
        self._input: tuple[Scanner, Reading[None]] | None = None  # Of an open free-text call.
        self.calls = 0
        self._new_id = new_id
        self._events: list[tuple[Event, list[str]]] = []
        self._after_call = False
        self._arguments: list[str] = []  # The latest call's, as JSON.
        self._is_cut = False
        # Whitespace before a call, or after the last one, is dropped from the content.
        self._content = Trailing(self._write_content, string.whitespace if new_id else "")

    @property
    def has_cut_call(self) -> bool:
        return self._is_cut and self._after_call and not to_json("".join(self._arguments))

    def cut(self) -> None:
        """The model did not end the text, so its end closes no call, and is no text after one."""
        self._is_cut = True
        self._input = None  # What it holds back is punctuation, or half an escape.

    def reasoning(self, text: str) -> None:
        if text:
            self._end_input()
            self._add(Reasoning(""), text)

    def content(self, text: str) -> None:
        if not (self._is_cut and self._after_call):
            self._content.write(text)

    def call(self, name: str) -> None:
        assert self._new_id
        self._end_input()
        self._content.drop()
        self._arguments.clear()
        if is_free_text := name in self._free_text:
            scanner = Scanner()
            self._input = scanner, read_only_string(scanner, self._write_arguments)
        self._events.append((CallStart(self.calls, self._new_id(), name, is_free_text), []))
        self._after_call = True
        self.calls += 1

    def arguments(self, text: str) -> None:
        if self._is_cut:
            return
        self._arguments.append(text)
        if self._input:
            scanner, reading = self._input
            scanner.extend(text)
            if next(reading, True):  # The string has ended, and the rest is punctuation.
                self._input = Scanner(), reading
        else:
            self._write_arguments(text)

    def finish(self) -> None:
        self._end_input()
        if not self._after_call:
            self._content.flush()

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return [
            event if isinstance(event, CallStart) else replace(event, text="".join(pieces))
            for event, pieces in events
        ]

    def _end_input(self) -> None:
        if self._input:
            scanner, reading = self._input
            scanner.end()
            next(reading, None)
            self._input = None

    def _write_arguments(self, text: str) -> None:
        self._add(Arguments(self.calls - 1, ""), text)

    def _write_content(self, text: str) -> None:
        self._end_input()
        self._after_call = False
        self._add(Content(""), text)

    def _add(self, kind: Event, text: str) -> None:
        if not text:
            return
        if not self._events or self._events[-1][0] != kind:
            self._events.append((kind, []))
        self._events[-1][1].append(text)
