"""A sequence, as the engine holds it."""

from array import array
from hashlib import sha256

from surefoot.core.batch import PAGE_SIZE
from surefoot.core.messages import Submit

_HASH_BYTES = sha256().digest_size
_TOKEN_BYTES = array("i").itemsize


class Seq:
    """Its tokens, and how many of them the KV holds. There are no phases."""

    def __init__(self, submit: Submit) -> None:
        self.submit = submit
        self.id = submit.id
        # While its draw is in flight, the last one may be a placeholder, which is negative.
        self.tokens = array("i", submit.tokens)
        self.prompt_length = submit.prompt_length
        self.max_length = submit.prompt_length + submit.max_tokens
        self.computed = 0  # A pass counts from when it is launched.
        self.pages = array("i")
        self.window_pages = array("i")  # Of the layers with a window, if they have their own.
        self.ended = False
        self.cached_tokens: int | None = None  # Known from the first admission on.
        # The first prompt position that has yet to be scored. Preemption does not lower it.
        self.unscored = submit.score_from if submit.prompt_logprobs else submit.prompt_length
        # Sequences share pages and n-gram lookup's history only if these are equal.
        self.scope = sha256(ascii((submit.cache_salt, submit.adapter)).encode()).digest()
        self._hashes = [self.scope]

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def remaining(self) -> int:
        return self.max_length - len(self.tokens)

    def end(self) -> None:
        """It has finished or been aborted. Steps that are still in flight pass it over."""
        self.ended = True
        if self.tokens[-1] < 0:
            self.tokens.pop()

    def page_key(self, index: int, end: int) -> bytes:
        """The prefix cache's key for page `index`: a hash of the scope and of all earlier
        pages, and then the page's own tokens below position `end`.
        """
        while len(self._hashes) <= index:
            self._hashes.append(
                sha256(self.page_key(len(self._hashes) - 1, len(self.tokens))).digest()
            )
        start = index * PAGE_SIZE
        return self._hashes[index] + self.tokens[start : min(start + PAGE_SIZE, end)].tobytes()


def page_hash(key: bytes) -> bytes:
    """The part of a key that stands for the earlier pages."""
    return key[:_HASH_BYTES]


def key_tokens(length: int) -> int:
    """How many whole tokens the first `length` bytes of a key hold."""
    return max(length - _HASH_BYTES, 0) // _TOKEN_BYTES
