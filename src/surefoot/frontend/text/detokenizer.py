"""Tokens into text, one at a time, at a cost that does not grow with the text."""

import codecs
import io
from collections.abc import Set
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from surefoot.frontend.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_REPLACEMENT = "\ufffd"


class Detokenizer:
    """A growing text that, once finished, equals the tokenizer's decoding of all its tokens.

    SentencePiece decodes a run of raw bytes as a whole: one bad byte turns each byte of the run
    into U+FFFD. So the characters of an open run are in the text, but are not yet `settled`.
    """

    def __init__(self, tokenizer: "Tokenizer", skipped: Set[int], continues: bool = False) -> None:
        """A text that `continues` another keeps the space that its first token starts with."""
        self.length = 0
        self.settled = 0  # The characters before this never change.
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._at_start = not continues
        self._text = io.StringIO(newline="")
        self._utf8 = _Utf8Decoder("replace" if tokenizer.byte_level else "strict")
        self._run = 0  # Raw bytes in the open run,
        self._spoilt = False  # and whether they have ceased to be UTF-8.

    def read(self, start: int, end: int) -> str:
        self._text.seek(start)
        return self._text.read(max(end - start, 0))

    def push(self, token: int) -> int:
        """Returns the position from which the text is new."""
        if token in self._skipped:
            return self.length
        spelt = self._tokenizer.token_bytes(token)
        at_start, self._at_start = self._at_start, False
        if self._tokenizer.byte_level:
            return self._append(self._utf8.decode(spelt))
        if at_start and spelt.startswith(b" "):
            first = self._tokenizer.decode([token]).encode()
        else:
            first = spelt
        if self._tokenizer.is_raw_byte(token):
            return self._extend_run(first)
        return min(self.finish(), self._append(first.decode()))

    def finish(self) -> int:
        """Ends an open character or run. Returns the position from which the text is new."""
        if self._tokenizer.byte_level:
            return self._append(self._utf8.decode(b"", final=True))
        changed = self._spoil_run() if self._utf8.getstate()[0] else self.length
        self._run, self._spoilt, self.settled = 0, False, self.length
        return changed

    def cut(self, length: int) -> None:
        """Ends the text at `length`, in place of `finish`."""
        self.length = self.settled = length

    def _extend_run(self, byte: bytes) -> int:
        if self._spoilt:
            return self._append(_REPLACEMENT)
        self._run += 1
        try:
            return self._append(self._utf8.decode(byte), settle=False)
        except UnicodeDecodeError:
            return self._spoil_run()

    def _spoil_run(self) -> int:
        self._spoilt = True
        self._utf8.reset()
        self.length = self.settled
        return self._append(_REPLACEMENT * self._run)

    def _append(self, piece: str, settle: bool = True) -> int:
        start = self.length
        self._text.seek(start)
        self.length += self._text.write(piece)
        if settle:
            self.settled = self.length
        return start
