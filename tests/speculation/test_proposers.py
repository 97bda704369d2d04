"""What each proposer guesses. A bad guess changes no text, so these look at acceptance."""

import math
from collections import Counter
from random import Random

import pytest

from surefoot.core.draws import Ranking, Sampling
from surefoot.core.messages import Vocabulary
from surefoot.core.orders import FlushCache
from surefoot.core.sequence import Seq
from surefoot.sampling.rules import Rules
from surefoot.speculation.calibration import Calibrator
from surefoot.speculation.proposers import common, lookup, recycling
from surefoot.speculation.temperature_scaling import TemperatureScaling
from surefoot.speculation.tree import Limits, Node, Tree
from tests.engine.fake import expected, fake_engine, run, submit, text

CHAIN = {"speculative_policy": "fixed", "num_speculative_tokens": 4, "speculative_eagle_topk": 1}


def served(engine, requests, predictable=60):
    counts = Counter()
    assert run(engine, requests, counts) == [expected(each, predictable) for each in requests]
    return counts


def root(tokens, seq_id=0, **fields):
    rules = Rules(Seq(submit(seq_id, tokens, **fields)), Vocabulary(200_000, []))
    return Node(Tree(rules, Calibrator(), Limits(8, 8, 8)))


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("chunk", [9, 1024])
def test_a_perfect_draft_stays_perfect_after_hits_chunks_and_preemptions(chunk, caching):
    engine, _ = fake_engine(
        {"draft_wrong": 0, "predictable": 0},
        **CHAIN,
        speculative_model="draft",
        lookup=False,
        max_total_tokens=8 * 32,
        max_num_batched_tokens=chunk,
        enable_prefix_caching=caching,
    )
    requests = [submit(i, text(40), 130, sampling=Sampling(seed=i)) for i in range(9)]
    counts = served(engine, requests, predictable=0)
    assert counts["preemptions"] > 0 and (counts["cache_hits"] > 0) == caching
    assert counts["accepted"] == counts["drafted"] > 9 * 130 / 2


def test_a_draft_does_not_read_a_cached_prompt_again():
    engine, worker = fake_engine(**CHAIN, speculative_model="draft")
    served(engine, [submit(0, text(200), 4)])
    worker.draft.counts.clear()
    served(engine, [submit(1, text(200), 4)])
    assert 0 < worker.draft.counts["rows"] < 32


@pytest.mark.parametrize("drafter", ["draft", "eagle"])
def test_a_drafter_whose_logits_are_not_finite_is_reported_once(drafter, caplog):
    engine, worker = fake_engine(**CHAIN, speculative_model=drafter)
    served(engine, [submit(0, text(10), 20)])
    assert not caplog.records
    (worker.draft or worker.head).rank = lambda draws, count: [Ranking([], [])] * len(draws)
    served(engine, [submit(i, text(10, i), 20) for i in range(3)])
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "not finite" in record.message


def test_a_draft_with_a_shorter_context_helps_up_to_its_end():
    settings = {"speculative_model": "draft", "speculative_max_model_len": 128, "lookup": False}
    engine, _ = fake_engine({"draft_wrong": 0}, **CHAIN, **settings)
    assert 15 < served(engine, [submit(0, text(100), 100)])["accepted"] < 30


@pytest.mark.parametrize(("depth", "branching", "nodes"), [(5, 1, 64), (2, 2, 64), (8, 3, 12)])
def test_the_fixed_policy_spends_its_limits(depth, branching, nodes):
    engine, _ = fake_engine(
        speculative_model="draft",
        speculative_policy="fixed",
        num_speculative_tokens=depth,
        speculative_eagle_topk=branching,
        speculative_num_draft_tokens=nodes,
    )
    engine.handle(submit(0, text(10), 100))
    sizes = [engine.step().updates[0].drafted for _ in range(4)]
    full = min(nodes - 1, sum(branching**level for level in range(1, depth + 1)))
    assert sizes == [0, full, full, full]


@pytest.mark.parametrize("shared", [False, True])
def test_another_request_s_text_is_used_only_if_lookup_is_shared_and_the_salt_is_equal(shared):
    engine, _ = fake_engine({"predictable": 0}, **CHAIN, shared_lookup=shared)

    def is_quick(**fields):
        return served(engine, [submit(0, text(10), 100, **fields)], predictable=0)["steps"] < 50

    assert not is_quick()
    assert is_quick() == shared
    assert not is_quick(cache_salt="other")
    engine.handle(FlushCache())
    assert not is_quick()


def test_recycled_candidates_are_kept_apart_by_salt():
    proposer = recycling.SameToken()
    proposer.study(root([1, 2]), Ranking([7, 8], [0.5, 0.25]))
    assert [odds for _, odds in proposer.offer(root([3, 2], seq_id=1))] == [{7: 0.5, 8: 0.25}]
    assert proposer.offer(root([1, 2], cache_salt="other")) == []


