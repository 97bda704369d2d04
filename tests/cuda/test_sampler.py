import math
from array import array
from random import Random

import torch

from surefoot.backends.reference import ReferenceBackend
from surefoot.core.draws import NONE_ALLOWED, NOT_FINITE, Draw, Report, Sampling
from tests.cuda.support import ON_GPU, cases, opened, randn

VOCABULARY = 128259 if ON_GPU else 4300  # More than one chunk.
MODES = ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
LIKELY = [*range(20), *range(VOCABULARY - 30, VOCABULARY - 10)]  # The rules fall on these tokens.


def random_draw(random, row):
    def some_tokens(count):
        return random.choices(LIKELY, k=count)

    sampling = Sampling(
        logit_bias={token: random.uniform(-5, 5) for token in some_tokens(random.choice([0, 5]))},
        repetition_penalty=random.choice([1, 1, 1.5, 0.5]),
        penalize_prompt=random.random() < 0.5,
        frequency_penalty=random.choice([0, 0, 0.7, -2]),
        presence_penalty=random.choice([0, 0, 1.1]),
        temperature=random.choice([0, 0.3, 0.7, 1, 2]),
        min_p=random.choice([0, 0, 0, 0.05, 1]),
        top_k=random.choice([0, 0, 1, 7, 500, 2**31 - 1]),
        top_p=random.choice([1, 1, 1e-4, 0.5, 0.93]),
        seed=random.getrandbits(64),
    )
    return Draw(
        row,
        position=random.randrange(10**6),
        sampling=sampling,
        vocab_size=random.choice([VOCABULARY, VOCABULARY - 15]),
        history=array("i", some_tokens(60)),
        prompt_length=random.randrange(61),
        banned=some_tokens(random.choice([0, 3])),
        allowed=random.choice([None, None, random.randbytes(50), random.randbytes(VOCABULARY)]),
        report=random.choice([None, *(Report(4, some_tokens(2), mode) for mode in MODES)]),
    )


def assert_near(ours, expected):
    for a, b in zip(ours, expected, strict=True):
        assert math.isclose(a, b, rel_tol=2e-4, abs_tol=2e-4), (ours, expected)


def assert_same_score(ours, expected):
    assert (ours.token, ours.rank) == (expected.token, expected.rank)
    assert list(ours.top_tokens) == list(expected.top_tokens)
    assert_near(*([s.logprob, *s.top_logprobs, *s.asked_logprobs] for s in (ours, expected)))


def draw(logits, *draws):
    backend = opened("float32")
    return backend.draw(logits.to(backend.device), draws)


@cases(ties=[False, True])
def test_draws_rankings_and_scores_match_the_reference(ties):
    random = Random(ties)
    logits = randn(100 if ON_GPU else 24, VOCABULARY) * 3
    logits[:, LIKELY] += 8
    logits = logits.round() if ties else logits
    draws = [random_draw(random, row) for row in reversed(range(len(logits)))]
    backend, reference = opened("float32"), ReferenceBackend("float32")

    def both(question, *arguments):
        answers = (
            getattr(b, question)(logits.to(b.device), *arguments) for b in (backend, reference)
        )
        return zip(*answers, strict=True)

    for ours, expected in both("draw", draws):
        assert ours.token == expected.token
        assert (ours.score is None) == (expected.score is None)
        if ours.score:
            assert_same_score(ours.score, expected.score)
    for ours, expected in both("rank", draws[::3], 5):
        assert list(ours.tokens) == list(expected.tokens)
        assert_near(ours.chances, expected.chances)
    for ours, expected in both("score", [3, 0, 3], [7, VOCABULARY - 1, 0], Report(3, [5])):
        assert_same_score(ours, expected)


def test_the_noise_is_that_of_the_reference_for_every_token():
    """On flat logits a ranking is the noise itself."""
    backend, size = opened("float32"), 48
    asked = [Draw(0, 7, Sampling(temperature=1, seed=2**64 - 1), size)], size
    (ours,) = backend.rank(torch.zeros(1, size, device=backend.device), *asked)
    (expected,) = ReferenceBackend("float32").rank(torch.zeros(1, size), *asked)
    assert list(ours.tokens) == list(expected.tokens)
    assert_near(map(math.log, ours.chances), map(math.log, expected.chances))


def test_a_drawn_token_scores_the_same_bits_as_a_known_one():
    backend, report = opened("float32"), Report(5)
    logits = randn(2, VOCABULARY).to(backend.device)
    logits[1] = logits[0]  # The second row is less well aligned.
    sampling = Sampling(temperature=0.8, top_p=0.9, logit_bias={1: 3.0})
    [drawn] = backend.draw(logits, [Draw(0, 9, sampling, 990, report=report)])
    assert [drawn.score] == backend.score(logits, [1], [drawn.token], report)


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
