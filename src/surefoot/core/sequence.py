"""A sequence, as the engine holds it."""

from array import array
from hashlib import sha256

from surefoot.core.batch import PAGE_SIZE
from surefoot.core.messages import Submit
from surefoot.core.pooling import SECOND_SEGMENT, Pooling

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
        self.pooled = b""  # What a pooling model has made of the rows before `unscored - 1`.
        # Sequences share pages and n-gram lookup's history only if these are equal.
        self.scope = sha256(ascii((submit.cache_salt, submit.adapter)).encode()).digest()
        self._hashes = [self.scope]

        self.images = images = submit.images
        # Ranges of positions whose rows see each other, so that no chunk may end within one.
        self.bidirectional = [(each.start, each.end) for each in images if each.bidirectional]
        self.plain_from = images[-1].end if images else 0  # No image or range reaches this far.
        self.rope_shift = sum([each.rope_shift for each in images])  # From there on.

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def remaining(self) -> int:
        return self.max_length - len(self.tokens)

    def ask_for_states(self, pooling: Pooling, encoder: bool) -> None:
        self.unscored = pooling.first + 1  # So that the cache leaves that row to be computed.
        if encoder:
            self.plain_from = end = len(self.tokens)
            self.bidirectional = [(0, end)]
            for position in range(pooling.second_segment or end, end):
                self.tokens[position] |= SECOND_SEGMENT

    def end(self) -> None:
        """It has finished or been aborted. Steps that are still in flight pass it over."""
        self.ended = True
        if self.tokens[-1] < 0:
            self.tokens.pop()

    def chunk_ends(self, position: int) -> tuple[int, int]:
        """The nearest places at which a chunk may end: up to `position`, and from it on."""
        for first, end in self.bidirectional:
            if first < position < end:
                return first, end
        return position, position

    def page_key(self, index: int, end: int) -> bytes:
        """The prefix cache's key for page `index`: a hash of the scope and of all earlier
        pages, and then the page's own tokens below position `end`.

        An image's hash comes just before its first token. So keys agree up to where two images
        differ, and no further.
        """
        while len(self._hashes) <= index:
            self._hashes.append(
                sha256(self.page_key(len(self._hashes) - 1, len(self.tokens))).digest()
            )
        key, start = self._hashes[index], index * PAGE_SIZE
        end = min(start + PAGE_SIZE, end)
        for image in self.images if start < self.plain_from else ():
            if start <= image.start < end:
                key += self.tokens[start : image.start].tobytes() + image.key.encode()
                start = image.start
        return key + self.tokens[start:end].tobytes()


def page_hash(key: bytes) -> bytes:
    """The part of a key that stands for the earlier pages."""
    return key[:_HASH_BYTES]


def key_tokens(key: bytes) -> int:
    """How many whole tokens a key, or its start, holds.

    A token's last byte is zero, and no byte of an image's hash is, since that is in hex.
    """
    return key[_HASH_BYTES + _TOKEN_BYTES - 1 :: _TOKEN_BYTES].count(0)
