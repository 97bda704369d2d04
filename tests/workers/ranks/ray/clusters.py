"""Ray clusters that reach no other host: on loopback, or in network namespaces with no way out."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from huggingface_hub import constants

from surefoot.workers.ranks.ray.driver import QUIET
from tests.workers.ranks.helpers import await_end, descendants

_HEAD = """
import sys
from surefoot.workers.ranks.ray.node import start_node
host, cpus, gpus, folder = sys.argv[1:]
address = start_node(int(cpus), folder, num_gpus=int(gpus), _node_ip_address=host)
print("address", address, flush=True)
sys.stdin.read()
"""
_LEFTOVERS = """
import json, sys, time, ray
from ray._private.state import actors

def left():
    groups = ray.util.placement_group_table().values()
    found = [group["bundles"] for group in groups if group["state"] != "REMOVED"]
    ours = [actor for actor in actors().values() if actor["ActorClassName"] == "Rank"]
    return found + [actor["Address"] for actor in ours if actor["State"] != "DEAD"]

ray.init(sys.argv[1], log_to_driver=False)
deadline = time.monotonic() + 100
while left() and time.monotonic() < deadline:
    time.sleep(0.2)
print(json.dumps(left()))
"""
needs_namespaces = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"
)


def cluster_environment():
    # A head node has a home of its own, so its ranks must be told where the hub's cache is.
    cache = {"HF_HUB_CACHE": constants.HF_HUB_CACHE}
    return QUIET | cache | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}


@contextlib.contextmanager
def ray_node(host, cpus, head=None, prefix=(), gpus=0):
    """A node in a process of its own, with `cluster_environment` set.

    Gives its pid and the cluster's address.
    """
    assert QUIET.items() <= os.environ.items()
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:
        if head:  # Only a head node looks for a cloud, so this one needs no precautions.
            command = ["env", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1"]  # Or it refuses to join.
            command += [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block"]
            command += [f"--address={head}", f"--node-ip-address={host}", f"--num-cpus={cpus}"]
            command += ['--resources={"TPU": 0}', f"--object-store-memory={80 << 20}"]
        else:
            command = [sys.executable, "-c", _HEAD, host, str(cpus), str(gpus), folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*prefix, *command], **pipes) as node:
            try:
                ready = "Ray runtime started" if head else "address"
                line = next(line for line in node.stdout if ready in line)
                yield node.pid, head or line.split()[1]
            finally:
                kill_node(node.pid)


def kill_node(pid):
    """All its processes stop before any dies, so that none can report another's death."""
    processes = [psutil.Process(pid), *descendants(pid)]
    for strike in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                strike(process)
    await_end(processes)


@contextlib.contextmanager
def loopback_cluster(watched, cpus, gpus=0, prefix=()):
    """Its processes, and those that are started meanwhile, are refused every other address."""
    path = [str(Path(__file__).parent / "loopback_only"), *sys.path]
    guard = {"PYTHONPATH": os.pathsep.join(path), "LOOPBACK_ONLY": watched}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (cluster_environment() | guard).items():
            patch.setenv(name, str(value))
        if gpus:  # They are only numbers, so any machine can have them.
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        with ray_node("127.0.0.1", cpus, prefix=prefix, gpus=gpus) as started:
            yield started


def leftovers(address):
    """The placement groups and our actors that Ray still lists after a while."""
    return json.loads(subprocess.check_output([sys.executable, "-c", _LEFTOVERS, address]))


def processes_of(pid, mark):
    found = []
    for process in descendants(pid):
        with contextlib.suppress(psutil.Error):
            found += [process] * (mark in " ".join(process.cmdline()))
    return found


def engines(pid):
    return processes_of(pid, "surefoot.frontend.supervision.child")


def actors(pid):
    return processes_of(pid, "ray::Rank")


def host(node):
    return f"192.0.2.{node + 1}"  # Set aside for examples, and routed nowhere.


def ip(line, check=True):
    subprocess.run(["ip", *line.split()], check=check)


def run_in_namespaces(module, nodes, *arguments):
    """Runs a module in the first of as many namespaces, and gives it the names of the others.

    In the first, the link `wireN` leads from a bridge to node N.
    """
    first, *others = spaces = [f"surefoot-{os.getpid()}-{node}" for node in range(nodes)]
    try:
        for space in spaces:
            ip(f"netns add {space}")
            ip(f"-n {space} link set lo up")
        ip(f"-n {first} link add wire type bridge")
        for node, space in enumerate(others, 1):
            ip(f"-n {first} link add wire{node} type veth peer name wire netns {space}")
            ip(f"-n {first} link set wire{node} master wire up")
        for node, space in enumerate(spaces):
            ip(f"-n {space} address add {host(node)}/24 dev wire")
            ip(f"-n {space} link set wire up")
        env = os.environ | cluster_environment() | {"HF_HUB_OFFLINE": "1"}
        env.pop("PYTHONPATH", None)  # These nodes are not on loopback.
        inner = [sys.executable, "-m", module, ",".join(others), *map(str, arguments)]
        subprocess.run(["ip", "netns", "exec", first, *inner], env=env, check=True)
    finally:
        for space in spaces:
            ip(f"netns delete {space}", check=False)
