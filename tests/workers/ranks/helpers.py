import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from ipaddress import ip_address

import psutil
from huggingface_hub import constants

from surefoot.workers.ranks.ray.driver import QUIET
from tests.servers import gone, wait_until

PAIR = {"tensor_parallel_size": 2, "max_total_tokens": 4096, "threads": 1}
RAY = {"distributed_executor_backend": "ray"}

_HEAD = """
import sys
from surefoot.workers.ranks.ray.node import start_node
host, cpus, folder = sys.argv[1:]
print("address", start_node(int(cpus), folder, _node_ip_address=host), flush=True)
sys.stdin.read()
"""


def descendants(pid=None):
    return [p for p in psutil.Process(pid).children(recursive=True) if not gone(p)]


def followers(pid=None):
    """Of either executor. Ray names a worker's process after the call that it is in."""
    marks = ("surefoot.workers.ranks.processes", "Rank.follow")
    found = []
    for process in descendants(pid):
        with contextlib.suppress(psutil.Error):
            found += [process] * any(mark in " ".join(process.cmdline()) for mark in marks)
    return found


def addresses(processes):
    """Every address on which these listen, or to which they are connected."""
    found = set()
    for process in processes:
        for connection in process.net_connections("inet"):
            for end in filter(None, (connection.laddr, connection.raddr)):
                address = ip_address(end.ip)
                found.add(str(getattr(address, "ipv4_mapped", None) or address))
    return found


def await_end(processes):
    wait_until(lambda: all(map(gone, processes)), "every process has ended")


def cluster_environment():
    # A head node has a home of its own, so its ranks must be told where the hub's cache is.
    cache = {"HF_HUB_CACHE": constants.HF_HUB_CACHE}
    return QUIET | cache | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}


@contextlib.contextmanager
def ray_node(host, cpus, head=None, prefix=()):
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
            command = [sys.executable, "-c", _HEAD, host, str(cpus), folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*prefix, *command], **pipes) as node:
            try:
                ready = "Ray runtime started" if head else "address"
                line = next(line for line in node.stdout if ready in line)
                yield node.pid, head or line.split()[1]
            finally:
                processes = [psutil.Process(node.pid), *descendants(node.pid)]
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                await_end(processes)
