"""Remembers the tokens of each turn of a chat, since an agent sends its whole history every time.

A tokenizer first cuts a text at its special tokens, and then treats each piece alone. So the pieces
between the special tokens that mark a chat's turns have the same ids wherever they occur.
"""

import threading
from array import array
from collections import OrderedDict
from itertools import pairwise

from surefoot.frontend.text.special_tokens import SEPARATOR
from surefoot.frontend.text.tokenizer import Tokenizer

MAX_BYTES = 2**26  # About 7 million tokens of English, with their text.
_ENTRY_BYTES = 256

_Key = tuple[str | None, str]  # The cache salt, and the text.


class TurnCache:
    """Any thread may use it. The least recently used turns are forgotten first."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._turns: OrderedDict[_Key, array[int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str | None) -> list[int]:
        """As `Tokenizer.encode`, with no special tokens added. Salts share no turns."""
        marker = self._tokenizer.turn_marker
        if not marker or marker not in text or SEPARATOR in text or self._tokenizer.cuts_or_pads:
            return self._tokenizer.encode(text, False)
        head, *rest = text.split(marker)
        keys = [(salt, head), *((salt, marker + turn) for turn in rest)]
        with self._lock:
            turns = {key: self._turns[key] for key in keys if key in self._turns}
        if new := [key for key in dict.fromkeys(keys) if key not in turns]:
            if not (encoded := self._encode_apart([turn for _, turn in new], marker)):
                return self._tokenizer.encode(text, False)
            turns.update(zip(new, encoded, strict=True))
        self._keep(turns)
        ids = array("I")
        for key in keys:
            ids += turns[key]
        return ids.tolist()

    def _encode_apart(self, turns: list[str], marker: str) -> "list[array[int]] | None":
        """In one call, since a thread may wait long for the GIL after each.

        Gives None if other text has the marker's id too, as a normalizer may cause.
        """
        marker_id = self._tokenizer.added_tokens[marker]
        ids = self._tokenizer.encode("".join(turns), False)
        marked = sum(turn.startswith(marker) for turn in turns)  # All but a text's head.
        if ids.count(marker_id) != marked:
            return None
        starts = [-1]
        for _ in range(marked):
            starts.append(ids.index(marker_id, starts[-1] + 1))
        bounds = [0, *starts[1:], len(ids)][-len(turns) - 1 :]
        return [array("I", ids[start:end]) for start, end in pairwise(bounds)]

    def _keep(self, turns: "dict[_Key, array[int]]") -> None:
        with self._lock:
            for key, ids in turns.items():
                if key in self._turns:
                    self._turns.move_to_end(key)
                else:
                    self._turns[key] = ids
                    self._bytes += _size(key, ids)
            while self._bytes > MAX_BYTES:
                self._bytes -= _size(*self._turns.popitem(last=False))


def _size(key: _Key, ids: "array[int]") -> int:
    salt, text = key
    return _ENTRY_BYTES + len(salt or "") + len(text) * (1 if text.isascii() else 4) + 4 * len(ids)
