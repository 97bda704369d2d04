"""Random questions for any backend's sampler. It needs no pytest, which a GPU's tests may lack."""

import math
from array import array

from surefoot.core.draws import Draw, Report, Sampling

MODES = ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]


def random_draw(random, row, vocabulary, likely, coldest):
    """Its rules fall on the `likely` tokens."""

    def some_tokens(count):
        return random.choices(likely, k=count)

    sampling = Sampling(
        logit_bias={token: random.uniform(-5, 5) for token in some_tokens(random.choice([0, 5]))},
        repetition_penalty=random.choice([1, 1, 1.5, 0.5]),
        penalize_prompt=random.random() < 0.5,
        frequency_penalty=random.choice([0, 0, 0.7, -2]),
        presence_penalty=random.choice([0, 0, 1.1]),
        temperature=random.choice([0, coldest, 0.7, 1, 2]),
        min_p=random.choice([0, 0, 0, 0.05, 1]),
        top_k=random.choice([0, 0, 1, 7, 500, 2**31 - 1]),
        top_p=random.choice([1, 1, 1e-4, 0.5, 0.93]),
        seed=random.getrandbits(64),
    )
    return Draw(
        row,
        position=random.randrange(10**6),
        sampling=sampling,
        vocab_size=random.choice([vocabulary, vocabulary - 15]),
        history=array("i", some_tokens(60)),
        prompt_length=random.randrange(61),
        banned=some_tokens(random.choice([0, 3])),
        allowed=random.choice([None, None, random.randbytes(50), random.randbytes(vocabulary)]),
        report=random.choice([None, *(Report(4, some_tokens(2), mode) for mode in MODES)]),
    )


def assert_near(ours, expected, tolerance):
    for a, b in zip(ours, expected, strict=True):
        assert math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance), (ours, expected)


def assert_same_score(ours, expected, tolerance):
    assert (ours.token, ours.rank) == (expected.token, expected.rank)
    assert list(ours.top_tokens) == list(expected.top_tokens)
    values = ([s.logprob, *s.top_logprobs, *s.asked_logprobs] for s in (ours, expected))
    assert_near(*values, tolerance)
