"""A head guesses as well after a cache hit, a chunked prompt or a preemption as without them."""

import functools
from random import Random

import pytest
import torch

from surefoot.core.draws import Sampling
from tests import tiny, tiny_heads
from tests.engine.fake import submit
from tests.models.heads.support import serve, worst_error

pytestmark = pytest.mark.parametrize("kind", [*tiny_heads.KINDS, "mtp", "dspark"])

STEM = Random(0).choices(range(tiny.VOCAB_SIZE), k=64)
LENGTH = 70


def requests(mark=0):
    """They part where a page ends, so a row kept in the page before would serve the wrong one."""
    prompts = [[*STEM[:32], mark + 10], [*STEM[:32], mark + 11, 12], [*STEM, mark + 13], STEM]
    return [submit(i, prompt, LENGTH) for i, prompt in enumerate(prompts)]


def models(kind):
    """The target, the head, and a function that gives the head's logits in plain torch."""
    target = tiny.shared("llama")
    if kind == "mtp":
        return tiny_heads.with_mtp(target), None, tiny_heads.mtp_oracle(target)
    head = tiny_heads.shared(kind, target)
    return target, head, tiny_heads.oracle(kind, head, target)


def chains(kind, *rounds, **settings):
    """With one guess at each depth, what is drafted depends on the head's logits alone."""
    target, head, _ = models(kind)
    return serve(target, head, *rounds, speculative_eagle_topk=1, **settings)


@functools.cache
def alone(kind):
    served = chains(kind, requests(), enable_prefix_caching=False, max_num_seqs=1)
    assert served.counts["accepted"] > 0.15 * 4 * LENGTH
    return served


def assert_same_guesses(served, kind):
    assert served.answers == alone(kind).answers
    assert served.counts["accepted"] == alone(kind).counts["accepted"]
    assert served.logits.keys() == alone(kind).logits.keys()
    assert all(torch.equal(row, alone(kind).logits[node]) for node, row in served.logits.items())


@pytest.mark.parametrize("earlier_length", [1, LENGTH], ids=["unread", "read by the head"])
@pytest.mark.slow
def test_after_a_cache_hit(kind, earlier_length):
    earlier = [submit(r.id, r.tokens, earlier_length) for r in requests(mark=100)]
    served = chains(kind, earlier, requests(), max_num_seqs=1)
    assert served.counts["cache_hits"] == 32 + 32 + 64 + 63
    assert_same_guesses(served, kind)


def test_after_a_chunked_prompt(kind):
    served = chains(kind, requests(), max_num_batched_tokens=7, enable_prefix_caching=False)
    assert_same_guesses(served, kind)


@pytest.mark.parametrize("caching", [False, True])
def test_after_preemption(kind, caching):
    """The step that resumes a sequence has no guesses, so later ones start at other tokens."""
    pool = {"max_total_tokens": 32 * (5 if caching else 7), "enable_prefix_caching": caching}
    served = chains(kind, requests(), **pool)
    plain, preemptions = alone(kind), served.counts["preemptions"]
    assert preemptions > 0 and served.answers == plain.answers
    assert abs(served.counts["accepted"] - plain.counts["accepted"]) <= 3 * preemptions
    common = served.logits.keys() & plain.logits.keys()
    assert len(common) > 0.9 * len(plain.logits)
    assert all(torch.equal(served.logits[node], plain.logits[node]) for node in common)


def test_shared_noise_keeps_a_head_right_at_a_high_temperature(kind):
    request = submit(0, STEM, 200, sampling=Sampling(temperature=3.0))
    counts = chains(kind, [request], num_speculative_tokens=1).counts
    assert counts["accepted"] > 0.4 * counts["drafted"]


@pytest.mark.slow
def test_lookup_and_large_trees_feed_a_head_the_right_states(kind):
    target, head, oracle = models(kind)
    trees = {"speculative_eagle_topk": 8, "speculative_num_draft_tokens": 64}
    served = serve(target, head, requests(), lookup=True, max_total_tokens=5 * 32, **trees)
    assert served.counts["preemptions"] > 0
    assert worst_error(served.logits, oracle) < 1e-3
