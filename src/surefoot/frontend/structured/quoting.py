"""Rewrites a Lark grammar so that it matches its texts as they stand inside a JSON string."""

import json
import re
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import regex  # type: ignore[import-untyped]

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.requests.cancellation import check_cancelled

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_MUST_ESCAPE = ['"', "\\", *map(chr, range(32))]
_UNESCAPED = r'[^"\\\x00-\x1f]'

_STRING = r'"(?:[^"\\]|\\.)*"'
_LARK_TOKEN = re.compile(
    rf"(?P<idle>(?:#|//).*|->[ \t]*[\w-]+)|(?P<low>{_STRING})[ \t]*\.\.[ \t]*(?P<high>{_STRING})"
    rf"|(?P<string>{_STRING})(?P<caseless>i)?|/(?P<regex>(?:[^/\\]|\\.)+)/(?P<flags>[imsux]*)"
    r"|(?P<opaque>%json|%regex|%lark|<[^<>\s]+>|~(?![ \t]*\d))|%\w+.*?(?=[\s{])"
    r"|(?P<rule>(?:^[ \t]*[!?]*)?(?<![\w.-])_?[a-z][\w-]*)",
    re.MULTILINE,
)
_IMPORT = re.compile(
    r"^[ \t]*%import[ \t]+common[ \t]*(?:\.(\w+)(?:[ \t]*->[ \t]*(\w+))?|\(([\w, \t]*)\))",
    re.MULTILINE,
)
# Those of Lark's common terminals that can match a character which JSON escapes.
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[\t\n\f\r ]+",
    "WS_INLINE": r"[\t ]+",
    "ESCAPED_STRING": r'"(?:\\.|[^\\"])*"',
    "SH_COMMENT": "#.*",
    "SQL_COMMENT": "--.*",
    "CPP_COMMENT": r"\/\/.*",
    "C_COMMENT": r"\/\*(?:[^*]|\*+[^*\/])*\*+\/",
}
_REGEX_TOKEN = regex.compile(
    r"(?s)(?P<group>\((?:\?(?P<flags>[a-zA-Z-]*)[:)]|\?P?<[^>]*>)?)|(?P<end>\))"
    r"|\{[\d, ]*\}|[|*+?^$]|\\[AzbB]"
    r"|(?P<atom>(?P<set>\[\^?\]?(?:\\.|(?&set)|[^\]\\])*+\])"
    r"|\\[pPxuU]\{[^}]*\}|\\x..|\\u....|\\U.{8}|\\[pP].|\\.|.)"
)


def quote_lark(grammar: str, as_one_terminal: bool) -> str:
    """`grammar` must be valid. It can be one terminal only if it is not recursive."""

    def rewrite(token: re.Match[str]) -> str:
        if token["opaque"] or "x" in (token["flags"] or ""):
            feature = token["opaque"] or "the flag x"
            raise InvalidRequest(f"{feature[:80]} is not supported in a tool's grammar.")
        if token["rule"] and as_one_terminal:
            return "RULE_" + token["rule"].lstrip(" \t!?").upper()
        if token["low"]:
            return _quote_regex(f"[{_codes(token['low'])}-{_codes(token['high'])}]", "")
        if token["string"]:
            pattern = _codes(token["string"])
            return _quote_regex(pattern, token["caseless"] or "") if pattern else '""'
        if token["regex"]:
            return _quote_regex(token["regex"], token["flags"])
        return "" if token["idle"] else token[0]

    imports: list[str] = []

    def inline(statement: re.Match[str]) -> str:
        name, alias, several = statement.groups()
        names = {alias or name: name} if name else {n: n for n in re.findall(r"\w+", several)}
        imports.extend(f"%import common.{n} -> {a}" for a, n in names.items() if n not in _COMMON)
        return "\n".join(f"{a}: /{_COMMON[n]}/" for a, n in names.items() if n in _COMMON)

    body = _LARK_TOKEN.sub(rewrite, _IMPORT.sub(inline, grammar))
    return "\n".join([*imports, *["start: RULE_START"] * as_one_terminal, body])


def _codes(string: str) -> str:
    """A regex for exactly this string of Lark's, which may hold JSON's escapes and `\\x`."""
    spelt = re.sub(r"\\(.)", lambda escape: r"\u00" if escape[1] == "x" else escape[0], string)
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in json.loads(spelt))


def _quote_regex(pattern: str, flags: str) -> str:
    dot_matches_newline = ["s" in flags]  # For each open group.

    def rewrite(token: regex.Match[str]) -> str:
        if token["group"]:
            on, _, off = (token["flags"] or "").partition("-")
            now = "s" in on or (dot_matches_newline[-1] and "s" not in off)
            if token[0].endswith(")"):  # Flags for the rest of the group that is open.
                dot_matches_newline.pop()
            dot_matches_newline.append(now)
        elif token["end"] and len(dot_matches_newline) > 1:
            dot_matches_newline.pop()
        elif token["atom"] == ".":
            return _quote_atom(r"[\s\S]" if dot_matches_newline[-1] else r"[^\n]")
        elif token["atom"] and not token["atom"].isalnum():
            return _quote_atom(token["atom"])
        return str(token[0])

    return f"/{_REGEX_TOKEN.sub(rewrite, pattern)}/{flags}"


@cache
def byte_tokenizer() -> "LLTokenizer":
    """For asking llguidance about a grammar without the model's vocabulary."""
    from llguidance import LLTokenizer

    return LLTokenizer("byte", slices=[])


@lru_cache(4096)
def _quote_atom(atom: str) -> str:
    """`atom` matches one character. llguidance itself says which."""
    from llguidance import LLMatcher

    check_cancelled()
    matcher = LLMatcher(byte_tokenizer(), f"start: /{atom}/", log_level=0)
    escapes = [json.dumps(c)[1:-1] for c in _MUST_ESCAPE if matcher.validate_tokens([ord(c)])]
    if not escapes:
        return atom
    escaped = "|".join(escape.replace("\\", r"\\") for escape in escapes)
    return f"(?:[{atom}&&{_UNESCAPED}]|(?-i:{escaped}))"
