"""What a sequence may emit, and when it ends. Both are functions of a row's path alone."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, Self

from surefoot.core.draws import Draw
from surefoot.core.messages import Vocabulary
from surefoot.core.sequence import Seq

_OPENING_WITHIN = 3  # Tokens. Only whitespace comes before a thought.


class GrammarCursor(Protocol):
    """One sequence's grammar. `output` is the generated tokens, drafts included."""

    @property
    def is_lazy(self) -> bool:
        """Whether the text is free until the model opens, say, a tool call."""

    def allowed(self, output: Sequence[int]) -> bytes | None: ...

    def forced(self, output: Sequence[int]) -> list[int]: ...

    def complete(self, output: Sequence[int]) -> bool: ...


class TokenFilter(NamedTuple):
    """`allowed_token_ids` and `bad_words`, indexed once for all the sequences of a request."""

    allowed: bytes | None = None  # As `Draw.allowed`.
    banned: Sequence[int] = ()  # The bad words of one token.
    phrases: Mapping[int, list["array[int]"]] = {}  # The longer ones, by their last token but one.

    @classmethod
    def of(cls, allowed: list[int] | None, bad_words: list[list[int]], vocab_size: int) -> Self:
        phrases: dict[int, list[array[int]]] = {}
        for word in bad_words:
            if len(word) > 1:
                phrases.setdefault(word[-2], []).append(array("i", word))
        banned = [word[0] for word in bad_words if len(word) == 1]
        return cls(None if allowed is None else _mask(allowed, vocab_size), banned, phrases)


class Rules:
    """In each method, `path` is the drafts or new tokens that follow the sequence's own."""

    def __init__(
        self,
        seq: Seq,
        vocabulary: Vocabulary,
        grammar: GrammarCursor | None = None,
        tokens: TokenFilter = TokenFilter(),  # noqa: B008
    ) -> None:
        submit = seq.submit
        self.seq = seq
        self.grammar = grammar
        self.vocab_size = vocabulary.size
        self.stops = set(submit.stop_token_ids)
        if grammar and not grammar.is_lazy:  # It allows nothing after EOS, despite `ignore_eos`.
            self.stops.update(vocabulary.eos_token_ids)
        self._penalized = submit.sampling.has_penalties
        self._allowed, self._bad_tokens, self._bad_phrases = tokens

        varying = self._penalized, grammar, self._bad_phrases, submit.thinking_budget
        # Whether it draws a token at all, and all its draws differ only in row and position.
        self.simple = seq.remaining > 0 and not (any(varying) or submit.min_tokens)
        # If so, these follow `row` and `position` in its `Draw`. By position, which is faster.
        self.draw_fields = (
            submit.sampling,
            self.vocab_size,
            (),
            0,
            self._bad_tokens,
            self._allowed,
            submit.logprobs,
        )

    def draw(self, row: int, path: Sequence[int]) -> Draw:
        """Ask for the token after `path`, exactly as a plain decode would."""
        seq, submit = self.seq, self.seq.submit
        return Draw(
            row,
            len(seq.tokens) + len(path),
            submit.sampling,
            self.vocab_size,
            seq.tokens + array("i", path) if self._penalized else (),
            submit.prompt_length,
            self._banned(path),
            self._allowed_after(path),
            submit.logprobs,
        )

    def finish(self, path: Sequence[int]) -> Literal["stop", "length"] | None:
        if path and path[-1] in self.stops:
            return "stop"
        if self.grammar and self.grammar.complete(self.output(path)):
            return "stop"
        return "length" if len(path) >= self.seq.remaining else None

    def output(self, path: Sequence[int]) -> "array[int]":
        return self.seq.tokens[self.seq.prompt_length :] + array("i", path)

    def _banned(self, path: Sequence[int]) -> Sequence[int]:
        banned = self._bad_tokens
        if self.seq.generated + len(path) < self.seq.submit.min_tokens:
            banned = [*banned, *self.stops]
        if self._bad_phrases and (output := self.output(path)):
            phrases = self._bad_phrases.get(output[-1], ())
            banned = [*banned, *(p[-1] for p in phrases if output[1 - len(p) :] == p[:-1])]
        return banned

    def _allowed_after(self, path: Sequence[int]) -> bytes | None:
        mask, closing = self._constrained(path), self._overdue_closing(path)
        # A grammar bars the closing token in the middle of a character, and then it has to wait.
        if closing is not None and (mask is None or int.from_bytes(mask, "little") >> closing & 1):
            return _mask([closing], self.vocab_size)
        return mask

    def _overdue_closing(self, path: Sequence[int]) -> int | None:
        budget = self.seq.submit.thinking_budget
        if budget is None or self.seq.generated + len(path) < budget.tokens:
            return None
        output = self.output(path)
        opened = budget.opening is None or budget.opening in output[:_OPENING_WITHIN]
        return budget.closing if opened and budget.closing not in output else None

    def _constrained(self, path: Sequence[int]) -> bytes | None:
        mask = self.grammar.allowed(self.output(path)) if self.grammar else None
        if mask is None:
            return self._allowed
        if self._allowed is None:
            return mask
        both = int.from_bytes(mask, "little") & int.from_bytes(self._allowed, "little")
        return both.to_bytes(len(self._allowed), "little")


def _mask(tokens: Iterable[int], size: int) -> bytes:
    mask = bytearray(-(-size // 8))
    for token in tokens:
        if token < size:
            mask[token // 8] |= 1 << token % 8
    return bytes(mask)
