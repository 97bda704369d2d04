"""Steps that run out of memory, over the fake worker."""

from random import Random

import pytest

from surefoot.engine.token_budget import RECOVERY_STEPS, TokenBudget
from tests.engine import fake

TREES = {"speculative_model": "draft", "speculative_policy": "fixed"}
HYBRID = {"recurrent": ["target", "draft"], "window": 40, "window_pages": 6}


def requests(count):
    return [fake.submit(i, fake.text(70, seed=i), 30) for i in range(count)]


def limit_memory(runner, most_rows):
    """The pass runs, and so spoils its slots, before it fails."""
    forward, failures = runner.forward, []

    def limited(batch):
        forward(batch)
        if (rows := sum(span.rows for span in batch)) > most_rows:
            failures.append(rows)
            raise MemoryError

    runner.forward = limited
    return failures


@pytest.mark.parametrize("most_rows", [1, 5, 40])
@pytest.mark.parametrize("settings", [TREES, {"speculation": False, "steps_in_flight": 2}])
@pytest.mark.parametrize("layers", [{}, HYBRID])
def test_a_step_that_runs_out_of_memory_shrinks_and_changes_no_token(most_rows, settings, layers):
    engine, worker = fake.fake_engine(layers, max_total_tokens=256, **settings)
    failures, submits = limit_memory(worker.target, most_rows), requests(6)

    assert fake.run(engine, submits) == list(map(fake.expected, submits))
    assert 0 < len(failures) < 10 + worker.target.counts["passes"] / RECOVERY_STEPS


def test_steps_and_drafts_come_back_once_there_is_memory_again():
    budget = TokenBudget(512, 0.5)
    budget.shrink(300)
    sizes = []
    while budget.short_of_memory:
        sizes.append(budget.rows(streams=0))
        budget.record(0, 0.01)
    assert sizes == [150] * RECOVERY_STEPS + [300] * RECOVERY_STEPS
    assert budget.rows(streams=0) == 512


def test_no_memory_for_one_row_ends_the_engine():
    engine, worker = fake.fake_engine()
    limit_memory(worker.target, 0)
    with pytest.raises(MemoryError):
        fake.run(engine, requests(1))


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("layers", [{}, HYBRID])
def test_memory_may_run_out_at_any_call_of_a_step(steps_in_flight, layers):
    engine, worker = fake.fake_engine(layers, speculation=False, steps_in_flight=steps_in_flight)
    random, failures = Random(0), []

    def unreliable(call):
        def attempt(argument):
            result = call(argument)
            if len(argument) > 1 and random.random() < 0.3:
                failures.append(call.__name__)
                raise MemoryError
            return result

        return attempt

    for name in ("project", "draw"):
        setattr(worker.target, name, unreliable(getattr(worker.target, name)))
    submits = requests(12)
    assert fake.run(engine, submits) == list(map(fake.expected, submits))
    assert set(failures) == {"project", "draw"}
