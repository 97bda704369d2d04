"""The real engine over a fake worker, under random settings, arrivals and aborts."""

import logging
import math
from collections import Counter
from random import Random

import pytest

from surefoot.core.draws import Report, Sampling
from surefoot.core.messages import Abort
from surefoot.core.orders import FlushCache, UnloadAdapter
from surefoot.speculation.proposers.base import Proposer
from tests.engine.fake import EOS, POISON, VOCAB, Answer, expected, fake_engine, submit, tally


class Rogue(Proposer):
    """Lies, talks nonsense and raises."""

    wanted_candidates = 2

    def __init__(self, random):
        self.random = random

    def offer(self, node):
        self.misbehave(0.01)
        token = self.random.choice([-1, POISON, 10**9, *range(VOCAB)])
        odds = self.random.choice([math.nan, math.inf, -1, 0, *[0.5, 5, 500] * 20])
        return [("rogue", {token: odds})]

    def study(self, node, ranking):
        self.misbehave(0.01)

    def forget(self, seq):
        self.misbehave(0.3)

    def flush(self):
        self.misbehave(0.5)

    def misbehave(self, chance):
        if self.random.random() < chance:
            raise RuntimeError("a proposer's bug")


def random_settings(random):
    return {
        "max_model_len": random.choice([70, 128]),
        "max_total_tokens": 32 * random.choice([2, 3, 3, 4, 5, 40]),
        "max_num_seqs": random.choice([1, 3, 128]),
        "max_num_batched_tokens": random.choice([3, 17, 32, 1024]),
        "enable_prefix_caching": random.random() < 0.8,
        "speculation": random.random() < 0.8,
        "lookup": random.random() < 0.7,
        "shared_lookup": random.random() < 0.3,
        "speculative_model": random.choice([None, None, "draft", "eagle", "mlp"]),
        "speculative_max_model_len": random.choice([None, None, 50]),
        "speculative_policy": random.choice(["fixed", "adaptive"]),
        "num_speculative_tokens": random.choice([1, 3, 6]),
        "speculative_eagle_topk": random.choice([1, 2, None]),
        "speculative_num_draft_tokens": random.choice([2, 4, 4, 8]),
        "max_mamba_cache_size": random.choice([2, 3, 5, 64]),
    }


def random_layers(random):
    return {
        "window": random.choice([0, 0, 1, 7, 33, 50]),
        "window_pages": random.choice([0, 4, 6, 40]),
        "recurrent": random.choice([(), (), ["target"], ["draft"], ["target", "draft"]]),
    }


def random_requests(random, limit):
    """Their prefixes overlap, and their lengths crowd around page edges and the limit."""
    prefixes = [random.choices(range(VOCAB), k=limit) for _ in range(2)]
    # Sequences that are admitted small and then grow are the ones that exhaust the pool.
    growing = random.random() < 0.3
    lengths = [20, 30, 32] if growing else [1, 5, 28, 31, 32, 33, 60, 64, 65, limit - 2]
    outputs = [45, 70] if growing else [0, 1, 2, 9, 9, 40]
    requests = []
    for seq_id in range(random.randint(1, 5)):
        length = min(random.choice(lengths), limit - 1)
        tokens = random.choice(prefixes)[:length]
        if random.random() < 0.3:
            tokens[random.randrange(length)] = random.randrange(VOCAB)
        if random.random() < 0.03:
            tokens[-1] = POISON
        resumed = random.randrange(min(length, 4)) if random.random() < 0.2 else 0
        requests.append(
            submit(
                seq_id,
                tokens,
                max_tokens=resumed + min(random.choice(outputs), limit - length),
                prompt_length=length - resumed,
                request=random.randrange(3),
                priority=random.choice([0, 0, 0, -1, 1]),
                sampling=Sampling(seed=random.randrange(2), presence_penalty=random.randrange(2)),
                min_tokens=random.choice([0, 5]),
                stop_token_ids=random.choice([[], [], [EOS], [EOS, 3]]),
                allowed_token_ids=random.choice([None] * 8 + [[3], [0, 1, 2, 3, 10, 17]]),
                bad_words=random.choice([[], [], [[10], [1, 2], [3, 0, 3]]]),
                logprobs=random.choice([None, Report()]),
                prompt_logprobs=random.choice([None, None, Report()]),
                score_from=random.choice([1, random.randint(1, length)]),
                cache_salt=random.choice([None, None, None, "other"]),
            )
        )
    return requests


def simulate(case, counts, rogue, **flight):
    random = Random(case)
    engine, worker = fake_engine(random_layers(random), **random_settings(random), **flight)
    worker.target.asynchronous = worker.last_stage.asynchronous = random.random() < 0.3
    if rogue:
        engine.speculator.proposers.append(Rogue(random))
    requests = random_requests(random, engine.info.context_limit)
    answers = {request.id: Answer() for request in requests}
    arrivals, aborted = list(requests), set()

    # Each round of the stages computes a row for the oldest sequence, so this many are enough.
    stages = engine.info.config.pipeline_parallel_size
    for _ in range(len(requests) * 2 * stages * engine.info.context_limit):
        while arrivals and (not engine.busy or random.random() < 0.6):
            engine.handle(arrivals.pop(0))
        if random.random() < 0.02:
            aborted.add(victim := random.randrange(len(requests) - len(arrivals)))
            engine.handle(Abort([victim]))
        if random.random() < 0.02:
            engine.handle(FlushCache())
        if stages > 1 and random.random() < 0.05:
            engine.handle(UnloadAdapter("none"))
        result = engine.step()
        assert aborted.isdisjoint(update.id for update in result.updates)
        assert result.load.running <= engine.info.config.max_num_seqs
        tally(result, answers, counts)
        if not arrivals and not engine.busy:
            break

    counts.update(
        {
            event: worker.last_stage.counts[event]
            for event in ("parts copied", "replays", "overlapped")
        }
    )
    load = engine.load()
    assert (engine.busy, load.running, load.waiting, load.pool_usage) == (False, 0, 0, 0)
    for request in requests:
        answer, right = answers[request.id], expected(request)
        if request.id in aborted:
            assert answer.tokens == right.tokens[: len(answer.tokens)]
        else:
            assert answer == right
        counts[answer.finish] += 1


@pytest.mark.parametrize("rogue", [False, True])
@pytest.mark.parametrize(
    ("cases", "steps_in_flight", "stages"),
    [
        *((range(250), steps, 1) for steps in (1, 2)),
        *(pytest.param(range(250, 500), steps, 1, marks=pytest.mark.slow) for steps in (1, 2)),
        (range(160), 1, 2),
        pytest.param(range(250, 500), 2, 3, marks=pytest.mark.thorough),
        pytest.param(range(2000, 3000), 1, 4, marks=pytest.mark.thorough),
    ],
)
def test_sharing_the_engine_never_changes_an_answer(cases, steps_in_flight, stages, rogue, caplog):
    caplog.set_level(logging.WARNING)
    counts = Counter()
    flight = {"steps_in_flight": steps_in_flight, "pipeline_parallel_size": stages}
    for case in (case + 1000 * rogue for case in cases):
        try:
            simulate(case, counts, rogue, **flight)
        except AssertionError as error:
            error.add_note(f"in case {case}")
            raise

    events = ("preemptions", "cache_hits", "parts copied", "replays", "accepted")
    for event in (*events, "stop", "length", "error", None):
        assert counts[event] >= 10, f"too few cases had {event}"
    assert bool(counts["overlapped"]) == (steps_in_flight == 2 and stages == 1)
    assert bool(caplog.records) == rogue, "only the rogue may fail"
