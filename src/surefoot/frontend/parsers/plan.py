"""From a chat request's tools and response format to its constraint and its parser."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.parsers.calls import only_calls, text_or_calls
from surefoot.frontend.parsers.formats import find_thinking, find_tool_format
from surefoot.frontend.parsers.llama import PLAIN_JSON
from surefoot.frontend.parsers.parser import ReplyParser
from surefoot.frontend.parsers.tools import Tool
from surefoot.frontend.structured import limits
from surefoot.frontend.structured.builder import GrammarBuilder
from surefoot.frontend.structured.params import Compiled, StructuredOutputsParams

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

ToolChoice = Literal["none", "auto", "required"] | Tool


@dataclass(frozen=True)
class ReplyPlan:
    constraint: StructuredOutputsParams | None
    keep_token_ids: list[int]  # Markers that the parser must see, though they may be special.
    parser: Callable[[], ReplyParser]  # Each choice needs its own.


class ReplyFormat:
    """How one model thinks and calls tools."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        chat_template: str | None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        template = chat_template or ""
        self._tokens: dict[str, int] = tokenizer.get_added_vocab()
        self._form = find_tool_format(tool_call_parser, template, self._tokens) or PLAIN_JSON
        self._thinking = find_thinking(reasoning_parser, template)
        self._warned = False

    def plan(
        self,
        prompt: str,
        tools: Sequence[Tool] = (),
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        constraint: StructuredOutputsParams | None = None,
        separate_reasoning: bool = True,
    ) -> ReplyPlan:
        """Plan the reply to a rendered prompt. This compiles a grammar, so it may take a while."""
        tools = _callable(tools, tool_choice)
        thinking = self._thinking.after(prompt, separate_reasoning) if self._thinking else None
        if tools and tool_choice == "auto":
            self._warn_of_unknown_format()

        builder = GrammarBuilder(self._tokens)
        try:
            several = parallel_tool_calls and not isinstance(tool_choice, Tool)
            answer = self._answer(builder, tools, tool_choice != "auto", several, constraint)
            if answer:
                thought = thinking.grammar(builder) if thinking else ""
                constraint = Compiled(grammar=builder.compile(f"{thought} ({answer})"))
        except InvalidRequest as error:
            at_fault = (
                "tools" if not constraint or "of the tool" in str(error) else "response_format"
            )
            raise InvalidRequest(str(error), at_fault) from None

        markers = [*self._form.markers] if tools else []
        markers += [thinking.opening, thinking.closing] if thinking else []
        return ReplyPlan(
            constraint,
            [self._tokens[marker] for marker in markers if marker in self._tokens],
            partial(
                ReplyParser,
                thinking,
                self._form if tools else None,
                {tool.name: tool for tool in tools},
            ),
        )

    def _answer(
        self,
        builder: GrammarBuilder,
        tools: Sequence[Tool],
        must_call: bool,
        several: bool,
        constraint: StructuredOutputsParams | None,
    ) -> str | None:
        """An expression for what follows the thinking. None if that is free."""
        if not tools:
            return builder.constraint(constraint) if constraint else None
        if must_call:
            return only_calls(builder, self._form, tools, several, forced=True)
        if constraint:
            calls = only_calls(builder, self._form, tools, several, forced=False)
            # A call that is bare JSON can stand only beside JSON of the same layout.
            answer = builder.constraint(constraint, one_line=not self._form.follows_text)
            return f"{answer} | {calls}"
        if not several or any(tool.strict for tool in tools):
            return text_or_calls(builder, self._form, tools, several)
        return None

    def _warn_of_unknown_format(self) -> None:
        if self._form is PLAIN_JSON and not self._warned:
            self._warned = True
            logger.warning(
                "The chat template has no known format for tool calls, so only a reply of the form "
                '{"name": ..., "arguments": ...} counts as a call. --tool-call-parser names one.'
            )


def _callable(tools: Sequence[Tool], choice: ToolChoice) -> Sequence[Tool]:
    """The tools that the reply may call."""
    if len(tools) > limits.MAX_TOOLS:
        raise InvalidRequest(f"A request may have at most {limits.MAX_TOOLS:,} tools.", "tools")
    if not all(tool.name for tool in tools):
        raise InvalidRequest("Each tool needs a name.", "tools")
    if isinstance(choice, Tool):
        if named := [tool for tool in tools if tool.name == choice.name]:
            return named[:1]
        raise InvalidRequest(
            f"tool_choice names {choice.name[:80]!r}, which is not among the tools.", "tool_choice"
        )
    if choice == "required" and not tools:
        raise InvalidRequest("tool_choice is required, but there are no tools.", "tool_choice")
    return () if choice == "none" else tools
