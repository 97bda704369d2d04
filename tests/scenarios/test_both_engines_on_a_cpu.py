"""A draft model through `LLM` and the async engine, Phi-3 on a CPU, and engines in a row."""

import asyncio
import gc
import os

import psutil
import pytest

from surefoot import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from tests import tiny
from tests.scenarios.twins import complete, corpus, plainly, serve
from tests.workers.ranks.helpers import PAIR, RAY, await_end, descendants

GREEDY = {"temperature": 0, "max_tokens": 32}
REQUESTS = [("The sky is", GREEDY), (corpus(70), GREEDY | {"temperature": 0.8, "seed": 3})]


@pytest.fixture(scope="module")
def phi3():
    return tiny.shared("phi3", context=131072)


def inline(model, **settings):
    with LLM(model, **settings) as llm:
        outputs = [llm.generate(p, SamplingParams(**s), use_tqdm=False)[0] for p, s in REQUESTS]
        return [output.outputs[0] for output in outputs], descendants()


def through_async(model, **settings):
    async def last(engine, index):
        prompt, params = REQUESTS[index]
        stream = engine.generate(prompt, SamplingParams(**params), str(index))
        return [output async for output in stream][-1].outputs[0]

    async def main():
        async with AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model, **settings)) as engine:
            samples = await asyncio.gather(*(last(engine, i) for i in range(len(REQUESTS))))
            return samples, descendants()

    return asyncio.run(main())


@pytest.mark.slow
def test_phi3_is_served(phi3):
    with serve(f"--model {phi3} --trust-remote-code --max-model-len 8000") as server:
        served = [complete(server, *request) for request in REQUESTS]
    assert served == plainly(phi3, REQUESTS, max_model_len=8000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "engines",
    [
        pytest.param([*[(inline, {})] * 8, (through_async, {}), (inline, PAIR | RAY)], id="mixed"),
        pytest.param(
            [(inline, PAIR | RAY), (through_async, PAIR | RAY)] * 5,
            id="ray",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_ten_engines_agree_and_leave_nothing_behind(phi3, engines):
    expected = plainly(phi3, REQUESTS, max_model_len=8000)
    drafting = {"speculative_model": str(tiny.shared_draft(phi3)), "max_model_len": 8000}
    drafting |= {"speculative_policy": "fixed", "lookup": False}
    me, others = psutil.Process(), descendants()

    def held():
        gc.collect()
        return len(os.listdir("/dev/fd")), me.num_threads(), me.memory_info().rss

    usage = []
    for engine, settings in engines:
        samples, processes = engine(phi3, **drafting, **settings)
        tokens = [[sample.token_ids] for sample in samples]
        assert tokens == expected
        for sample in samples:
            assert sample.text == tiny.tokenizer().decode(
                sample.token_ids, skip_special_tokens=True
            )
        assert any(sample.num_accepted for sample in samples)
        await_end(set(processes) - set(others))
        usage.append(held())
    (files, threads, memory), last = usage[0], usage[-1]
    assert last[0] <= files and last[1] <= threads and last[2] - memory < 30e6
