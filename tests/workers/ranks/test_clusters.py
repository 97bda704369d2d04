"""Ray clusters that were there before the engine, and outlast it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from surefoot import LLM, ConfigError
from surefoot.checkpoints import open_checkpoint
from tests.servers import wait_until
from tests.workers.ranks.helpers import PAIR, RAY, cluster_environment, descendants, ray_node
from tests.workers.ranks.two_nodes import HOSTS, MODEL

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
    guard = {"PYTHONPATH": Path(__file__).parent / "loopback_only", "LOOPBACK_ONLY": watched}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (cluster_environment() | guard).items():
            patch.setenv(name, str(value))
        with ray_node("127.0.0.1", cpus=2) as started:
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


@pytest.mark.thorough
def test_engines_in_a_users_driver_leave_no_actor_or_placement_group(head, tiny_llama):
    script = DRIVER.format(settings=PAIR | RAY)
    subprocess.run([sys.executable, "-c", script, head[1], tiny_llama, str(head[0])], check=True)


@pytest.mark.thorough
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")
def test_two_nodes_serve_a_real_model_and_survive_the_loss_of_a_rank():
    checkpoint = open_checkpoint(MODEL)  # The nodes reach nothing but each other.
    checkpoint.weight_files(), checkpoint.tokenizer_folder()
    spaces = [f"surefoot-{os.getpid()}-{side}" for side in "ab"]

    def ip(line, check=True):
        subprocess.run(["ip", *line.split()], check=check)

    try:
        for space in spaces:
            ip(f"netns add {space}")
        ip(f"-n {spaces[0]} link add wire type veth peer name wire netns {spaces[1]}")
        for space, host in zip(spaces, HOSTS, strict=True):
            ip(f"-n {space} address add {host}/24 dev wire")
            ip(f"-n {space} link set wire up")
            ip(f"-n {space} link set lo up")
        inner = [sys.executable, "-m", "tests.workers.ranks.two_nodes", spaces[1]]
        env = os.environ | cluster_environment() | {"HF_HUB_OFFLINE": "1"}
        env.pop("PYTHONPATH", None)  # These nodes are not on loopback.
        subprocess.run(["ip", "netns", "exec", spaces[0], *inner], env=env, check=True)
    finally:
        for space in spaces:
            ip(f"netns delete {space}", check=False)
