import asyncio
import gc
import logging
import os
import threading
from pathlib import Path

import psutil
import pytest

from surefoot import (
    LLM,
    AsyncEngineArgs,
    AsyncLLMEngine,
    CheckpointError,
    EngineUnavailable,
    InvalidRequest,
    Overloaded,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from surefoot.api import async_engine
from surefoot.frontend.requests import size_limit, stats
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.supervision import replica_thread
from surefoot.frontend.supervision.supervised import SupervisedEngine
from surefoot.options.args import engine_config
from tests.frontend.helpers import DELTA, SMALL, complete, essence, until

LONG = SamplingParams(max_tokens=None, ignore_eos=True, output_kind=DELTA)


@pytest.fixture(scope="module")
def shared(tiny_llama, tiny_draft, tmp_path_factory):
    switches = tmp_path_factory.mktemp("faults")
    args = AsyncEngineArgs(
        model=tiny_llama,
        speculative_model=tiny_draft,
        num_speculative_tokens=5,
        speculative_policy="fixed",
        max_queued_requests=2,
        max_queued_sequences=40,
        **SMALL,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "frontend/faults"))
        patch.setenv("FAULTS", str(switches))
        # The tests drive and watch the engine that lies behind the public one.
        engine = SupervisedEngine(engine_config(vars(args)))
        patch.setattr(async_engine, "SupervisedEngine", lambda config: engine)
        public = AsyncLLMEngine.from_engine_args(args)
    with public:
        yield engine, switches / "pause", public


@pytest.fixture
def public(shared, engine):
    return shared[2]


@pytest.fixture
def engine(shared):
    yield shared[0]
    shared[1].unlink(missing_ok=True)
    asyncio.run(until(lambda: shared[0].stats().pool_usage == 0))
    assert shared[0].num_requests == shared[0].stats().restarts == 0


@pytest.fixture
def paused(shared, engine):
    """While this file exists, no step ends."""
    shared[1].touch()
    return shared[1]


def test_both_engines_agree_and_one_serves_several_event_loops(public, engine, llm):
    async def last(prompt, params):
        return [output async for output in public.generate(prompt, params, "id")][-1]

    for prompt, params in [
        ("The sky is", SamplingParams(max_tokens=32, ignore_eos=True, temperature=0.0)),
        ("Hello", SamplingParams(n=3, seed=1, logprobs=2, prompt_logprobs=1, stop=["e", "th"])),
        ("Once upon", SamplingParams(best_of=3, seed=2**64 - 1, logit_bias={50: 3})),
        (
            "Yes?",
            SamplingParams(seed=4, structured_outputs=StructuredOutputsParams(regex="[a-z]{9}")),
        ),
    ]:
        output = asyncio.run(last(prompt, params))
        assert output.finished and essence(output) == essence(llm.generate(prompt, params)[0])
    totals = engine.stats()
    assert 0 < totals.accepted_tokens == sum(totals.accepted_per_position) < totals.draft_tokens


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_output_adds_up_to_the_same_answer(public, llm, kind):
    params = SamplingParams(
        n=3, seed=7, max_tokens=40, logprobs=1, prompt_logprobs=0, stop="the", output_kind=kind
    )

    async def outputs():
        return [output async for output in public.generate("The sky is", params, "id")]

    outputs, [expected] = asyncio.run(outputs()), llm.generate("The sky is", params)
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert outputs[0].prompt_logprobs == expected.prompt_logprobs
    if kind is not DELTA:
        assert essence(outputs[-1]) == essence(expected)
        assert kind is RequestOutputKind.CUMULATIVE or len(outputs) == 1
        return
    for whole in expected.outputs:
        parts = [part for output in outputs for part in output.outputs if part.index == whole.index]
        assert "".join(part.text for part in parts) == whole.text
        for field in ("token_ids", "logprobs", "text_offsets"):
            assert [x for part in parts for x in getattr(part, field)] == getattr(whole, field)
        assert [part.finish_reason for part in parts if part.finished()] == [whole.finish_reason]


