import json
from random import Random

import pytest

from surefoot.bench.client import read_reply
from surefoot.bench.figures import compare_categories, compare_rounds, estimate
from surefoot.bench.workload import Round, Timing


def reply(first_token, last_token, tokens=11, category="qa", accepted=None):
    return Timing(
        category=category,
        first_token=first_token,
        last_token=last_token,
        prompt_tokens=5,
        cached_tokens=0,
        output_tokens=tokens,
        later_tokens=tokens - 1,
        accepted_tokens=accepted,
    )


def frames(*timed_chunks):
    return [(time, b"data: " + json.dumps(chunk).encode() + b"\n") for time, chunk in timed_chunks]


def delta(tokens=None, finish_reason=None, **fields):
    usage = None if tokens is None else {"completion_tokens": tokens}
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}], "usage": usage}


@pytest.mark.parametrize(("n", "low", "high"), [(6, 1, 6), (9, 2, 8), (12, 3, 10), (100, 40, 61)])
def test_the_interval_has_the_ranks_of_the_sign_test(n, low, high):
    result = estimate(range(n, 0, -1))
    assert (result.low, result.high, result.median) == (low, high, (n + 1) / 2)
    assert result.confidence >= 0.95


@pytest.mark.parametrize("n", [2, 4, 6, 13])
def test_the_interval_holds_the_median_as_often_as_it_claims(n):
    random = Random(n)
    results = [estimate(random.lognormvariate(0, 1) for _ in range(n)) for _ in range(4000)]
    hits = sum(result.low <= 1 <= result.high for result in results)
    assert hits / len(results) == pytest.approx(results[0].confidence, abs=0.02)


def test_pairing_cancels_the_machines_drift():
    slowness = [1, 3, 2, 10, 1.5, 4]
    comparison = compare_rounds(
        {
            "fast": [Round(1.1 * s, [reply(0.1 * s, 1.1 * s)]) for s in slowness],
            "slow": [Round(2.3 * s, [reply(0.3 * s, 2.3 * s)]) for s in slowness],
        }
    )
    speedups = {key: (value.low, value.high) for key, value in comparison.speedups["slow"].items()}
    assert speedups == {
        "time_to_first_token": pytest.approx((3, 3)),
        "time_per_token": pytest.approx((2, 2)),
        "tokens_per_second": pytest.approx((2, 2)),
        "total_tokens_per_second": pytest.approx((2.3 / 1.1,) * 2),
    }


def test_a_rounds_figures():
    replies = [reply(1, 2, accepted=5), reply(3, 7, tokens=21, accepted=11)]
    figures = compare_rounds({"only": [Round(8, replies)]}).servers["only"]
    assert figures["time_to_first_token"].median == 2
    assert figures["tokens_per_second"].median == 30 / 5
    assert figures["total_tokens_per_second"].median == 32 / 8
    assert figures["tokens_per_step"].median == 2


def test_a_reply_of_one_token_has_no_rate_and_spoils_no_other():
    ours = [reply(1, 1, tokens=1, category="qa"), reply(1, 2, category="math")]
    theirs = [reply(1, 2, category="qa"), reply(1, 5, category="math")]
    categories = compare_categories({"ours": [Round(3, ours)], "theirs": [Round(7, theirs)]})
    assert "tokens_per_second" not in categories["qa"].speedups["theirs"]
    assert categories["math"].speedups["theirs"]["tokens_per_second"].median == 4


def test_tokens_come_from_usage_and_the_role_is_no_token():
    lines = frames(
        (0.1, delta(0, role="assistant", content="")),
        (1.0, delta(3, content="a b c")),
        (2.0, delta(9, "length", content=" and more")),
        (5.0, {"choices": [], "usage": {"completion_tokens": 9}}),
    )
    timing, text = read_reply([(0.0, b": waiting\n"), *lines, (6.0, b"data: [DONE]\n")], "qa")
    assert (timing.first_token, timing.last_token) == (1.0, 2.0)
    assert (timing.output_tokens, timing.later_tokens, text) == (9, 6, "a b c and more")


@pytest.mark.parametrize(
    ("chunk", "problem"),
    [
        (delta(1, content="a"), "without a finish reason"),
        (delta(None, "stop", content="a"), "no usage"),
        ({"error": {"message": "out of memory"}}, "out of memory"),
    ],
)
def test_a_broken_stream_is_never_measured(chunk, problem):
    with pytest.raises(ValueError, match=problem):
        read_reply(frames((1.0, chunk)), "qa")
