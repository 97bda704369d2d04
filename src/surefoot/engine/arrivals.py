"""Holds a new sequence until it can run: at once, or when its grammar has been compiled."""

from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from msgspec.structs import replace

from surefoot.core.images import Image
from surefoot.core.messages import Constraints, EngineInfo, Submit, Update, Vocabulary
from surefoot.core.sequence import Seq
from surefoot.sampling.grammar import Grammar, GrammarCompiler
from surefoot.sampling.rules import Rules, TokenFilter

_WAIT_SECONDS = 0.02  # Short, since the engine takes no commands meanwhile.


class _Prepared(NamedTuple):
    """`Constraints` in the form that the sequences of a request share."""

    logit_bias: dict[int, float]
    tokens: TokenFilter
    grammar: Future[Grammar] | None = None


class Arrivals:
    def __init__(self, vocabulary: Vocabulary, info: EngineInfo) -> None:
        self._vocabulary = replace(vocabulary, size=min(vocabulary.size, info.vocab_size))
        self._info = info
        self.compiler = GrammarCompiler(self._vocabulary, info.vocab_size)
        self._unconstrained = self._prepare(Constraints())
        self._prepared: dict[int, dict[int, _Prepared]] = {}  # By request, and by their own id.
        self._pixels: dict[int, dict[str, bytes]] = {}  # By request, and by their image's key.
        self._held: dict[int, tuple[Submit, _Prepared]] = {}
        self._ready: SimpleQueue[int] = SimpleQueue()  # The compiler's threads add to it too.

    def __len__(self) -> int:
        return len(self._held)

    def add(self, submit: Submit) -> None:
        if submit.images:
            known_pixels = self._pixels.setdefault(submit.request, {})
            images = [
                replace(i, pixels=known_pixels.setdefault(i.key, i.pixels)) for i in submit.images
            ]
            submit = replace(submit, images=images)
        match submit.constraints:
            case Constraints() as constraints:
                prepared = self._prepare(constraints)
                self._prepared.setdefault(submit.request, {})[constraints.id] = prepared
            case int(known):
                prepared = self._prepared[submit.request][known]
            case None:
                prepared = self._unconstrained
        self._held[submit.id] = submit, prepared
        if prepared.grammar is None:
            self._ready.put(submit.id)
        else:
            ready, seq_id = self._ready, submit.id
            prepared.grammar.add_done_callback(lambda _: ready.put(seq_id))

    def discard(self, seq_id: int) -> None:
        self._held.pop(seq_id, None)

    def release(self, request: int) -> None:
        """The request has no sequence left. A compilation that has not begun never will."""
        self._pixels.pop(request, None)
        for prepared in self._prepared.pop(request, {}).values():
            if prepared.grammar:
                prepared.grammar.cancel()

    def take(self, wait: bool) -> tuple[list[Rules], list[Update]]:
        """The sequences that can now run, and the last updates of those that never will."""
        ids = []
        if wait and self._held:
            with suppress(Empty):
                ids.append(self._ready.get(timeout=_WAIT_SECONDS))
        while not self._ready.empty():
            ids.append(self._ready.get())

        accepted, refused = [], []
        for seq_id in filter(self._held.__contains__, ids):
            submit, (logit_bias, tokens, compiling) = self._held[seq_id]
            if compiling and not compiling.done():  # An aborted sequence had the same id.
                continue
            del self._held[seq_id]
            try:
                grammar = compiling.result().fork() if compiling else None
                seq = self._seq(submit, logit_bias)
                accepted.append(Rules(seq, self._vocabulary, grammar, tokens))
            except Exception as error:
                refused.append(Update(seq_id, finish="error", error=str(error), invalid=True))
        return accepted, refused

    def close(self) -> None:
        self._held.clear()
        self._prepared.clear()
        self._pixels.clear()
        self.compiler.close()

    def _prepare(self, constraints: Constraints) -> _Prepared:
        size, text = self._vocabulary.size, constraints.grammar
        tokens = TokenFilter.of(constraints.allowed_token_ids, constraints.bad_words, size)
        grammar = None if text is None else self.compiler.compile(text)
        return _Prepared(constraints.logit_bias, tokens, grammar)

    def _seq(self, submit: Submit, logit_bias: dict[int, float]) -> Seq:
        """The front has checked all this, but a slip would stall the queue or corrupt memory."""
        tokens, limit, size = submit.tokens, self._info.context_limit, self._info.vocab_size
        if not 0 < submit.prompt_length <= len(tokens) <= limit:
            raise ValueError(f"A sequence needs 1 to {limit} tokens, but has {len(tokens)}.")
        if min(tokens) < 0 or max(tokens) >= size:
            raise ValueError(f"Token ids must be from 0 to {size - 1}.")
        if not all(self._fits(image, submit.prompt_length) for image in submit.images):
            raise ValueError("An image does not fit the model, or its place in the prompt.")
        if logit_bias:
            submit = replace(submit, sampling=replace(submit.sampling, logit_bias=logit_bias))
        seq = Seq(replace(submit, max_tokens=min(submit.max_tokens, limit - submit.prompt_length)))
        if pooler := self._info.pooler:
            if not (
                submit.pooling and 0 <= submit.pooling.first < submit.pooling.end <= len(tokens)
            ):
                raise ValueError("A sequence of a pooling model must name some of its positions.")
            seq.ask_for_states(submit.pooling, pooler.encoder)
        return seq

    def _fits(self, image: Image, prompt_length: int) -> bool:
        info = self._info.images
        return (
            info is not None
            and 0 <= image.start < image.end <= min(prompt_length, image.start + info.max_tokens)
            and len(image.pixels) == 3 * image.height * image.width
        )
