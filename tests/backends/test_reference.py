"""The reference backend is the oracle of the others, so it has oracles of its own."""

import math
import random
from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from surefoot.backends.ops import Attention
from surefoot.backends.reference import ReferenceBackend
from surefoot.core.batch import PAGE_SIZE, Branch, Span
from surefoot.core.draws import NONE_ALLOWED, NOT_FINITE, Draw, Ranking, Report, Sampling
from surefoot.models.caches import Caches
from tests import tiny
from tests.models.helpers import TOKENS, dense, load

backend = ReferenceBackend("float32")


def draw(logits, sampling, position=0, **rules):
    rules.setdefault("vocab_size", len(logits))
    question = Draw(0, position, sampling, **rules)
    return backend.draw(torch.as_tensor(logits)[None], [question]).result()[0]


def processed(logits, sampling, **rules):
    report = Report(token_ids=range(len(logits)), mode="processed_logits")
    return draw(logits, sampling, report=report, **rules).score.asked_logprobs


def noise(seed, position, token):
    """One value at a time, in Python's own integers."""

    def mix(x, bits, *steps):
        for shift, factor in steps:
            x %= 2**bits
            x = (x ^ x >> shift) * factor
        return x % 2**bits

    splitmix = (64, (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
    murmur = (32, (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
    assert mix(0x9E3779B97F4A7C15, *splitmix) == 0xE220A8397B1DCDAF  # SplitMix64 from seed 0.
    assert mix(1, *murmur) == 0x514E28B7  # MurmurHash3 of nothing, from seed 1.
    key = mix(mix(seed + 0x9E3779B97F4A7C15, *splitmix) + position, *splitmix)
    bits = mix(mix(token ^ key % 2**32, *murmur) + (key >> 32), *murmur)
    return -math.log(-math.log1p(-min((bits + 0.5) / 2**32, 1 - 2**-24)))


@pytest.mark.parametrize(("seed", "position"), [(0, 0), (1, 7), (2**64 - 1, 131071)])
def test_noise_is_keyed_by_seed_position_and_token(seed, position):
    expected = torch.tensor([noise(seed, position, token) for token in range(50)]).softmax(0)
    sampling = Sampling(temperature=1.0, seed=seed)

    (ranking,) = backend.rank(torch.zeros(1, 50), [Draw(0, position, sampling, 50)], 50)

    assert ranking.tokens == expected.argsort(descending=True).tolist()
    assert ranking.chances == pytest.approx(expected[ranking.tokens].tolist(), rel=1e-5)
    assert draw(torch.zeros(50), sampling, position).token == ranking.tokens[0]


def test_samples_follow_the_softmax():
    logits, samples = torch.tensor([1.0, 0.0, 0.5, -1.0]), 3000
    counts = Counter(draw(logits, Sampling(temperature=0.7), i).token for i in range(samples))
    expected = samples * (logits / 0.7).softmax(0)
    chi_squared = sum((counts[token] - n) ** 2 / n for token, n in enumerate(expected))
    assert chi_squared < 16.3  # The 99.9th percentile.


@pytest.mark.parametrize("case", range(40))
def test_filters_match_the_processors_of_transformers(case):
    choose = random.Random(case).choice
    logits = 2 * torch.randn(1, 60, generator=torch.Generator().manual_seed(case))
    history = [choose(range(60)) for _ in range(20)]
    sampling = Sampling(
        repetition_penalty=choose([1.0, 0.8, 1.5]),
        temperature=choose([0.5, 1.0, 2.0]),
        min_p=choose([0.0, 0.05]),
        top_k=choose([1, 10, 1000]),
        top_p=choose([0.3, 0.9, 1.0]),
    )
    expected = logits.clone()
    for processor in (
        RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        TemperatureLogitsWarper(sampling.temperature),
        MinPLogitsWarper(sampling.min_p),
        TopKLogitsWarper(sampling.top_k),
        TopPLogitsWarper(sampling.top_p),
    ):
        expected = processor(torch.tensor([history]), expected)

    ours = processed(logits[0], sampling, history=history, prompt_length=10)

    assert ours == pytest.approx(expected[0].tolist(), rel=1e-5)


def test_bias_and_penalties_apply_in_order():
    penalties = {"repetition_penalty": 2.0, "frequency_penalty": 0.5, "presence_penalty": 0.25}
    rules = {"history": [0, 1, 2, 2], "prompt_length": 1}
    logits = [4.0, 1.0, 8.0, 3.0]
    sampling = Sampling(logit_bias={1: -2.0}, **penalties)
    assert processed(logits, sampling, **rules) == [2, -2.75, 2.75, 3]
    sampling = Sampling(penalize_prompt=False, **penalties)
    assert processed(logits, sampling, **rules) == [4, -0.25, 2.75, 3]


def test_barred_tokens():
    rising, greedy = torch.arange(20.0), Sampling()
    assert draw(rising, greedy, vocab_size=18, banned=[17]).token == 16
    assert draw(rising, greedy, allowed=bytes([0xFF, 0b101])).token == 10
    assert draw(rising, greedy, allowed=bytes([0b10]), banned=[1]).token == NONE_ALLOWED
    assert draw(rising, greedy, allowed=b"").token == NONE_ALLOWED


def test_ties_go_to_the_lowest_id():
    logits, inf = [0.0, 1.0, 1.0, 1.0, 1.0], math.inf
    assert draw(logits, Sampling()).token == 1
    assert processed(logits, Sampling(temperature=1.0, top_k=2)) == [-inf, 1, 1, -inf, -inf]
    assert processed(logits, Sampling(temperature=1.0, top_p=0.3)) == [-inf, 1, 1, -inf, -inf]


def test_raw_scores_count_the_padding_and_processed_ones_do_not():
    logits = torch.tensor([0.1, 0.2, 0.2, 0.5]).log()
    raw = draw(logits, Sampling(), vocab_size=3, report=Report(top=9)).score
    assert (raw.token, raw.rank, raw.top_tokens) == (1, 2, [3, 1, 2, 0])
    assert raw.logprob == pytest.approx(math.log(0.2))
    assert backend.score(logits[None], [0], [1], Report(top=9)) == [raw]

    cut = draw(logits, Sampling(), vocab_size=3, report=Report(9, mode="processed_logprobs")).score
    assert (cut.rank, cut.top_tokens) == (1, [1, 2, 0])
    assert cut.logprob == pytest.approx(math.log(0.4))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite(bad):
    logits = torch.tensor([[0.0, bad]])
    assert draw(logits[0], Sampling()).token == NOT_FINITE
    assert backend.score(logits, [0], [0], Report()) == [None]
    assert backend.rank(logits, [Draw(0, 0, Sampling(), 2)], 1) == [Ranking([], [])]


@pytest.mark.parametrize(("kind", "steps"), [("int4", 7), ("int8", 127)])
def test_quantizing_errs_by_half_a_step(kind, steps):
    weight = torch.randn(5, 70, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    error = (dense(backend.quantize(weight, kind), 70) - weight).abs()
    assert (error.amax(1) <= 0.501 * weight.abs().amax(1) / steps).all()


@pytest.mark.parametrize(("kv_format", "bound"), [("int8", 0.501 / 127), ("fp8", 1 / 28)])
def test_an_8_bit_kv_errs_by_half_a_step_of_each_head(kv_format, bound):
    """A row that sees only itself returns its value as it was stored."""
    ops, generator = ReferenceBackend("float32", kv_format), torch.Generator().manual_seed(0)
    values = torch.randn(3, 64, generator=generator) * torch.tensor([[1e-9], [1], [1e6]])
    qkv = torch.cat([torch.ones(1, 6 * 64), values.view(1, -1)], dim=1)
    cache, layer = ops.kv_cache(1, 3, 64), Attention(3, 3, 64, 1.0)
    run = ops.compile(lambda rows: ops.attention(qkv, rows, cache, layer), 1, eager=True)

    errors = (run([Span([0], 0, [0])]).view(3, 64) - values).abs().amax(1) / values.abs().amax(1)
    assert bound / 4 < errors.min() and errors.max() < 1.01 * bound


@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_a_draft_row_equals_the_same_path_as_a_chain(family):
    ops, model = load(tiny.shared(family))
    caches = Caches(ops, model.keeps, 6)
    for cache in caches.paged:
        cache.fill_(math.nan)
    run = model.compile(caches.layers, 64, eager=True)
    prompt, (a, b, c) = TOKENS[:31], range(5 * PAGE_SIZE, 5 * PAGE_SIZE + 3)
    chain = run([Span([0, 1], 0, [*prompt, 11, 12, 13])])

    tree = run([Span([3], 0, prompt, [Branch(99, [a]), Branch(11, [b])])])
    deeper = run([Span([3], 31, [], [Branch(12, [b, c])])])
    ops.copy_slots(caches.paged, [b, c], [3 * PAGE_SIZE + 31, 2 * PAGE_SIZE])
    after = run([Span([3, 2], 33, [13])])

    assert torch.equal(torch.cat([tree[:31], tree[32:], deeper, after]), chain)
