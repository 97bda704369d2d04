"""Translates GBNF, the EBNF dialect of llama.cpp and XGrammar, into llguidance's Lark.

llguidance has a converter, but it misreads `\\u` escapes, `.`, nested repeats and much else.
"""

import json
import re
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.structured import limits

_DEFINITION = re.compile(r"^[ \t\ufeff]*[\w-]+\s*::=", re.MULTILINE)
_TOKEN = re.compile(
    r'"(?P<string>(?:[^"\\]|\\.)*)"|\[(?P<negated>\^?)(?P<set>(?:[^\]\\]|\\.)*)\]'
    r"|(?P<layout>(?:[\s\ufeff]|#[^\r\n]*)+)|(?P<repeat>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})"
    r"|(?P<name>[\w-]+)(?P<defined>\s*::=)?|(?P<operator>[.|()])|.+",
    re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_EMPTY = '""'

Token = re.Match[str]


def is_gbnf(text: str) -> bool:
    return _DEFINITION.search(text) is not None


def gbnf_to_lark(text: str) -> str:
    rules = _split_into_rules(text)
    limits.check(len(rules), limits.MAX_RULES, "The grammar", "rules")
    if "root" not in rules:
        raise InvalidRequest("The GBNF grammar has no rule named root.")
    # A rule without recursion becomes one terminal. That is fast, and it keeps the greedy lexer
    # from giving the last letter of `[a-z]+ "s"` to the first part.
    terminals = _without_recursion(rules)
    names = {name: f"{'R' if name in terminals else 'r'}{i}" for i, name in enumerate(rules)}
    lines = (f"{names[name]}: {_translate(body, names)}" for name, body in rules.items())
    return "\n".join([f"start: {names['root']}", *lines])


def _split_into_rules(text: str) -> dict[str, list[Token]]:
    rules: dict[str, list[Token]] = {}
    body = None
    for token in _TOKEN.finditer(text):
        if token["defined"]:
            body = rules[token["name"]] = []
        elif token["layout"]:
            continue
        elif body is None or not token.lastgroup:
            raise _error(token, "this is unexpected, or not closed")
        else:
            body.append(token)
    return rules


def _without_recursion(rules: dict[str, list[Token]]) -> set[str]:
    uses = {name: [t["name"] for t in body if t["name"]] for name, body in rules.items()}
    order, found = TopologicalSorter(uses), set[str]()
    with suppress(CycleError):  # The rules that depend on no cycle still become ready.
        order.prepare()
    while ready := order.get_ready():
        found.update(ready)
        order.done(*ready)
    return found


def _translate(body: list[Token], names: dict[str, str]) -> str:
    groups: list[list[str]] = [[]]  # The items and bars of the rule, and of each open bracket.
    for token in body:
        items = groups[-1]
        if token["repeat"]:
            if not items or items[-1] == "|":
                raise _error(token, "there is nothing to repeat")
            items[-1] = _repeated(items[-1], "".join(token[0].split()))
        elif token[0] == "(":
            groups.append([])
            limits.check(len(groups), limits.MAX_NESTING, "The grammar", "levels of nesting")
        elif token[0] == ")":
            if len(groups) == 1:
                raise _error(token, "this bracket closes none")
            groups.pop()
            groups[-1].append(f"({_join(items)})")
        else:
            items.append(_item(token, names))
    if len(groups) > 1:
        raise _error(body[-1], "a bracket is not closed")
    return _join(groups[0])


def _repeated(item: str, repeat: str) -> str:
    """Lark has neither `x{0}` nor `x+?`."""
    if repeat in ("{0}", "{0,0}"):
        return _EMPTY
    return f"({item}){repeat}" if item[-1] in "*+?}" else item + repeat


def _join(items: list[str]) -> str:
    """Spell out the alternatives that are empty."""
    spelt = ["|"]
    for item in [*items, "|"]:
        spelt += [_EMPTY, item] if item == spelt[-1] == "|" else [item]
    return " ".join(spelt[1:-1])


def _item(token: Token, names: dict[str, str]) -> str:
    if token["name"]:
        if token["name"] not in names:
            raise _error(token, "no rule has this name")
        return names[token["name"]]
    if token["string"] is not None:
        characters = re.findall(_CHARACTER, token["string"], re.DOTALL)
        return json.dumps("".join(_character(each, token) for each in characters))
    if token[0] in (".", "[^]"):
        return "/(?s:.)/"
    if token["set"] is not None:
        ranges = (
            "-".join(f"\\x{{{ord(_character(end, token)):x}}}" for end in ends if end)
            for ends in _RANGE.findall(token["set"])
        )
        return f"/[{token['negated']}{''.join(ranges)}]/"
    return "|"


def _character(spelt: str, token: Token) -> str:
    if len(spelt) == 2:
        if spelt[1].isalnum() and spelt[1] not in _ESCAPES:
            raise _error(token, f"the escape {spelt} is not known")
        return _ESCAPES.get(spelt[1], spelt[1])
    code = int(spelt[2:], 16) if len(spelt) > 2 else ord(spelt)
    if code > 0x10FFFF or 0xD800 <= code < 0xE000:
        raise _error(token, f"U+{code:X} is not a character")
    return chr(code)


def _error(token: Token, cause: str) -> InvalidRequest:
    line = token.string.count("\n", 0, token.start()) + 1
    return InvalidRequest(
        f"The grammar is not valid GBNF at {token[0][:40]!r} on line {line}: {cause}."
    )
