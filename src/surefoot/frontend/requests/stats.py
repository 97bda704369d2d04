"""Running totals since the start, for metrics and the periodic log line."""

import logging
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import reduce
from itertools import zip_longest
from typing import Any

from surefoot.frontend.requests.sample import Sample
from surefoot.frontend.requests.state import RequestState

logger = logging.getLogger(__name__)

LOG_SECONDS = 10.0

# The buckets' upper bounds. Seconds reach from a token on a GPU to a long answer on a loaded CPU.
SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0),
    *(1.5, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0, 2560.0),
)
TOKENS = tuple(digit * 10**power for power in range(7) for digit in (1, 2, 5))


@dataclass
class Histogram:
    bounds: tuple[float, ...] = SECONDS
    # `counts[i]` is of the values in (bounds[i - 1], bounds[i]]; the last is of all above.
    counts: list[int] = field(init=False)
    sum: float = 0.0

    def __post_init__(self) -> None:
        self.counts = [0] * (len(self.bounds) + 1)

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times

    def __add__(self, other: "Histogram") -> "Histogram":
        both = Histogram(self.bounds, self.sum + other.sum)
        both.counts = _added(self.counts, other.counts)
        return both


def _token_histogram() -> Histogram:
    return Histogram(TOKENS)


@dataclass
class Stats:
    """As in vLLM's metrics, each of a request's `n` samples counts as a request."""

    serving: int = 0  # Replicas.
    running: int = 0
    waiting: int = 0
    pool_usage: float = 0.0

    prompt_tokens: int = 0
    generation_tokens: int = 0
    decode_steps: int = 0  # Summed over sequences, to give tokens per step.
    finished: Counter[str] = field(default_factory=Counter)  # By stop, length, abort and error.
    preemptions: int = 0
    cache_queries: int = 0
    cache_hits: int = 0
    restarts: int = 0

    drafts: int = 0  # Trees verified.
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_per_position: list[int] = field(default_factory=list)

    time_to_first_token: Histogram = field(default_factory=Histogram)
    inter_token_latency: Histogram = field(default_factory=Histogram)  # Between steps.
    request_time_per_output_token: Histogram = field(default_factory=Histogram)
    e2e_request_latency: Histogram = field(default_factory=Histogram)
    request_queue_time: Histogram = field(default_factory=Histogram)
    request_prefill_time: Histogram = field(default_factory=Histogram)
    request_decode_time: Histogram = field(default_factory=Histogram)
    request_inference_time: Histogram = field(default_factory=Histogram)

    request_prompt_tokens: Histogram = field(default_factory=_token_histogram)
    request_generation_tokens: Histogram = field(default_factory=_token_histogram)
    request_max_num_generation_tokens: Histogram = field(default_factory=_token_histogram)
    iteration_tokens_total: Histogram = field(default_factory=_token_histogram)

    def count_finished(self, request: RequestState, sample: Sample, now: float) -> None:
        arrival = request.metrics.arrival_time
        self.finished[str(sample.finish_reason)] += 1
        if sample.finish_reason in ("abort", "error"):
            return
        scheduled, first_token = sample.scheduled_at or arrival, sample.first_token_at or now
        self.e2e_request_latency.observe(now - arrival)
        self.request_queue_time.observe(scheduled - arrival)
        self.request_prefill_time.observe(first_token - scheduled)
        self.request_decode_time.observe(now - first_token)
        self.request_inference_time.observe(now - scheduled)
        self.request_prompt_tokens.observe(request.submit.prompt_length)
        self.request_generation_tokens.observe(len(sample.tokens))
        if (later_tokens := len(sample.tokens) - 1) > 0:
            self.request_time_per_output_token.observe((now - first_token) / later_tokens)
        if not request.unfinished:
            longest = max(len(each.tokens) for each in request.samples)
            self.request_max_num_generation_tokens.observe(longest)

    def count_draft(self, drafted: int, accepted: int) -> None:
        self.drafts += 1
        self.draft_tokens += drafted
        self.accepted_tokens += accepted
        self.accepted_per_position += [0] * (accepted - len(self.accepted_per_position))
        for position in range(accepted):
            self.accepted_per_position[position] += 1


def total(replicas: Sequence[Stats]) -> Stats:
    sums = {
        each.name: reduce(_added, (getattr(stats, each.name) for stats in replicas))
        for each in fields(Stats)
    }
    return Stats(**sums | {"pool_usage": sums["pool_usage"] / len(replicas)})


def _added(a: Any, b: Any) -> Any:
    return list(map(sum, zip_longest(a, b, fillvalue=0))) if isinstance(a, list) else a + b


class StatsLog:
    """Logs a line for every `LOG_SECONDS` in which the engine had work."""

    def __init__(self, snapshot: Callable[[], Stats], enabled: bool, prefix: str = "") -> None:
        self._snapshot = snapshot
        self._prefix = prefix
        self._enabled = enabled
        self._began = 0.0
        self._before: Stats | None = None  # At the start of the current period, if one is open.

    def update(self, busy: bool) -> float | None:
        """Writes the line if it is due. Returns the seconds until the next one is, if any."""
        now = time.monotonic()
        if self._before and now >= self._began + LOG_SECONDS:
            line = _summary(self._before, self._snapshot(), now - self._began)
            logger.info("%s%s", self._prefix, line)
            self._before = None
        if busy and self._enabled and not self._before:
            self._began, self._before = now, self._snapshot()
        return self._began + LOG_SECONDS - now if self._before else None


def _summary(before: Stats, now: Stats, seconds: float) -> str:
    """One line on what happened between two snapshots."""

    def increase(counter: str) -> int:
        return int(getattr(now, counter) - getattr(before, counter))

    def ratio(part: str, whole: str) -> float:
        return increase(part) / max(increase(whole), 1)

    line = (
        f"{now.running} running, {now.waiting} waiting, KV pool {now.pool_usage:.0%}, "
        f"cache hits {ratio('cache_hits', 'cache_queries'):.0%}, "
        f"prompt {increase('prompt_tokens') / seconds:.1f} tokens/s, "
        f"output {increase('generation_tokens') / seconds:.1f} tokens/s, "
        f"{ratio('generation_tokens', 'decode_steps'):.2f} tokens/step"
    )
    if increase("draft_tokens"):
        accepted, drafted = increase("accepted_tokens"), increase("draft_tokens")
        line += f", {accepted} of {drafted} draft tokens accepted"
    if increase("preemptions"):
        line += f", {increase('preemptions')} preemptions"
    return line
