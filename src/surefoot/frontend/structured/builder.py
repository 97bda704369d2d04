"""Puts a grammar together from constraints, literal text and the tokenizer's markers."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.requests.cancellation import check_cancelled
from surefoot.frontend.structured import limits
from surefoot.frontend.structured.gbnf import gbnf_to_lark, is_gbnf
from surefoot.frontend.structured.params import Compiled, StructuredOutputsParams
from surefoot.frontend.structured.quoting import byte_tokenizer, quote_lark
from surefoot.frontend.structured.unions import rewrite_unions
from surefoot.sampling.grammar import TRIGGERS, GrammarError, on_deep_stack
from surefoot.sampling.grammar_tokens import is_marker

ANY_TEXT = "/(?s:.*)/"

_NO_FORCING = '%llguidance {"no_forcing": true}'  # The engine forces text itself, within a bound.
# Models answer better in a layout of their own choice. The bound keeps them from looping.
_FREE_LAYOUT = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
# As chat templates write a call's arguments. All that lies between two values is then forced.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_UNION_STEPS = 200_000  # For showing that the branches of a request's `oneOf`s cannot overlap.
_JSON_LEXEME = re.compile(r'"(?:[^"\\]|\\.)*"|[,:] |.', re.DOTALL)


def compile_grammar(
    params: StructuredOutputsParams, added_tokens: Mapping[str, int] | None = None
) -> str:
    """The validated grammar for `Submit.grammar`. It may take seconds, mostly without the GIL.

    With the tokenizer's `added_tokens`, structural tags may hold those tokens.
    """
    if isinstance(params, Compiled):
        assert params.grammar is not None
        return params.grammar
    builder = GrammarBuilder(added_tokens or {})
    try:
        return builder.compile(builder.constraint(params))
    except InvalidRequest as error:
        raise InvalidRequest(str(error), "structured_outputs") from None


def exceeds_lexer_limit(grammar: str) -> bool:
    """Whether the engine would give up on the grammar's terminals, which validation cannot tell."""
    from llguidance import LLMatcher

    portable = re.sub(r"<\[\d+\]>", "<[0]>", grammar)  # The byte tokenizer lacks the markers.
    matcher = on_deep_stack(lambda: LLMatcher(byte_tokenizer(), portable, log_level=0))
    return "fuel exhausted" in matcher.get_error()


def literal(text: str) -> str:
    """Exactly this text, as one lexeme."""
    return json.dumps(text)


