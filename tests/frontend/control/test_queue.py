"""Orders: their place among the dispatcher's commands, and what crashes and refusals do to them."""

from random import Random

import pytest
from msgspec.structs import replace

from surefoot import InvalidRequest, RequestFailed
from surefoot.core.messages import Done, Refusal, Submit
from surefoot.core.orders import FlushCache, LoadAdapter, LoadWeights, Reload, Source, UnloadAdapter
from surefoot.frontend.control.queue import OrderQueue, OutOfStep
from surefoot.frontend.requests.group import RequestGroup
from tests.frontend.helpers import engine_info, running, state_of

A, B, C = (LoadWeights(Source(name)) for name in "abc")
INFO = engine_info()
DAMAGED = Refusal("It is damaged.", invalid=True)
DONE, REFUSED = Done(INFO), Done(INFO, DAMAGED)


@pytest.fixture
def queue():
    return running()[0].orders


def carried_out(queue):
    orders = []
    while order := queue.take(0):
        orders.append(order)
        queue.settle(0, DONE)
    return orders


def restart(queue):
    queue.leave(0)
    queue.join(0, INFO)


def test_orders_go_one_at_a_time(queue):
    first, second = queue.add(A), queue.add(B)
    assert (queue.take(0), queue.take(0)) == (A, None)
    queue.settle(0, REFUSED)
    assert carried_out(queue) == [B]
    assert second.result() is None
    with pytest.raises(InvalidRequest, match="damaged"):
        first.result()


def test_a_new_engine_gets_the_orders_that_are_kept_before_any_sequence():
    dispatcher, replica = running()
    queue = dispatcher.orders
    queue.add(A, keep="a"), queue.add(B, keep="b"), queue.add(C, forget="a")
    carried_out(queue)
    queue.add(C)
    restart(queue), restart(queue)
    dispatcher.admit(RequestGroup([state_of()], INFO))
    assert (dispatcher.take_commands(replica), dispatcher.take_commands(replica)) == ([B], [])
    queue.settle(0, DONE)
    submit, order = dispatcher.take_commands(replica)
    assert isinstance(submit, Submit) and order == C


@pytest.mark.parametrize("crashes", [False, True])
def test_a_kept_order_that_fails_in_a_new_engine_is_dropped(queue, caplog, crashes):
    queue.add(A, keep="a")
    carried_out(queue)
    restart(queue), queue.take(0)
    (restart(queue), queue.take(0)) if crashes else queue.settle(0, REFUSED)
    restart(queue)
    assert not carried_out(queue)
    assert f"lost a: {'The engine crashed' if crashes else 'It is damaged'}" in caplog.text


def test_an_order_that_crashes_the_engine_twice_fails_alone(queue):
    fatal, _ = queue.add(A), queue.add(B)
    for _ in range(2):
        assert queue.take(0) == A
        restart(queue)
    assert carried_out(queue) == [B]
    with pytest.raises(RequestFailed, match="crashed"):
        fatal.result()


def test_kept_orders_wait_through_a_sleep_in_which_no_other_is_sent(queue):
    sleep, wake = Reload(weights=False, caches=False), Reload()
    queue.add(A, keep="a"), queue.add(B, keep="b"), queue.add(sleep)
    refused, _, _ = queue.add(C), queue.add(C, forget="a"), queue.add(FlushCache())
    assert carried_out(queue) == [A, B, sleep]
    queue.leave(0), queue.add(wake), queue.join(0, INFO)
    assert carried_out(queue) == [wake, B]
    with pytest.raises(InvalidRequest, match="asleep"):
        refused.result()


class Files(str):
    digest = property(str)


class FakeEngine:
    def __init__(self, model):
        self.model, self.awake, self.adapters = model, True, set()

    @property
    def info(self):
        return replace(INFO, config=replace(INFO.config, model=self.model), fingerprint=self.model)

    def carry_out(self, order):
        match order:
            case Reload(source, _, caches):
                self.model = source.model if source else self.model
                self.awake, self.adapters = caches, set()
            case LoadAdapter(files):
                assert self.awake
                self.adapters.add(files.digest)
            case UnloadAdapter(digest):
                self.adapters.discard(digest)


@pytest.mark.parametrize("case", range(100))
def test_replicas_that_crash_and_refuse_all_end_with_just_the_orders_that_succeeded(case):
    random, queue, expected = Random(case), OrderQueue(), FakeEngine("first")
    engines, sent = {i: FakeEngine("first") for i in range(3)}, {}
    for i, engine in engines.items():
        queue.join(i, engine.info)

    def advance(i, order=None):
        """Only `order` may fail. A replica starts with the first weights, which may be stale."""
        if i not in engines:
            engines[i] = FakeEngine("first")
            queue.join(i, engines[i].info)
        elif i not in sent:
            sent.update({i: taken} if (taken := queue.take(i)) else {})
        elif (fallible := sent[i] is order and queue.is_current(i)) and random.random() < 0.2:
            del engines[i], sent[i]
            queue.leave(i)
        elif fallible and random.random() < 0.15:
            del sent[i]
            queue.settle(i, Done(engines[i].info, DAMAGED))
        else:
            engines[i].carry_out(sent.pop(i))
            queue.settle(i, Done(engines[i].info))

    for number in range(12):
        name, kept = random.choice("xyz"), expected.adapters
        order, names = random.choice(
            [
                (LoadAdapter(Files(name)), {"keep": name}),
                (Reload(Source(str(number)), caches=expected.awake), {}),
                (Reload(caches=not expected.awake), {}),
            ]
        )
        outcome = queue.add(order, **names)
        while not outcome.done():
            advance(random.randrange(3), order)
        assert "different weights" not in str(outcome.exception())
        if not outcome.exception():
            expected.carry_out(order)
            expected.adapters |= kept

    for i in [0, 1, 2] * 20:
        advance(i)
    for engine in engines.values():
        assert (engine.model, engine.awake) == (expected.model, expected.awake)
        assert not engine.awake or engine.adapters == expected.adapters


def test_replicas_that_find_different_weights_go_back_or_are_replaced():
    queue = running(2)[0].orders
    outcome = queue.add(Reload(Source("new")))
    for replica in range(2):
        queue.take(replica)
        queue.settle(replica, Done(FakeEngine(f"new on {replica}").info))
    assert "different weights" in str(outcome.exception())
    assert queue.take(0) == queue.take(1) == Reload(Source(INFO.config.model))
    queue.settle(0, DONE)
    with pytest.raises(OutOfStep, match="damaged"):
        queue.settle(1, REFUSED)


def test_a_kept_order_that_another_replica_holds_is_never_dropped():
    queue = running(2)[0].orders
    queue.add(A, keep="a")
    for replica in range(2):
        queue.take(replica), queue.settle(replica, DONE)
    for _ in range(3):
        restart(queue), queue.take(0)
    with pytest.raises(OutOfStep, match="damaged"):
        queue.settle(0, REFUSED)
    restart(queue)
    assert carried_out(queue) == [A]


def test_only_the_first_engine_to_start_with_an_updates_weights_makes_them_the_served(queue):
    queue.leave(0), queue.add(Reload(Source("1"))), queue.add(Reload(Source("2")))
    queue.join(0, FakeEngine("1").info)
    assert queue.loaded.config.model == "1"
    while order := queue.take(0):
        queue.settle(0, Done(FakeEngine(order.source.model).info))
    queue.join(1, FakeEngine("1").info)
    assert queue.take(1) == Reload(Source("2"))
