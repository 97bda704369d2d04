"""`plain_special_tokens`: a chat's own text never becomes a special token, as its template's does.

Before the template runs, a separator goes into each spelling of such a token. The tokenizer looks
for special tokens first, and so misses these. Its normalizer then removes the separator, and the
text is tokenized whole, as any other text is. transformers' `sanitize_control_tokens` is no
substitute: it leaves out the keys of tools' schemas, and gives no text.
"""

import json
import secrets
from collections.abc import Collection, Mapping
from itertools import groupby
from typing import Any

from surefoot.core.errors import ConfigError, InvalidRequest

# Digits pass unchanged through a template's filters, such as `tojson` and `upper`.
SEPARATOR = str(10**19 + secrets.randbelow(9 * 10**19))
MAX_CANDIDATES = 2**20  # Characters of a chat with which a special token could start.


class PlainSpecialTokens:
    def __init__(self, tokenizer_json: str, tokens: Collection[str]) -> None:
        import regex  # type: ignore[import-untyped]  # Unlike `re`, it releases the GIL.

        def rest(token: str) -> str:
            """A regex for all but its first character. The template may add the last one."""
            ending = rf"(?:{regex.escape(token[-1])}|\Z)" if len(token) > 2 else ""
            return str(regex.escape(token[1:-1] or token[1:])) + ending

        by_start = groupby(sorted(tokens), lambda token: token[0])
        rests = {start: "|".join(map(rest, group)) for start, group in by_start}
        branches = [f"{regex.escape(start)}(?={each})" for start, each in rests.items()]
        self._starts = list(rests)
        self._first_character = regex.compile("|".join(branches) or "(?!)")
        self._rest = regex.compile("|".join(rests.values()) or "(?!)")
        self.backend = _backend(tokenizer_json, set(tokens))  # For text with separators.

        for token in tokens:
            ids = self.backend.encode(self.separate(token), add_special_tokens=False).ids
            if self.backend.token_to_id(token) in ids:
                raise ConfigError(
                    f"--plain-special-tokens cannot keep {token!r} plain: this tokenizer has no "
                    "other way to spell it."
                )

    def separate(self, value: Any) -> Any:
        """A copy of JSON-like data, with a separator in each special token of its strings."""
        candidates = 0

        def visit(value: Any) -> Any:
            nonlocal candidates
            if isinstance(value, Mapping):
                return {visit(key): visit(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return list(map(visit, value))
            if not isinstance(value, str):
                return value
            # Qwen3-Coder's template writes a schema's keys as <key>. A word is left alone, since
            # other templates mean to build <|user|> from a role.
            if not value.isidentifier() and self._rest.match(value):
                value = SEPARATOR + value
            if not (found := sum(map(value.count, self._starts))):
                return value
            if (candidates := candidates + found) > MAX_CANDIDATES:
                raise InvalidRequest(
                    f"The messages have more than {MAX_CANDIDATES} characters that could start a "
                    "special token, which is the limit under --plain-special-tokens.",
                    "messages",
                )
            return self._first_character.sub(rf"\g<0>{SEPARATOR}", value, concurrent=True)

        return visit(value)


def without_separators(text: str) -> str:
    return text.replace(SEPARATOR, "")


def _backend(tokenizer_json: str, tokens: set[str]) -> Any:
    import tokenizers

    description = json.loads(tokenizer_json)
    remove = {"type": "Replace", "pattern": {"String": SEPARATOR}, "content": ""}
    steps = [remove, *filter(None, [description["normalizer"]])]
    description["normalizer"] = {"type": "Sequence", "normalizers": steps}
    for added in description["added_tokens"]:
        added["normalized"] &= added["content"] not in tokens  # Or else it is looked for too late.
    # Converted from SentencePiece, a vocabulary has merges for all its pieces, even special ones.
    if merges := description["model"].get("merges"):
        description["model"]["merges"] = [pair for pair in merges if "".join(pair) not in tokens]
    return tokenizers.Tokenizer.from_str(json.dumps(description))
