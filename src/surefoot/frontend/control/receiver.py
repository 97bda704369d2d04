"""A rank in a trainer's process group. It runs as a module, with arguments FRONT_PID SOCKET_FD."""

import os
import select
import socket
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import psutil
import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from surefoot.frontend.control.nccl import NcclGroup, unique_id
from surefoot.frontend.control.transfer import TIMEOUT_SECONDS, Join, Progress, Receive
from surefoot.system.channel import Channel, Failure
from surefoot.system.children import ignore_shutdown_signals

_TIMEOUT = timedelta(seconds=TIMEOUT_SECONDS)

Broadcast = Callable[[Tensor, int], object]  # Fills a buffer with what a rank sends.


def _serve(channel: Channel) -> NoReturn:
    join: Join = channel.receive()
    device = torch.device("cpu")
    if join.transport != "gloo" and torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", join.gpu))
    broadcast = _join(join, device)
    while True:
        channel.send(Progress(done=True))
        order: Receive = channel.receive()
        with open(order.path or os.devnull, "ab") as file:
            for each in order.broadcasts:
                buffer = torch.empty(each.size, dtype=torch.uint8, device=device)
                broadcast(buffer, order.sender)
                data = buffer.cpu().numpy().data
                for start, end in each.parts:
                    file.write(data[start:end])
                del buffer, data
                if order.path:  # The front reads one rank at a time, and this one first.
                    channel.send(Progress(done=False))
        torch.cuda.empty_cache()


def _join(join: Join, device: torch.device) -> Broadcast:
    if join.transport == "vllm":
        group = NcclGroup(device)  # Before the rendezvous, in case there is no NCCL.
        nccl_id = join.nccl_id or unique_id(_store(join).get("broadcast_from/0/0"))
        group.join(nccl_id, join.rank, join.world_size)
        return group.broadcast
    if join.transport == "nccl" and device.type != "cuda":
        raise ValueError('NCCL needs a GPU. On CPUs, both sides must use the backend "gloo".')
    _listen_towards(join.host, join.port)
    # Not public, but it is how SGLang's trainers open a group beside their own, and both sides
    # must put their addresses under the same keys.
    c10d: Any = distributed.distributed_c10d
    peers, _ = c10d._new_process_group_helper(
        *(join.world_size, join.rank, [], c10d.Backend(join.transport)),
        c10d.PrefixStore(join.name, _store(join)),
        group_name=join.name,
        timeout=_TIMEOUT,
    )
    return lambda buffer, sender: peers.broadcast(buffer, sender).wait()


def _store(join: Join) -> TCPStore:
    return TCPStore(join.host, join.port, join.world_size, timeout=_TIMEOUT)


def _listen_towards(host: str, port: int) -> None:
    """By default gloo would listen on the address of the machine's name."""
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # It sends nothing, and only picks a route.
        own = probe.getsockname()[0]
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _exit_with_front(socket_fd: int) -> NoReturn:
    """The main thread may be waiting for the trainer, where it would not notice."""
    hangup = select.poll()
    hangup.register(socket_fd, select.POLLHUP)
    hangup.poll()
    os._exit(0)


def main(socket_fd: int) -> NoReturn:
    ignore_shutdown_signals()
    threading.Thread(target=_exit_with_front, args=[socket_fd], daemon=True).start()
    channel = Channel(socket.socket(fileno=socket_fd), Join | Receive)
    try:
        _serve(channel)
    except Exception as error:
        channel.send(Failure.of(error))
    os._exit(1)  # A normal exit would wait for the group's threads.


if __name__ == "__main__":
    main(int(sys.argv[2]))
