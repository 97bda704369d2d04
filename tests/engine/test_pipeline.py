"""Steps in flight through the stages of a fake pipeline, whose clocks show what overlaps."""

from random import Random

import pytest

from surefoot.core.draws import Sampling
from surefoot.speculation.calibration import Calibrator
from tests.engine.fake import VOCAB, expected, fake_engine, noisy, run, submit, text


def by_rows(rows):
    return 0.004 * rows


def by_weights(rows):
    return 0.03 + 0.0005 * rows


def seconds(requests, stages, options, **settings):
    """For each list of requests in turn, the time to serve it."""
    engine, worker = fake_engine(options, pipeline_parallel_size=stages, **settings)
    times = []
    for together in requests:
        started = worker.clock.now
        run(engine, together)
        times.append(worker.clock.now - started)
    return times


def streams(count, seed=0, length=60):
    random, sampling = Random(seed), Sampling(seed=seed)
    prompts = [random.choices(range(VOCAB), k=4) for _ in range(count)]
    return [submit(i, prompt, length, sampling=sampling) for i, prompt in enumerate(prompts)]


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("requests", [streams(16), [submit(0, text(500), 1)]])
def test_streams_and_the_chunks_of_one_prompt_keep_every_stage_busy(stages, requests):
    settings = {"speculation": False, "max_num_batched_tokens": 16}
    (one,), (many,) = (seconds([requests], n, {"cost": by_rows}, **settings) for n in (1, stages))
    assert one / many > 0.9 * stages


def test_every_step_in_flight_is_announced():
    (engine, _), heard = fake_engine(speculation=False, pipeline_parallel_size=2), []
    for each in (requests := [submit(0, text(5), 2), submit(1, text(7, seed=1), 2)]):
        engine.handle(each)
    tokens = 0
    while engine.busy:
        tokens += len(engine.step(heard.append).updates)
    assert heard == [*[[(0, 5), (1, 7)]] * 2, [(0, 6)], [(0, 6), (1, 8)], [(1, 8)]]
    assert tokens == sum(len(expected(each).tokens) for each in requests)


def speedup(cost, draft_cost, count, rounds, **model):
    """Of speculation on two stages, over two stages without it."""
    options = {"cost": noisy(cost), "draft_cost": noisy(draft_cost, 1)} | model
    requests = [streams(count, seed) for seed in range(rounds)]
    plain = seconds(requests, 2, options, speculation=False)
    return sum(plain) / sum(seconds(requests, 2, options, speculative_model="draft"))


@pytest.mark.parametrize("count", [1, 4])
def test_speculation_gains_in_every_micro_batch(count):
    assert speedup(by_weights, lambda rows: 0.002, count, 2, draft_wrong=20) > 1.7


@pytest.mark.slow
@pytest.mark.parametrize("cost", [by_rows, by_weights])
@pytest.mark.parametrize("count", [1, 3, 8])
def test_gains_that_never_come_stop_speculation(cost, count, monkeypatch):
    monkeypatch.setattr(Calibrator, "learn", lambda *_: None)  # Every proposer is believed.
    hopeless = {"draft_wrong": 100, "predictable": 0}
    assert speedup(cost, lambda rows: 0.003, count, 10, **hopeless) > 0.97
