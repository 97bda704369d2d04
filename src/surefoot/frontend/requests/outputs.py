"""What a request gives back. The first fields of each class are vLLM's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "abort", "error"]


class Logprob(Struct, gc=False):  # There may be millions, so the garbage collector skips them.
    logprob: float  # May be -inf under `logprobs_mode="processed_logprobs"`.
    rank: int | None = None  # The best is 1. None if listed only for `token_ids_logprob`.
    decoded_token: str | None = None  # Holds U+FFFD where the token has only part of a character,
    token_bytes: bytes | None = None  # while this is exact. Both are None without `detokenize`.


# One position: its own token first, then the best in order, then those of `token_ids_logprob`.
Logprobs = dict[int, Logprob]


def best(position: Logprobs, count: int) -> list[tuple[int, Logprob]]:
    """The `count` likeliest tokens of a position, best first. -1 is all."""
    limit = len(position) if count == -1 else count
    ranked = [item for item in position.items() if item[1].rank and item[1].rank <= limit]
    return sorted(ranked, key=lambda item: item[1].rank or 0)


@dataclass(slots=True)
class WeightVersionSpan:
    """The weights called `version` drew a sample's tokens from `start` up to `end`."""

    version: str
    start: int
    end: int


@dataclass(slots=True)
class CompletionOutput:
    """One sample. Under `DELTA`, its text and lists hold what is new; numbers are always totals."""

    index: int
    text: str
    token_ids: list[int]  # With the stop token, and the tokens that spell a stop string.
    cumulative_logprob: float | None = None
    logprobs: Sequence[Logprobs] | None = None  # A list, except under `flat_logprobs`.
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # The stop id or text that was met. None for EOS.

    text_offsets: list[int] | None = None  # With logprobs: where in the whole text each token is.
    num_tokens: int = 0
    num_steps: int = 0  # Forward passes that gave it tokens.
    num_drafted: int = 0  # Draft tokens verified,
    num_accepted: int = 0  # and how many of them became output.
    num_preemptions: int = 0
    weight_versions: list[WeightVersionSpan] | None = None  # Once it has finished.

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestMetrics:
    """Times are in seconds since the epoch, and None until they have come."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None

    def __copy__(self) -> "RequestMetrics":  # Each output has one, and `copy.copy` is slow.
        return RequestMetrics(
            self.arrival_time,
            self.first_scheduled_time,
            self.first_token_time,
            self.last_token_time,
            self.finished_time,
        )


@dataclass(slots=True)
class RequestOutput:
    """One prompt's progress.

    Under `DELTA`, `outputs` holds only the samples that have changed, each sample's `finish_reason`
    comes once, and `prompt_logprobs` come whole with the first output alone. A request whose
    `best_of` exceeds `n` has one output, at its end.
    """

    request_id: str
    prompt: str | None  # None if it was given as ids.
    prompt_token_ids: list[int]
    prompt_logprobs: Sequence[Logprobs | None] | None  # One per prompt token; the first is None.
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics = field(repr=False)
    num_cached_tokens: int = 0

    prompt_index: int = 0  # Its place among the prompts that were submitted together.
    num_generated_tokens: int = 0  # So far, over all samples, also those that `best_of` drops.
    error: str | None = None  # Why it failed. Only `LLM` returns this; a stream raises instead.
