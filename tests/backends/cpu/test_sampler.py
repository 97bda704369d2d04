from random import Random

import pytest
import torch

from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.reference import ReferenceBackend
from surefoot.core.draws import NONE_ALLOWED, NOT_FINITE, Draw, Report, Sampling
from tests.backends.draws import assert_same_score, random_draw

VOCABULARY = 1003
TOLERANCE = 1e-4


@pytest.mark.parametrize("ties", [False, True])
def test_draws_rankings_and_scores_match_the_reference(isa, ties):
    random = Random(0)
    logits = torch.randn(200, VOCABULARY) * 3
    logits[:, :40] += 4  # The rules fall on these tokens.
    logits = logits.round() if ties else logits
    draws = [random_draw(random, row, VOCABULARY, range(40), 1e-5) for row in range(len(logits))]
    backend, reference = CpuBackend("float32", isa, 2), ReferenceBackend("float32")

    for ours, expected in zip(
        *(b.draw(logits, draws).result() for b in (backend, reference)), strict=True
    ):
        assert ours.token == expected.token
        assert (ours.score is None) == (expected.score is None)
        if ours.score:
            assert_same_score(ours.score, expected.score, TOLERANCE)

    rankings = (b.rank(logits, draws, 5) for b in (backend, reference))
    for draw, ours, expected in zip(draws, *rankings, strict=True):
        if draw.sampling.temperature != 1e-5:  # There, float32 has no room left for the noise.
            assert list(ours.tokens) == list(expected.tokens)
        assert ours.chances == pytest.approx(expected.chances, abs=TOLERANCE)

    asked = logits, [3, 0, 3], [7, VOCABULARY - 1, 0], Report(3, [5])
    for ours, expected in zip(backend.score(*asked), reference.score(*asked), strict=True):
        assert_same_score(ours, expected, TOLERANCE)


def test_a_drawn_token_scores_the_same_bits_as_a_known_one(isa):
    backend, logits, report = CpuBackend("float32", isa, 2), torch.randn(1, VOCABULARY), Report(5)
    sampling = Sampling(temperature=0.8, top_p=0.9, logit_bias={1: 3.0})

    [drawn] = backend.draw(logits, [Draw(0, 9, sampling, 990, report=report)]).result()

    assert [drawn.score] == backend.score(logits, [0], [drawn.token], report)


def test_a_row_without_an_answer_fails_alone(isa):
    backend, logits = CpuBackend("float32", isa, 2), torch.zeros(4, VOCABULARY)
    logits[0, -1], logits[1, 5] = torch.nan, torch.inf
    sampling = Sampling(temperature=1, top_k=1)
    draws = [Draw(row, 0, sampling, 990, allowed=b"" if row == 2 else None) for row in range(4)]

    tokens = [drawn.token for drawn in backend.draw(logits, draws).result()]

    assert tokens == [NOT_FINITE, NOT_FINITE, NONE_ALLOWED, 0]
    assert [len(ranking.tokens) for ranking in backend.rank(logits, draws, 2)] == [0, 0, 0, 2]
    assert backend.score(logits, [0], [0], Report()) == [None]


@pytest.mark.parametrize("penalty", [1e-300, 1e-40, 1e38, 1e300])
@pytest.mark.parametrize("temperature", [0, 1e-5, 1e30])
def test_extreme_settings_still_give_an_allowed_token(isa, penalty, temperature):
    sampling = Sampling(repetition_penalty=penalty, temperature=temperature, top_p=1e-300)
    draw = Draw(0, 0, sampling, 4, history=[0, 1, 2, 3], banned=[3])

    [drawn] = (
        CpuBackend("float32", isa, 1).draw(torch.tensor([[-9.0, 0, 9, 20, 30]]), [draw]).result()
    )

    assert drawn.token in (0, 1, 2)


def test_rules_for_ids_past_the_logits_are_passed_over(isa):
    sampling = Sampling(logit_bias={7: 100.0}, presence_penalty=2.0)
    draw = Draw(0, 0, sampling, 10, history=[9, 9, 1, 2, 8], prompt_length=3, banned=[5])

    [drawn] = CpuBackend("float32", isa, 1).draw(torch.tensor([[0.0, 1, 2]]), [draw]).result()

    assert drawn.token == 1
