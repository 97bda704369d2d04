"""Holds a new sequence until it can run: at once, or when its grammar has been compiled."""

from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue

from msgspec.structs import replace

from surefoot.core.messages import EngineInfo, Submit, Update, Vocabulary
from surefoot.core.sequence import Seq
from surefoot.sampling.grammar import Grammar, GrammarCompiler
from surefoot.sampling.rules import Rules

_WAIT_SECONDS = 0.02  # Short, since the engine takes no commands meanwhile.


class Intake:
    def __init__(self, vocabulary: Vocabulary, info: EngineInfo) -> None:
        self._vocabulary = replace(vocabulary, size=min(vocabulary.size, info.vocab_size))
        self._info = info
        self.compiler = GrammarCompiler(self._vocabulary, info.vocab_size)
        self._held: dict[int, tuple[Submit, Future[Grammar] | None]] = {}
        self._ready: SimpleQueue[int] = SimpleQueue()  # The compiler's thread adds to it too.

    def __len__(self) -> int:
        return len(self._held)

    def add(self, submit: Submit) -> None:
        grammar = None if submit.grammar is None else self.compiler.compile(submit.grammar)
        self._held[submit.id] = submit, grammar
        if grammar is None:
            self._ready.put(submit.id)
        else:
            ready, seq_id = self._ready, submit.id
            grammar.add_done_callback(lambda _: ready.put(seq_id))

    def discard(self, seq_id: int) -> None:
        _, grammar = self._held.pop(seq_id, (None, None))
        if grammar:
            grammar.cancel()

    def take(self, wait: bool) -> tuple[list[Rules], list[Update]]:
        """The sequences that can now run, and the last updates of those that never will."""
        ids = []
        if wait and self._held:
            with suppress(Empty):
                ids.append(self._ready.get(timeout=_WAIT_SECONDS))
        while not self._ready.empty():
            ids.append(self._ready.get())

        accepted, refused = [], []
        for seq_id in ids:
            if seq_id not in self._held:
                continue
            submit, grammar = self._held[seq_id]
            if grammar and not grammar.done():  # The word was about an aborted namesake.
                continue
            del self._held[seq_id]
            try:
                accepted.append(
                    Rules(
                        self._seq(submit), self._vocabulary, grammar.result() if grammar else None
                    )
                )
            except Exception as error:
                refused.append(Update(seq_id, finish="error", error=str(error), invalid=True))
        return accepted, refused

    def close(self) -> None:
        self._held.clear()
        self.compiler.close()

    def _seq(self, submit: Submit) -> Seq:
        """The front has checked all this, but a slip would stall the queue or corrupt memory."""
        tokens, limit, size = submit.tokens, self._info.context_limit, self._info.vocab_size
        if not 0 < submit.prompt_length <= len(tokens) <= limit:
            raise ValueError(f"A sequence needs 1 to {limit} tokens, but has {len(tokens)}.")
        if min(tokens) < 0 or max(tokens) >= size:
            raise ValueError(f"Token ids must be from 0 to {size - 1}.")
        return Seq(replace(submit, max_tokens=min(submit.max_tokens, limit - submit.prompt_length)))
