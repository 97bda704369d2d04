"""What a sequence may emit, and when it ends. Both are functions of a row's path alone."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Literal, Protocol

from surefoot.core.draws import Draw
from surefoot.core.messages import Vocabulary
from surefoot.core.sequence import Seq

_OPENING_WITHIN = 3  # Tokens. Only whitespace comes before a thought.


class Constraint(Protocol):
    """A grammar. `output` is the generated tokens, drafts included."""

    def allowed(self, output: Sequence[int]) -> bytes: ...

    def forced(self, output: Sequence[int]) -> list[int]: ...

    def complete(self, output: Sequence[int]) -> bool: ...


class Rules:
    """In each method, `path` is what follows the sequence's committed tokens."""

    def __init__(self, seq: Seq, vocabulary: Vocabulary, grammar: Constraint | None = None) -> None:
        submit = seq.submit
        self.seq = seq
        self.grammar = grammar
        self.vocab_size = vocabulary.size
        self._penalized = submit.sampling.has_penalties
        # A grammar has nothing to say after EOS, so then EOS ends even a request that ignores it.
        self.stops = {*submit.stop_token_ids, *(vocabulary.eos_token_ids if grammar else ())}
        self._bad_tokens = [word[0] for word in submit.bad_words if len(word) == 1]
        self._bad_phrases = [array("i", word) for word in submit.bad_words if len(word) > 1]
        ids = submit.allowed_token_ids
        self._allowed = None if ids is None else _mask(ids, vocabulary.size)

        varying = self._penalized, grammar, self._bad_phrases, submit.thinking_budget
        # Whether it draws a token at all, and all its draws differ only in row and position.
        self.simple = seq.remaining > 0 and not (any(varying) or submit.min_tokens)
        self.constant = (  # If so, these are the other fields of its `Draw`.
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
        return self.seq.tokens[self.seq.submit.prompt_length :] + array("i", path)

    def _banned(self, path: Sequence[int]) -> list[int]:
        banned = self._bad_tokens
        if self.seq.generated + len(path) < self.seq.submit.min_tokens:
            banned = [*banned, *self.stops]
        if self._bad_phrases:
            output = self.output(path)
            banned = banned + [
                phrase[-1]
                for phrase in self._bad_phrases
                if output[1 - len(phrase) :] == phrase[:-1]
            ]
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
        if self.grammar is None:
            return self._allowed
        mask = self.grammar.allowed(self.output(path))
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
