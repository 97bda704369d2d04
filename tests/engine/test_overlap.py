"""Two steps in flight, and what a request's sequences share, over the fake worker."""

from msgspec.structs import replace

from surefoot.core.draws import Sampling
from surefoot.core.messages import Abort
from tests.engine.fake import expected, fake_engine, run, submit, text


def overlapping(**settings):
    return fake_engine(speculation=False, steps_in_flight=2, **settings)


def test_a_pass_is_launched_before_the_step_before_it_is_awaited():
    (engine, worker), events = overlapping(), []
    target, draw = worker.target, worker.target.draw

    class Watched:
        def __init__(self, draws):
            self.pending, self.step = draw(draws), target.counts["passes"]

        def result(self):
            events.append((self.step, target.counts["passes"]))
            return self.pending.result()

    target.draw = Watched
    request = submit(0, text(5), 4)
    assert run(engine, [request]) == [expected(request)]
    assert events == [(1, 2), (2, 3), (3, 4), (4, 4)]


def test_only_a_stop_that_cannot_be_foreseen_wastes_a_row():
    request = submit(0, text(5), 9)
    answer = expected(request).tokens
    stopping = replace(request, stop_token_ids=[answer[3]])
    for each, wasted in ((request, 0), (stopping, 1)):
        engine, worker = overlapping()
        (result,) = run(engine, [each])
        assert worker.target.counts["rows"] == 5 + len(result.tokens) - 1 + wasted


def test_a_new_sequence_gets_no_token_of_an_aborted_one_with_its_id():
    engine, _ = overlapping()
    engine.handle(submit(0, text(5), 9))
    engine.handle(submit(1, text(5, seed=1), 3))
    engine.step()
    engine.handle(Abort([0]))
    engine.handle(successor := submit(0, text(7, seed=2), 5))
    tokens = []
    while engine.busy:
        tokens += [t for update in engine.step().updates if update.id == 0 for t in update.tokens]
    assert tokens == expected(successor).tokens


def test_every_step_in_flight_is_announced():
    (engine, _), heard = overlapping(), []
    engine.handle(submit(0, text(5), 2))
    while engine.busy:
        engine.step(heard.append)
    assert heard == [[(0, 5)], [(0, 5), (0, 6)], [(0, 6)]]


def test_later_samples_name_the_constraints_that_the_first_brought():
    engine, _ = overlapping(max_num_seqs=1)
    first = submit(0, text(5), allowed_token_ids=[3, 4, 5], bad_words=[[3, 4]])
    second = replace(first, id=1, sampling=Sampling(seed=1))
    for request, sent in ((first, first), (second, replace(second, constraints=0))):
        assert run(engine, [sent]) == [expected(request)]
