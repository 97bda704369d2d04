"""Logprobs in the three shapes that OpenAI's routes use.

They come as iterators, so that a large reply holds one position at a time as objects.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

from msgspec import Struct

from surefoot.core.draws import Score
from surefoot.frontend.requests.logprobs import FlatLogprobs
from surefoot.frontend.requests.outputs import Logprob, Logprobs, best
from surefoot.frontend.text.tokenizer import Tokenizer
from surefoot.server.http.encoding import LOWEST_LOGPROB, packed


class _Candidate(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class _Chosen(_Candidate, gc=False):
    top_logprobs: list[_Candidate]


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, top: int, tokens_as_ids: bool) -> None:
        self._bytes = tokenizer.token_bytes
        self._top = top
        self._name: Callable[[int], str] = (
            "token_id:{}".format if tokens_as_ids else tokenizer.token_text
        )

    def for_completion(
        self, ids: Sequence[int], parts: Sequence[Iterable[Logprobs | None]], offsets: Sequence[int]
    ) -> dict[str, Any]:
        """`parts`, one after the other, have a position for each of `ids`."""

        def scored() -> Iterator[tuple[int, Logprobs | None]]:
            return zip(ids, chain(*parts), strict=True)

        return {
            "tokens": map(self._name, ids),
            "token_logprobs": (position and _value(position[id]) for id, position in scored()),
            "top_logprobs": (
                position and packed(self._by_name(id, position)) for id, position in scored()
            ),
            "text_offset": offsets,
        }

    def for_chat(self, positions: Sequence[Logprobs] | None) -> Iterator[_Chosen]:
        assert isinstance(positions, FlatLogprobs)
        return map(self._chosen, positions.scores())

    def _chosen(self, score: Score) -> _Chosen:
        """Written with `map`, so that no Python runs for each candidate."""
        ids = score.top_tokens if self._top == -1 else score.top_tokens[: self._top]
        values = map(max, score.top_logprobs, repeat(LOWEST_LOGPROB))
        top = map(_Candidate, map(self._name, ids), values, map(list, map(self._bytes, ids)))
        own, value = score.token, max(score.logprob, LOWEST_LOGPROB)
        return _Chosen(self._name(own), value, list(self._bytes(own)), list(top))

    def _by_name(self, own: int, position: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for id, logprob in (*best(position, self._top), (own, position[own])):
            # Tokens that hold part of a character all read as U+FFFD. The likeliest is kept.
            named.setdefault(self._name(id), _value(logprob))
        return named


def prompt_logprobs(positions: Sequence[Logprobs | None] | None, top: int) -> Iterator[Any]:
    """vLLM's `prompt_logprobs`: at each position, the prompt's own token and the `top` best."""

    def by_id(position: Logprobs) -> dict[int, Any]:
        return {
            id: {"logprob": _value(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}
            for id, entry in (next(iter(position.items())), *best(position, top))
        }

    return (position and packed(by_id(position)) for position in positions or ())


def _value(logprob: Logprob) -> float:
    return max(logprob.logprob, LOWEST_LOGPROB)
