"""A sequence, as the engine holds it."""

from array import array
from hashlib import sha256

from surefoot.core.batch import PAGE_SIZE
from surefoot.core.messages import Submit


class Seq:
    """Its tokens, and how many of them the KV holds. There are no phases."""

    def __init__(self, submit: Submit) -> None:
        self.submit = submit
        self.id = submit.id
        self.tokens = array("i", submit.tokens)
        self.computed = 0
        self.pages: list[int] = []
        self.cached_tokens: int | None = None  # Known from the first admission on.
        # The first prompt position that has yet to be scored. Preemption does not lower it.
        self.unscored = submit.score_from if submit.prompt_logprobs else submit.prompt_length
        # Sequences share pages, and what lookup has learnt, only within one scope.
        self.scope = sha256(ascii(submit.cache_salt).encode()).digest()
        self._keys = [self.scope]

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.submit.prompt_length

    @property
    def remaining(self) -> int:
        return self.submit.max_tokens - self.generated

    def slot(self, position: int) -> int:
        return self.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE

    def page_key(self, index: int) -> bytes:
        """Names a full page by the scope and every token up to the page's end."""
        while len(self._keys) <= index + 1:
            start = (len(self._keys) - 1) * PAGE_SIZE
            page = self.tokens[start : start + PAGE_SIZE].tobytes()
            self._keys.append(sha256(self._keys[-1] + page).digest())
        return self._keys[index + 1]
