"""Proposes what followed the same tokens before."""

from collections import OrderedDict

from surefoot.core.sequence import Seq
from surefoot.speculation.calibration import Offer
from surefoot.speculation.proposers.base import Proposer
from surefoot.speculation.tree import Node, as_text

_WINDOW = 1 << 16  # Tokens searched.
_SCOPES = 64
# By the length of a match: the first guess at its odds, which `Calibrator` then corrects.
_ODDS = {1: 0.15, 2: 0.5, 3: 1.0, 4: 2.0, 6: 3.0, 9: 5.0, 16: 12.0}


class OwnLookup(Proposer):
    """Searches the sequence's own prompt and output."""

    def __init__(self) -> None:
        self._texts: dict[int, tuple[int, str]] = {}  # The number of tokens read, and the last.

    def offer(self, node: Node) -> list[Offer]:
        seq = node.tree.seq
        read, text = self._texts.get(seq.id, (0, ""))
        if read < len(seq.tokens):
            text = (text + as_text(seq.tokens[read:][-_WINDOW:]))[-_WINDOW:]
            self._texts[seq.id] = len(seq.tokens), text
        return _continuations("own", text, node.context)

    def forget(self, seq: Seq) -> None:
        self._texts.pop(seq.id, None)


class SharedLookup(Proposer):
    """Searches the text of ended sequences that have the same scope."""

    def __init__(self) -> None:
        self._texts: OrderedDict[bytes, str] = OrderedDict()  # Least recently written first.

    def offer(self, node: Node) -> list[Offer]:
        return _continuations("shared", self._texts.get(node.tree.seq.scope, ""), node.context)

    def forget(self, seq: Seq) -> None:
        if not seq.generated:
            return
        # A prefix that was cached has been seen before, and would only push out other text.
        news = as_text(seq.tokens[seq.cached_tokens :][-_WINDOW:])
        self._texts[seq.scope] = (self._texts.pop(seq.scope, "") + news)[-_WINDOW:]
        if len(self._texts) > _SCOPES:
            self._texts.popitem(last=False)

    def flush(self) -> None:
        self._texts.clear()


def _continuations(source: str, text: str, context: str) -> list[Offer]:
    """What follows the latest match of each length, in one backward sweep of the text."""
    lengths: dict[str, int] = {}
    end = len(text) - 1
    for length in _ODDS:
        if length > len(context) or (start := text.rfind(context[-length:], 0, end)) < 0:
            break
        end = start + length
        lengths[text[end]] = length
    return [(f"{source} {n}", {ord(token): _ODDS[n]}) for token, n in lengths.items()]