def test_a_slow_reader_gets_what_it_missed_as_one_output(engine):
    async def main():
        params = SamplingParams(max_tokens=60, ignore_eos=True, output_kind=DELTA)
        stream = await engine.submit([Request("Hello", params)])
        await until(lambda: engine.num_requests == 0)
        return [output async for output in stream]

    [output] = asyncio.run(main())
    assert len(output.outputs[0].token_ids) == 60
    times = output.metrics
    assert times.arrival_time <= times.first_scheduled_time < times.first_token_time
    assert times.first_token_time < times.last_token_time == times.finished_time


def test_quick_steps_are_read_together_until_a_new_request_comes(engine, monkeypatch, llm):
    monkeypatch.setattr(replica_thread, "BATCHING_SECONDS", 3600)
    params = SamplingParams(max_tokens=200, seed=1, ignore_eos=True, output_kind=DELTA)

    async def main():
        stream = await engine.submit([Request("Hello", params)])
        tokens = (await anext(stream)).num_generated_tokens
        await asyncio.sleep(0.2)
        # A first read that came very late may have been too large, or too near the end.
        assert engine.stats().generation_tokens == before + tokens or tokens > 50
        monkeypatch.undo()
        await complete(engine, [Request("Hi")])
        return await stream.results()

    before = engine.stats().generation_tokens
    assert essence(asyncio.run(main())[0]) == essence(llm.generate("Hello", params)[0])


def test_a_wait_can_be_cancelled_without_losing_anything(engine, paused):
    async def main():
        stream = await engine.submit([Request("Hello", SamplingParams(ignore_eos=True))])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        paused.unlink()
        return await stream.results()

    assert len(asyncio.run(main())[0].outputs[0].token_ids) == 16


def test_requests_end_by_id_by_cancelling_or_all_at_once(public, engine, paused):
    async def main():
        first, second = [await engine.submit([Request("Hello", LONG, id)]) for id in "ab"]
        task = asyncio.create_task(anext(public.generate("Hello", LONG, "c")))
        await until(lambda: engine.num_requests == 3)
        task.cancel()
        await until(lambda: engine.num_requests == 2)
        await public.abort("a")
        assert engine.num_requests == 1
        await engine.abort_all()
        return await first.results() + await second.results()

    assert [output.outputs[0].finish_reason for output in asyncio.run(main())] == ["abort"] * 2


def test_prompts_are_admitted_all_or_none(engine):
    before = engine.stats().prompt_tokens
    with pytest.raises(InvalidRequest, match="Prompt 1"):
        asyncio.run(engine.submit([Request("Hello"), Request([10**6])]))
    assert (engine.num_requests, engine.stats().prompt_tokens) == (0, before)


def test_the_queue_is_bounded_in_requests_and_in_sequences(engine, paused):
    async def submit(n):
        return await engine.submit([Request("Hello", SamplingParams(n=n))])

    async def main():
        with pytest.raises(InvalidRequest, match="limit is 40"):
            await submit(41)
        with await submit(30), pytest.raises(Overloaded, match="sequences"):
            await submit(11)
        for _ in range(8 + 2):
            await submit(1)
        with pytest.raises(Overloaded, match="2 requests"):
            await submit(1)
        assert engine.stats().waiting == 10
        await engine.abort_all()

    asyncio.run(main())


