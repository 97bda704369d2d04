import math
from random import Random

import pytest
import torch

from surefoot.backends.cuda.backend import CudaBackend
from surefoot.backends.reference import ReferenceBackend
from surefoot.core.draws import NONE_ALLOWED, NOT_FINITE, Draw, Report, Sampling
from tests.backends.cuda.devices import StrictDevice
from tests.backends.cuda.support import ON_GPU, needs_interpreter, opened, randn
from tests.backends.draws import assert_near, assert_same_score, random_draw

VOCABULARY = 128259 if ON_GPU else 4300  # More than one chunk.
LIKELY = [*range(20), *range(VOCABULARY - 30, VOCABULARY - 10)]  # The rules fall on these tokens.
TOLERANCE = 2e-4


def draw(logits, *draws):
    backend = opened("float32")
    return backend.draw(logits.to(backend.device), draws).result()


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.slow
def test_draws_rankings_and_scores_match_the_reference(ties):
    random = Random(ties)
    logits = randn(100 if ON_GPU else 16, VOCABULARY) * 3
    logits[:, LIKELY] += 8
    logits = logits.round() if ties else logits
    draws = [
        random_draw(random, row, VOCABULARY, LIKELY, 0.3) for row in reversed(range(len(logits)))
    ]
    backend, reference = opened("float32"), ReferenceBackend("float32")

    def both(question, *arguments):
        answers = (
            getattr(b, question)(logits.to(b.device), *arguments) for b in (backend, reference)
        )
        return zip(*(a.result() if question == "draw" else a for a in answers), strict=True)

    for ours, expected in both("draw", draws):
        assert ours.token == expected.token
        assert (ours.score is None) == (expected.score is None)
        if ours.score:
            assert_same_score(ours.score, expected.score, TOLERANCE)
    for ours, expected in both("rank", draws[::3], 5):
        assert list(ours.tokens) == list(expected.tokens)
        assert_near(ours.chances, expected.chances, TOLERANCE)
    for ours, expected in both("score", [3, 0, 3], [7, VOCABULARY - 1, 0], Report(3, [5])):
        assert_same_score(ours, expected, TOLERANCE)


SHAPES = {
    "flat": lambda noise: noise / 2,
    "equal": torch.zeros_like,
    "few values": torch.round,
    "one far below": lambda noise: noise.index_fill(0, torch.tensor(3), -1e20),
    "steep": lambda noise: noise * 100,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_top_k_and_top_p_keep_the_tokens_that_the_reference_keeps(shape):
    """Whichever bin of the histogram the cutoff is in, and with ties that span the chunks."""
    logits = SHAPES[shape](randn(VOCABULARY))[None]
    probes = range(0, VOCABULARY, VOCABULARY // 4300)
    settings = [{"top_p": 0.613}, {"top_k": 4200}, {"top_k": 50, "top_p": 0.73}]
    report = Report(0, probes, "processed_logits")
    draws = [
        Draw(0, 0, Sampling(temperature=0.9, **s), VOCABULARY, report=report) for s in settings
    ]

    answers = draw(logits, *draws), ReferenceBackend("float32").draw(logits, draws).result()

    for ours, expected in zip(*answers, strict=True):
        kept = (torch.tensor(each.score.asked_logprobs).isfinite() for each in (ours, expected))
        assert torch.equal(*kept) and ours.token == expected.token


@needs_interpreter
def test_only_the_result_of_a_draw_waits():
    backend = CudaBackend("float32", device := StrictDevice())
    pending = backend.draw(torch.eye(3), [Draw(row, 0, Sampling(), 3) for row in (2, 0)])
    nothing = backend.draw(torch.empty(0), [])
    assert (pending.tokens.dtype, pending.tokens.tolist(), device.waits) == (torch.int32, [2, 0], 0)

    assert [drawn.token for drawn in pending.result() + pending.result()] == [2, 0] * 2
    assert (nothing.result(), device.waits) == ([], 2)


def test_the_noise_is_that_of_the_reference_for_every_token():
    """On flat logits a ranking is the noise itself."""
    backend, size = opened("float32"), 48
    asked = [Draw(0, 7, Sampling(temperature=1, seed=2**64 - 1), size)], size
    (ours,) = backend.rank(torch.zeros(1, size, device=backend.device), *asked)
    (expected,) = ReferenceBackend("float32").rank(torch.zeros(1, size), *asked)
    assert list(ours.tokens) == list(expected.tokens)
    assert_near(map(math.log, ours.chances), map(math.log, expected.chances), TOLERANCE)


def test_a_drawn_token_scores_the_same_bits_as_a_known_one():
    backend, report = opened("float32"), Report(5)
    logits = randn(2, VOCABULARY).to(backend.device)
    logits[1] = logits[0]  # The second row is less well aligned.
    sampling = Sampling(temperature=0.8, top_p=0.9, logit_bias={1: 3.0})
    [drawn] = backend.draw(logits, [Draw(0, 9, sampling, 990, report=report)]).result()
    assert [drawn.score] == backend.score(logits, [1], [drawn.token], report)


@pytest.mark.slow
def test_a_row_without_an_answer_fails_alone():
    backend = opened("float32")
    logits = torch.zeros(4, VOCABULARY, device=backend.device)
    logits[0, -1], logits[1, 5] = torch.nan, torch.inf
    sampling = Sampling(temperature=1, top_k=1)
    draws = [
        Draw(row, 0, sampling, 990, allowed=b"" if row == 2 else None, report=Report(2))
        for row in range(4)
    ]
    assert [d.token for d in draw(logits, *draws)] == [NOT_FINITE, NOT_FINITE, NONE_ALLOWED, 0]
    assert [len(ranking.tokens) for ranking in backend.rank(logits, draws, 2)] == [0, 0, 0, 2]
    assert backend.score(logits, [0, 1], [0, 0], Report(2)) == [None, None]
    assert draw(logits) == []


@pytest.mark.slow
def test_extreme_settings_still_give_an_allowed_token():
    draws = [
        Draw(0, 0, sampling, 4, history=[0, 1, 2, 3], banned=[3])
        for penalty in (1e-300, 1e-40, 1e38, 1e300)
        for temperature in (0, 1e-5, 1e30)
        for sampling in [
            Sampling(repetition_penalty=penalty, temperature=temperature, top_p=1e-300)
        ]
    ]
    assert {d.token for d in draw(torch.tensor([[-9.0, 0, 9, 20, 30]]), *draws)} <= {0, 1, 2}


def test_rules_for_ids_past_the_logits_are_passed_over():
    sampling = Sampling(logit_bias={7: 100.0}, presence_penalty=2.0)
    asked = Draw(0, 0, sampling, 10, history=[9, 9, 1, 2, 8], prompt_length=3, banned=[5])
    assert draw(torch.tensor([[0.0, 1, 2]]), asked)[0].token == 1
