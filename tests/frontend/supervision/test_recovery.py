"""Real engine processes, killed, frozen and poisoned."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from surefoot import EngineUnavailable, RequestFailed, SamplingParams
from surefoot.frontend.requests.inputs import Request
from tests.frontend.faults.sitecustomize import HANG, POISON, SLOW
from tests.frontend.helpers import complete, essence, until
from tests.frontend.supervision.conftest import REQUESTS
from tests.servers import gone


def test_streams_go_on_unchanged_after_a_kill_and_a_freeze(faults, start, undisturbed):
    engine = start(watchdog_timeout=2)

    async def strike(number):
        tokens, old = engine.stats().generation_tokens, psutil.Process(engine.pid)
        await until(lambda: engine.stats().generation_tokens > tokens)
        old.send_signal(number)
        await until(lambda: not engine.ready)
        with pytest.raises(EngineUnavailable, match="restarted"):
            await engine.check_health()
        latecomer = await engine.submit([REQUESTS[0]])
        await until(lambda: engine.ready)
        assert not old.is_running()
        return latecomer

    async def main():
        streams = [await engine.submit([request]) for request in REQUESTS]
        streams += [await strike(signal.SIGKILL), await strike(signal.SIGSTOP)]
        return [essence(output) for stream in streams for output in await stream.results()]

    assert asyncio.run(main()) == undisturbed + undisturbed[:1] * 2
    assert engine.stats().restarts == 2


@pytest.mark.slow
def test_a_hang_is_a_lack_of_progress_and_not_a_long_step(faults, start):
    engine = start(watchdog_timeout=2)
    for number in (signal.SIGINT, signal.SIGTERM):  # Nor do these end it, so a drain can finish.
        os.kill(engine.pid, number)
    asyncio.run(complete(engine, [Request(SLOW, SamplingParams(max_tokens=1))]))
    assert engine.stats().restarts == 0
    [output] = asyncio.run(complete(engine, [Request(HANG, SamplingParams(max_tokens=1))]))
    assert (engine.stats().restarts, len(output.outputs[0].token_ids)) == (1, 1)


@pytest.mark.slow
def test_a_request_that_always_crashes_the_engine_fails_alone(faults, start, undisturbed):
    engine = start()

    async def main():
        poison = await engine.submit([Request(POISON)])
        others = await complete(engine, REQUESTS)
        with pytest.raises(RequestFailed, match="crashed the engine"):
            await poison.results()
        return list(map(essence, others))

    assert asyncio.run(main()) == undisturbed
    assert engine.stats().restarts == 4 and engine.ready


@pytest.mark.slow
def test_an_engine_that_cannot_start_again_fails_every_request(faults, start):
    engine = start()
    (faults / "pause").touch()
    (faults / "die-loading").touch()

    async def main():
        stream = await engine.submit([Request("Hello")])
        os.kill(engine.pid, signal.SIGKILL)
        with pytest.raises(EngineUnavailable, match=r"could not be started again.*status 3"):
            await stream.results()
        with pytest.raises(EngineUnavailable):
            await engine.submit([Request("Hello")])

    asyncio.run(main())
    assert engine.error and not engine.ready
    with pytest.raises(EngineUnavailable, match="While it was starting"):
        start()


@pytest.mark.slow
@pytest.mark.parametrize("state", ["loading", "stopped"])
def test_a_killed_front_leaves_no_child(faults, tiny_llama, state):
    script = """
import sys, time, pathlib, surefoot
engine = surefoot.AsyncLLMEngine.from_engine_args(surefoot.AsyncEngineArgs(sys.argv[1]))
pathlib.Path(sys.argv[2]).touch()
time.sleep(600)
"""
    if state == "loading":
        (faults / "load-forever").touch()
    front = subprocess.Popen([sys.executable, "-c", script, tiny_llama, faults / state])
    try:
        asyncio.run(until((faults / state).exists))
        [child] = psutil.Process(front.pid).children()
        assert os.getpgid(child.pid) != os.getpgid(front.pid), "Ctrl-C must not reach it"
        if state == "stopped":
            child.suspend()
    finally:
        front.kill()
        front.wait()
    asyncio.run(until(lambda: gone(child)))