class GrammarBuilder:
    """Its methods return expressions in Lark's syntax, and note the rules that those need.

    A marker is an added token such as `<tool_call>`. With `spelt_markers`, a model may also write
    one in ordinary tokens.
    """

    def __init__(self, added_tokens: Mapping[str, int], spelt_markers: bool = False) -> None:
        self._spelt_markers = spelt_markers
        self._added_tokens = added_tokens
        self._markers = list(filter(is_marker, added_tokens))
        self._rules: list[str] = []
        self._reserved = 0
        self._union_steps = _UNION_STEPS
        self._characters = self._tool_grammar_characters = 0
        self._known: dict[tuple[str, str], str] = {}  # So that nothing is defined twice.
        self._parts: list[tuple[str, dict[str, Any]]] = []  # Each with its name in errors.

    def compile(self, start: str, triggers: Sequence[str] = ()) -> str:
        """Serialize and validate the grammar whose start is this expression.

        With `triggers` the grammar is lazy: nothing is masked until one of these texts appears.
        """
        schemas = [part["json_schema"] for _, part in self._parts if "json_schema" in part]
        if len(schemas) > 1:
            limits.check_documents(schemas, "The constraint")
        main = {"lark_grammar": "\n".join([_NO_FORCING, f"start: {start}", *self._rules])}
        grammar = _serialize([main, *(part for _, part in self._parts)], triggers)
        if problem := _find_problem(grammar):
            for subject, part in self._parts:
                if own_problem := _find_problem(_serialize([part])):
                    raise InvalidRequest(f"{subject} cannot be used: {own_problem}")
            raise InvalidRequest(f"The constraint cannot be used: {problem}")
        return grammar

    def constraint(self, params: StructuredOutputsParams, one_line: bool = False) -> str:
        match params:
            case StructuredOutputsParams(json=dict() | str() as schema):
                return self.schema(schema, "The JSON schema", one_line)
            case StructuredOutputsParams(json_object=True):
                return self.schema({"type": "object"}, "The JSON schema", one_line)
            case StructuredOutputsParams(regex=str(regex)):
                return self._lark(_regex_to_lark(regex), "The regex")
            case StructuredOutputsParams(choice=[_, *_] as choices):
                return self._choice(choices)
            case StructuredOutputsParams(grammar=str(text)):
                return self._lark(_source_to_lark(text), "The grammar")
            case StructuredOutputsParams(structural_tag=dict() | str() as tags):
                return self._structural_tags(limits.read_json(tags, "The structural tag"))
        raise InvalidRequest(
            "json and structural_tag take an object or its text, regex and grammar a string, "
            "choice a list of one or more strings, and json_object true."
        )

    def schema(self, schema: Any, subject: str, one_line: bool = True) -> str:
        schema = limits.read_json(schema, subject)
        options = schema.get("x-guidance", {}) if isinstance(schema, dict) else None
        if not isinstance(options, dict):
            raise InvalidRequest(f"{subject} must be an object, as must its x-guidance.")
        if one_line:
            options = _ONE_LINE | options
        elif "whitespace_flexible" not in options:
            options = _FREE_LAYOUT | options
        schema, self._union_steps = rewrite_unions(schema, self._union_steps)
        return self._part({"json_schema": schema | {"x-guidance": options}}, subject)

    def in_json_string(self, params: StructuredOutputsParams, subject: str) -> str:
        """The texts of a regex or a grammar, escaped as between the quotes of a JSON string."""
        source = params.regex or params.grammar or ""
        self._tool_grammar_characters += len(source)
        try:
            total, limit = self._tool_grammar_characters, limits.MAX_SOURCE_CHARACTERS
            limits.check(total, limit, "The text of all the tools' grammars", "characters")
            lark = _source_to_lark(source) if params.regex is None else _regex_to_lark(source)
            if problem := _find_problem(_serialize([{"lark_grammar": lark}])):
                raise InvalidRequest(problem)
            # At a backslash, the greedy lexer cannot tell which terminal the escape belongs to.
            # So the grammar becomes a single terminal, unless it has %ignore or recursion.
            quoted = quote_lark(lark, as_one_terminal=True)
            if "%ignore" in quoted or _find_problem(_serialize([{"lark_grammar": quoted}])):
                quoted = quote_lark(lark, as_one_terminal=False)
        except InvalidRequest as error:
            raise InvalidRequest(f"{subject} cannot be used: {error}") from None
        return self._lark(quoted, subject)

    def text(self, text: str) -> str:
        """Exactly this text, in which the tokenizer's markers are tokens."""
        if (text, "text") not in self._known:
            self._known[text, "text"] = self._text(text, self._spelt_markers)
        return self._known[text, "text"]

    def through(self, marker: str, before: str = ANY_TEXT) -> str:
        """Text that matches `before`, and then the first `marker`, as a token or spelt out."""
        spelt = self.rule(f"{before} {literal(marker)}", "[lazy]")
        if not any(marker.startswith(token) for token in self._markers):
            return spelt
        return f"({spelt} | {before} {self._text(marker, spelt_markers=False)})"

    def one_of(self, texts: Iterable[str]) -> str:
        """One of these texts, as one lexeme."""
        options = list(dict.fromkeys(map(literal, texts)))
        self._count(sum(map(len, options)))
        return options[0] if len(options) == 1 else self.terminal(" | ".join(options))

    def terminal(self, body: str, except_for: Sequence[str] = ()) -> str:
        if except_for:
            body = f"({body}) & ~({' | '.join(map(literal, except_for))})"
            self._count(len(body))
        if (body, "terminal") not in self._known:
            self._known[body, "terminal"] = self.define(self.reserve().upper(), body)
        return self._known[body, "terminal"]

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._known:
            self._known[body, options] = self.define(self.reserve(), body, options)
        return self._known[body, options]

    def reserve(self) -> str:
        """The name of a rule that `define` gets later."""
        self._reserved += 1
        return f"r{self._reserved}"

    def define(self, name: str, body: str, options: str = "") -> str:
        self._count(len(body))
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _count(self, characters: int) -> None:
        """Stop early if the client has left, or the grammar is far too large.

        Text is counted again at each use.
        """
        check_cancelled()
        self._characters += characters
        limits.check(self._characters // 4, limits.MAX_CHARACTERS, "The constraint", "characters")

    def _text(self, text: str, spelt_markers: bool) -> str:
        markers = sorted(filter(text.__contains__, self._markers), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
        symbols = []
        for index, piece in enumerate(pieces):
            if index % 2:
                token = f"<[{self._added_tokens[piece]}]>"
                symbols.append(f"({token} | {literal(piece)})" if spelt_markers else token)
            else:
                # The lexer is greedy and never goes back. Splitting the text into JSON's lexemes
                # lets it share a prefix with a schema that is another alternative.
                symbols += map(literal, _JSON_LEXEME.findall(piece))
        return " ".join(symbols) or '""'

    def _part(self, part: dict[str, Any], subject: str) -> str:
        key = repr(part), "part"
        self._count(len(key[0]))
        if key not in self._known:
            name = f"part_{len(self._parts)}"
            self._parts.append((subject, {"name": name, **part}))
            self._known[key] = f"@{name}"
        return self._known[key]

    def _lark(self, text: str, subject: str) -> str:
        return self._part({"lark_grammar": text}, subject)

    def _choice(self, choices: list[str]) -> str:
        limits.read_json(choices, "The list of choices")
        if not all(isinstance(choice, str) for choice in choices):
            raise InvalidRequest("Each choice must be a string.")
        _encode("".join(choices))
        lexeme = " | ".join(map(literal, choices))
        return self._lark(f"start: CHOICE\nCHOICE: {lexeme}", "The list of choices")

    def _structural_tags(self, spec: Any) -> str:
        """Free text, in which each trigger starts one of the structures that begin with it."""
        match spec:
            case {"structures": [_, *_] as structures, "triggers": [_, *_] as triggers} if all(
                trigger and isinstance(trigger, str) for trigger in triggers
            ):
                limits.check(len(structures) + len(triggers), limits.MAX_RULES, "The tag", "parts")
            case _:
                raise InvalidRequest(
                    "A structural tag needs the lists structures and triggers. "
                    "The form with a format field is not supported."
                )
        endings: dict[str, list[str]] = {}
        for structure in structures:
            match structure:
                case {"begin": str(begin), "schema": schema, "end": str(end)}:
                    trigger = min(filter(begin.startswith, triggers), key=len, default=None)
                case _:
                    raise InvalidRequest("Each structure needs begin, schema and end.")
            if trigger is None:
                raise InvalidRequest(f"No trigger starts the structure {begin[:80]!r}.")
            # A marker is one token, so a trigger cannot end within it.
            trigger = max([trigger, *filter(begin.startswith, self._markers)], key=len)
            body = self.schema(schema, f"The schema of {begin[:80]!r}")
            ending = f"{self.text(begin.removeprefix(trigger))} {body} {self.text(end)}"
            endings.setdefault(trigger, []).append(ending)
        tags = (f"{self.through(key)} ({' | '.join(rest)})" for key, rest in endings.items())
        return self.rule(f"({' | '.join(tags)})* {ANY_TEXT}")


def _regex_to_lark(regex: str) -> str:
    from llguidance import regex_to_lark

    limits.check(len(regex), limits.MAX_PATTERN_CHARACTERS, "The regex", "characters")
    _encode(regex)
    return f"start: /{regex_to_lark(regex or '(?:)')}/"


def _source_to_lark(text: str) -> str:
    limits.check_source(text)
    return gbnf_to_lark(text) if is_gbnf(text) else text


def _serialize(grammars: list[dict[str, Any]], triggers: Sequence[str] = ()) -> str:
    document = {"grammars": grammars} | ({TRIGGERS: list(triggers)} if triggers else {})
    try:
        grammar = json.dumps(document, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"The schema is not JSON: {error}.") from None
    limits.check(len(grammar), limits.MAX_CHARACTERS, "The constraint", "characters")
    _encode(grammar)
    return grammar


def _encode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest("The constraint holds a lone surrogate, which is not text.") from None


def _find_problem(grammar: str) -> str:
    from llguidance import LLMatcher

    check_cancelled()
    try:
        message = on_deep_stack(lambda: LLMatcher.validate_grammar(grammar))
    except GrammarError as error:
        return str(error)
    # The cause is among quotations of the source, which can be long and are marked with carets.
    lines = [line for line in message.splitlines() if not re.match(r" *\d+ \||[ ^]*$", line)]
    short = (line if len(line) < 300 else f"{line[:150]} ... {line[-150:]}" for line in lines[:8])
    return " ".join(line.strip() for line in short)
