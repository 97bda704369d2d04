"""Ray clusters that were there before the engine, and outlast it."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from surefoot import LLM, ConfigError
from tests.frontend.helpers import SMALL, complete, essence, supervised, until
from tests.frontend.supervision.test_recovery import REQUESTS
from tests.servers import wait_until
from tests.workers.ranks.helpers import PAIR, RAY, descendants
from tests.workers.ranks.ray.clusters import actors, engines, loopback_cluster

pytestmark = pytest.mark.slow

DRIVER = """
import sys, time, psutil, ray, surefoot

def actors():
    return [p for p in psutil.Process(int(sys.argv[3])).children(recursive=True)
            if p.name().startswith("ray::Rank") and p.status() != "zombie"]

ray.init(sys.argv[1], log_to_driver=False)
model, settings = sys.argv[2], {settings}
for kind in ("inline", "async", "inline"):
    if kind == "inline":
        engine = surefoot.LLM(model, **settings)
    else:
        args = surefoot.AsyncEngineArgs(model, **settings)
        engine = surefoot.AsyncLLMEngine.from_engine_args(args)
    with engine:
        assert actors()

def states():
    return {{group["state"] for group in ray.util.placement_group_table().values()}}

deadline = time.monotonic() + 60
while states() != {{"REMOVED"}} or actors():
    assert time.monotonic() < deadline, (states(), actors())
    time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    return tmp_path_factory.mktemp("watched")


@pytest.fixture(scope="module")
def head(watched):
    with loopback_cluster(watched, cpus=2) as started:
        yield started


@pytest.fixture
def cluster(head):
    return head[1]


def test_a_node_of_ours_contacts_no_other_host(head, watched):
    """Ray's dashboard process looks for a cloud just before it logs that reports are off."""
    [dashboard] = [p for p in descendants(head[0]) if "dashboard.py" in " ".join(p.cmdline())]
    log = Path(dashboard.environ()["RAY_TMPDIR"], "ray/session_latest/logs/dashboard.log")
    wait_until(lambda: "Usage reporting is disabled" in log.read_text(), "Ray has started")
    assert (watched / f"watching {dashboard.pid}").exists()
    assert [path.name for path in watched.glob("refused *")] == []


def test_a_cluster_that_is_too_small_says_what_is_missing(cluster, tiny_llama, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster)
    with pytest.raises(ConfigError, match=r"room for 2 of the 3 ranks.* 2 CPU on 127\.0\.0\.1"):
        LLM(tiny_llama, tensor_parallel_size=3, watchdog_timeout=1, **RAY)


def test_streams_outlive_the_actor_of_a_replica(head, tiny_llama, monkeypatch, caplog):
    monkeypatch.setenv("RAY_ADDRESS", head[1])
    with LLM(tiny_llama, **SMALL) as llm:
        alone = llm.generate([r.prompt for r in REQUESTS], [r.params for r in REQUESTS])

    async def main():
        victim = engines(head[0])[0]
        victim.suspend()  # So that it cannot finish its share first.
        answers = asyncio.create_task(complete(engine, REQUESTS))
        await until(lambda: all(s.running + s.waiting for s in engine.replica_stats()))
        victim.parent().kill()
        return await answers

    with supervised(
        tiny_llama, data_parallel_size=2, data_parallel_backend="ray", **SMALL
    ) as engine:
        assert list(map(essence, asyncio.run(main()))) == list(map(essence, alone))
    assert "on 127.0.0.1 has been lost" in caplog.text
    wait_until(lambda: not actors(head[0]) + engines(head[0]), "the replicas are gone")


@pytest.mark.thorough
def test_engines_in_a_users_driver_leave_no_actor_or_placement_group(head, tiny_llama):
    script = DRIVER.format(settings=PAIR | RAY)
    subprocess.run([sys.executable, "-c", script, head[1], tiny_llama, str(head[0])], check=True)
