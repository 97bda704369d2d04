"""The state of an accepted request.

Results accumulate here, and a reader takes what is new when it is ready to. So a reader that is
behind gets many tokens as one output, and costs no more memory than its finished answer.
"""

from collections.abc import Collection, Sequence
from functools import partial

from msgspec.structs import replace

from surefoot.core.draws import Score
from surefoot.core.errors import SurefootError
from surefoot.core.messages import Submit
from surefoot.frontend.requests.beam_search import BeamSearch
from surefoot.frontend.requests.inputs import Adapter
from surefoot.frontend.requests.logprobs import LogprobFormat
from surefoot.frontend.requests.outputs import (
    CompletionOutput,
    Logprobs,
    RequestMetrics,
    RequestOutput,
)
from surefoot.frontend.requests.params import RequestOutputKind, SamplingParams
from surefoot.frontend.requests.sample import Sample
from surefoot.frontend.text.detokenizer import Detokenizer
from surefoot.frontend.text.stops import ReasoningMarkers, StopFinder, Stops
from surefoot.frontend.text.tokenizer import Tokenizer


class RequestState:
    """One prompt, and the `n` or `best_of` samples that continue it."""

    def __init__(
        self,
        *,
        request_id: str,
        index: int,
        prompt: str | None,
        params: SamplingParams,
        submit: Submit,
        adapter: Adapter | None,
        stops: Stops | None,
        reasoning: ReasoningMarkers | None,
        eos_token_ids: Collection[int],
        tokenizer: Tokenizer,
        arrival_time: float,
    ) -> None:
        self.request_id = request_id
        self.index = index
        self.prompt = prompt  # None if it was given as ids.
        self.prompt_token_ids = list(submit.tokens)  # Outputs hand it to code that may change it.
        self.params = params
        self.submit = submit  # What its samples have in common.
        self.adapter = adapter  # Keeps it loaded.
        self.stops = stops

        self.metrics = RequestMetrics(arrival_time)
        self.cached_tokens: int | None = None
        self.generated_tokens = 0
        self.unsized_tokens = 0  # Those of them that its `SizeLimit` has yet to count.
        self.pooled = b""  # As `Update.pooled`.
        self.error: SurefootError | None = None

        skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        if params.keep_token_ids:
            skipped = skipped.difference(params.keep_token_ids)
        continues = not skipped.issuperset(submit.tokens)
        new_finder = None
        if stops:
            new_finder = partial(
                StopFinder, stops, tokenizer, skipped, continues, params.min_tokens, reasoning
            )
        self._logprob_format = LogprobFormat(params, tokenizer)
        self.samples = [
            Sample(
                i,
                params,
                self._logprob_format,
                Detokenizer(tokenizer, skipped, continues),
                new_finder,
                eos_token_ids,
            )
            for i in range(params.best_of or params.n)
        ]
        # During a beam search, beam `i` uses sample `i`'s sequence id, and keeps its own tokens.
        self.beam_search: BeamSearch | None = None
        if params.use_beam_search and submit.max_tokens:
            self.beam_search = BeamSearch(submit, params, eos_token_ids)
        self.unfinished = len(self.samples)
        self.changed: dict[Sample, None] = {}  # Since the last `take_output`.

        self._prompt_logprobs: list[bytes | Logprobs] = []  # From `score_from` on.
        self._prompt_scores_due = 0
        if submit.prompt_logprobs:
            self._prompt_scores_due = submit.prompt_length - submit.score_from
        # Which samples `best_of` or a beam search returns is known only at the end.
        self._streams = len(self.samples) == params.n and not params.use_beam_search
        self._streams &= params.output_kind is not RequestOutputKind.FINAL_ONLY
        self._deltas = self._streams and params.output_kind is RequestOutputKind.DELTA
        self._first_output = True

    def awaits(self, sample: Sample) -> bool:
        """Whether the sample has work for the engine, and has not been sent there."""
        if sample.id is not None or sample.finish_reason:
            return False
        if sample.unmatched and sample.unmatched[-1].finish:
            return False
        return not self.beam_search or self.beam_search.awaits(sample.index)

    def submit_for(self, sample: Sample, id: int, group_id: int) -> Submit:
        """Starts a sample's sequence, or resumes it from the tokens that it has."""
        common = self.submit
        if self.beam_search:
            common = self.beam_search.submit_for(sample.index, common)
        scores_prompt = sample.index == 0 and self._prompt_scores_due > 0
        return replace(
            common,
            id=id,
            request=group_id,
            tokens=common.tokens + sample.received_tokens(),
            sampling=replace(common.sampling, seed=(common.sampling.seed + sample.index) % 2**64),
            prompt_logprobs=common.prompt_logprobs if scores_prompt else None,
            score_from=common.score_from + len(self._prompt_logprobs) if scores_prompt else 1,
        )

    def add_prompt_scores(self, scores: Sequence[Score]) -> None:
        # Converted as they arrive: a long prompt's, all at once, would hold up every stream.
        self._prompt_logprobs += map(self._logprob_format.row, scores)
        self._prompt_scores_due -= len(scores)

    def has_output(self) -> bool:
        """Whether what has changed may be shown yet."""
        return (self._streams and self._prompt_scores_due <= 0) or not self.unfinished

    def take_output(self) -> RequestOutput | None:
        """The next output, of the kind that the request asked for. None if it would be empty."""
        changed, self.changed = self.changed, {}
        if not self._deltas:
            return self.whole()
        deltas = list(filter(None, map(Sample.delta, changed)))
        if not deltas:
            return None
        first, self._first_output = self._first_output, False
        return self._output(deltas, with_prompt_logprobs=first)

    def whole(self) -> RequestOutput:
        samples = self.samples
        if len(samples) > self.params.n and not self.params.use_beam_search:
            samples = sorted(samples, key=lambda s: -s.cumulative_logprob / max(len(s.tokens), 1))
        outputs = [sample.whole(i) for i, sample in enumerate(samples[: self.params.n])]
        return self._output(outputs, with_prompt_logprobs=True)

    def _output(self, outputs: list[CompletionOutput], with_prompt_logprobs: bool) -> RequestOutput:
        return RequestOutput(
            self.request_id,
            self.prompt,
            self.prompt_token_ids,
            self._all_prompt_logprobs() if with_prompt_logprobs else None,
            outputs,
            not self.unfinished,
            self.metrics.__copy__(),
            self.cached_tokens or 0,
            self.index,
            self.generated_tokens,
            str(self.error) if self.error else None,
        )

    def _all_prompt_logprobs(self) -> Sequence[Logprobs | None] | None:
        if self.params.prompt_logprobs is None:
            return None
        unscored = [None] * self._prompt_scores_due  # The positions that an abort left out.
        rows = [*[None] * self.submit.score_from, *self._prompt_logprobs, *unscored]
        return self._logprob_format.output(rows)
