"""Running totals since the start, for metrics and the periodic log line."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

# Upper bounds in seconds, from a token on a GPU to a long answer on a loaded CPU.
BUCKETS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0),
    *(1.5, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0, 2560.0),
)


@dataclass
class Histogram:
    # `counts[i]` is of the values in (BUCKETS[i - 1], BUCKETS[i]]; the last is of all above.
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    sum: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.sum += seconds


@dataclass
class Stats:
    """As in vLLM's metrics, what is counted and timed as a request is one sample of it."""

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

    def count_draft(self, drafted: int, accepted: int) -> None:
        self.drafts += 1
        self.draft_tokens += drafted
        self.accepted_tokens += accepted
        self.accepted_per_position += [0] * (accepted - len(self.accepted_per_position))
        for position in range(accepted):
            self.accepted_per_position[position] += 1


def summary(before: Stats, now: Stats, seconds: float) -> str:
    """One line on what happened between two snapshots."""

    def grown(counter: str) -> int:
        return int(getattr(now, counter) - getattr(before, counter))

    def ratio(part: str, whole: str) -> float:
        return grown(part) / max(grown(whole), 1)

    line = (
        f"{now.running} running, {now.waiting} waiting, KV pool {now.pool_usage:.0%}, "
        f"cache hits {ratio('cache_hits', 'cache_queries'):.0%}, "
        f"prompt {grown('prompt_tokens') / seconds:.1f} tokens/s, "
        f"output {grown('generation_tokens') / seconds:.1f} tokens/s, "
        f"{ratio('generation_tokens', 'decode_steps'):.2f} tokens/step"
    )
    if grown("draft_tokens"):
        line += f", {grown('accepted_tokens')} of {grown('draft_tokens')} draft tokens accepted"
    if grown("preemptions"):
        line += f", {grown('preemptions')} preemptions"
    return line
