"""Keeps recent responses in memory, for `previous_response_id`."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass

MAX_BYTES_PER_KEY = 64 * 2**20


@dataclass(frozen=True)
class StoredResponse:
    """Encoded as JSON, so that its size is known."""

    response: bytes
    items: bytes  # The whole conversation, so that it outlasts the responses that led to it.

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items)


class ResponseStore:
    """Each API key has its own responses and its own bound. The least recently used go first."""

    def __init__(self, max_bytes: int = MAX_BYTES_PER_KEY) -> None:
        self._max_bytes = max_bytes
        self._responses: dict[bytes, OrderedDict[str, StoredResponse]] = defaultdict(OrderedDict)
        self._sizes: dict[bytes, int] = defaultdict(int)

    def put(self, key: bytes, id: str, stored: StoredResponse) -> bool:
        """Whether it fitted."""
        if stored.size > self._max_bytes:
            return False
        self._responses[key][id] = stored
        self._sizes[key] += stored.size
        while self._sizes[key] > self._max_bytes:
            self.delete(key, next(iter(self._responses[key])))
        return True

    def get(self, key: bytes, id: str) -> StoredResponse | None:
        if stored := self._responses[key].get(id):
            self._responses[key].move_to_end(id)
        return stored

    def delete(self, key: bytes, id: str) -> None:
        self._sizes[key] -= self._responses[key].pop(id).size
