"""Replies that are a series of messages, as gpt-oss and Muse write them.

A message is `<|start|>assistant`, a header, `<|message|>`, a body and an end marker. The header
names a channel, which makes the body thinking or text, or names the recipient of a call. The prompt
holds the first `<|start|>assistant`, and EOS stands in for the last end marker.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from surefoot.frontend.parsers.calls import CallGrammar
from surefoot.frontend.parsers.scanner import Reading, Scanner, Sink
from surefoot.frontend.parsers.tools import Tool, ToolFormat
from surefoot.frontend.parsers.writer import Writer
from surefoot.frontend.structured.builder import ANY_TEXT, GrammarBuilder, literal
from surefoot.frontend.text.stops import Headers, ReasoningMarkers

START, MESSAGE = "<|start|>", "<|message|>"
COMMENTARY = "commentary"  # The channel for text that comes before a call.
_ROLE = "assistant"
_WORD = re.compile(r"\w*")
_HEADER_STARTS = ("<|", "to=")
_CUT_HEADER = re.compile(r"(?:\s*(?:<\|\w+\|>\w*|to=[^\s<]*|to$|json))*")


@dataclass(frozen=True, kw_only=True)
class Channels:
    label: str  # What comes before a channel's name in a header.
    thought: str  # The channel of the thinking,
    answer: str  # and of the answer.
    thought_header: re.Pattern[str]  # Is found in the header of a message that is thinking.
    end: str
    calls: ToolFormat
    parallel: bool  # Whether the reply may go on after a call.
    # Gets a message's header. If that is a call's, reads the call and returns a sink for the rest.
    read_call: Callable[[str, Scanner, Writer, Mapping[str, Tool]], Reading[Sink | None]]
    call_grammar: Callable[[GrammarBuilder, CallGrammar], str]  # For a call, with its header.

    # Where the prompt ends: before a header, within a body, or after a message.
    place: Literal["header", "thought", "answer", "end"] = "header"
    separate: bool = True  # Otherwise the thinking is content, between `<think>` tags.

    @property
    def markers(self) -> tuple[str, ...]:
        return START, MESSAGE, self.end, *self.calls.markers

    @property
    def for_stops(self) -> ReasoningMarkers | None:
        if self.place == "answer":
            return None
        headers = Headers(_HEADER_STARTS, MESSAGE, self.thought_header)
        return ReasoningMarkers(START, self.end, self.place == "thought", headers)

    def after(self, prompt: str, separate: bool) -> "Channels":
        header, has_body, body = prompt.rpartition(START)[2].partition(MESSAGE)
        if not has_body:
            return replace(self, separate=separate)
        if body.endswith("|>"):
            return replace(self, separate=separate, place="end")
        is_thought = self._is_thought(header)
        return replace(self, separate=separate, place="thought" if is_thought else "answer")

    def budget_tokens(
        self, ids: Mapping[str, int], encode: Callable[[str], list[int]]
    ) -> tuple[int | None, int] | None:
        """As `Thinking.budget_tokens`. The opening is the first token of the channel's name."""
        if self.end not in ids:
            return None
        if self.place == "thought":
            return None, ids[self.end]
        headers = [encode(self.label + name) for name in (self.thought, self.answer)]
        differing = [ours for ours, other in zip(*headers, strict=False) if ours != other]
        # The engine looks for the opening among a reply's first three tokens.
        return (differing[0], ids[self.end]) if differing[0] in headers[0][:3] else None

    def read(self, text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
        """Read to the reply's end. A newline sets apart two thoughts, or two texts."""
        header = self.label + self.thought if self.place == "thought" else ""
        if self.place in ("header", "end"):
            header = yield from _read_header(text, out)
        seen = set()
        while True:
            sink = (yield from self.read_call(header, text, out, tools)) if tools else None
            out.content(text.drain())
            closing = ""
            if not sink and (yield from text.peek()):
                is_thought = self._is_thought(header)
                sink = out.reasoning if is_thought and self.separate else out.content
                sink("\n" if sink in seen else "")
                seen.add(sink)
                if is_thought and not self.separate:
                    sink("<think>")
                    closing = "</think>"
            marker = yield from text.until(sink or out.content, self.end, START)
            if not marker:
                return
            yield from text.spaces()
            text.drain()
            out.content(closing)
            header = yield from _read_header(text, out, has_start=marker == START)

    def grammar(self, builder: GrammarBuilder, answer: str, calls: CallGrammar | None) -> str:
        """An expression for a reply that thinks if it will, and then gives `answer` or calls."""
        options = [f"{self._header(builder, self.answer)} {answer}"] if answer else []
        to_next = builder.text(self.end + START + _ROLE)
        if calls:
            call = builder.rule(self.call_grammar(builder, calls))
            options.append(
                f"{call} ({to_next} {call})*" if calls.several and self.parallel else call
            )
        rest = f"({' | '.join(options)})"
        if self.place == "answer":
            return answer or f"{to_next} {rest}"
        if self.place == "thought":
            return f"{self._through_body(builder)} {rest}"
        thought = f"{self._header(builder, self.thought)} {self._through_body(builder)}"
        return f"{self._before_header(builder)} ({thought})? {rest}"

    def lazy_grammar(self, builder: GrammarBuilder, calls: CallGrammar | None) -> str:
        """An expression that leaves thinking and text free. Only the first message may think."""
        message = builder.reserve()
        body = builder.rule(f"{ANY_TEXT} | {self._through_body(builder)} {message}")
        options = [f"{self._header(builder, name)} {body}" for name in (self.answer, COMMENTARY)]
        if calls:
            goes_on = calls.several and self.parallel
            options.append(f"{self.call_grammar(builder, calls)} {body if goes_on else ''}")
        builder.define(message, " | ".join(options))
        if self.place in ("thought", "answer"):
            return body
        thought = f"{self._header(builder, self.thought)} {body}"
        return f"{self._before_header(builder)} ({thought} | {message})"

    def _is_thought(self, header: str) -> bool:
        return bool(self.thought_header.search(header))

    def _before_header(self, builder: GrammarBuilder) -> str:
        return builder.text(START + _ROLE) if self.place == "end" else ""

    def _header(self, builder: GrammarBuilder, channel: str) -> str:
        return f"{builder.text(self.label)} {literal(channel)} {builder.text(MESSAGE)}"

    def _through_body(self, builder: GrammarBuilder) -> str:
        """Any text, and what leads from it to the next header. The end marker may be missing."""
        ended = f"{builder.through(self.end)} {builder.text(START)}"
        return builder.rule(f"({ended} | {builder.through(START)}) {builder.text(_ROLE)}")


def _read_header(text: Scanner, out: Writer, has_start: bool = False) -> Reading[str]:
    """Empty if no header comes next. What follows one that is never closed is content."""
    yield from text.spaces()
    if has_start or (yield from text.take(START)):
        role = "" if (yield from text.sees("to=")) else (yield from text.run(_WORD))
        if role and not role.startswith(_ROLE):  # The model makes up another's turn.
            yield from text.until(lambda _: None)
    elif (yield from text.sees("to")) and (yield from text.ahead(3)) == "to":
        yield from text.take("to")  # The text was cut after Muse's first token.
    elif not (yield from text.sees_any(_HEADER_STARTS)):
        return ""
    pieces: list[str] = []
    is_closed = yield from text.until(pieces.append, MESSAGE)
    text.drain()
    header = "".join(pieces)
    if is_closed:
        return header
    out.content(_CUT_HEADER.sub("", header, count=1))
    return ""
