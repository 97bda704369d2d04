"""Compiles `stop_regex` patterns, having first estimated the memory that this takes."""

import math
import re
from typing import Any

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.text.stops import PATTERN_SECONDS

MAX_REPEATS = 20_000  # A pattern is compiled with its repeats written out.
_CASE_FOLDINGS = 128  # With full case folding, one set of characters becomes this many branches.


def pattern_size(pattern: str) -> int:
    """An upper bound on the pattern's length with its repeats written out."""
    if re.search(r"\(\?[\w-]*[xr]", pattern):
        raise _refuse(pattern, "uses the verbose or the reverse flag, which are not supported")
    counts = [max(int(count), 1) for count in re.findall(r"\{(\d+)", pattern)]
    repeats = math.prod(counts) << len(re.findall(r"\)[+{]", pattern))
    if repeats > MAX_REPEATS:
        raise _refuse(
            pattern, f"repeats too much: its counts may multiply to {MAX_REPEATS} at most"
        )
    folds_case = re.search(r"\(\?\w*(f|V1)", pattern)
    return len(pattern) * repeats * (_CASE_FOLDINGS if folds_case else 1)


def compile_pattern(pattern: str) -> Any:
    import regex  # type: ignore[import-untyped]  # Unlike `re`, it finds partial matches.

    try:
        compiled = regex.compile(pattern, cache_pattern=False)
        matches_nothing = compiled.match("", timeout=PATTERN_SECONDS)
    except Exception as error:  # Its parser also raises KeyError, RecursionError and others.
        raise _refuse(pattern, f"is not valid: {error}") from None
    if matches_nothing:
        raise _refuse(pattern, "matches the empty text, so it would stop at once")
    return compiled


def _refuse(pattern: str, why: str) -> InvalidRequest:
    return InvalidRequest(f"The stop_regex {pattern[:80]!r} {why}.", "stop_regex")
