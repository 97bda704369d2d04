"""From a chat request's tools and response format to its constraint and its parser."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from surefoot.core.errors import InvalidRequest
from surefoot.core.messages import ThinkingBudget
from surefoot.frontend.parsers.calls import CallGrammar
from surefoot.frontend.parsers.channels import START, Channels
from surefoot.frontend.parsers.formats import find_formats
from surefoot.frontend.parsers.formats.llama import PLAIN_JSON
from surefoot.frontend.parsers.parser import ReplyParser
from surefoot.frontend.parsers.reasoning import EFFORT_TOKENS, Thinking
from surefoot.frontend.parsers.tools import Tool
from surefoot.frontend.structured import limits
from surefoot.frontend.structured.builder import GrammarBuilder, exceeds_lexer_limit
from surefoot.frontend.structured.params import Compiled, StructuredOutputsParams
from surefoot.frontend.text.stops import ReasoningMarkers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_CACHED_GRAMMARS = 32

ToolChoice = Literal["none", "auto", "required"] | Tool


@dataclass(frozen=True)
class ReplyPlan:
    constraint: StructuredOutputsParams | None
    keep_token_ids: list[int]  # Markers that the parser must see, though they may be special.
    parser: Callable[[], ReplyParser]  # Each choice needs its own.
    thinking_budget: ThinkingBudget | None
    reasoning: ReasoningMarkers | None  # For stop strings, which apply to the answer alone.


class ReplyFormat:
    """How one model thinks and calls tools."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        chat_template: str | None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        constrain_tool_calls: bool = True,
    ) -> None:
        self._constrain_tool_calls = constrain_tool_calls
        self._parser_is_named = bool(tool_call_parser)
        self._template = template = chat_template or ""
        self._tokens: dict[str, int] = tokenizer.get_added_vocab()
        self._tokenizer = tokenizer
        self._form, self._thinking = find_formats(
            template, self._tokens, tool_call_parser, reasoning_parser
        )
        self._warnings: set[str] = set()
        self._grammars: dict[bytes, Compiled | None] = {}

    def plan(
        self,
        prompt: str,
        tools: Sequence[Tool] = (),
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        constraint: StructuredOutputsParams | None = None,
        separate_reasoning: bool = True,
        effort: str | None = None,
        thinking_tokens: int | None = None,
    ) -> ReplyPlan:
        """Plan the reply to a rendered prompt. This compiles a grammar, so it may take a while."""
        tools = _callable(tools, tool_choice)
        thinking = self._thinking.after(prompt, separate_reasoning) if self._thinking else None
        if tools and self._parser_is_named and "tools" not in self._template:
            self._warn_once(
                "The chat template leaves tools out, so the model knows only those that a message "
                "describes. --chat-template supplies another template."
            )
        if tools and tool_choice == "auto" and self._form is PLAIN_JSON:
            self._warn_once(
                "The chat template has no known format for tool calls, so only a reply of the form "
                '{"name": ..., "arguments": ...} counts as a call. --tool-call-parser names one.'
            )

        budget = self._budget(thinking, effort, thinking_tokens)
        must_call = bool(tools) and tool_choice != "auto"
        several = parallel_tool_calls and not isinstance(tool_choice, Tool)
        # A budget ends one message, and only a grammar keeps the next from being a thought too.
        is_bounded = bool(budget) and isinstance(thinking, Channels)
        try:
            constraint = self._cached_constraint(
                thinking, is_bounded, tools, must_call, several, constraint
            )
        except InvalidRequest as error:
            at_fault = (
                "tools" if not constraint or "of the tool" in str(error) else "response_format"
            )
            raise InvalidRequest(str(error), at_fault) from None
        except RecursionError:
            at_fault = "tools" if tools else "response_format"
            raise InvalidRequest("A schema is nested too deeply.", at_fault) from None

        markers = {*(self._form.markers if tools else ()), *(thinking.markers if thinking else ())}
        return ReplyPlan(
            constraint,
            sorted(self._tokens[marker] for marker in markers if marker in self._tokens),
            partial(
                ReplyParser,
                thinking,
                self._form if tools else None,
                {tool.name: tool for tool in tools},
            ),
            budget,
            thinking.for_stops if thinking else None,
        )

    def _budget(
        self, thinking: Thinking | Channels | None, effort: str | None, tokens: int | None
    ) -> ThinkingBudget | None:
        if isinstance(thinking, Channels):  # Their templates have every effort but "none".
            effort = effort if effort == "none" else None
        elif "reasoning_effort" in self._template:
            effort = None
        if not self._thinking and (tokens or effort not in (None, "none")):
            self._warn_once(
                "Requests set a reasoning effort or budget, but the chat template has no known "
                "format for thinking, so there is none to bound. --reasoning-parser names one."
            )
        bounds = [each for each in (tokens, EFFORT_TOKENS.get(effort or "")) if each is not None]
        if not thinking or not bounds:
            return None
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        if ids := thinking.budget_tokens(self._tokens, encode):
            return ThinkingBudget(min(bounds), *ids)
        problem = "this model's thinking, since its markers are no single tokens."
        if tokens is not None:
            raise InvalidRequest(
                f"thinking_token_budget cannot bound {problem}", "thinking_token_budget"
            )
        self._warn_once(f"Requests set a reasoning effort, but it cannot bound {problem}")
        return None

    def _cached_constraint(self, *arguments: Any) -> Compiled | None:
        """Cached, since an agent sends the same tools with every turn."""
        key = hashlib.sha256(repr(arguments).encode()).digest()
        with suppress(KeyError):
            return self._grammars[key]
        if len(self._grammars) >= _CACHED_GRAMMARS:
            self._grammars.clear()
        self._grammars[key] = compiled = self._constraint(*arguments)
        return compiled

    def _constraint(
        self,
        thinking: Thinking | Channels | None,
        is_bounded: bool,
        tools: Sequence[Tool],
        must_call: bool,
        several: bool,
        answer: StructuredOutputsParams | None,
    ) -> Compiled | None:
        def compile(enforce_all: bool) -> Compiled:
            is_lazy = not must_call and not answer
            builder = GrammarBuilder(self._tokens, spelt_markers=is_lazy)
            calls = CallGrammar(builder, self._form, tools, several, enforce_all) if tools else None
            if is_lazy and isinstance(thinking, Channels):
                reply = thinking.lazy_grammar(builder, calls)
                return Compiled(grammar=builder.compile(reply, [thinking.end, START]))
            if calls and is_lazy:
                reply, triggers = calls.text_or_calls()
                if isinstance(thinking, Thinking):
                    reply = thinking.lazy_grammar(builder, builder.rule(reply))
                return Compiled(grammar=builder.compile(reply, triggers))
            # A call without a marker starts like a JSON answer. The lexer cannot go back, so both
            # must use the same whitespace.
            one_line = bool(calls and self._form.unmarked)
            text = builder.constraint(answer, one_line) if answer and not must_call else ""
            if isinstance(thinking, Channels):
                return Compiled(grammar=builder.compile(thinking.grammar(builder, text, calls)))
            options = filter(None, [text, calls.only_calls() if calls else ""])
            thought = thinking.grammar(builder) if thinking else ""
            return Compiled(grammar=builder.compile(f"{thought} ({' | '.join(options)})"))

        if not tools:
            return compile(enforce_all=False) if answer or is_bounded else None
        if not (must_call or self._constrain_tool_calls):
            is_needed = answer or not several or any(tool.strict or tool.grammar for tool in tools)
            return compile(enforce_all=False) if is_needed or is_bounded else None
        with suppress(InvalidRequest):
            compiled = compile(enforce_all=True)
            if not exceeds_lexer_limit(compiled.grammar or ""):
                return compiled
        compiled = compile(enforce_all=False)  # If this raises too, a strict schema is at fault.
        self._warn_once(
            "A request's tools are too large for one grammar, so calls to those that are not "
            "strict are held to their names only."
        )
        return compiled

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message)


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
