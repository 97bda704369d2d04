"""Turns the engine's scores into logprobs: as they arrive, or only when they are read."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

from msgspec import msgpack

from surefoot.core.draws import Score
from surefoot.frontend.requests.outputs import Logprob, Logprobs
from surefoot.frontend.requests.params import SamplingParams
from surefoot.frontend.text.tokenizer import Tokenizer

_decode = msgpack.Decoder(Score).decode


class FlatLogprobs(Sequence[Any]):
    """Positions that stay encoded until they are read. As dicts they take ten times the memory."""

    __slots__ = ("_expand", "_rows")

    def __init__(self, rows: list[bytes | None], expand: Callable[[Score], Logprobs]) -> None:
        self._rows = rows
        self._expand = expand

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Logprobs | None: ...
    @overload
    def __getitem__(self, index: slice) -> "FlatLogprobs": ...
    def __getitem__(self, index: int | slice) -> "Logprobs | FlatLogprobs | None":
        if isinstance(index, slice):
            return FlatLogprobs(self._rows[index], self._expand)
        return self._read(self._rows[index])

    def __iter__(self) -> Iterator[Logprobs | None]:
        return map(self._read, self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def scores(self) -> Iterator[Score]:
        """Those of the positions that have any, for a reader that needs no dicts."""
        return map(_decode, filter(None, self._rows))

    def _read(self, row: bytes | None) -> Logprobs | None:
        return None if row is None else self._expand(_decode(row))


class LogprobFormat:
    """How one request stores a position, as a row, and how its outputs show those rows."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer) -> None:
        self._params = params
        self._tokenizer = tokenizer

    def row(self, score: Score) -> bytes | Logprobs:
        return msgpack.encode(score) if self._params.flat_logprobs else self._expand(score)

    def output(self, rows: list[Any]) -> Sequence[Any]:
        return FlatLogprobs(rows, self._expand) if self._params.flat_logprobs else rows

    def _expand(self, score: Score) -> Logprobs:
        params, tokenizer = self._params, self._tokenizer
        position = {score.token: Logprob(score.logprob, score.rank)}
        for rank, token in enumerate(score.top_tokens, 1):
            position[token] = Logprob(score.top_logprobs[rank - 1], rank)
        asked = zip(params.token_ids_logprob or (), score.asked_logprobs, strict=True)
        for token, logprob in asked:
            position.setdefault(token, Logprob(logprob))
        if params.detokenize:
            for token, entry in position.items():
                entry.token_bytes = tokenizer.token_bytes(token)
                entry.decoded_token = tokenizer.token_text(token)
        return position
