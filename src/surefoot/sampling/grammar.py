"""Which tokens a grammar allows next, as a function of the tokens generated so far."""

import json
import threading
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from surefoot.core.messages import Vocabulary
from surefoot.sampling.grammar_tokens import GrammarError, GrammarTokens

if TYPE_CHECKING:
    from llguidance import LLMatcher

__all__ = ["TRIGGERS", "Grammar", "GrammarCompiler", "GrammarError", "on_deep_stack"]

T = TypeVar("T")

# A lazy grammar masks nothing until a trigger, such as `<tool_call>`, appears. It lists its
# triggers under this key. Each accepting state that can go on counts as free text, so the grammar
# must take any text there.
TRIGGERS = "triggers"

_MAX_FORCED = 64  # More than one step verifies.
_LOOKAHEAD = 128  # How many bytes of forced text are looked at.
_CHOICE = -1  # Ends a run of forced atoms (single bytes or markers) where there is a choice.
# Earley items at one position. An optional property takes four, and an object may have 500.
_MAX_ROW_ITEMS = 10_000
_COMPILE_SLOTS = 4
_SLOT_SECONDS = 0.05  # A compilation that takes longer goes on without a slot.
_STACK_BYTES = 512 << 20  # Address space: only what is touched costs memory.
_stack_size_lock = threading.Lock()


@dataclass(frozen=True)
class _Compiled:
    """What the samples of one request share.

    Copies of `start` share its lexer. That only caches states, so it changes no mask, but its
    limits and its errors are common to all of them. So two requests never share one.
    """

    start: "LLMatcher"
    tokens: GrammarTokens
    vocab_size: int
    is_lazy: bool
    trigger_starts: tuple[bytes, ...]  # Prefixes from which one token can run past a trigger.