def test_a_wrong_guess_s_candidates_are_offered_at_its_place_in_its_own_sequence():
    proposer, before = recycling.SamePlace(), root([1, 2])
    guesses = [before.add_child(3), before.add_child(4), before.children[3].add_child(7)]
    before.tree.seq.tokens.append(5)
    for node, token in zip(guesses, [7, 8, 9], strict=True):
        proposer.study(node, Ranking([token, 5], [0.5, 0.1]))
    after = root([1, 2, 5])
    assert [odds for _, odds in proposer.offer(after)] == [{7: 0.25, 8: 0.25}]
    assert [odds for _, odds in proposer.offer(after.add_child(8))] == [{9: 0.5, 5: 0.1}]
    assert proposer.offer(root([1, 2, 5], seq_id=1)) == []


def test_the_commonest_tokens_are_offered_anywhere_but_only_under_the_same_salt():
    proposer = common.Common()
    for token in [7, 7, 7, 8] * 32:
        proposer.study(root([token]), Ranking([token], [1.0]))
    ((_, odds),) = proposer.offer(root([1], seq_id=1))
    assert odds == pytest.approx({7: 0.75, 8: 0.25})
    assert proposer.offer(root([1], cache_salt="other")) == []


def test_lookup_prefers_the_longest_match_and_takes_any_id():
    a, b, c = 0xD800, 0xDC00, 150_000  # As characters, the first two would make a surrogate pair.
    node = root([a, b, c, 7, 5, c, 8, a, b, c])
    node.add(lookup.OwnLookup().offer(node))
    assert [token for _, token in node.candidates] == [7, 8]


def test_recycled_candidates_are_kept_for_32768_tokens():
    proposer, node = recycling.SameToken(), root([0])
    for token in range(32769):
        proposer.study(node.add_child(token), Ranking([7], [0.5]))
    assert not proposer.offer(root([0])) and proposer.offer(root([1]))


def test_candidates_are_kept_for_1024_places():
    proposer = recycling.SamePlace()
    for seq_id in range(1025):
        proposer.study(root([1], seq_id).add_child(2), Ranking([7], [0.5]))
    assert not proposer.offer(root([1, 2], 0)) and proposer.offer(root([1, 2], 1))


def ended(tokens, **fields):
    """A sequence whose answer was these tokens."""
    seq = root([0], **fields).tree.seq
    seq.tokens.extend(tokens)
    return seq


def test_common_tokens_and_shared_text_are_kept_for_64_salts():
    commonest, shared = common.Common(), lookup.SharedLookup()
    for salt in map(str, range(65)):
        shared.forget(ended([1, 2], cache_salt=salt))
        for node in [root([1], cache_salt=salt)] * 64:
            commonest.study(node, Ranking([2], [1.0]))
    for proposer in (commonest, shared):
        assert not proposer.offer(root([1], cache_salt="0"))
        assert proposer.offer(root([1], cache_salt="1"))


def test_shared_text_is_kept_for_65536_tokens():
    proposer = lookup.SharedLookup()
    proposer.forget(ended([1, 2]))
    proposer.forget(ended([3] * 65534))
    assert not proposer.offer(root([1])) and proposer.offer(root([2]))


def test_own_text_is_dropped_when_its_sequence_ends():
    engine, _ = fake_engine(**CHAIN)
    (own,) = [each for each in engine.speculator.proposers if isinstance(each, lookup.OwnLookup)]
    served(engine, [submit(0, [1, 2, 3])])
    assert not own.offer(root([1], seq_id=0))


def test_chances_come_to_match_what_happens():
    random, calibrator = Random(0), Calibrator()
    offers = [("boastful", {1: 50.0}), ("modest", {2: 0.1}), ("wrong", {3: 5.0})]
    for token in random.choices([0, 1, 2], [0.3, 0.1, 0.6], k=2000):
        calibrator.learn(offers, token)
    assert dict(calibrator.chances(offers)) == pytest.approx({1: 0.1, 2: 0.6, 3: 0.0}, abs=0.05)


@pytest.mark.parametrize("temperature", [0.5, 1.0])
@pytest.mark.parametrize("factor", [0.4, 1.6])
def test_sharpness_finds_how_far_a_drafter_can_be_trusted(factor, temperature):
    random, scaling = Random(0), TemperatureScaling()

    def softmax(logits, times):
        weights = [math.exp(times * logit) for logit in logits]
        return [weight / sum(weights) for weight in weights]

    def ranking(logits):
        return Ranking(range(len(logits)), softmax(logits, 1 / temperature))

    for _ in range(1000):
        logits = [random.gauss(0, 2) for _ in range(10)]
        (token,) = random.choices(range(10), softmax(logits, factor))
        scaling.learn(scaling.shares(ranking(logits), temperature), token)
    shares = scaling.shares(ranking([2, 1, 0]), temperature)
    assert list(shares.values()) == pytest.approx(softmax([2, 1, 0], factor), abs=0.04)
