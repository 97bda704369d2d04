"""Ray clusters that were there before the engine, and outlast it."""

import os
import shutil
import subprocess
import sys

import pytest

from surefoot import LLM, ConfigError
from tests.workers.ranks.helpers import PAIR, RAY, cluster_environment, ray_node
from tests.workers.ranks.two_nodes import HOSTS, MODEL

DRIVER = """
import sys, time, ray, surefoot
ray.init(sys.argv[1], log_to_driver=False)
model, settings = sys.argv[2], {settings}
for kind in ("inline", "async", "inline"):
    if kind == "inline":
        engine = surefoot.LLM(model, **settings)
    else:
        args = surefoot.AsyncEngineArgs(model, **settings)
        engine = surefoot.AsyncLLMEngine.from_engine_args(args)
    with engine:
        assert "ALIVE" in [actor["State"] for actor in ray._private.state.actors().values()]

def states():
    groups = [group["state"] for group in ray.util.placement_group_table().values()]
    return groups, [actor["State"] for actor in ray._private.state.actors().values()]

deadline = time.monotonic() + 60
while set(states()[0]) != {{"REMOVED"}} or states()[1] != ["DEAD"] * 3:
    assert time.monotonic() < deadline, states()
    time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cluster_environment().items():
            patch.setenv(name, value)
        with ray_node("127.0.0.1", cpus=2) as (_, address):
            yield address


def test_a_cluster_that_is_too_small_says_what_is_missing(cluster, tiny_llama, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster)
    with pytest.raises(ConfigError, match=r"room for 2 of the 3 ranks.* 2 CPU on 127\.0\.0\.1"):
        LLM(tiny_llama, tensor_parallel_size=3, watchdog_timeout=1, **RAY)


@pytest.mark.thorough
def test_engines_in_a_users_driver_leave_no_actor_or_placement_group(cluster, tiny_llama):
    script = DRIVER.format(settings=PAIR | RAY)
    subprocess.run([sys.executable, "-c", script, cluster, tiny_llama], check=True)


@pytest.mark.thorough
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")
def test_two_nodes_serve_a_real_model_and_survive_the_loss_of_a_rank():
    from surefoot.checkpoints import open_checkpoint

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
        subprocess.run(["ip", "netns", "exec", spaces[0], *inner], env=env, check=True)
    finally:
        for space in spaces:
            ip(f"netns delete {space}", check=False)
