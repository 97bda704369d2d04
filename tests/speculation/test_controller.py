"""The controller on imagined machines. Time is a fake clock that passes advance, so runs repeat."""

from collections import Counter
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from surefoot.core.config import scratch_slots
from surefoot.core.draws import Sampling
from surefoot.speculation.control.controller import Controller
from surefoot.speculation.control.costs import CostModel, Work
from surefoot.speculation.proposers.base import Proposer
from surefoot.speculation.selection import TreeBuilder
from tests.engine.fake import VOCAB, fake_engine, noisy, run, submit
from tests.speculation.test_proposers import root

# Seconds per pass, by its rows.
MACHINES = {
    "stairs": lambda rows: 0.1 * max(1, 0.8 * -(-rows // 32)) + 0.0003 * rows,
    "five rows free": lambda rows: 0.1 * max(1, rows / 5),
    "no row free": lambda rows: 0.02 + 0.08 * rows,
}


class Slow(Proposer):
    """Takes its time, and has nothing to offer."""

    def __init__(self, clock):
        self.clock = clock
        self.seconds = 0.0

    def offer(self, node):
        self.clock.now += 0.01
        self.seconds += 0.01
        return []


def workload(streams, tokens=800, prompt=20, length=100):
    random = Random(1)
    return [
        submit(i, random.choices(range(VOCAB), k=prompt), length, sampling=Sampling(seed=i))
        for i in range(max(tokens // length, 4 * streams))
    ]


def serve(machine, requests, streams=1, draft_share=0.03, wrong=20, predictable=50, **settings):
    """The seconds that the passes took, without their noise, and the counters."""
    cost = noisy(MACHINES[machine])
    draft_cost = noisy(lambda rows: draft_share * MACHINES[machine](rows))
    options = {"cost": cost, "draft_cost": draft_cost}
    options |= {"draft_wrong": wrong, "predictable": predictable}
    engine, worker = fake_engine(options, max_num_seqs=streams, max_total_tokens=16384, **settings)
    cost.fair = draft_cost.fair = 0.0
    counts = Counter()
    run(engine, requests, counts)
    drafter = worker.draft or worker.head
    counts["draft rows"] = drafter.counts["rows"] if drafter else 0
    return cost.fair + draft_cost.fair, counts


def speedup(machine, streams, requests=None, **options):
    requests = requests or workload(streams)
    plain, _ = serve(machine, requests, streams, **options | {"speculation": False})
    return plain / serve(machine, requests, streams, **options)[0]


@pytest.mark.slow
@pytest.mark.parametrize("streams", [1, 4, 16])
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("drafter", ["draft", "eagle"])
def test_useless_proposers_cost_next_to_nothing(drafter, machine, streams):
    options = {"speculative_model": drafter, "draft_share": 0.2, "wrong": 100, "predictable": 0}
    assert speedup(machine, streams, **options) > 0.97


@pytest.mark.slow
@pytest.mark.parametrize(("machine", "least"), [("stairs", 1.7), ("five rows free", 1.5)])
def test_free_rows_are_spent(machine, least):
    with_lookup = speedup(machine, 1)
    assert with_lookup > least
    assert speedup(machine, 1, speculative_model="draft") > 1.5 * with_lookup
    assert speedup(machine, 1, speculative_model="eagle") > 1.4 * with_lookup


def test_a_full_batch_hardly_speculates():
    _, counts = serve("no row free", workload(16), streams=16)
    assert counts["drafted"] < 0.03 * 16 * counts["steps"]


def test_many_streams_ask_more_of_a_row_than_one_does():
    def rows(streams, chance):
        """Each stream has one guess, and a row for each would add a fifth to the step."""
        costs = SimpleNamespace(version=0, seconds=lambda work: 1.0)
        costs.added_seconds = lambda *_: np.linspace(0, 0.2, streams + 1)
        controller = Controller(costs, max_rows=streams, overlaps=False)
        builder = TreeBuilder([root([1], seq_id).tree for seq_id in range(streams)], [])
        for node in builder.roots:
            node.candidates = [(chance, 2)]
        return len(builder.select(controller.prices(streams, 0, streams)).nodes)

    assert (rows(1, 0.2), rows(1, 0.3)) == (0, 1)
    assert (rows(16, 0.45), rows(16, 0.55)) == (0, 16)


def test_a_draft_does_not_read_long_prompts_for_short_answers():
    requests = workload(1, tokens=120, prompt=400, length=4)
    _, counts = serve("stairs", requests, speculative_model="draft", draft_share=0.2)
    assert counts["draft rows"] <= 2 * 400


def test_a_draft_learns_that_answers_end_long_before_their_limit():
    random = Random(2)
    requests = [
        submit(i, random.choices(range(VOCAB), k=400), 100, stop_token_ids=list(range(8)))
        for i in range(100)
    ]
    _, counts = serve("stairs", requests, speculative_model="draft", draft_share=0.2)
    assert counts["draft rows"] < 0.2 * 100 * 400


def test_a_proposer_that_only_takes_time_is_rested_but_still_probed():
    engine, worker = fake_engine({"cost": MACHINES["stairs"]}, lookup=False, max_num_seqs=1)
    engine.speculator.proposers.append(slow := Slow(worker.clock))
    run(engine, workload(1))
    before, spent = worker.clock.now, slow.seconds
    run(engine, workload(1))
    assert 0 < slow.seconds - spent < 0.01 * (worker.clock.now - before)


def test_speculation_returns_when_the_load_drops():
    engine, _ = fake_engine({"cost": MACHINES["five rows free"]}, speculative_model="draft")
    run(engine, workload(8))
    counts = Counter()
    for request in workload(1, tokens=400):
        run(engine, [request], counts)
    assert 400 / counts["steps"] > 2.5


def test_the_cost_model_finds_a_stair_and_follows_the_pace():
    random, model, cost = Random(0), CostModel(0.1), MACHINES["stairs"]

    def work(rows):
        return Work(rows, rows, 100 * rows, 100, 1)

    for _ in range(200):
        rows = random.randint(1, 70)
        model.record(work(rows), cost(rows) * random.uniform(0.9, 1.1))
    for _ in range(30):
        model.record(work(20), 2 * cost(20))
    for rows in (1, 16, 32, 33, 64):
        assert model.seconds(work(rows)) == pytest.approx(2 * cost(rows), rel=0.15)


def test_a_stall_during_the_first_timings_is_not_taken_for_the_price_of_a_row():
    stalls = {4: 3}
    engine, worker = fake_engine({"cost": lambda rows: (0.13 + 0.003 * rows) * stalls.pop(rows, 1)})
    stalls[4] = 3
    scratch = scratch_slots(engine.info.config)
    costs = CostModel.measure(worker.target, scratch, worker.clock, limit=1.5)
    assert not stalls
    assert costs.added_seconds(1, 20, 3)[3] < 0.05


def test_rows_that_have_become_cheap_are_found():
    machine = ["no row free"]
    options = {"cost": lambda rows: MACHINES[machine[0]](rows), "predictable": 40}
    engine, _ = fake_engine(options, max_num_seqs=1)
    run(engine, workload(1))
    machine[0] = "five rows free"
    run(engine, workload(1, tokens=1600))
    run(engine, workload(1), counts := Counter())
    assert counts["drafted"] > 2 * counts["steps"]