def test_a_request_is_refused_as_soon_as_it_is_sure_to_be_too_large(engine, monkeypatch):
    monkeypatch.setattr(size_limit, "MAX_SIZE", 0)  # That leaves one context with all logprobs.
    # Nothing can end these samples early, but the front cannot know that.
    endless = {"n": 4, "max_tokens": None, "logprobs": 20, "allowed_token_ids": [70]}

    async def main():
        whole_context = SamplingParams(max_tokens=0, prompt_logprobs=20)
        [scored] = await complete(engine, [Request([70] * 512, whole_context)])
        assert len(scored.prompt_logprobs) == 512
        for requests in (
            [Request([70] * 300, whole_context)] * 2,
            [Request([70], SamplingParams(**endless, ignore_eos=True))],
        ):
            with pytest.raises(InvalidRequest, match="size limit"):
                await engine.submit(requests)

        before = engine.stats().generation_tokens
        stream = await engine.submit([Request([70], SamplingParams(**endless))])
        with pytest.raises(InvalidRequest, match="size limit"):
            await stream.results()
        assert 480 < engine.stats().generation_tokens - before <= 512
        assert engine.num_requests == 0

    asyncio.run(main())


def test_a_request_that_fails_while_running_raises_alone(engine):
    async def main():
        fine = await engine.submit([Request("Hello", SamplingParams(ignore_eos=True))])
        with pytest.raises(InvalidRequest):
            await complete(
                engine, [Request("Hi", SamplingParams(allowed_token_ids=[2], min_tokens=3))]
            )
        return await fine.results()

    assert asyncio.run(main())[0].outputs[0].finish_reason == "length"


def test_work_is_logged_and_an_idle_engine_never_wakes(engine, monkeypatch, caplog):
    monkeypatch.setattr(stats, "LOG_SECONDS", 0.05)
    caplog.set_level(logging.INFO, "surefoot")
    asyncio.run(complete(engine, [Request("Hello")]))
    asyncio.run(until(lambda: "tokens/step" in caplog.text))

    def switches():
        ids = [thread.id for thread in psutil.Process(engine.pid).threads()]
        ids += [each.native_id for each in threading.enumerate() if "supervisor" in each.name]
        return [psutil.Process(id).num_ctx_switches() for id in ids]

    async def sleeps_for_a_while():
        before = switches()
        await asyncio.sleep(1.2)  # Longer than the watchdog's interval.
        return switches() == before

    assert any(asyncio.run(sleeps_for_a_while()) for _ in range(5))
    assert psutil.Process(engine.pid).net_connections("inet") == []


def test_a_failure_at_start_is_one_clear_error_and_leaves_no_process(start, tiny_llama, tmp_path):
    for file in tiny_llama.iterdir():
        data = file.read_bytes()
        (tmp_path / file.name).write_bytes(data[:-999] if file.suffix == ".safetensors" else data)
    children = psutil.Process().children()
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        start(model=tmp_path)
    with pytest.raises(CheckpointError, match="does not exist"):
        start(model=tmp_path / "missing")
    assert psutil.Process().children() == children


@pytest.mark.slow
def test_engines_leave_nothing_behind(tiny_llama):
    me = psutil.Process()

    def held():
        gc.collect()
        return me.children(), len(os.listdir("/dev/fd")), me.num_threads()

    def run_inline():
        with LLM(tiny_llama, **SMALL | {"max_total_tokens": 65536}) as llm:
            llm.generate(list(range(400)), SamplingParams(n=2), use_tqdm=False)
        return llm

    run_inline()
    before, memory = held(), me.memory_info().rss
    closed = [run_inline() for _ in range(10)]
    assert held() == before
    assert me.memory_info().rss - memory < 30e6, f"{len(closed)} closed engines hold memory"

    async def main():
        async with AsyncLLMEngine.from_engine_args(AsyncEngineArgs(tiny_llama, **SMALL)) as engine:
            assert await engine.check_health() is None and await engine.reset_prefix_cache()
            assert (await engine.get_tokenizer()).eos_token
            outputs = engine.generate("Hi", SamplingParams(n=1000, max_tokens=400), "id")
            await anext(outputs)
        with pytest.raises(EngineUnavailable, match="shut down"):
            async for _ in outputs:
                pass

    asyncio.run(main())
    AsyncLLMEngine.from_engine_args(AsyncEngineArgs(tiny_llama, **SMALL))  # Dropped, not closed.
    assert held() == before
