"""The statistics: medians, and medians of paired ratios, each with a confidence interval."""

from collections.abc import Iterable
from math import comb
from statistics import median

from msgspec import Struct

from surefoot.bench.workload import Round, Timing

# Whether more is better, for each figure that servers are compared by.
_COMPARED = {
    "time_to_first_token": False,
    "time_per_token": False,
    "tokens_per_second": True,
    "total_tokens_per_second": True,
}


class Estimate(Struct, frozen=True):
    median: float
    low: float
    high: float
    confidence: float  # The chance that the interval holds the true median.


Figures = dict[str, Estimate]


class Comparison(Struct, frozen=True):
    servers: dict[str, Figures]
    speedups: dict[str, Figures]  # How many times as fast as this server the first one is.


def estimate(values: Iterable[float]) -> Estimate:
    """The median, in the narrowest sign-test interval of at least 95%.

    It assumes nothing of the noise. Fewer than six values have no such interval, and get their
    whole range, with the lower confidence that this has.
    """
    ordered = sorted(values)
    n = len(ordered)
    # The values can fall on either side of the true median in 2**n equally likely ways. `misses`
    # counts those in which the interval, less `trimmed` values at each end, excludes it.
    trimmed, misses = 0, 2
    while (misses + 2 * comb(n, trimmed + 1)) * 20 <= 2**n:
        trimmed += 1
        misses += 2 * comb(n, trimmed)
    return Estimate(median(ordered), ordered[trimmed], ordered[-1 - trimmed], 1 - misses / 2**n)


def compare_rounds(rounds: dict[str, list[Round]]) -> Comparison:
    return _compare({name: list(map(_round_figures, own)) for name, own in rounds.items()})


def compare_categories(rounds: dict[str, list[Round]]) -> dict[str, Comparison]:
    """The same by category of prompt, pairing single replies instead of rounds."""
    replies = {name: [r for turn in own for r in turn.replies] for name, own in rounds.items()}
    categories = sorted({reply.category for own in replies.values() for reply in own})
    return {
        category: _compare(
            {
                name: [_reply_figures([reply]) for reply in own if reply.category == category]
                for name, own in replies.items()
            }
        )
        for category in categories
    }


def _round_figures(turn: Round) -> dict[str, float]:
    tokens = sum(reply.output_tokens for reply in turn.replies)
    return _reply_figures(turn.replies) | {"total_tokens_per_second": tokens / turn.seconds}


def _reply_figures(replies: list[Timing]) -> dict[str, float]:
    output_tokens = sum(reply.output_tokens for reply in replies)
    figures = {
        "time_to_first_token": median(reply.first_token for reply in replies),
        "prompt_tokens": sum(reply.prompt_tokens for reply in replies) / len(replies),
        "cached_tokens": sum(reply.cached_tokens for reply in replies) / len(replies),
        "output_tokens": output_tokens / len(replies),
    }
    later_tokens = sum(reply.later_tokens for reply in replies)
    seconds = sum(reply.last_token - reply.first_token for reply in replies)
    if later_tokens and seconds:
        figures["time_per_token"] = seconds / later_tokens
        figures["tokens_per_second"] = later_tokens / seconds
    accepted = [reply.accepted_tokens for reply in replies if reply.accepted_tokens is not None]
    if accepted and output_tokens > sum(accepted):
        figures["tokens_per_step"] = output_tokens / (output_tokens - sum(accepted))
    return figures


def _compare(samples: dict[str, list[dict[str, float]]]) -> Comparison:
    first, *others = samples
    return Comparison(
        servers={name: _estimates(own) for name, own in samples.items()},
        speedups={
            name: _estimates(list(map(_speedups, samples[first], samples[name]))) for name in others
        },
    )


def _speedups(first: dict[str, float], other: dict[str, float]) -> dict[str, float]:
    return {
        key: first[key] / other[key] if more_is_better else other[key] / first[key]
        for key, more_is_better in _COMPARED.items()
        if first.get(key) and other.get(key)
    }


def _estimates(samples: list[dict[str, float]]) -> Figures:
    keys = dict.fromkeys(key for sample in samples for key in sample)
    return {key: estimate(sample[key] for sample in samples if key in sample) for key in keys}
