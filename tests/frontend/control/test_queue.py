"""Orders: their place among the dispatcher's commands, and what a crash does to them."""

import pytest

from surefoot import InvalidRequest, RequestFailed
from surefoot.core.messages import Done, Refusal, Submit
from surefoot.core.orders import FlushCache, LoadWeights, Reload, Source
from surefoot.frontend.control.queue import OrderQueue
from surefoot.frontend.requests.dispatcher import Dispatcher, RequestGroup
from tests.frontend.helpers import engine_info, state_of

A, B, C = (LoadWeights(Source(name)) for name in "abc")
DONE = Done(engine_info())
REFUSED = Done(engine_info(), Refusal("It is damaged.", invalid=True))


def carried_out(queue):
    orders = []
    while order := queue.take():
        orders.append(order)
        queue.settle(DONE)
    return orders


def test_sequences_wait_for_orders_which_go_one_at_a_time():
    dispatcher = Dispatcher()
    dispatcher.admit(RequestGroup([state_of()], engine_info()))
    first, second = dispatcher.orders.add(A), dispatcher.orders.add(B)
    assert (dispatcher.take_commands(), dispatcher.take_commands()) == ([A], [])
    dispatcher.orders.settle(REFUSED)
    assert dispatcher.take_commands() == [B]
    dispatcher.orders.settle(DONE)
    assert list(map(type, dispatcher.take_commands())) == [Submit]
    assert second.result() is None
    with pytest.raises(InvalidRequest, match="damaged"):
        first.result()


def test_a_new_engine_first_gets_the_orders_that_are_kept():
    queue = OrderQueue()
    queue.add(A, keep="a"), queue.add(B, keep="b"), queue.add(C, forget="a")
    carried_out(queue)
    queue.add(C)
    queue.recover(), queue.recover()
    assert carried_out(queue) == [B, C]


def test_a_kept_order_that_fails_in_a_new_engine_is_dropped(caplog):
    queue = OrderQueue()
    queue.add(A, keep="a")
    carried_out(queue)
    queue.recover(), queue.take(), queue.settle(REFUSED), queue.recover()
    assert not queue and "lost a: It is damaged" in caplog.text


def test_an_order_that_crashes_the_engine_twice_fails_alone():
    queue = OrderQueue()
    fatal, _ = queue.add(A), queue.add(B)
    for _ in range(2):
        assert queue.take() == A
        queue.recover()
    assert carried_out(queue) == [B]
    with pytest.raises(RequestFailed, match="crashed"):
        fatal.result()


def test_kept_orders_wait_through_a_sleep_in_which_no_other_is_sent():
    queue, sleep, wake = OrderQueue(), Reload(weights=False, caches=False), Reload()
    queue.add(A, keep="a"), queue.add(B, keep="b"), queue.add(sleep)
    refused, _, _ = queue.add(C), queue.add(C, forget="a"), queue.add(FlushCache())
    assert carried_out(queue) == [A, B, sleep]
    queue.recover(), queue.add(wake)
    assert carried_out(queue) == [wake, B]
    with pytest.raises(InvalidRequest, match="asleep"):
        refused.result()
