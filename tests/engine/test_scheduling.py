"""Admission, the prefix cache and preemption, over the fake worker."""

import sys
from collections import Counter
from random import Random

import pytest

from surefoot.core.draws import Report, Sampling
from surefoot.core.messages import Abort
from surefoot.core.orders import FlushCache
from surefoot.core.sequence import Seq
from surefoot.engine.cache.pool import Pool
from tests.engine.fake import POISON, VOCAB, expected, fake_engine, run, submit, text


def plain_engine(worker_options=None, **settings):
    return fake_engine(worker_options, speculation=False, **settings)


def hits(engine, request):
    counts = Counter()
    assert run(engine, [request], counts) == [expected(request)]
    return counts["cache_hits"]


def common_length(a, b):
    return next(i for i, (x, y) in enumerate(zip([*a, -1], [*b, -2], strict=False)) if x != y)


def admission_order(engine, requests):
    for request in requests:
        engine.handle(request)
    order = []
    while engine.busy:
        order += engine.step().load.admitted
    return order


def lines_run(action):
    """Work, counted in lines of Python."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("shape", ["own requests", "one request", "own priorities"])
def test_steps_and_aborts_cost_the_same_with_any_queue(shape):
    def work(waiting):
        engine, _ = plain_engine(max_num_seqs=4)
        for i in range(waiting):
            fields = {"one request": {"request": 0}, "own priorities": {"priority": i}}
            engine.handle(submit(i, [i % VOCAB, 1, 2], max_tokens=3, **fields.get(shape, {})))
        engine.step()

        def serve():
            for i in range(20):
                engine.handle(Abort([waiting - 10 - i]))
                engine.step()
            assert engine.load().waiting > waiting - 60

        return lines_run(serve)

    assert work(10_000) == work(100)


def test_requests_are_admitted_in_turns_within_a_priority():
    engine, _ = plain_engine(max_num_seqs=1)
    huge = [submit(i, [1], 2, request=0) for i in range(4)]
    others = [submit(4, [1], 2), submit(5, [1], 2, priority=1), submit(6, [1], 2, priority=-1)]
    assert admission_order(engine, huge + others) == [6, 0, 4, 1, 2, 3, 5]


def test_short_prompts_do_not_overtake_one_that_waits_for_room():
    engine, _ = plain_engine(max_total_tokens=4 * 32)
    requests = [submit(0, [1], 20), submit(1, text(120), 2), submit(2, [2], 20)]
    assert admission_order(engine, requests) == [0, 1, 2]


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65])
def test_a_repeated_prompt_is_cached_but_for_its_last_row(length):
    engine, _ = plain_engine()
    assert [hits(engine, submit(i, text(length))) for i in range(2)] == [0, length - 1]


def test_an_answer_is_cached_for_the_next_turn():
    engine, _ = fake_engine(speculative_model="draft", speculative_policy="fixed")
    (answer,) = run(engine, [submit(0, text(20), 50)])
    assert hits(engine, submit(1, text(20) + answer.tokens + [1])) == 69


def test_a_prompt_reuses_the_longest_beginning_that_any_page_has():
    engine, worker = plain_engine(max_total_tokens=32 * 1024)
    random, seen = Random(0), []
    for i in range(150):
        prompt = random.choice(seen or [[]])[: random.randrange(70)]
        prompt += random.choices(range(3), k=random.randint(1, 20))
        common = max((common_length(prompt[:-1], other) for other in seen), default=0)
        worker.target.counts.clear()
        assert hits(engine, submit(i, prompt, 1)) == common
        assert worker.target.counts["rows"] == len(prompt) - common
        seen.append(prompt)


def test_a_lookup_costs_the_same_among_any_number_of_sibling_pages():
    def work(siblings):
        engine, _ = plain_engine(max_total_tokens=32 * 4096)
        run(engine, [submit(i, [1, 1, *text(8, seed=i)], 1) for i in range(siblings)])
        return lines_run(lambda: hits(engine, submit(0, [1, 1, POISON, 1], 1)))

    assert work(2000) < 1.05 * work(20)


@pytest.mark.parametrize("pages", [1, 2])
def test_a_part_is_reused_even_if_its_page_is_evicted_for_the_copy(pages):
    engine, _ = plain_engine(max_total_tokens=32 * pages)
    hits(engine, submit(0, text(20), 1))
    assert hits(engine, submit(1, [*text(15), POISON, *text(32 * pages - 20)], 1)) == 15


def test_a_copied_part_outlasts_a_step_that_runs_out_of_memory(monkeypatch):
    engine, worker = plain_engine()
    hits(engine, submit(0, text(20), 1))

    def fail_once(batch):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr(worker.target, "forward", fail_once)
    assert hits(engine, submit(1, text(30))) == 20


def test_requests_that_arrive_together_compute_their_template_once():
    engine, worker = plain_engine({"cost": lambda rows: 0.01})
    requests, counts = [submit(i, [*text(24), i, 1, 2], 3) for i in range(16)], Counter()
    assert run(engine, requests, counts) == [expected(request) for request in requests]
    assert (worker.target.counts["rows"], counts["steps"]) == (24 + 16 * 5, 4)


def test_a_page_is_found_only_after_the_same_beginning_and_under_the_same_salt():
    engine, _ = plain_engine()
    first, second = text(32, seed=1), text(33, seed=2)
    hits(engine, submit(0, first + second))
    assert hits(engine, submit(1, [*first[:-1], POISON, *second])) == 31
    assert hits(engine, submit(2, second)) == 0
    for salt in ("", "None", "\ud83c"):
        assert hits(engine, submit(3, first + second, cache_salt=salt)) == 0
    assert hits(engine, submit(4, first + second, cache_salt="")) == 64
    engine.handle(FlushCache())
    assert hits(engine, submit(5, first + second)) == 0


def test_samples_that_arrive_together_compute_their_prompt_once():
    engine, worker = plain_engine(max_num_batched_tokens=50)
    samples = [submit(i, text(97), 1, request=0, sampling=Sampling(seed=i)) for i in range(8)]
    assert run(engine, samples) == [expected(sample) for sample in samples]
    assert worker.target.counts["rows"] == 96 + 8


def test_a_sequence_that_awaits_a_prefix_holds_up_nobody_and_outlives_its_source():
    engine, _ = plain_engine()
    for request in (submit(0, text(65)), submit(1, text(65)), submit(2, [1])):
        engine.handle(request)
    assert engine.step().load.admitted == [0, 2]

    engine, _ = plain_engine(max_num_batched_tokens=40)
    for request in (submit(0, text(100)), submit(1, text(100))):
        engine.handle(request)
    engine.step()
    engine.handle(Abort([0]))
    assert engine.step().load.admitted == [1]


def test_scoring_uses_the_cache_only_up_to_its_first_score_and_fills_it():
    engine, _ = plain_engine()
    scoring = {"max_tokens": 0, "prompt_logprobs": Report()}
    assert hits(engine, submit(0, text(100), **scoring)) == 0
    assert hits(engine, submit(1, text(100), **scoring)) == 0
    assert hits(engine, submit(2, text(100), score_from=64, **scoring)) == 63
    assert hits(engine, submit(3, text(100), score_from=65, **scoring)) == 64
    assert hits(engine, submit(4, text(100))) == 99


def test_a_long_prompt_is_scored_in_bounded_slices():
    engine, _ = plain_engine()  # The fake worker refuses a slice past the bound.
    hits(engine, submit(0, text(500), 1, prompt_logprobs=Report()))


def test_sequences_that_outgrow_the_pool_all_finish_with_few_preemptions():
    engine, _ = plain_engine(max_total_tokens=8 * 32)
    requests, counts = [submit(i, text(10, seed=i), 200) for i in range(8)], Counter()
    assert run(engine, requests, counts) == [expected(request) for request in requests]
    assert 0 < counts["preemptions"] <= 3 * len(requests)


def test_a_bad_sequence_fails_alone():
    engine, _ = fake_engine(max_total_tokens=64)
    bad = [submit(0, text(65)), submit(1, []), submit(2, [-1]), submit(3, [2**40])]
    bad += [submit(4, [POISON]), submit(5, [1], allowed_token_ids=[])]
    bad += [submit(6, [POISON, 1], prompt_logprobs=Report()), submit(7, [1], grammar="nonsense")]
    *failed, good = run(engine, [*bad, submit(8, text(10))])
    assert [answer.finish for answer in failed] == ["error"] * len(bad)
    assert good == expected(submit(8, text(10)))


def test_output_ends_at_the_size_of_the_pool():
    engine, _ = plain_engine(max_total_tokens=64)
    assert run(engine, [submit(0, text(60), 100)]) == [expected(submit(0, text(60), 4))]


def test_prompt_chunks_follow_the_measured_time_only_while_streams_wait():
    engine, worker = plain_engine({"cost": lambda rows: 0.05 + rows / 100}, max_model_len=2048)

    def step_seconds():
        started = worker.clock.now
        engine.step()
        return worker.clock.now - started

    engine.handle(submit(0, text(300), 100))
    assert step_seconds() > 3
    engine.handle(submit(1, text(1500, seed=1)))
    for _ in range(20):
        assert 0.5 < step_seconds() / engine.info.step_seconds < 1.2


def test_each_chain_is_announced_before_any_pass():
    engine, worker = fake_engine(max_num_batched_tokens=40)
    engine.handle(submit(0, text(30)))
    engine.handle(submit(1, text(30, seed=1)))
    heard = []
    engine.step(lambda chains: heard.append((chains, worker.target.counts["passes"])))
    assert heard == [([(0, 30), (1, 10)], 0)]


def test_the_pool_reuses_blank_pages_then_takes_new_ones_then_evicts_the_stalest():
    pool = Pool(4)
    first, second, blank = (pool.allocate() for _ in range(3))
    keys = [Seq(submit(0, text(64))).page_key(index, 64) for index in range(2)]
    pool.publish(first, keys[0])
    pool.publish(second, keys[1])
    pool.release([blank, second, first])
    assert [pool.allocate() for _ in range(3)] == [blank, 3, second]
    assert (pool.find(keys[0]), pool.find(keys[1])[0]) == ((32, first), 0)
