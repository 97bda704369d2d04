"""The state of an accepted request: one `RequestState` per prompt, one `Sample` per sequence.

Results accumulate here, and a reader takes what is new when it is ready to. So a slow reader
costs no more memory than its finished answer.
"""

import weakref
from collections.abc import Sequence

from msgspec.structs import replace

from surefoot.core.draws import Score
from surefoot.core.errors import SurefootError
from surefoot.core.messages import Submit, Update
from surefoot.frontend.requests.inputs import Prompt
from surefoot.frontend.requests.outputs import (
    CompletionOutput,
    FinishReason,
    Logprob,
    Logprobs,
    RequestMetrics,
    RequestOutput,
)
from surefoot.frontend.requests.params import RequestOutputKind, SamplingParams
from surefoot.frontend.text.detokenizer import Detokenizer
from surefoot.frontend.text.stops import StopFinder, Stops
from surefoot.frontend.text.tokenizer import Tokenizer


class Sample:
    """All that is needed to go on with a sequence in another engine, and its text."""

    def __init__(self, job: "RequestState", index: int) -> None:
        self._job = weakref.ref(job)  # A cycle would keep whole answers until a full collection.
        self.index = index
        self.id: int | None = None  # What the engine calls it, while the engine has it.
        self.tokens: list[int] = []
        self.cumulative_logprob = 0.0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.steps = self.drafted = self.accepted = self.preemptions = 0
        self.scheduled_at: float | None = None
        self.first_token_at = self.last_token_at = 0.0

        self._text = Detokenizer(job.tokenizer, job.skipped, job.continues)
        self._finder = StopFinder(job.stops, self._text) if job.stops else None
        self._offsets: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._taken = (0, 0, False)  # What `news` has given out: tokens, characters, the end.

    @property
    def job(self) -> "RequestState":
        job = self._job()
        assert job is not None
        return job

    def submit(self, id: int, request: int) -> Submit:
        """Starts the sequence, or resumes it from the tokens that it has."""
        first, job = self.job.submit, self.job
        scores_prompt = self.index == 0 and job.prompt_scores_due > 0
        return replace(
            first,
            id=id,
            request=request,
            tokens=first.tokens + self.tokens,
            sampling=replace(first.sampling, seed=(first.sampling.seed + self.index) % 2**64),
            prompt_logprobs=first.prompt_logprobs if scores_prompt else None,
            score_from=first.score_from + len(job.prompt_logprobs) if scores_prompt else 1,
        )

    def extend(self, update: Update) -> int:
        """Takes an update's tokens up to the first stop, and returns how many those are."""
        before = len(self.tokens)
        for i, token in enumerate(update.tokens):
            if update.scores:
                self.cumulative_logprob += update.scores[i].logprob
            if self.job.wants_logprobs:
                self._logprobs.append(self.job.logprobs(update.scores[i]))
                self._offsets.append(self._text.length)
            self.tokens.append(token)
            self._spell(token, last=update.finish == "stop" and i == len(update.tokens) - 1)
            if self.finish_reason:
                break
        if update.finish and update.finish != "error":
            self.end(update.finish)
        kept = len(self.tokens) - before
        self.steps += kept > 0
        self.drafted += update.drafted
        self.accepted += min(update.accepted, kept)
        return kept

    def end(self, reason: FinishReason) -> None:
        if not self.finish_reason:
            self.finish_reason = reason
            self._text.finish()

    def _spell(self, token: int, last: bool) -> None:
        job, params = self.job, self.job.params
        if last and (token in job.eos_token_ids or token in job.submit.stop_token_ids):
            self.stop_reason = None if token in job.eos_token_ids else token
            if not params.include_stop_str_in_output:
                return
        if not params.detokenize:
            return
        changed = self._text.push(token)
        too_early = len(self.tokens) <= params.min_tokens
        if self._finder and (match := self._finder.find(changed, too_early)):
            self._text.cut(match.end if params.include_stop_str_in_output else match.start)
            self.finish_reason, self.stop_reason = "stop", match.text

    def whole(self, index: int) -> CompletionOutput:
        return self._output(index, 0, 0)

    def has_delta(self, interval: int) -> bool:
        taken = self._taken[0]
        return not taken or len(self.tokens) - taken >= interval

    def news(self) -> CompletionOutput | None:
        taken = self._taken
        self._taken = (len(self.tokens), self._safe_length(), self.finish_reason is not None)
        return None if self._taken == taken else self._output(self.index, *taken[:2])

    def _safe_length(self) -> int:
        return self._finder.safe if self._finder and not self.finish_reason else self._text.settled

    def _output(self, index: int, token: int, character: int) -> CompletionOutput:
        job = self.job
        output = CompletionOutput(
            index,
            self._text.read(character, self._safe_length()),
            self.tokens[token:],
            self.cumulative_logprob if job.submit.logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            num_tokens=len(self.tokens),
            num_steps=self.steps,
            num_drafted=self.drafted,
            num_accepted=self.accepted,
            num_preemptions=self.preemptions,
        )
        if job.wants_logprobs:
            output.logprobs = self._logprobs[token:]
            output.text_offsets = self._offsets[token:]
        return output


