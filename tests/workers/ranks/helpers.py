import contextlib
from ipaddress import ip_address

import psutil

from tests.servers import gone, wait_until

PAIR = {"tensor_parallel_size": 2, "max_total_tokens": 4096, "threads": 1}
RAY = {"distributed_executor_backend": "ray"}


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
