"""The dispatcher and its recovery, against simulated engines that crash."""

import itertools
from random import Random
from unittest.mock import Mock

import pytest

from surefoot import SamplingParams, StructuredOutputsParams
from surefoot.core.draws import Score
from surefoot.core.messages import Abort, Constraints, Load, StepResult, Submit, Update
from surefoot.frontend.replicas.replica import State
from surefoot.frontend.requests import dispatcher as dispatching
from surefoot.frontend.requests import group as grouping
from surefoot.frontend.requests import size_limit
from surefoot.frontend.requests.group import RequestGroup
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.requests.stats import total
from surefoot.frontend.supervision.crashes import CrashNote
from tests.frontend.helpers import engine_info, essence, processor, running


class Crash(Exception):
    pass


class FakeEngine:
    """Each token is a hash of its path and seed. Prompts take several steps."""

    def __init__(self, random, poisoned=lambda path: False):
        self.random, self.poisoned = random, poisoned
        self.sequences, self.computed, self.most = {}, {}, 0
        self.note = CrashNote()

    def handle(self, command):
        if isinstance(command, Submit):
            self.sequences[command.id], self.computed[command.id] = command, 0
        elif isinstance(command, Abort):
            for id in command.ids:
                self.sequences.pop(id, None)
        self.most = max(self.most, len(self.sequences))

    def step(self, crash):
        ids = self.random.sample(list(self.sequences), min(len(self.sequences), 4))
        ends = {
            id: min(self.computed[id] + self.random.randint(1, 9), len(self.sequences[id].tokens))
            for id in ids
        }
        self.note.record(list(ends.items()))
        if crash or any(self.poisoned(self.sequences[id].tokens[: ends[id]]) for id in ids):
            raise Crash
        return StepResult([self.advance(self.sequences[id], ends[id]) for id in ids], Load())

    def advance(self, sequence, end):
        tokens, update = sequence.tokens, Update(sequence.id)
        start, self.computed[sequence.id] = self.computed[sequence.id], end
        if sequence.prompt_logprobs:
            first = max(start + 1, sequence.score_from)
            positions = range(first, min(end + 1, sequence.prompt_length))
            update.prompt_scores = [Score(tokens[at], -at, 1) for at in positions]
        for _ in range(self.random.randint(1, 4) if end == len(tokens) else 0):
            token = 40 + hash((*tokens, sequence.sampling.seed)) % 50
            self.computed[sequence.id] = len(tokens)
            tokens.append(token)
            update.tokens.append(token)
            if sequence.logprobs:
                top = range(token, token + sequence.logprobs.top)
                update.scores.append(Score(token, -token / 7, 1, top, [-id / 7 for id in top]))
            if len(tokens) - sequence.prompt_length == sequence.max_tokens:
                update.finish = "length"
                del self.sequences[sequence.id]
                break
        return update


def simulate(groups, random, crashes_at=(), poisoned=lambda path: False, replicas=1):
    """With several replicas, some stall too, and a replacement takes a few steps to start."""
    dispatcher, *all_replicas = running(replicas, defers_slow_stops=bool(crashes_at))
    info = engine_info(max_num_seqs=2, data_parallel_size=replicas)
    groups = [RequestGroup(processor().process(requests, 0), info) for requests in groups]
    for group in groups:
        dispatcher.admit(group)
    engines = {replica: FakeEngine(random, poisoned) for replica in all_replicas}
    step = 0
    for _ in range(10_000):
        while random.random() < 0.6 and (sequence := dispatcher.next_unmatched()):
            sequence[1].find_stop(sequence[1].unmatched[0])
            dispatcher.apply_matched(*sequence)
        replica = random.choice(all_replicas)
        if replica.state is State.STARTING and (replicas == 1 or random.random() < 0.3):
            dispatcher.join(replica, info)
        elif replica.state is State.STALLED and random.random() < 0.3:
            replica.state = State.SERVING
        if replica.state is not State.SERVING:
            continue
        if replicas > 1 and crashes_at and random.random() < 0.05 and dispatcher.evacuate(replica):
            continue
        for command in dispatcher.take_commands(replica):
            engines[replica].handle(command)
        if not (dispatcher.groups or any(each.sequences for each in engines.values())):
            break
        try:
            step += 1
            dispatcher.apply(replica, engines[replica].step(crash=step - 1 in crashes_at))
        except Crash:
            dispatcher.recover(replica, engines[replica].note if random.random() < 0.8 else None)
            engines[replica] = FakeEngine(random, poisoned)
    assert not (dispatcher.sequences or dispatcher.unfinished_requests())
    assert not any(engines[replica].sequences or replica.load for replica in all_replicas)
    return (
        [request.whole() for group in groups for request in group.requests],
        total(list(map(dispatcher.stats, all_replicas))),
        engines[all_replicas[0]],
    )


