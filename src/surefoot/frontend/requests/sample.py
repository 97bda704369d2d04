"""One sequence's output: its tokens, text and logprobs, and where a stop string ends it."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise

from surefoot.core.draws import Score
from surefoot.core.messages import Update
from surefoot.frontend.requests.logprobs import LogprobFormat
from surefoot.frontend.requests.outputs import (
    CompletionOutput,
    FinishReason,
    Logprobs,
    WeightVersionSpan,
)
from surefoot.frontend.requests.params import SamplingParams
from surefoot.frontend.text.detokenizer import Detokenizer
from surefoot.frontend.text.stops import StopFinder

# Tokens are detokenized when their text is read, or when this many have piled up. A batch costs
# little more than one token does.
DETOKENIZE_BATCH = 64


class Sample:
    """Holds all that another engine needs to continue the sequence after a crash."""

    def __init__(
        self,
        index: int,
        params: SamplingParams,
        logprob_format: LogprobFormat,
        text: Detokenizer,
        new_finder: Callable[[], StopFinder] | None,
        eos_token_ids: Collection[int],
    ) -> None:
        self.index = index
        self.id: int | None = None  # What the engine calls it, while the engine has it.
        self.replica = 0  # The last that has had it.
        self.tokens: list[int] = []
        self.cumulative_logprob = 0.0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.steps = self.drafted = self.accepted = self.preemptions = 0
        self.scheduled_at: float | None = None
        self.first_token_at = self.last_token_at = 0.0
        self.streamed = 0  # Tokens that `delta` has returned.
        self.finder: StopFinder | None = None  # Only while the sample runs, to save memory.
        self.unmatched: list[Update] = []  # Received, but not yet searched for a stop.
        self.versions: dict[int, str] = {}  # Of the weights, by the first token that each drew.

        self._params = params
        self._logprob_format = logprob_format
        self._eos_token_ids = eos_token_ids
        self._text = text
        self._detokenized = 0  # Tokens that `_text` has been given.
        self._text_ended = False
        self._new_finder = new_finder
        self._wants_logprobs = params.logprobs is not None or bool(params.token_ids_logprob)
        ranked = params.use_beam_search or (params.best_of or 0) > params.n
        self._has_scores = self._wants_logprobs or ranked
        self._logprobs: list[bytes | Logprobs] = []
        self._offsets: list[int] = []
        self._streamed_characters = 0
        self._streamed_finish = False

    def received_tokens(self) -> list[int]:
        """All that the engine has generated, from which another engine would go on."""
        return self.tokens + [token for update in self.unmatched for token in update.tokens]

    def note_version(self, version: str) -> None:
        """These weights draw its next tokens."""
        if version != next(reversed(self.versions.values()), None):
            self.versions[len(self.received_tokens())] = version

    def find_stop(self, update: Update) -> None:
        """Precedes `extend` if the request has stops. It needs no lock: no reader sees its work."""
        assert self._new_finder
        finder = self.finder = self.finder or self._new_finder()
        tokens = update.tokens[:-1] if self._omits_last_token(update) else update.tokens
        finder.read(tokens, ends=update.finish is not None)

    def extend(self, update: Update) -> int:
        """Takes an update's tokens up to the first stop, and returns how many those are."""
        before, finder = len(self.tokens), self.finder
        if finder and (match := finder.match):
            self._add(update.tokens[: finder.tokens - before], update.scores)
            self._detokenize()
            self._text.cut(match.start, match.text * self._params.include_stop_str_in_output)
            self.finish_reason, self.stop_reason, self._text_ended = "stop", match.text, True
        elif update.finish == "stop" and update.tokens:
            self._add_with_stop_token(update)
        else:
            self._add(update.tokens, update.scores)
            if before - self._detokenized >= DETOKENIZE_BATCH:
                self._detokenize()
        if update.finish and update.finish != "error":
            self.finish_reason = self.finish_reason or update.finish
        if finder and self.finish_reason:
            self.finder = None
        kept = len(self.tokens) - before
        self.steps += kept > 0
        if update.drafted:
            self.drafted += update.drafted
            self.accepted += min(update.accepted, kept)
        return kept

    def whole(self, index: int) -> CompletionOutput:
        return self._output(index, 0, self._text.read(0, self._safe_length()))

    def delta(self) -> CompletionOutput | None:
        """What is new since the last call, however many steps ago that was."""
        token, start, finished = self.streamed, self._streamed_characters, bool(self.finish_reason)
        if token == len(self.tokens) and finished == self._streamed_finish:
            return None
        self.streamed, self._streamed_finish = len(self.tokens), finished
        self._streamed_characters = end = self._safe_length()
        return self._output(self.index, token, self._text.read(start, end))

    def _add(self, tokens: Sequence[int], scores: Sequence[Score]) -> None:
        self.tokens += tokens
        for score in scores[: len(tokens)]:
            self.cumulative_logprob += score.logprob
            if self._wants_logprobs:
                self._logprobs.append(self._logprob_format.row(score))

    def _add_with_stop_token(self, update: Update) -> None:
        """A grammar's end also stops a sequence, and its last token is then ordinary text."""
        last = update.tokens[-1]
        self._add(update.tokens[:-1], update.scores)
        self._detokenize()
        self._add([last], update.scores[-1:])
        if self._omits_last_token(update):
            self._detokenized = len(self.tokens)
            self._offsets.append(self._text.length)
        if last not in self._eos_token_ids and last in (self._params.stop_token_ids or ()):
            self.stop_reason = last

    def _omits_last_token(self, update: Update) -> bool:
        """Whether the update ends with a stop token that the text leaves out."""
        if update.finish != "stop" or not update.tokens or self._params.include_stop_str_in_output:
            return False
        last = update.tokens[-1]
        return last in self._eos_token_ids or last in (self._params.stop_token_ids or ())

    def _detokenize(self) -> None:
        """Brings the text up to date."""
        tokens, self._detokenized = self.tokens[self._detokenized :], len(self.tokens)
        if not self._params.detokenize:
            self._offsets += [0] * len(tokens) * self._wants_logprobs
        elif self._wants_logprobs:
            self._offsets += self._text.extend_with_offsets(tokens)
        elif tokens:
            self._text.extend(tokens)

    def _safe_length(self) -> int:
        """The length of the text that no later token can change or cut."""
        self._detokenize()
        if self.finish_reason and not self._text_ended:
            self._text.finish()
            self._text_ended = True
        if self.finder and not self.finish_reason:
            return min(self.finder.safe, self._text.settled)
        return self._text.settled

    def _output(self, index: int, first_token: int, text: str) -> CompletionOutput:
        scored = self._wants_logprobs
        return CompletionOutput(
            index,
            text,
            self.tokens[first_token:],
            self.cumulative_logprob if self._has_scores else None,
            self._logprob_format.output(self._logprobs[first_token:]) if scored else None,
            self.finish_reason,
            self.stop_reason,
            self._offsets[first_token:] if scored else None,
            len(self.tokens),
            self.steps,
            self.drafted,
            self.accepted,
            self.preemptions,
            self._version_spans() if self.finish_reason else None,
        )

    def _version_spans(self) -> list[WeightVersionSpan]:
        count = len(self.tokens)
        starts = [start for start in self.versions if start < count or start == 0]
        bounds = pairwise([*starts, count])
        return [WeightVersionSpan(self.versions[start], start, end) for start, end in bounds]
