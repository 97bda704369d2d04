"""Incremental detokenization, at a cost per token that does not grow with the text."""

import codecs
import io
from collections.abc import Sequence, Set
from itertools import accumulate

from surefoot.frontend.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
REPLACEMENT = "\ufffd"


class Detokenizer:
    """A growing text that, once finished, equals the tokenizer's decoding of all its tokens.

    SentencePiece decodes a run of raw bytes as a whole: one bad byte turns each byte of the run
    into U+FFFD. So the characters of an open run are in the text, but are not yet `settled`.
    """

    def __init__(self, tokenizer: Tokenizer, skipped: Set[int], continues: bool = False) -> None:
        """A text that `continues` another keeps the space that its first token starts with."""
        self.length = 0
        self.settled = 0  # The characters before this never change.
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._at_start = not continues
        self._text = io.StringIO(newline="")
        self._utf8 = _Utf8Decoder("replace" if tokenizer.byte_level else "strict")
        self._run = 0  # Raw bytes in the open run,
        self._invalid = False  # and whether they have ceased to be UTF-8.

    def read(self, start: int, end: int) -> str:
        self._text.seek(start)
        return self._text.read(max(end - start, 0))

    def extend(self, tokens: Sequence[int]) -> int:
        """Returns the position from which the text is new."""
        if not self._skipped.isdisjoint(tokens):
            tokens = [token for token in tokens if token not in self._skipped]
        if self._tokenizer.byte_level:
            data = b"".join(map(self._tokenizer.token_bytes, tokens))
            return self._append(self._utf8.decode(data))
        return min(map(self._add_piece, tokens), default=self.length)

    def extend_with_offsets(self, tokens: Sequence[int]) -> list[int]:
        """Returns where in the text each token starts."""
        if self._tokenizer.byte_level and self._skipped.isdisjoint(tokens):
            pieces = list(map(self._utf8.decode, map(self._tokenizer.token_bytes, tokens)))
            return list(accumulate(map(len, pieces), initial=self._append("".join(pieces))))[:-1]
        offsets = []
        for token in tokens:
            offsets.append(self.length)
            self.extend([token])
        return offsets

    def finish(self) -> int:
        """Ends an open character or run. Returns the position from which the text is new."""
        if self._tokenizer.byte_level:
            return self._append(self._utf8.decode(b"", final=True))
        changed = self._replace_run() if self._utf8.getstate()[0] else self.length
        self._run, self._invalid, self.settled = 0, False, self.length
        return changed

    def cut(self, length: int, ending: str) -> None:
        """Replaces the text from `length` on with `ending`. Call it in place of `finish`."""
        self.length = min(length, self.length)
        self._append(ending)

    def _add_piece(self, token: int) -> int:
        piece = self._tokenizer.token_bytes(token)
        if self._at_start and piece.startswith(b" "):  # The decoder may strip a first space.
            piece = self._tokenizer.decode([token]).encode()
        self._at_start = False
        if self._tokenizer.is_raw_byte(token):
            return self._extend_run(piece)
        changed = self.finish() if self._run else self.length
        return min(changed, self._append(piece.decode()))

    def _extend_run(self, byte: bytes) -> int:
        if self._invalid:
            return self._append(REPLACEMENT)
        self._run += 1
        try:
            return self._append(self._utf8.decode(byte), settle=False)
        except UnicodeDecodeError:
            return self._replace_run()

    def _replace_run(self) -> int:
        self._invalid = True
        self._utf8.reset()
        self.length = self.settled
        return self._append(REPLACEMENT * self._run)

    def _append(self, piece: str, settle: bool = True) -> int:
        start = self.length
        self._text.seek(start)
        self.length += self._text.write(piece)
        if settle:
            self.settled = self.length
        return start


def decode_with_offsets(tokenizer: Tokenizer, tokens: Sequence[int]) -> tuple[str, list[int]]:
    """The text of `tokens`, special ones included, and where in it each token starts."""
    text = Detokenizer(tokenizer, frozenset())
    offsets = text.extend_with_offsets(tokens)
    text.finish()
    return text.read(0, text.length), offsets
