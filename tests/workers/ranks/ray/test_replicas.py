"""Replicas that Ray places, on clusters of one node. test_namespaces.py has several."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from surefoot import LLM, ConfigError, InvalidRequest, LoRARequest, RequestFailed, SamplingParams
from surefoot.backends.cpu.threads import default_threads
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.supervision.supervisor import Supervisor
from surefoot.options.args import engine_config
from surefoot.system.channel import Channel, Failure
from surefoot.system.ray_context import RayContext
from surefoot.workers.ranks.ray.client import Driver
from surefoot.workers.ranks.ray.driver_messages import (
    FromDriver,
    Placement,
    PlacementRequest,
    Replicas,
)
from tests import tiny_adapters
from tests.frontend.control.helpers import PARAMS, PROMPT, answer, fresh, tensors_of, trained
from tests.frontend.faults import sitecustomize as faults
from tests.frontend.helpers import SMALL, complete, essence, supervised, until
from tests.servers import wait_until
from tests.workers.ranks.helpers import RAY, addresses, await_end, descendants
from tests.workers.ranks.ray.clusters import (
    actors,
    engines,
    leftovers,
    loopback_cluster,
    needs_namespaces,
    processes_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

TWO = SMALL | RAY | {"data_parallel_size": 2}
FRONT = f"""
import surefoot, sys
engine = surefoot.LLM(sys.argv[1], **{TWO})
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    with loopback_cluster(tmp_path, cpus=2) as (pid, address):
        monkeypatch.setenv("RAY_ADDRESS", address)
        yield pid, address


def test_a_private_cluster_outlasts_a_request_that_crashes_or_hangs_its_engines(
    tiny_llama, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("PYTHONPATH", str(Path(faults.__file__).parent))
    monkeypatch.setenv("FAULTS", str(tmp_path))
    monkeypatch.chdir(tiny_llama.parent)
    before = descendants()

    async def main():
        with pytest.raises(RequestFailed, match="crashed the engine"):
            await complete(engine, [Request(faults.POISON)])
        await until(lambda: all(stats.serving for stats in engine.replica_stats()))
        await complete(engine, [Request(faults.HANG, SamplingParams(max_tokens=1))])
        await until(lambda: "made no progress" in caplog.text)
        return await complete(engine, [Request(PROMPT, PARAMS)])

    with supervised(tiny_llama.name, **TWO | {"threads": None}, watchdog_timeout=4) as engine:
        assert list(map(essence, asyncio.run(main()))) == [fresh(tiny_llama)]
        group = [process for process in descendants() if process not in before]
    assert "on 127.0.0.1 exited with status 4" in caplog.text
    await_end(group)


def test_nothing_outlives_a_killed_front(cluster, tiny_llama):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FRONT, tiny_llama], **pipes) as front:
        try:
            assert front.stdout.readline()
            group = descendants(front.pid) + actors(cluster[0]) + engines(cluster[0])
            assert len(group) == 5 and addresses(group) == {"127.0.0.1"}
            group[-1].suspend()
        finally:
            front.kill()
    await_end(group)
    assert leftovers(cluster[1]) == []


def test_replicas_are_replaced_if_the_driver_dies(cluster, tiny_llama):
    with LLM(tiny_llama, **TWO) as llm:
        old = engines(cluster[0])
        [driver] = processes_of(os.getpid(), "surefoot.workers.ranks.ray.driver")
        driver.kill()
        await_end(old)
        assert answer(llm) == fresh(tiny_llama)
    assert leftovers(cluster[1]) == []


def test_a_start_without_room_fails_or_can_be_given_up(cluster, tiny_llama, caplog):
    large = TWO | {"model": tiny_llama, "threads": 3}
    with pytest.raises(ConfigError, match=r"Replica 0: .* room for 0 of .* needs 3 CPU"):
        LLM(**large, watchdog_timeout=1)
    supervisor = Supervisor(engine_config(large | {"watchdog_timeout": 600}))
    wait_until(lambda: "Waiting 600 s" in caplog.text, "it waits for room")
    supervisor.close()
    assert "shut down" in str(supervisor.loaded.exception(timeout=0))
    assert leftovers(cluster[1]) == []


def test_replicas_divide_the_free_cpus_and_know_how_many_may_share_a_node(tmp_path):
    def place(count, threads, leases):
        replicas = Replicas(count, "unused", "/")
        request = PlacementRequest(address, RayContext(), 1, None, threads, 1, replicas)
        with contextlib.closing(Driver()) as driver:
            channels = [Channel(driver.lease(request), FromDriver) for _ in range(leases)]
            return [channel.receive() for channel in channels]

    with loopback_cluster(tmp_path, cpus=6) as (_, address):
        said = {type(message): message for message in place(count=2, threads=None, leases=3)}
        assert said[Placement].sharers == 2
        assert said[Placement].threads == min(3, max(1, default_threads() // 2))
        assert "Each rank needs 3 CPU. It has 6 CPU on 127.0.0.1, with 0" in said[Failure].message
        assert place(count=8, threads=2, leases=1)[0].sharers == 3


@needs_namespaces
def test_new_weights_need_a_shared_folder_and_adapters_do_not(tiny_llama, tmp_path, monkeypatch):
    unshared, new = tmp_path / "unshared", trained(tiny_llama)
    weights = shutil.copytree(new, unshared / "weights")
    adapter = LoRARequest("a", 1, tiny_adapters.build(unshared / "adapter", tiny_llama))

    def adapted(llm):
        return list(map(essence, llm.generate([PROMPT] * 4, PARAMS, False, lora_request=adapter)))

    with LLM(tiny_llama, **SMALL, enable_lora=True) as llm:
        expected = adapted(llm)
    hide = ["unshare", "-m", "sh", "-c", f'mount -t tmpfs none {unshared} && exec "$@"', "-"]
    with loopback_cluster(tmp_path, cpus=4, prefix=hide) as (_, address):
        monkeypatch.setenv("RAY_ADDRESS", address)
        with LLM(tiny_llama, **TWO, tensor_parallel_size=2, enable_lora=True) as llm:
            assert adapted(llm) == expected
            with pytest.raises(InvalidRequest, match=r"not exist on 127\.0\.0\.1.* every node"):
                llm.update_weights_from_disk(weights)
            monkeypatch.setattr(tempfile, "tempdir", str(unshared))
            with pytest.raises(InvalidRequest, match="TMPDIR"):
                llm.update_weights_from_tensor(tensors_of(new))
            assert answer(llm) == fresh(tiny_llama)
            llm.update_weights_from_disk(new)
            assert answer(llm) == fresh(new)