class Grammar:
    """One sequence's grammar. Each answer depends on `output` alone, not on earlier questions.

    `output` is the generated tokens, and may end with drafts. Where the grammar forbids those,
    nothing is allowed or forced.
    """

    def __init__(self, compiled: _Compiled) -> None:
        self._compiled = compiled
        self._tokens = compiled.tokens
        self._longest_trigger = max(map(len, compiled.trigger_starts), default=1)
        # llguidance remembers its last mask across a rollback, and may then return it for another
        # path. So the cursor rolls back but computes no mask, and the matcher that computes them
        # only moves forward: after a rollback, it is a new copy of the cursor.
        # Both are copied on first use, since a copy holds all of the grammar's text.
        self._cursor: LLMatcher | None = None
        self._matcher: LLMatcher | None = None
        self._path = array("i")
        self._consumed: list[bool] = []  # For each token of the path, whether the cursor took it.
        self._ahead: list[list[int]] = [[]]  # At each length of the path, the known forced atoms.

    @property
    def is_lazy(self) -> bool:
        """Whether the text is free until a trigger. EOS is then free text like any other."""
        return self._compiled.is_lazy

    def fork(self) -> "Grammar":
        """A cursor of its own, for another sample of the same request. It costs no compilation."""
        return Grammar(self._compiled)

    def allowed(self, output: Sequence[int]) -> bytes | None:
        """The next token's mask, with each EOS id if the text may end. None in free text."""
        if not (cursor := self._seek(output)):
            return b""
        if self._in_free_text(cursor):
            if not self._near_trigger():
                return None
            return self._tokens.model_mask(_mask(self._matcher_at(cursor)), free_text=True)
        # A lazy grammar leaves the tokenization to the model, so that it changes no valid call.
        if not self.is_lazy and (forced := self._forced_at(cursor)):
            return (1 << forced[0]).to_bytes(forced[0] // 8 + 1, "little")
        return self._tokens.model_mask(_mask(self._matcher_at(cursor)))

    def forced(self, output: Sequence[int]) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        cursor = self._seek(output)
        if not cursor or self._in_free_text(cursor):
            return []
        return self._forced_at(cursor)

    def complete(self, output: Sequence[int]) -> bool:
        """Whether nothing but EOS can follow."""
        cursor = self._seek(output)
        return cursor is not None and cursor.is_stopped()

    def _seek(self, output: Sequence[int]) -> "LLMatcher | None":
        """The cursor at the end of `output`. None if the grammar forbids it."""
        path = array("i", output)
        cursor = self._roll_back(_shared_length(self._path, path))
        for token in path[len(self._path) :]:
            if cursor.is_stopped():
                return cursor if set(path[len(self._path) :]) <= self._tokens.eos else None
            is_free = self._in_free_text(cursor)
            is_hidden = is_free and token in self._tokens.not_text
            taken = None if is_hidden else self._consume(cursor, token)
            if taken is None and not is_free:
                return None
            ahead = self._ahead[-1]
            atoms = self._tokens.atoms_of(taken) if ahead and taken is not None else []
            self._ahead.append(ahead[len(atoms) :] if ahead[: len(atoms)] == atoms else [])
            self._path.append(token)
            self._consumed.append(taken is not None)
        return cursor

    def _roll_back(self, length: int) -> "LLMatcher":
        """Go back to this length of the path, or further."""
        cursor = self._cursor
        if cursor and length == len(self._path) and not cursor.is_error():
            return cursor
        if not cursor or not cursor.rollback(sum(self._consumed[length:])):
            # An error is final, and some Lark options rule out a rollback.
            cursor, length = self._compiled.start.deep_copy(), 0
        del self._path[length:], self._consumed[length:], self._ahead[length + 1 :]
        self._cursor, self._matcher = cursor, None
        return cursor

    def _consume(self, cursor: "LLMatcher", token: int) -> int | None:
        """The id under which the grammar took the token: its own, or else its alias."""
        if token >= self._compiled.vocab_size:
            return None
        for reading in (token, self._tokens.aliases.get(token)):
            if reading is not None and cursor.try_consume_tokens([reading]):
                if self._matcher:
                    self._matcher.consume_token(reading)
                return reading
            _check(cursor)
        return None

    def _matcher_at(self, cursor: "LLMatcher") -> "LLMatcher":
        if not self._matcher or self._matcher.is_error():
            self._matcher = cursor.deep_copy()
        return self._matcher

    def _forced_at(self, cursor: "LLMatcher") -> list[int]:
        """The forced tokens. llguidance would follow forced text to its end, even for gigabytes.

        So grammars turn its own forcing off, and it is asked only if the lookahead finds the end.
        """
        atoms = [] if cursor.is_stopped() else self._look_ahead(cursor)
        if atoms in ([], [_CHOICE]):
            return []
        if atoms[-1] == _CHOICE:
            # This moves the matcher on, which would narrow a lazy grammar's next mask.
            matcher = cursor.deep_copy() if self.is_lazy else self._matcher_at(cursor)
            matcher.compute_ff_bytes()
            tokens = matcher.compute_ff_tokens()
            _check(matcher)
        else:
            tokens = self._tokens.join(atoms)
        tokens = [self._tokens.model_token(token) for token in tokens[:_MAX_FORCED]]
        if any(token >= self._compiled.vocab_size for token in tokens):
            raise GrammarError("The grammar requires a token that the model does not have.")
        return tokens

    def _look_ahead(self, cursor: "LLMatcher") -> list[int]:
        """The atoms that are forced from here on, as far as the lookahead reaches."""
        atoms, probe = self._ahead[-1], None
        while len(atoms) < _LOOKAHEAD and atoms[-1:] != [_CHOICE]:
            if atoms and not probe:
                probe = cursor.deep_copy()
                probe.consume_tokens(atoms)
            matcher = probe or self._matcher_at(cursor)
            options = self._tokens.atoms_in(_mask(matcher))
            if options.bit_count() > 1 or matcher.is_accepting() or matcher.is_stopped():
                atoms.append(_CHOICE)
            elif not options:  # The next byte is only in longer tokens.
                break
            else:
                atoms.append(options.bit_length() - 1)
                if probe:
                    probe.consume_token(atoms[-1])
        return atoms

    def _in_free_text(self, cursor: "LLMatcher") -> bool:
        return self.is_lazy and not cursor.is_stopped() and cursor.is_accepting()

    def _near_trigger(self) -> bool:
        """Whether the next token may finish a trigger, and go on into what follows it."""
        tail = self._tokens.text(self._path[-self._longest_trigger :].tolist())
        return tail.endswith(self._compiled.trigger_starts)


class GrammarCompiler:
    """Compiles grammars in the background. llguidance releases the GIL while it does.

    Only a few start at a time, so that a burst takes little from the engine. A slow one soon gives
    up its slot, so that it holds up no other.
    """

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._tokens: GrammarTokens | None = None
        self._lock = threading.Lock()
        self._slots = ThreadPoolExecutor(_COMPILE_SLOTS, thread_name_prefix="grammar")

    def prepare(self) -> None:
        """Index the vocabulary now, and not for the first grammar: that step holds the GIL."""
        with suppress(GrammarError):  # It is reported to the requests that have a grammar.
            self._index()

    def compile(self, grammar: str) -> Future[Grammar]:
        """The future fails with `GrammarError`, and with nothing else.

        Once it is cancelled, the compilation does not start. One that has started cannot be
        interrupted, and its result is dropped.
        """
        outcome: Future[Grammar] = Future()

        def run_in_slot() -> None:
            if not outcome.cancelled():
                _start_on_deep_stack(lambda: self._compile(grammar), outcome)
                wait([outcome], _SLOT_SECONDS)

        self._slots.submit(run_in_slot)
        return outcome

    def close(self) -> None:
        self._slots.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        tokens = self._index()
        triggers = json.loads(grammar).get(TRIGGERS, ()) if grammar.startswith("{") else ()
        # Verbose errors would quote the generated text. Most of a lazy grammar is never reached.
        limits = LLParserLimits(
            max_items_in_row=_MAX_ROW_ITEMS,
            verbose_errors=False,
            precompute_large_lexemes=not triggers,
        )
        start = LLMatcher(tokens.tokenizer, grammar, log_level=0, limits=limits)
        _check(start)
        if not triggers:
            _mask(start)  # The first mask is often the slowest.
        size, starts = min(self._vocab_size, tokens.size), tokens.overrun_starts(triggers)
        return Grammar(_Compiled(start, tokens, size, bool(triggers), starts))

    def _index(self) -> GrammarTokens:
        with self._lock:
            if self._tokens is None:
                self._tokens = GrammarTokens(self._vocabulary)
            return self._tokens


def on_deep_stack(work: Callable[[], T]) -> T:
    """Call into llguidance's compiler, which recurses once for each link in a chain of rules.

    An overflow would end the process. This stack holds any grammar within the front's limits.
    """
    outcome: Future[T] = Future()
    _start_on_deep_stack(work, outcome)
    return outcome.result()


def _start_on_deep_stack(work: Callable[[], T], outcome: Future[T]) -> None:
    def fail(error: BaseException) -> None:
        if not isinstance(error, GrammarError):
            error = GrammarError(f"The grammar cannot be compiled: {error}")
        if outcome.set_running_or_notify_cancel():
            outcome.set_exception(error)

    def run() -> None:
        try:
            result = work()
        except BaseException as error:  # Rust's panics are no `Exception`.
            fail(error)
        else:
            if outcome.set_running_or_notify_cancel():
                outcome.set_result(result)

    with _stack_size_lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="grammar", daemon=True).start()
        except RuntimeError as error:
            fail(error)
        finally:
            threading.stack_size(usual)


def _mask(matcher: "LLMatcher") -> bytes:
    mask = matcher.compute_bitmask()
    _check(matcher)
    return mask


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0]
        raise GrammarError(f"The grammar cannot be followed: {cause}")


def _shared_length(first: "array[int]", second: "array[int]") -> int:
    """The length of the common prefix. They usually differ only in their last drafts."""
    end = min(len(first), len(second))
    if first[:end] == second[:end]:
        return end
    start = max(end - _MAX_FORCED, 0)
    if first[:start] != second[:start]:
        start = 0
    return next(i for i in range(start, end) if first[i] != second[i])
