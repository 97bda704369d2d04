"""Bounds the memory that one request's answer takes in the front."""

from collections.abc import Sequence

from surefoot.core.draws import Report
from surefoot.core.errors import InvalidRequest
from surefoot.core.messages import EngineInfo
from surefoot.frontend.requests.state import RequestState

MAX_SIZE = 2**26  # In tokens.
LOGPROB_SIZE = 16  # A logprob takes about the memory of this many tokens.


class SizeLimit:
    """What is left of a request's size. Each sample counts its prompt, which a reply may repeat.

    Raises `InvalidRequest`: at once for what is known beforehand, or else as tokens come, since
    most samples end long before their `max_tokens`.
    """

    def __init__(self, requests: Sequence[RequestState], info: EngineInfo) -> None:
        one_context = info.context_limit * _token_size(Report(info.config.max_logprobs))
        self._limit = self._left = max(MAX_SIZE, one_context)
        certain = 0
        for request in requests:
            submit, samples = request.submit, len(request.samples)
            scored = submit.prompt_length - submit.score_from
            prompt = submit.score_from + scored * _token_size(submit.prompt_logprobs)
            self._left -= samples * prompt
            may_stop = submit.stop_token_ids or request.params.structured_outputs or request.stops
            output = submit.min_tokens if may_stop else submit.max_tokens
            certain += samples * output * _token_size(submit.logprobs)
        self._require(certain)

    def add(self, request: RequestState, tokens: int) -> None:
        report = request.submit.logprobs
        self._left -= tokens * _token_size(report) if report else tokens
        if self._left < 0:
            self._require(0)

    def _require(self, size: int) -> None:
        if size > self._left:
            raise InvalidRequest(
                f"The request is over the size limit of {self._limit} tokens, where each of its n "
                f"samples counts its prompt and output, and a logprob counts as {LOGPROB_SIZE} "
                "tokens. Split it, or ask for fewer samples, tokens or logprobs.",
                "n",
            )


def _token_size(report: Report | None) -> int:
    return 1 if report is None else 1 + LOGPROB_SIZE * (1 + report.top + len(report.token_ids))
