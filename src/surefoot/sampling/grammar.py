"""Which tokens a grammar allows next, as a function of the tokens generated so far."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from surefoot.core.errors import SurefootError
from surefoot.core.messages import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

_MAX_FORCED = 64  # More than one step verifies.
_STACK_BYTES = 512 << 20  # Address space: only what is touched costs memory.
_stack_size_lock = threading.Lock()


class GrammarError(SurefootError):
    """A grammar cannot be compiled for this model, or cannot be followed any further."""


class Grammar:
    """One sequence's grammar. Each answer depends on `output` alone, not on earlier questions.

    `output` is the generated tokens, and may end with drafts. Where the grammar forbids those,
    nothing is allowed or forced.
    """

    def __init__(self, start: "LLMatcher", tokenizer: "LLTokenizer", vocab_size: int) -> None:
        self._start = start
        self._tokenizer = tokenizer
        self._vocab_size = min(vocab_size, tokenizer.vocab_size)
        # llguidance remembers its last mask across a rollback, and may then return it for another
        # path. So the cursor rolls back but computes no mask, and the matcher that computes them
        # only moves forward: after a rollback, it is a new copy of the cursor.
        self._cursor = start.deep_copy()
        self._matcher = start.deep_copy()
        self._consumed: list[int] = []

    def fork(self) -> "Grammar":
        """A cursor of its own, for another sample of the same request. It costs no compilation."""
        return Grammar(self._start, self._tokenizer, self._vocab_size)

    def allowed(self, output: Sequence[int]) -> bytes:
        """The next token's mask, as `Draw.allowed`. It has each EOS id if the text may end."""
        if not self._seek(output):
            return b""
        if forced := self._forced_here():
            return (1 << forced[0]).to_bytes(forced[0] // 8 + 1, "little")
        mask = self._matcher.compute_bitmask()
        _check(self._matcher)
        return mask

    def forced(self, output: Sequence[int]) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return self._forced_here() if self._seek(output) else []

    def complete(self, output: Sequence[int]) -> bool:
        """Whether nothing but EOS can follow."""
        return self._seek(output) and self._matcher.is_stopped()

    def _seek(self, output: Sequence[int]) -> bool:
        """Move to the end of `output`. False if the grammar forbids it."""
        path = list(output)
        shared = _shared_length(self._consumed, path)
        if shared < len(self._consumed) or self._matcher.is_error() or self._cursor.is_error():
            if not self._cursor.rollback(len(self._consumed) - shared):
                # An error is final, and some Lark options rule out a rollback.
                self._cursor, shared = self._start.deep_copy(), 0
            del self._consumed[shared:]
            self._matcher = self._cursor.deep_copy()
        for token in path[shared:]:
            if self._cursor.is_stopped():
                return set(path[len(self._consumed) :]) <= set(self._tokenizer.eos_tokens)
            if token >= self._vocab_size or not self._cursor.try_consume_tokens([token]):
                _check(self._cursor)
                return False
            self._matcher.consume_token(token)
            self._consumed.append(token)
        _check(self._matcher)
        return True

    def _forced_here(self) -> list[int]:
        if self._matcher.is_stopped():
            return []
        tokens = self._matcher.compute_ff_tokens()[:_MAX_FORCED]
        if tokens:
            tokens = tokens[: self._matcher.validate_tokens(tokens)] or self._respell(tokens[0])
        _check(self._matcher)
        if any(token >= self._vocab_size for token in tokens):
            raise GrammarError("The grammar requires a token that the model does not have.")
        return tokens

    def _respell(self, token: int) -> list[int]:
        """The next token, where the tokenizer rewrote forced text, as it turns "</s>" into EOS."""
        forced = self._matcher.compute_ff_bytes()[:_MAX_FORCED]
        if forced.startswith(b"\xff"):  # No text: the grammar itself names this EOS token.
            return [token]
        text = forced.decode(errors="ignore")
        tokens = self._tokenizer.greedy_tokenize(text)[:1]
        if not self._matcher.validate_tokens(tokens):
            raise GrammarError(f"The grammar requires {text!r}, which the tokenizer cannot spell.")
        return tokens


class GrammarCompiler:
    """Compiles grammars in the background. llguidance releases the GIL while it does.

    Each sequence gets a compilation of its own. Copies of one would share a lexer, whose size
    limit and errors would then carry over from one request to the next.
    """

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()
        # Several threads, so that a slow grammar does not hold up the quick ones.
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="grammar")

    def prepare(self) -> None:
        """Index the vocabulary now, and not for the first grammar: that step holds the GIL."""
        with suppress(GrammarError):  # It is reported to the requests that have a grammar.
            self._index()

    def compile(self, grammar: str) -> Future[Grammar]:
        """The future fails with `GrammarError`, and with nothing else."""
        return self._threads.submit(on_deep_stack, lambda: self._compile(grammar))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        tokenizer = self._index()
        limits = LLParserLimits(verbose_errors=False)  # Those would quote the generated text.
        start = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        start.compute_bitmask()  # The first mask is often the dearest.
        _check(start)
        return Grammar(start, tokenizer, self._vocab_size)

    def _index(self) -> "LLTokenizer":
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = _index_vocabulary(self._vocabulary)
            return self._tokenizer


def on_deep_stack(work: Callable[[], T]) -> T:
    """Call into llguidance's compiler, which recurses once for each link in a chain of rules.

    An overflow would end the process. This stack holds any grammar within the front's limits.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
        except BaseException as panic:  # Rust's panics are no `Exception`.
            outcome.set_exception(GrammarError(f"The grammar cannot be compiled: {panic}"))

    with _stack_size_lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="grammar", daemon=True).start()
        except RuntimeError as error:
            raise GrammarError(f"The grammar cannot be compiled: {error}") from None
        finally:
            threading.stack_size(usual)
    return outcome.result()


def _index_vocabulary(vocabulary: Vocabulary) -> "LLTokenizer":
    from llguidance import LLTokenizer

    if vocabulary.tokenizer_json is None:
        raise GrammarError("Structured output needs a tokenizer in the tokenizer.json format.")
    eos = [token for token in vocabulary.eos_token_ids if token < vocabulary.size]
    try:
        return LLTokenizer(vocabulary.tokenizer_json.lstrip(), eos_token=eos or None)
    except ValueError as error:
        raise GrammarError(f"Structured output cannot use this tokenizer: {error}") from None


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0]
        raise GrammarError(f"The grammar cannot be followed: {cause}")


def _shared_length(first: list[int], second: list[int]) -> int:
    """The length of the common prefix. Paths part near their ends, so look there."""
    end = min(len(first), len(second))
    start = max(end - _MAX_FORCED, 0)
    if first[:start] != second[:start]:
        start = 0
    return next((i for i in range(start, end) if first[i] != second[i]), end)
