"""The pace at which streams are woken, with a real dispatcher and event loop."""

import asyncio

from surefoot import SamplingParams
from surefoot.core.messages import Load, StepResult, Update
from surefoot.frontend.requests import readers as reading
from surefoot.frontend.requests.group import RequestGroup
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.requests.readers import DELTAS_AT_ONCE, Readers
from tests.frontend.helpers import DELTA, engine_info, processor, running


class Streams:
    def __init__(self, count, n=1):
        params = SamplingParams(n=n, max_tokens=99, output_kind=DELTA)
        requests = processor().process([Request([50], params)] * count, 0)
        self.groups = [RequestGroup([request], engine_info()) for request in requests]
        (self.dispatcher, self.replica), self.readers = running(), Readers()
        for group in self.groups:
            self.dispatcher.admit(group)
        self.ids = [submit.id for submit in self.dispatcher.take_commands(self.replica)]
        self.waiters = {group: self.readers.wait(group) for group in self.groups}

    async def step(self, finish=None):
        updates = [Update(id, [60], finish=finish) for id in self.ids]
        self.dispatcher.apply(self.replica, StepResult(updates, Load()))
        self.readers.wake(*self.dispatcher.take_groups_with_output())
        await asyncio.sleep(0)
        return self.read()

    def read(self):
        """The length of a delta of each stream that has been woken."""
        woken = [group for group, waiter in self.waiters.items() if waiter.done()]
        self.waiters |= {group: self.readers.wait(group) for group in woken}
        return [len(group.requests[0].take_output().outputs[0].token_ids) for group in woken]


def test_streams_take_turns_but_first_and_last_tokens_come_at_once(monkeypatch):
    monkeypatch.setattr(reading, "MAX_DELTAS_PER_SECOND", 1e-3)

    async def main():
        streams = Streams(3 * DELTAS_AT_ONCE // 2, n=2)
        count, early = len(streams.groups), DELTAS_AT_ONCE // 2
        assert await streams.step() == [1] * count
        assert await streams.step() == [1] * early
        assert await streams.step() == []
        assert await streams.step("length") == [2] * early + [3] * (count - early)

    asyncio.run(main())


def test_every_stream_gets_its_turn_though_no_step_follows():
    async def main():
        streams = Streams(3 * DELTAS_AT_ONCE)
        await streams.step()
        first = list(streams.waiters.values())
        first[-1].cancel()
        del streams.waiters[streams.groups[-1]]
        assert len(await streams.step()) == DELTAS_AT_ONCE
        await asyncio.wait_for(asyncio.gather(*first[:-1]), 60)
        assert streams.read() == [1] * (2 * DELTAS_AT_ONCE - 1)

    asyncio.run(main())


def test_a_few_streams_get_every_token_at_once():
    async def main():
        streams = Streams(4)
        for _ in range(20):
            assert await streams.step() == [1] * 4
            await asyncio.sleep(0.001)

    asyncio.run(main())
