"""Logprobs in the three shapes that OpenAI's routes use.

They come as iterators, so that a large reply holds one position at a time as objects.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from surefoot.frontend.requests.outputs import Logprob, Logprobs, best
from surefoot.frontend.text.tokenizer import Tokenizer
from surefoot.server.http.encoding import LOWEST_LOGPROB, packed


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, top: int, tokens_as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._top = top
        self._tokens_as_ids = tokens_as_ids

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

    def for_chat(self, ids: Sequence[int], positions: Sequence[Logprobs]) -> Iterator[Any]:
        def with_top(id: int, position: Logprobs) -> dict[str, Any]:
            top = [self._entry(*each) for each in best(position, self._top)]
            return self._entry(id, position[id]) | {"top_logprobs": top}

        return (packed(with_top(*scored)) for scored in zip(ids, positions, strict=True))

    def _name(self, id: int) -> str:
        return f"token_id:{id}" if self._tokens_as_ids else self._tokenizer.token_text(id)

    def _by_name(self, own: int, position: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for id, logprob in (*best(position, self._top), (own, position[own])):
            # Tokens that hold part of a character all read as U+FFFD. The likeliest is kept.
            named.setdefault(self._name(id), _value(logprob))
        return named

    def _entry(self, id: int, logprob: Logprob) -> dict[str, Any]:
        spelling = list(self._tokenizer.token_bytes(id))
        return {"token": self._name(id), "logprob": _value(logprob), "bytes": spelling}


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
