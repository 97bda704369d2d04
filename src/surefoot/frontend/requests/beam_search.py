"""Beam search, of which the engine knows nothing.

In each round, every beam goes to the engine as an ordinary sequence that generates one token and
reports the likeliest. The prefix cache holds all but its last token. The engine treats a beam like
a resumed sequence, so grammars, penalties and `min_tokens` apply as usual.
"""

import math
from collections.abc import Collection
from typing import Literal, NamedTuple

from msgspec.structs import replace

from surefoot.core.draws import Score
from surefoot.core.messages import Submit, Update
from surefoot.frontend.requests.params import SamplingParams


class _Beam(NamedTuple):
    logprob: float
    tokens: list[int]
    scores: list[Score]
    finish: Literal["stop", "length"] = "length"  # If it goes no further.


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
        self._finished: list[_Beam] = []  # The best of those that have stopped.
        self._round: dict[int, list[Score]] = {}  # By beam: its next position, if it has one.

    @property
    def done(self) -> bool:
        if not self._beams or len(self._beams[0].tokens) == self._submit.max_tokens:
            return True
        if len(self._finished) < self._width:
            return False
        # A beam's logprob can only fall, so this bounds the score of all its continuations.
        best = self._beams[0]
        lengths = len(best.tokens), self._submit.max_tokens
        bound = max(best.logprob / self._divisor(length) for length in lengths)
        return bound < self._beam_score(self._finished[-1])

    def awaits(self, index: int) -> bool:
        return index < len(self._beams) and index not in self._round

    def submit_for(self, index: int, common: Submit) -> Submit:
        tokens = self._beams[index].tokens
        return replace(common, tokens=common.tokens + tokens, max_tokens=len(tokens) + 1)

    def record(self, index: int, update: Update) -> bool:
        """Takes the engine's answer for one beam. Returns whether that completes the round."""
        self._round[index] = update.scores
        if len(self._round) < len(self._beams):
            return False
        candidates = []
        for index, beam in enumerate(self._beams):
            if not self._round[index]:  # Its grammar allows nothing more.
                self._finished.append(beam._replace(finish="stop"))
            for score in self._round[index]:
                logprobs = enumerate(score.top_logprobs[: 2 * self._width])
                candidates += [(beam.logprob + each, rank, beam, score) for rank, each in logprobs]
        self._beams, self._round = [], {}
        for logprob, rank, beam, score in sorted(candidates, key=lambda each: -each[0]):
            if logprob == -math.inf:
                break
            if score.top_tokens[rank] in self._stop_token_ids:
                self._finished.append(self._extend(beam, score, rank)._replace(finish="stop"))
            elif len(self._beams) < self._width:
                self._beams.append(self._extend(beam, score, rank))
        self._finished = self._best(self._finished)
        return True

    def results(self) -> list[Update]:
        """The best beams, best first, as if each were one sequence's whole output."""
        beams = self._best(self._finished + self._beams)
        return [Update(0, beam.tokens, scores=beam.scores, finish=beam.finish) for beam in beams]

    def _extend(self, beam: _Beam, position: Score, rank: int) -> _Beam:
        shown = self._params.logprobs or 0
        score = replace(
            position,
            token=position.top_tokens[rank],
            logprob=position.top_logprobs[rank],
            rank=rank + 1,
            top_tokens=position.top_tokens[:shown],
            top_logprobs=position.top_logprobs[:shown],
        )
        tokens, scores = [*beam.tokens, score.token], [*beam.scores, score]
        return _Beam(beam.logprob + score.logprob, tokens, scores)

    def _best(self, beams: list[_Beam]) -> list[_Beam]:
        return sorted(beams, key=self._beam_score, reverse=True)[: self._width]

    def _beam_score(self, beam: _Beam) -> float:
        has_stop_token = not self._stop_token_ids.isdisjoint(beam.tokens[-1:])
        return beam.logprob / self._divisor(len(beam.tokens) - has_stop_token)

    def _divisor(self, generated: int) -> float:
        return math.pow(self._submit.prompt_length + generated, self._params.length_penalty)
