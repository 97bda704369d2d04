"""Losses stay bounded where predictions are wrong for good, and gains survive bad luck."""

from random import Random
from statistics import mean

import pytest

from surefoot.core.batch import Span
from surefoot.core.draws import Sampling
from surefoot.speculation.calibration import Calibrator
from surefoot.speculation.control.budget import LossBudget
from surefoot.speculation.control.costs import CostModel
from tests.engine.fake import VOCAB, fake_engine, noisy, run, submit, text


def large(rows):
    return 0.12 + 0.019 * max(rows - 5, 0)


def small(rows):
    return 0.012 + 0.0015 * max(rows - 3, 0)


def tiny(rows):
    return 0.005 + 0.001 * rows


class Server:
    """An engine on an imagined machine, whose costs and models may change as it runs."""

    def __init__(self, target, draft, seed=0, wrong=100, predictable=0, **settings):
        self.target, self.draft = target, draft
        self._random = Random(seed)
        self._costs = (
            noisy(lambda rows: self.target(rows), seed),
            noisy(lambda rows: self.draft(rows), seed + 1),
        )
        options = {"cost": self._costs[0], "draft_cost": self._costs[1]}
        options |= {"draft_wrong": wrong, "predictable": predictable}
        self.engine, self.worker = fake_engine(options, speculative_model="draft", **settings)

    def speedup(self, rounds, streams=1, prompt=20, length=100, temperature=0.0):
        """Against a pass for the prompts and then one for each token, all without noise."""
        before = sum(cost.fair for cost in self._costs)
        for _ in range(rounds):
            sampling = Sampling(temperature=temperature, seed=self._random.randrange(1 << 30))
            prompts = [self._random.choices(range(VOCAB), k=prompt) for _ in range(streams)]
            requests = [submit(i, p, length, sampling=sampling) for i, p in enumerate(prompts)]
            run(self.engine, requests)
        plain = rounds * (self.target(streams * prompt) + (length - 1) * self.target(streams))
        return plain / (sum(cost.fair for cost in self._costs) - before)


@pytest.fixture
def gullible(monkeypatch):
    """Every proposer is believed, however often it was wrong."""
    monkeypatch.setattr(Calibrator, "learn", lambda *_: None)


def freeze_costs(monkeypatch):
    monkeypatch.setattr(CostModel, "record", lambda *_, **__: None)


@pytest.mark.parametrize("streams", [1, 4])
def test_gains_that_never_come_stop_speculation(streams, gullible):
    assert Server(small, lambda rows: tiny(rows) / 4).speedup(8, streams) > 0.97


def test_rows_that_are_dearer_than_predicted_stop_speculation(gullible, monkeypatch):
    server = Server(lambda rows: 0.012, tiny, predictable=30)
    freeze_costs(monkeypatch)
    server.target = lambda rows: 0.009 + 0.003 * rows
    server.speedup(3)
    assert server.speedup(10) > 0.97


@pytest.mark.parametrize("fault", ["dearer", "raises"])
def test_lookup_s_gains_do_not_pay_for_a_bad_drafter(fault, gullible, monkeypatch):
    alone = Server(small, tiny, predictable=70, speculative_max_model_len=1)
    server = Server(small, lambda rows: 1e-5, predictable=70)
    freeze_costs(monkeypatch)
    server.draft = tiny
    if fault == "raises":
        server.worker.draft.rank = lambda *_: 1 / 0
    (_, lookup_alone), (_, with_drafter) = [(s.speedup(3), s.speedup(6)) for s in (alone, server)]
    assert lookup_alone > 1.3
    assert with_drafter > 0.97 * lookup_alone


def test_a_proposer_that_takes_time_and_then_raises_is_charged():
    server = Server(small, tiny)

    def offer(node):
        server.worker.draft.forward([Span([server.engine.info.pages], 0, [0])])
        raise RuntimeError("a proposer's bug")

    server.engine.speculator.proposers[0].offer = offer
    assert server.speedup(8) > 0.97


def test_catching_up_that_is_never_repaid_stops(monkeypatch):
    server = Server(large, lambda rows: 1e-5, wrong=20, max_model_len=256)
    freeze_costs(monkeypatch)
    server.draft = lambda rows: 0.002 + 0.004 * rows
    server.speedup(4, prompt=200, length=4)
    assert server.speedup(60, prompt=200, length=4) > 0.97