def random_groups(random):
    def request():
        n = random.randint(1, 3)
        params = SamplingParams(
            n=n,
            best_of=n + random.choice([0, 0, 2]),
            seed=random.randrange(99),
            max_tokens=random.randint(1, 20),
            stop=random.choice([None, "a", ["P", "Q"]]),
            stop_regex=random.choice([None, "[R-T][a-z]"]),
            logprobs=random.choice([None, 0]),
            prompt_logprobs=random.choice([None, 0]),
            use_beam_search=random.random() < 0.2,
            score_from=random.choice([0, 5]),
        )
        return Request([random.randrange(40, 90) for _ in range(random.randint(1, 30))], params)

    return [[request() for _ in range(random.randint(1, 2))] for _ in range(4)]


@pytest.mark.parametrize("case", range(60))
def test_crashes_change_nothing_and_a_poisoned_request_fails_alone(case):
    random = Random(case)
    groups = random_groups(random)
    calm, calm_stats, _ = simulate(groups, random)

    replicas = 1 + case % 3
    crashed, stats, _ = simulate(groups, random, random.sample(range(10), 3), replicas=replicas)
    assert list(map(essence, crashed)) == list(map(essence, calm))
    assert (stats.restarts, stats.generation_tokens) == (3, calm_stats.generation_tokens)

    poison = Request([50] * 12 + [7] + [50] * 12, SamplingParams(n=random.randint(1, 3)))
    (*others, failed), _, _ = simulate(
        [*groups, [poison]], random, poisoned=lambda path: 7 in path, replicas=replicas
    )
    assert list(map(essence, others)) == list(map(essence, calm))
    assert "crashed the engine" in failed.error


def test_the_engine_holds_a_bounded_part_of_a_huge_request():
    [output], _, engine = simulate(
        [[Request([50], SamplingParams(n=500, max_tokens=2))]], Random(0)
    )
    assert len(output.outputs) == 500
    assert engine.most == 4


@pytest.mark.parametrize(("characters", "most"), [(2**18, 8), (1, 1)])
def test_the_engine_keeps_few_of_a_requests_many_grammars(monkeypatch, characters, most):
    monkeypatch.setattr(grouping, "MAX_GRAMMAR_CHARACTERS", characters)
    choices = [StructuredOutputsParams(choice=[f"goat{i}."]) for i in range(30)]
    params = [SamplingParams(n=2, structured_outputs=choice) for choice in choices]
    drawn = Random(0).choices(range(30), k=100)
    requests = processor().process([Request([i], params[i]) for i in drawn], 0)
    (dispatcher, replica), kept = running(), {}
    dispatcher.admit(RequestGroup(requests, engine_info(max_num_seqs=4)))
    while dispatcher.groups:
        submits = dispatcher.take_commands(replica)
        for submit in submits:
            if isinstance(id := submit.constraints, Constraints):
                id, kept[id] = submit.constraints.id, submit.constraints
            assert f"goat{submit.tokens[0]}." in kept[id].grammar
        updates = [Update(submit.id, [9], finish="length") for submit in submits]
        dispatcher.apply(replica, StepResult(updates, Load()))
    assert len(kept) == most


@pytest.mark.parametrize("case", range(10))
def test_the_shortcut_for_plain_tokens_changes_no_output_and_no_metric(case, monkeypatch):
    def run(tokens_by_shortcut):
        monkeypatch.setattr(dispatching, "_MAX_UNSIZED", tokens_by_shortcut)
        monkeypatch.setattr(dispatching, "time", Mock(time=itertools.count(2**31).__next__))
        random = Random(case)
        params = SamplingParams(n=2, seed=case, max_tokens=60, stop=["e", " t"][: case % 3])
        plain = Request([50], params)
        outputs, stats, _ = simulate([[plain], *random_groups(random)], random, crashes_at=[20])
        counts = [(o.num_generated_tokens, [c.num_steps for c in o.outputs]) for o in outputs]
        totals = stats.generation_tokens, stats.decode_steps, stats.iteration_tokens_total
        return list(map(essence, outputs)), counts, totals, stats.inter_token_latency

    assert run(tokens_by_shortcut=0) == run(tokens_by_shortcut=64)


def test_tokens_that_take_the_shortcut_count_towards_the_size_limit(monkeypatch):
    monkeypatch.setattr(size_limit, "MAX_SIZE", 50_000)
    info = engine_info(max_num_seqs=1000, context=100)
    requests = processor().process([Request([50], SamplingParams(n=1000, max_tokens=99))], 0)
    dispatcher, replica = running()
    dispatcher.admit(RequestGroup(requests, info, size_limit.SizeLimit(requests, info, 0)))
    updates = [Update(submit.id, [60]) for submit in dispatcher.take_commands(replica)]
    for step in range(60):
        dispatcher.apply(replica, StepResult(updates, Load()), ended=1000 + step / 64)
    assert "size limit" in str(requests[0].error)
