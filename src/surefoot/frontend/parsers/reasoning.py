"""The thinking with which a reply may begin."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.writer import Trailing, Writer
from surefoot.frontend.structured.builder import ANY_TEXT, GrammarBuilder
from surefoot.frontend.text.stops import ReasoningMarkers

_NEWLINES = re.compile(r"\n*")

# Thinking tokens for each reasoning effort, if the template ignores it. Higher ones have no bound.
EFFORT_TOKENS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192}


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str
    label: str = ""  # Follows the opening, and is no part of the thinking.
    begun: bool = False  # Whether the prompt has the opening.
    separate: bool = True  # Otherwise the thinking, with its markers, is content.

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing

    @property
    def for_stops(self) -> ReasoningMarkers:
        return ReasoningMarkers(self.opening, self.closing, self.begun)

    def after(self, prompt: str, separate: bool) -> "Thinking | None":
        """None if the prompt ends with the closing marker, as when thinking is turned off."""
        prompt = prompt.rstrip()
        if prompt.endswith(self.closing):
            return None
        begun = prompt.endswith((self.opening, self.opening + self.label))
        return replace(self, begun=begun, separate=separate)

    def read(self, text: Scanner, out: Writer) -> Reading[None]:
        spaces = yield from text.spaces()
        if not (yield from text.take(self.opening)) and not self.begun:
            text.drain()
            out.content(spaces)
        elif self.separate:
            if self.label and (yield from text.sees(self.label)):
                ahead = yield from text.ahead(len(self.label) + 1)
                if ahead.removeprefix(self.label) in ("", "\n", self.closing[0]):
                    yield from text.take(self.label)
            yield from text.run(_NEWLINES)
            text.drain()
            yield from text.until(Trailing(out.reasoning, "\n").write, self.closing)
            yield from text.run(_NEWLINES)
            text.drain()
        else:
            out.content(text.drain())
            yield from text.until(out.content, self.closing)
            out.content(text.drain())

    def budget_tokens(
        self, ids: Mapping[str, int], encode: Callable[[str], list[int]]
    ) -> tuple[int | None, int] | None:
        """The opening and closing of a `ThinkingBudget`. None if they are not single tokens."""
        if self.opening not in ids or self.closing not in ids:
            return None
        return None if self.begun else ids[self.opening], ids[self.closing]

    def grammar(self, builder: GrammarBuilder) -> str:
        """An expression for all that may come before the answer."""
        thought = rf"{builder.through(self.closing)} /\n{{0,2}}/"
        return thought if self.begun else f"({builder.text(self.opening)} {thought})?"

    def lazy_grammar(self, builder: GrammarBuilder, answer: str) -> str:
        """An expression for the whole reply, which may end anywhere in the thinking."""
        opening = builder.through(self.opening, r"/\s*/")
        thought = f"({ANY_TEXT} | {builder.through(self.closing)} {answer})"
        return thought if self.begun else f"{answer} | {opening} {thought}"


THINK_TAGS = Thinking("<think>", "</think>")
THINK_BRACKETS = Thinking("[THINK]", "[/THINK]")
THOUGHT_CHANNEL = Thinking("<|channel>", "<channel|>", "thought")  # Gemma 4
SEED_THINK = Thinking("<seed:think>", "</seed:think>")
