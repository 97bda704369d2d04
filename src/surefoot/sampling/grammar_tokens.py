"""A model's vocabulary as llguidance sees it."""

import json
from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile

from surefoot.core.errors import SurefootError
from surefoot.core.messages import Vocabulary


class GrammarError(SurefootError):
    """A grammar cannot be compiled for this model, or cannot be followed any further."""


def is_marker(token: str) -> bool:
    """Whether a grammar may name this added token. Others, such as runs of spaces, are text."""
    return token[:1] + token[-1:] in ("<>", "[]")


class GrammarTokens:
    """Indexes the vocabulary, which holds the GIL.

    To llguidance a token is either text or a marker that a grammar must name. An added token that
    is not special, such as `<think>` or Gemma's `<table>`, can be both. Its own id is the marker,
    and an alias past the end of the vocabulary is its text.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        if vocabulary.tokenizer_json is None:
            raise GrammarError("Structured output needs a tokenizer in the tokenizer.json format.")
        eos = [token for token in vocabulary.eos_token_ids if token < vocabulary.size] or None
        try:
            base = LLTokenizer(vocabulary.tokenizer_json.lstrip(), eos_token=eos, slices=[])
        except ValueError as error:
            raise GrammarError(f"Structured output cannot use this tokenizer: {error}") from None
        self._base, self.size = base, base.vocab_size
        self.eos = set(base.eos_tokens)
        added = {
            token["id"]: token["content"]
            for token in json.loads(vocabulary.tokenizer_json).get("added_tokens", ())
            if not token["special"] and is_marker(token["content"]) and token["id"] not in self.eos
        }
        self._aliased = list(added)
        self.aliases = {token: self.size + index for index, token in enumerate(added)}
        self._bits_of_aliases = lru_cache(64)(self._move_bits)

        # What `TokenizerWrapper` reads.
        self.eos_token_id, self.bos_token_id = base.eos_token, None
        self.tokens = [base.decode_bytes([token]) for token in range(self.size)]
        self.tokens += [text.encode() for text in added.values()]
        self.special_token_ids = [*filter(base.is_special_token, range(self.size)), *added]
        self.markers = set(self.special_token_ids)
        self.tokenizer = LLTokenizer(TokenizerWrapper(self), eos_token=base.eos_tokens)

        # The atoms are one token for each byte, and the markers. Every token is a run of atoms.
        texts = enumerate(self.tokens)
        self._bytes = {text[0]: t for t, text in texts if len(text) == 1 and t not in self.markers}
        self._atoms = _bits([*self._bytes.values(), *self.markers], self.size)

        # Free text may hold these, though no grammar's text does.
        broken = (
            t for t, text in enumerate(self.tokens) if text.decode(errors="ignore").encode() != text
        )
        self.not_text = {*broken, *self.eos}
        self._always_free = _bits(self.not_text | self.markers, self.size)
        self._sorted = sorted(text for t, text in enumerate(self.tokens) if t not in self.markers)
        self._longest = max(map(len, self._sorted))

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize text that a grammar forces."""
        tokens = [self.aliases.get(token, token) for token in self._base.tokenize_bytes(text)]
        # A tokenizer may rewrite text, as when it turns "</s>" into EOS.
        if self.markers.isdisjoint(tokens) and self.text(tokens) == text:
            return tokens
        return self._base.greedy_tokenize(text.decode())

    def overrun_starts(self, triggers: Iterable[str]) -> tuple[bytes, ...]:
        """The prefixes after which some token holds the rest of a trigger, and more text."""
        return tuple(
            trigger[:cut]
            for trigger in map(str.encode, triggers)
            for cut in range(max(len(trigger) - self._longest, 1), len(trigger))
            if self._has_longer_token(trigger[cut:])
        )

    def atoms_of(self, token: int) -> list[int | None]:
        return [token] if token in self.markers else list(map(self._bytes.get, self.tokens[token]))

    def atoms_in(self, mask: bytes) -> int:
        """The atoms that a mask allows, as bits."""
        return int.from_bytes(mask, "little") & self._atoms

    def join(self, atoms: list[int]) -> list[int]:
        """The first tokens of a run of atoms that goes on."""
        text = self.text(list(takewhile(lambda atom: atom not in self.markers, atoms)))
        tokens = self.tokenizer.tokenize_bytes(text) or atoms[:1]
        return tokens[:-1] or tokens  # The last one may merge with what follows.

    def text(self, tokens: list[int]) -> bytes:
        return b"".join(self.tokens[token] for token in tokens if token < len(self.tokens))

    def model_token(self, token: int) -> int:
        return token if token < self.size else self._aliased[token - self.size]

    def model_mask(self, mask: bytes, free_text: bool = False) -> bytes:
        if not self._aliased and not free_text:
            return mask
        bits = int.from_bytes(mask, "little")
        bits ^= (aliases := bits >> self.size) << self.size
        bits |= self._bits_of_aliases(aliases) | (self._always_free if free_text else 0)
        return bits.to_bytes(-(-self.size // 8), "little")

    def _has_longer_token(self, prefix: bytes) -> bool:
        index = bisect_right(self._sorted, prefix)
        return index < len(self._sorted) and self._sorted[index].startswith(prefix)

    def _move_bits(self, aliases: int) -> int:
        return _bits(
            (t for index, t in enumerate(self._aliased) if aliases >> index & 1), self.size
        )


def _bits(tokens: Iterable[int], size: int) -> int:
    mask = bytearray(size // 8 + 1)
    for token in tokens:
        mask[token // 8] |= 1 << token % 8
    return int.from_bytes(mask, "little")
