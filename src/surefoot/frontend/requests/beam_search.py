"""Beam search, of which the engine knows nothing.

In each round, every beam goes to the engine as an ordinary sequence that generates one token and
reports the likeliest. The prefix cache holds all but its last token. The engine treats a beam like
a resumed sequence, so grammars, penalties and `min_tokens` apply as usual.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from surefoot.core.draws import Score
from surefoot.core.messages import Submit, Update
from surefoot.frontend.requests.params import SamplingParams


class _Beam(NamedTuple):
    logprob: float
    tokens: list[int]
    scores: list[Score]


class BeamSearch:
    """Ranks as vLLM does: by logprob over `length ** length_penalty`, the prompt included."""

    def __init__(
        self, submit: Submit, params: SamplingParams, eos_token_ids: Collection[int]
    ) -> None:
        self._submit = submit
        self._params = params
        self._width = params.best_of or params.n
        self._stop_token_ids = {*submit.stop_token_ids, *eos_token_ids}
        self._beams = [_Beam(0.0, [], [])]
        self._finished: list[_Beam] = []  # The best that have met a stop token.
        self._round: dict[int, Score] = {}  # By beam: what may follow it.

    @property
    def done(self) -> bool:
        if not self._beams or len(self._beams[0].tokens) == self._submit.max_tokens:
            return True
        if len(self._finished) < self._width:
            return False
        # A beam's logprob can only fall, so this bounds the rank of all that it may become.
        best = self._beams[0]
        lengths = len(best.tokens), self._submit.max_tokens
        bound = max(best.logprob / self._divisor(length) for length in lengths)
        return bound < self._rank(self._finished[-1])

    def awaits(self, index: int) -> bool:
        return index < len(self._beams) and index not in self._round

    def submit_for(self, index: int, common: Submit) -> Submit:
        tokens = self._beams[index].tokens
        return replace(common, tokens=common.tokens + tokens, max_tokens=len(tokens) + 1)

    def record(self, index: int, score: Score) -> bool:
        """Takes what the engine found for one beam. Returns whether that completes the round."""
        self._round[index] = score
        if len(self._round) < len(self._beams):
            return False
        candidates = [
            (beam.logprob + logprob, index, rank)
            for index, beam in enumerate(self._beams)
            for rank, logprob in enumerate(self._round[index].top_logprobs[: 2 * self._width])
            if logprob > -math.inf
        ]
        beams: list[_Beam] = []
        for logprob, index, rank in sorted(candidates, key=lambda candidate: -candidate[0]):
            if self._round[index].top_tokens[rank] in self._stop_token_ids:
                self._finished.append(self._extend(index, rank, logprob))
            elif len(beams) < self._width:
                beams.append(self._extend(index, rank, logprob))
        self._beams, self._finished, self._round = beams, self._best(self._finished), {}
        return True

    def results(self) -> list[Update]:
        """The best beams, best first, as if each were one sequence's whole output."""
        return [
            Update(0, beam.tokens, beam.scores, finish="stop" if self._stopped(beam) else "length")
            for beam in self._best(self._finished + self._beams)
        ]

    def _extend(self, index: int, rank: int, logprob: float) -> _Beam:
        beam, found, shown = self._beams[index], self._round[index], self._params.logprobs or 0
        score = replace(
            found,
            token=found.top_tokens[rank],
            logprob=found.top_logprobs[rank],
            rank=rank + 1,
            top_tokens=found.top_tokens[:shown],
            top_logprobs=found.top_logprobs[:shown],
        )
        return _Beam(logprob, [*beam.tokens, score.token], [*beam.scores, score])

    def _best(self, beams: list[_Beam]) -> list[_Beam]:
        return sorted(beams, key=self._rank, reverse=True)[: self._width]

    def _stopped(self, beam: _Beam) -> bool:
        return beam.tokens[-1] in self._stop_token_ids

    def _rank(self, beam: _Beam) -> float:
        return beam.logprob / self._divisor(len(beam.tokens) - self._stopped(beam))

    def _divisor(self, generated: int) -> float:
        return math.pow(self._submit.prompt_length + generated, self._params.length_penalty)