class RequestState:
    """One prompt, and the `n` or `best_of` samples that continue it."""

    def __init__(
        self,
        *,
        request_id: str,
        index: int,
        prompt: Prompt,
        params: SamplingParams,
        submit: Submit,
        stops: Stops | None,
        eos_token_ids: Sequence[int],
        tokenizer: Tokenizer,
        arrival_time: float,
    ) -> None:
        self.request_id = request_id
        self.index = index
        self.prompt = prompt
        self.params = params
        self.submit = submit  # The first sample's, but for its ids.
        self.stops = stops
        self.eos_token_ids = eos_token_ids
        self.tokenizer = tokenizer
        self.skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        if params.keep_token_ids:
            self.skipped = self.skipped.difference(params.keep_token_ids)
        self.continues = not self.skipped.issuperset(prompt.token_ids)
        self.wants_logprobs = params.logprobs is not None or bool(params.token_ids_logprob)

        self.metrics = RequestMetrics(arrival_time)
        self.cached_tokens: int | None = None
        self.generated_tokens = 0
        self.prompt_logprobs: list[Logprobs] = []  # From `score_from` on.
        self.error: SurefootError | None = None
        self.samples = [Sample(self, i) for i in range(params.best_of or params.n)]
        self.unfinished = len(self.samples)
        self.changed: dict[Sample, None] = {}  # Since the last `take`.
        self._prompt_taken = False

    @property
    def prompt_scores_due(self) -> int:
        if self.submit.prompt_logprobs is None:
            return 0
        return self.submit.prompt_length - self.submit.score_from - len(self.prompt_logprobs)

    @property
    def has_output(self) -> bool:
        """Whether what has changed may be shown yet."""
        if not self.unfinished:
            return True
        streams = self.params.output_kind is not RequestOutputKind.FINAL_ONLY
        return streams and len(self.samples) == self.params.n and self.prompt_scores_due <= 0

    def take(self) -> RequestOutput | None:
        """The next output, of the kind that the request asked for, if it would tell anything."""
        changed, self.changed = self.changed, {}
        if self.params.output_kind is not RequestOutputKind.DELTA:
            return self.whole()
        if len(self.samples) > self.params.n:
            return self.whole()
        outputs = [news for sample in changed if (news := sample.news())]
        if not outputs:
            return None
        first, self._prompt_taken = not self._prompt_taken, True
        return self._output(outputs, with_prompt_logprobs=first)

    def whole(self) -> RequestOutput:
        samples = self.samples
        if len(samples) > self.params.n:
            samples = sorted(samples, key=lambda s: -s.cumulative_logprob / max(len(s.tokens), 1))
        outputs = [sample.whole(i) for i, sample in enumerate(samples[: self.params.n])]
        return self._output(outputs, with_prompt_logprobs=True)

    def _output(self, outputs: list[CompletionOutput], with_prompt_logprobs: bool) -> RequestOutput:
        return RequestOutput(
            self.request_id,
            self.prompt.text,
            self.prompt.token_ids,
            self._all_prompt_logprobs() if with_prompt_logprobs else None,
            outputs,
            finished=not self.unfinished,
            metrics=self.metrics.__copy__(),
            num_cached_tokens=self.cached_tokens or 0,
            prompt_index=self.index,
            num_generated_tokens=self.generated_tokens,
            error=str(self.error) if self.error else None,
        )

    def _all_prompt_logprobs(self) -> list[Logprobs | None] | None:
        if self.params.prompt_logprobs is None:
            return None
        unscored = [None] * self.prompt_scores_due  # What an abort has left.
        return [*[None] * self.submit.score_from, *self.prompt_logprobs, *unscored]

    def logprobs(self, score: Score) -> Logprobs:
        """Made as scores arrive: a long prompt's, all at once, would hold up every stream."""
        position = {score.token: Logprob(score.logprob, score.rank)}
        for rank, token in enumerate(score.top_tokens, 1):
            position[token] = Logprob(score.top_logprobs[rank - 1], rank)
        asked = self.params.token_ids_logprob or ()
        for token, logprob in zip(asked, score.asked_logprobs, strict=True):
            position.setdefault(token, Logprob(logprob))
        if self.params.detokenize:
            for token, entry in position.items():
                entry.token_bytes = self.tokenizer.token_bytes(token)
                entry.decoded_token = self.tokenizer.token_text(token)
        return position