@pytest.mark.parametrize("seed", range(2))
def test_earlier_work_does_not_slow_later_work(seed):
    server = Server(small, tiny, seed, wrong=10, predictable=50)
    for streams in (1, 4, 16):
        server.speedup(1, streams, length=40)
    server.speedup(2, prompt=400, length=8)
    server.worker.draft.wrong, server.worker.target.predictable = 100, 0
    server.worker.draft.predictable = 0
    assert server.speedup(5, temperature=1.5) > 0.97
    assert server.speedup(4, streams=4, temperature=1.5) > 0.97


@pytest.mark.parametrize("seed", range(3))
def test_a_good_draft_keeps_its_gain_through_bad_luck(seed):
    server = Server(large, small, seed, wrong=20)
    server.speedup(1, prompt=480, length=3)  # Its catching up is lost,
    assert server.speedup(2) > 1.8
    server.worker.draft.wrong = 100  # it is wrong for a while,
    server.speedup(1, length=20)
    server.worker.draft.wrong = 20
    stalls = iter([20.0])  # and the machine stalls.
    server.draft = lambda rows: next(stalls, small(rows))
    server.speedup(1, length=30)
    assert server.speedup(3) > 1.8


def test_a_draft_that_was_useless_at_one_temperature_is_used_at_another():
    servers = [Server(large, small, seed) for seed in range(4)]
    for server in servers:
        server.speedup(3, temperature=1.5)
        server.worker.draft.wrong = 20
    assert mean(server.speedup(1) for server in servers) > 1.2  # Budgets are used up at first.
    assert mean(server.speedup(2) for server in servers) > 1.8


@pytest.mark.parametrize("streams", [4, 16, 64])
def test_a_costly_draft_loses_little_on_a_batch_of_new_prompts(streams):
    """The drafter is often right, but no row is free, and it would have to read every prompt."""
    server = Server(
        lambda rows: max(0.023, 0.0042 * rows),
        lambda rows: max(0.005, 0.0013 * rows),
        wrong=40,
        max_total_tokens=16384,
    )
    assert server.speedup(max(16 // streams, 1), streams, 50, 96, temperature=1.5) > 0.97


@pytest.mark.slow
@pytest.mark.parametrize(("host_seconds", "speculates"), [(0.001, True), (0.01, False)])
def test_the_overlap_that_a_speculating_step_loses_is_a_cost(host_seconds, speculates):
    """Rows are free and lookup gains a third, but only an overlapped step hides the host's time."""
    engine, worker = fake_engine({"cost": lambda rows: 0.01, "predictable": 10}, steps_in_flight=2)
    launch = worker.target.launch

    def launch_after_host_work(step):
        worker.clock.now += 0 if step.earlier_draws else host_seconds
        launch(step)

    worker.target.launch = launch_after_host_work
    started = worker.clock.now
    for seed in range(12):
        run(engine, [submit(0, text(20, seed), 200)])
    speedup = 12 * 200 * 0.01 / (worker.clock.now - started)
    assert speedup > (1.15 if speculates else 0.97)


def test_a_first_overdraft_is_ignored_and_a_second_is_not():
    budget = LossBudget(pass_seconds=1.0)
    budget.add(-50)
    assert budget.seconds == 0
    budget.add(-30)
    budget.end_step(2900, plain_seconds=1.0, owed=0.0)
    assert budget.seconds == pytest.approx(-1)


@pytest.mark.parametrize("seed", range(20))
def test_losses_never_pass_the_bound(seed):
    """The bound is the first balance, 1% of the time, and twice the largest loss of one step."""
    random, budget = Random(seed), LossBudget(pass_seconds=1.0)
    lost = largest = 0.0
    for step in range(1, 3000):
        if budget.seconds >= 0:
            loss = random.choice([-1, -0.5, 0.2, 1]) * random.paretovariate(2) + 0.3
            budget.add(-loss)
            lost, largest = lost + loss, max(largest, loss)
        budget.end_step(1.0, plain_seconds=1.0, owed=0.0)
        assert lost <= 8 + 0.01 * step + 2 * largest
