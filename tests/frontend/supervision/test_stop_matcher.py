"""Slow work for one request holds up no other, and ends with its request."""

import asyncio
import gc
import threading
import weakref

import pytest

from surefoot import InvalidRequest, SamplingParams
from surefoot.frontend.requests import dispatcher, processor
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.text.stops import StopFinder
from tests.frontend.helpers import SMALL, complete, essence, supervised, until

SAMPLED = {"seed": 1, "n": 4, "max_tokens": 60, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with supervised(tiny_llama, **SMALL) as engine:
        yield engine


@pytest.fixture
def held(monkeypatch):
    """Stops are searched for only once `release` is set. `reads` counts the searches."""
    release, reads, read = threading.Event(), [], StopFinder.read

    def held_read(*arguments, **keywords):
        reads.append(release)
        assert release.wait(60)
        return read(*arguments, **keywords)

    monkeypatch.setattr(StopFinder, "read", held_read)
    yield release, reads
    release.set()


def test_others_are_served_meanwhile_and_the_late_answer_is_the_same(engine, llm, held):
    release, reads = held
    params = SamplingParams(**SAMPLED, stop_regex="[a-f]{2}", logprobs=1)

    async def main():
        slow = await engine.submit([Request("Hello", params)])
        await until(lambda: reads)
        [other] = await complete(engine, [Request("Hello", SamplingParams(**SAMPLED))])
        assert other.num_generated_tokens == 240
        await until(lambda: engine.stats().running == 0)  # The engine has run on to the end.
        release.set()
        return await slow.results()

    [late] = asyncio.run(main())
    [expected] = llm.generate("Hello", params, use_tqdm=False)
    assert essence(late) == essence(expected)
    assert late.num_generated_tokens == expected.num_generated_tokens < 240


def test_the_search_ends_when_its_client_leaves(engine, held):
    release, reads = held

    async def main():
        with await engine.submit([Request("Hello", SamplingParams(**SAMPLED, stop_regex="q+z"))]):
            await until(lambda: reads and engine.stats().running == 0)
        release.set()
        await complete(engine, [Request("Hello", SamplingParams(max_tokens=1, stop_regex="q+z"))])

    asyncio.run(main())
    assert len(reads) == 2


def test_a_request_fails_if_its_search_falls_too_far_behind(engine, held, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_UNMATCHED", 20)
    request = Request("Hello", SamplingParams(**SAMPLED, stop_regex="q+z"))
    with pytest.raises(InvalidRequest, match="stop_regex takes too long"):
        asyncio.run(complete(engine, [request]))


def test_a_pattern_that_backtracks_for_ever_fails_alone_and_is_freed(engine):
    only_a = engine.tokenizer.encode("a")
    params = SamplingParams(max_tokens=200, allowed_token_ids=only_a, stop_regex=r"(a|aa)+\1[bc]")

    async def main():
        stream = await engine.submit([Request("Hello", params)])
        state = weakref.ref(stream.requests[0])
        try:
            await stream.results()
        except InvalidRequest as error:
            assert "takes too long" in str(error)
            return state
        raise AssertionError("the request did not fail")

    gc.disable()
    try:
        state = asyncio.run(main())
        asyncio.run(complete(engine, [Request("Hello", SamplingParams(stop_regex="q+z"))]))
        assert state() is None
    finally:
        gc.enable()


def test_patterns_are_compiled_no_further_once_the_client_has_left(engine, monkeypatch):
    release, compiled, original = threading.Event(), [], processor.compile_pattern

    def held_compile(pattern):
        compiled.append(pattern)
        assert release.wait(60)
        return original(pattern)

    async def main():
        request, ended = Request("Hello", SamplingParams(stop_regex=["a", "b"])), threading.Event()

        def work():
            try:
                engine.process([request])
            finally:
                ended.set()

        preparing = asyncio.create_task(engine.prepare(work))
        await until(lambda: compiled)
        preparing.cancel()
        await asyncio.wait([preparing])
        release.set()
        await until(ended.is_set)

    monkeypatch.setattr(processor, "compile_pattern", held_compile)
    asyncio.run(main())
    assert compiled == ["a"]
