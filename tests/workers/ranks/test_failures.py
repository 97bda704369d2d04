"""Real ranks, killed, frozen and poisoned."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import psutil
import pytest

from surefoot import LLM, SamplingParams
from surefoot.engine.engine import Engine
from surefoot.frontend.requests.inputs import Request
from surefoot.workers import local
from surefoot.workers.loading import load_models
from tests.frontend.helpers import essence, supervised, totals, until
from tests.servers import gone, launch
from tests.workers.ranks.faults.sitecustomize import HANG, POISON
from tests.workers.ranks.helpers import PAIR, RAY, addresses, await_end, descendants, followers

thorough = pytest.mark.thorough

PROMPT = "The sky is blue"
PARAMS = [
    SamplingParams(seed=seed, max_tokens=400, ignore_eos=True, logprobs=1, **settings)
    for seed, settings in enumerate([{"temperature": 0}, {"n": 3, "frequency_penalty": 0.5}])
]


def generate(llm):
    return list(map(essence, llm.generate([PROMPT] * len(PARAMS), PARAMS, use_tqdm=False)))


@pytest.fixture(scope="module")
def undisturbed(tiny_llama):
    with LLM(tiny_llama, **PAIR) as llm:
        return generate(llm)


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["mp", pytest.param("ray", marks=thorough)])
def test_streams_go_on_unchanged_after_a_rank_is_killed_and_frozen(
    tiny_llama, tiny_draft, undisturbed, executor, caplog
):
    settings = PAIR | {"distributed_executor_backend": executor, "watchdog_timeout": 3}

    async def strike(engine, number):
        tokens, group = engine.stats().generation_tokens, descendants(engine.pid)
        [follower] = followers(engine.pid)
        await until(lambda: engine.stats().generation_tokens > tokens)
        follower.send_signal(number)
        await until(lambda: not engine.ready)
        await until(lambda: engine.ready and all(map(gone, group)))

    async def main(engine):
        streams = [await engine.submit([Request(PROMPT, params)]) for params in PARAMS]
        await strike(engine, signal.SIGKILL)
        await strike(engine, signal.SIGSTOP)
        return [essence(output) for stream in streams for output in await stream.results()]

    with supervised(tiny_llama, speculative_model=str(tiny_draft), **settings) as engine:
        assert asyncio.run(main(engine)) == undisturbed
        assert engine.stats().restarts == 2
        assert "Rank 1 " in caplog.text

        group = [psutil.Process(engine.pid), *followers(engine.pid)]
        before = [sum(process.cpu_times()[:2]) for process in group]
        time.sleep(1)
        for process, seconds in zip(group, before, strict=True):
            assert sum(process.cpu_times()[:2]) - seconds < 0.1, "an idle rank must sleep"
        assert addresses(group) <= ({"127.0.0.1"} if executor == "ray" else set())
        group += descendants(engine.pid)
    await_end(group)


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", ["0", pytest.param("1", marks=thorough)])
def test_llm_replaces_its_ranks_by_itself(
    tiny_llama, undisturbed, faults, shared_memory, monkeypatch, caplog
):
    monkeypatch.setenv("SUREFOOT_SHARED_MEMORY", shared_memory)
    earlier = addresses([psutil.Process()])  # Another test may still be connected to the hub.
    loaded = []

    def load_alone(*arguments):
        assert not any(model() for model in loaded), "there may be no room for two copies"
        models = load_models(*arguments)
        loaded.append(weakref.ref(models.target))
        return models

    monkeypatch.setattr(local, "load_models", load_alone)
    made = []  # By a thread that ends, which its children must survive.
    maker = threading.Thread(
        target=lambda: made.append(LLM(tiny_llama, **PAIR, watchdog_timeout=1.5))
    )
    maker.start()
    maker.join()
    with made[0] as llm:
        mask = os.sched_getaffinity(0)
        hung = llm.generate([HANG], SamplingParams(max_tokens=1), use_tqdm=False)
        assert len(hung[0].outputs[0].token_ids) == 1
        assert "no progress" in caplog.text and totals(llm).engine_restarts == 1

        [follower], step, steps = followers(), Engine.step, iter(range(10**6))

        def fatal_step(engine, announce):
            if next(steps) == 9:
                follower.kill()
            return step(engine, announce)

        monkeypatch.setattr(Engine, "step", fatal_step)
        assert generate(llm) == undisturbed
        assert "Rank 1 was killed" in caplog.text and totals(llm).engine_restarts == 2
        assert addresses([psutil.Process(), *followers()]) - earlier <= {"127.0.0.1"}
        assert os.sched_getaffinity(0) == mask
    assert len(loaded) == 3 and not followers()


@thorough
def test_a_rank_that_is_lost_while_idle_is_replaced_before_any_request(tiny_llama, caplog):
    with supervised(tiny_llama, **PAIR, watchdog_timeout=2) as engine:
        followers(engine.pid)[0].suspend()
        asyncio.run(until(lambda: engine.stats().restarts and engine.ready))
    assert "Rank 1 has been silent for 2 s" in caplog.text


@thorough
def test_a_request_that_always_fails_a_rank_fails_alone(tiny_llama, undisturbed, faults, caplog):
    with LLM(tiny_llama, **PAIR) as llm:
        prompts = [{"prompt_token_ids": POISON}, *[PROMPT] * len(PARAMS)]
        poisoned, *others = llm.generate(prompts, [SamplingParams(), *PARAMS], use_tqdm=False)
    assert "crashed the engine" in str(poisoned.error)
    assert "Rank 1 failed: IndexError: poisoned" in caplog.text
    assert list(map(essence, others)) == undisturbed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("killed-loading", "Rank 1 was killed (SIGKILL)"),
        pytest.param("damaged-shard", "Rank 1: Its shard is damaged.", marks=thorough),
    ],
)
def test_a_rank_that_fails_at_start_is_named_while_rank_0_still_loads(
    tiny_llama, faults, fault, message
):
    (faults / fault).touch()
    with launch(tiny_llama, "--tensor-parallel-size", 2, wait=False) as server:
        assert server.process.wait(120) == 1
        assert message in server.log() and "Traceback" not in server.log()


INLINE = "LLM(sys.argv[1], **{})"
FRONT = "AsyncLLMEngine.from_engine_args(surefoot.AsyncEngineArgs(sys.argv[1], **{}))"


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine",
    [
        pytest.param(FRONT.format(PAIR), id="front-mp"),
        pytest.param(INLINE.format(PAIR | RAY), id="inline-ray", marks=thorough),
        pytest.param(INLINE.format(PAIR), id="inline-mp", marks=thorough),
        pytest.param(FRONT.format(PAIR | RAY), id="front-ray", marks=thorough),
    ],
)
def test_nothing_outlives_a_killed_front_or_rank_0(tiny_llama, engine):
    script = f"""
import surefoot, sys
engine = surefoot.{engine}
print(flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tiny_llama], **pipes) as leader:
        try:
            assert leader.stdout.readline()
            group, [follower] = descendants(leader.pid), followers(leader.pid)
            assert addresses([psutil.Process(leader.pid), *group]) <= {"127.0.0.1"}
            for process in group:
                if "dashboard.py" in " ".join(process.cmdline()):
                    # Without this file it would ask the clouds' metadata services.
                    assert os.path.exists(f"{process.environ()['HOME']}/ray_bootstrap_config.yaml")
            follower.suspend()
        finally:
            leader.kill()
    await_end(group)
