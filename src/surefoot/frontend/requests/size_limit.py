"""Bounds the front's memory: for one request's input, for its answer, and for all open answers.

Sizes are in tokens, of about 16 bytes each. Anything else counts as the tokens that are as large.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from surefoot.core.draws import Report
from surefoot.core.errors import InvalidRequest, Overloaded
from surefoot.core.messages import EngineInfo
from surefoot.frontend.requests.state import RequestState

MAX_INPUT_SIZE = 2**21  # Beyond one context. About 100 MiB.
MAX_PIXELS = 2**29  # Of one request's images. It bounds their memory, and the work of decoding.
MAX_SIZE = 2**26  # Of one answer.
MAX_OPEN_SIZE = 2**28  # Of all answers. About 4 GiB.

LOGPROB_SIZE = 16
PATTERN_CHARACTER_SIZE = 6
_SAMPLE_SIZE = 128  # A sample's own objects.
_INPUT_TOKEN_SIZE = 3  # An input's token is kept in more than one list.
_OUTPUT_TOKEN_OVERHEAD = 3  # A generated token is an object of its own, and has its text.
_GROWTH = 4096  # An answer reserves this much at a time.


class InputLimit:
    """Counts what a request's prompts and parameters are turned into, while that is being done."""

    def __init__(self, context_limit: int) -> None:
        self.size = self._pixels = 0
        self._limit = MAX_INPUT_SIZE + context_limit

    def add(self, size: int, param: str) -> None:
        self.size += size
        if self.size > self._limit:
            raise InvalidRequest(
                f"{param} takes the request's input over the limit of {self._limit} tokens. That "
                "counts all its prompts, token lists, bad_words and grammars, and "
                f"{PATTERN_CHARACTER_SIZE} for each character of stop_regex, with the repeats "
                "written out. Split the request, or ask for less.",
                param,
            )

    def add_pixels(self, count: int) -> None:
        self._pixels += count
        if self._pixels > MAX_PIXELS:
            raise InvalidRequest(
                f"The request's images are over the limit of {MAX_PIXELS} pixels in all, where "
                "each counts as sent or as resized, whichever is more. Send fewer or smaller ones."
            )


class OpenAnswers:
    """The sizes of all answers. Each counts until its reply has been sent and it is freed."""

    def __init__(self) -> None:
        self._sizes: WeakKeyDictionary[SizeLimit, int] = WeakKeyDictionary()
        self._at_most = 0  # Bounds their sum from above: freed answers are subtracted late.

    def reserve(self, answer: "SizeLimit", size: int) -> None:
        """The last quarter is only for answers below the average size, so large ones fail first."""
        self._at_most += size - self._sizes.get(answer, 0)
        if self._at_most > (for_any := MAX_OPEN_SIZE * 3 // 4):
            others = [each for other, each in self._sizes.items() if other is not answer]
            self._at_most = total = sum(others) + size
            is_large = size * len(others) >= total - size
            if others and total > (limit := for_any if is_large else MAX_OPEN_SIZE):
                raise Overloaded(
                    f"The server has no memory for this answer: with it, the open ones would hold "
                    f"{total} tokens, of at most {limit}. Try again later, or ask for "
                    "fewer samples, tokens or logprobs."
                )
        self._sizes[answer] = size


class SizeLimit:
    """The size of a request's answer. Each sample counts its prompt, which a reply may repeat.

    It raises at once for what is known beforehand, or else as tokens come, since most samples end
    long before their `max_tokens`. `open` and `add` need the supervisor's lock.
    """

    def __init__(self, requests: Sequence[RequestState], info: EngineInfo, input_size: int) -> None:
        most = Report(min(info.config.max_logprobs, info.vocab_size))
        one_context = info.context_limit * _token_size(most)
        self._limit = max(MAX_SIZE, one_context)
        self._overhead = input_size * _INPUT_TOKEN_SIZE
        self._size = certain_output = 0
        for request in requests:
            submit, samples = request.submit, len(request.samples)
            scored = submit.prompt_length - submit.score_from
            prompt = submit.score_from + scored * _token_size(submit.prompt_logprobs)
            self._size += samples * prompt
            if submit.pooling and info.pooler:
                self._size += submit.pooling.vectors * info.pooler.width
            self._overhead += samples * _SAMPLE_SIZE
            self._overhead += sum(len(image.pixels) for image in submit.images) // 16
            may_stop = submit.stop_token_ids or request.params.structured_outputs or request.stops
            output = submit.min_tokens if may_stop else submit.max_tokens
            certain_output += samples * output * _token_size(submit.logprobs)
        self._open_answers: OpenAnswers | None = None
        self._reserve(self._size + certain_output)

    def open(self, open_answers: OpenAnswers) -> None:
        """Counts this answer among the others from now on."""
        self._open_answers = open_answers
        open_answers.reserve(self, self._reserved + self._overhead)

    def add(self, request: RequestState, tokens: int) -> None:
        report = request.submit.logprobs
        self._overhead += tokens * _OUTPUT_TOKEN_OVERHEAD
        self._size += tokens * _token_size(report) if report else tokens
        if self._size > self._reserved:
            self._reserve(self._size)

    def _reserve(self, size: int) -> None:
        if size > self._limit:
            raise InvalidRequest(
                f"The request is over the size limit of {self._limit} tokens, where each of its n "
                f"samples counts its prompt and output, and a logprob counts as {LOGPROB_SIZE} "
                "tokens, and a number in a vector as one. Split it, or "
                "ask for fewer samples, tokens or logprobs.",
                "n",
            )
        self._reserved = min(size + _GROWTH, self._limit)
        if self._open_answers:
            self.open(self._open_answers)


def _token_size(report: Report | None) -> int:
    return 1 if report is None else 1 + LOGPROB_SIZE * (1 + report.top + len(report.token_ids))
