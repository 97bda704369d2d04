"""Real replicas: killed, frozen, given orders, and dividing one machine."""

import asyncio
import os
import signal
import threading
from itertools import count
from unittest.mock import Mock

import psutil
import pytest

from surefoot import LLM, EngineUnavailable, RequestFailed, SamplingParams
from surefoot.core.config import EngineConfig
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.supervision import replica_thread, share, watchdog
from surefoot.system import memory
from tests import tiny_adapters
from tests.frontend.control.helpers import PARAMS, PROMPT, answer, fresh, tensors_of, trained
from tests.frontend.faults.sitecustomize import HANG, POISON
from tests.frontend.helpers import SMALL, complete, essence, until
from tests.frontend.supervision.conftest import REQUESTS
from tests.server.helpers import in_process


def serving(engine):
    return [stats.serving for stats in engine.replica_stats()]


@pytest.mark.slow
def test_streams_go_on_in_the_other_replica_after_a_kill_a_freeze_and_a_hang(
    faults, start, undisturbed, monkeypatch
):
    monkeypatch.setattr(watchdog, "STALL_SECONDS", 1.0)
    engine = start(data_parallel_size=2, watchdog_timeout=600)

    async def survive(number):
        """No replacement can start, so only the other replica can finish these."""
        (faults / "pause").touch()
        streams = [await engine.submit([request]) for request in REQUESTS]
        assert all(stats.running + stats.waiting for stats in engine.replica_stats())
        os.kill(engine.pids[1], number)
        (faults / "pause").unlink()
        outputs = [essence(output) for stream in streams for output in await stream.results()]
        assert outputs == undisturbed
        assert serving(engine) == [1, 0]

    async def main():
        await survive(signal.SIGSTOP)
        os.kill(engine.pids[1], signal.SIGCONT)
        await until(lambda: serving(engine) == [1, 1])

        (faults / "hold-loading").touch()
        await survive(signal.SIGKILL)
        async with in_process(engine) as http:
            assert (await http.get("/health")).status_code == 200
            lines = (await http.get("/metrics")).text.splitlines()
        for name, values in (("engine_up", "10"), ("engine_restarts_total", "01")):
            own = [line for line in lines if line.startswith(f"surefoot:{name}{{")]
            assert [(f'engine="{i}"' in line, line[-3]) for i, line in enumerate(own)] == [
                (True, value) for value in values
            ]
        (faults / "hold-loading").unlink()
        await until(lambda: serving(engine) == [1, 1])

        [output] = await complete(engine, [Request(HANG, SamplingParams(max_tokens=1))])
        assert output.outputs[0].token_ids and sorted(serving(engine)) == [0, 1]

    asyncio.run(main())
    children = [psutil.Process(pid) for pid in engine.pids]
    engine.shutdown()
    assert not any(child.is_running() for child in children)


@pytest.mark.thorough
def test_a_request_that_crashes_replicas_fails_alone_and_leaves_one_serving(
    faults, start, undisturbed
):
    engine = start(data_parallel_size=3)

    async def main():
        poison = asyncio.create_task(complete(engine, [Request(POISON)]))
        others = asyncio.create_task(complete(engine, REQUESTS))
        await until(lambda: poison.done() or not engine.ready)
        assert engine.ready
        with pytest.raises(RequestFailed, match="crashed the engine"):
            await poison
        return list(map(essence, await others))

    assert asyncio.run(main()) == undisturbed


@pytest.mark.thorough
def test_a_replica_that_cannot_start_is_tried_again_until_none_is_left(
    faults, start, monkeypatch, caplog
):
    monkeypatch.setattr(replica_thread, "MAX_PAUSE_SECONDS", 0.1)
    engine = start(data_parallel_size=2)

    async def main():
        (faults / "die-loading").touch()
        os.kill(engine.pids[0], signal.SIGKILL)
        await until(lambda: "It will be tried again" in caplog.text)
        assert await complete(engine, REQUESTS[:1])
        (faults / "die-loading").unlink()
        await until(lambda: serving(engine) == [1, 1])

        (faults / "die-loading").touch()
        for pid in engine.pids:
            os.kill(pid, signal.SIGKILL)
        with pytest.raises(EngineUnavailable, match="could not be started again"):
            await complete(engine, REQUESTS[:1])

    asyncio.run(main())


@pytest.mark.thorough
def test_a_replica_that_starts_during_an_update_catches_up_before_it_answers(
    faults, start, tiny_llama
):
    new, lora = trained(tiny_llama), tiny_adapters.shared(tiny_llama)[0]
    with LLM(new, **SMALL, enable_lora=True) as llm:
        [expected] = llm.generate(PROMPT, PARAMS, use_tqdm=False, lora_request=lora)
    engine = start(data_parallel_size=2, enable_lora=True)

    async def take_down(replica):
        (faults / "hold-loading").touch()
        old = engine.pids[replica]
        os.kill(old, signal.SIGKILL)
        await until(lambda: engine.pids[replica] != old)

    async def main():
        await take_down(1)
        engine.controller.update_weights_from_tensor(tensors_of(new))
        adapter = await engine.change_adapters(engine.adapters.fetch, lora)
        (faults / "hold-loading").unlink()
        await until(lambda: serving(engine) == [1, 1])
        await take_down(0)
        return await complete(engine, [Request(PROMPT, PARAMS, adapter=adapter)])

    assert list(map(essence, asyncio.run(main()))) == [essence(expected)]


@pytest.mark.thorough
def test_an_update_outlasts_a_frozen_replica_and_a_ctrl_c(tiny_llama, caplog):
    new = trained(tiny_llama)
    with LLM(tiny_llama, **SMALL, data_parallel_size=2, watchdog_timeout=3) as llm:
        os.kill(llm._engine.pids[1], signal.SIGSTOP)
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            llm.update_weights_from_disk(new, "new")
        assert (llm.get_weight_version(), answer(llm)) == ("new", fresh(new))
    assert "Replica 1 made no progress for 3 s" in caplog.text


def test_steps_that_grow_longer_by_degrees_are_no_stall(monkeypatch):
    monkeypatch.setattr(watchdog, "time", Mock(monotonic=count().__next__))
    dog = watchdog.Watchdog(timeout=30)

    def stalls(seconds):
        for _ in range(2 * seconds):
            dog.check(Mock())
        stalled = dog.stalled
        dog.record_step()
        return stalled

    assert [seconds for seconds in (1, 3, 4, 7, 1, 2) if stalls(seconds)] == [3, 2]


@pytest.mark.parametrize(("visible", "own"), [(None, "2,3"), ("7,5,3,1", "3,1")])
def test_a_replica_takes_its_share_of_the_machine(monkeypatch, visible, own):
    pinned, machine = [], psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(memory, "_cgroup_limits", lambda root: [])
    monkeypatch.setattr(memory, "_left_to_others", 0)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    monkeypatch.setattr(share, "default_threads", lambda: 12)
    monkeypatch.setattr(share, "rank_cpus", lambda *share: share)
    monkeypatch.setattr(share, "set_affinity", pinned.append)
    config = EngineConfig(model="none", device="cpu", tensor_parallel_size=2)

    assert share.take_share(config, share.Share(replicas=2, index=1)).threads == 3
    assert (pinned, os.environ["CUDA_VISIBLE_DEVICES"]) == ([(1, 2)], own)
    assert memory.memory().free == pytest.approx(machine.available / 2, abs=1)
