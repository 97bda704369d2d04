"""A trainer's process group, as the front sees it.

The ranks that stand for this server are processes of their own, which write what they receive to a
file. So generation goes on during a transfer, a trainer that dies or hangs harms no stream, and
the group outlives an engine's crash.
"""

import contextlib
import shutil
import socket
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from surefoot.core.errors import InvalidRequest, RequestFailed
from surefoot.frontend.control.tensor_files import Spec, header
from surefoot.system.channel import Channel, Failure
from surefoot.system.children import Child, spawn

TIMEOUT_SECONDS = 300  # For the rendezvous, and for each broadcast.
NCCL_ID_BYTES = 128
_ALIGNMENT = 16  # Of the tensors in vLLM's packed broadcasts.


class Join(Struct, tag=True, frozen=True):
    """The first message that a receiver gets."""

    # The first two are torch.distributed's, as SGLang's trainers open them.
    transport: Literal["gloo", "nccl", "vllm"]
    host: str
    port: Annotated[int, Meta(ge=0, le=65535)]
    rank: Annotated[int, Meta(ge=1)]
    world_size: int
    name: str = ""  # torch.distributed prefixes its keys with this.
    nccl_id: bytes = b""  # vLLM's trainers may give this in place of an address.
    gpu: int = 0


class Broadcast(Struct, array_like=True):
    size: int  # In bytes.
    parts: list[tuple[int, int]]  # The start and end of each run of bytes that is not padding.


class Receive(Struct, tag=True):
    broadcasts: list[Broadcast]
    sender: int
    path: str | None  # The file to append to. All ranks get the same bytes, so only one has it.


class Progress(Struct, tag=True):
    done: bool


def one_by_one(sizes: list[int]) -> list[Broadcast]:
    return [Broadcast(size, [(0, size)]) for size in sizes]


def packed(sizes: list[int], buffer_bytes: int) -> list[Broadcast]:
    """As vLLM packs them since 0.35: aligned, end to end, and cut wherever a buffer is full."""
    capacity = buffer_bytes - buffer_bytes % _ALIGNMENT
    buffers: dict[int, Broadcast] = {}
    start = 0
    for size in filter(None, sizes):
        end = start + size
        for index in range(start // capacity, (end - 1) // capacity + 1):
            part = max(start - index * capacity, 0), min(end - index * capacity, capacity)
            buffer = buffers.setdefault(index, Broadcast(0, []))
            buffer.parts.append(part)
            buffer.size = part[1]
        start = end + -end % _ALIGNMENT
    return list(buffers.values())


class TrainerGroup:
    """This server's ranks in one group."""

    def __init__(self) -> None:
        self.closed = False
        self.turn = threading.Lock()  # For callers of `receive`.
        self._receivers: list[tuple[Child, Channel]] = []

    def join(self, first: Join, ranks: int) -> None:
        """A trainer counts on one rank for each of the server's, though one would do."""
        with self._ending_on_failure("The trainer's group could not be joined"):
            for index in range(ranks):
                ours, theirs = socket.socketpair()
                with theirs:
                    child = spawn("surefoot.frontend.control.receiver", [theirs.fileno()])
                self._receivers.append((child, channel := Channel(ours, Progress | Failure)))
                ours.settimeout(TIMEOUT_SECONDS + 30)  # The receiver's own error says more.
                channel.send(replace(first, rank=first.rank + index, gpu=index))
            self._await_all()

    def receive(
        self, specs: Mapping[str, Spec], broadcasts: list[Broadcast], sender: int, path: Path
    ) -> None:
        """Writes the tensors to a safetensors file."""
        with self._ending_on_failure("The tensors could not be received"):
            path.write_bytes(header(specs))
            for index, (_, channel) in enumerate(self._receivers):
                channel.send(Receive(broadcasts, sender, None if index else str(path)))
            self._await_all()

    def close(self) -> None:
        """Any thread may call it. A wait in `join` or `receive` then fails."""
        self.closed = True
        for child, _ in self._receivers:
            child.kill()
            child.wait()

    def _await_all(self) -> None:
        for _, channel in self._receivers:
            while (answer := channel.receive()) != Progress(done=True):
                if isinstance(answer, Failure):
                    raise RequestFailed(answer.message.partition("\n")[0])

    @contextlib.contextmanager
    def _ending_on_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError, RequestFailed) as error:
            self.close()
            cause = str(error) or "The group was closed, or the trainer did not answer in time."
            raise RequestFailed(f"{what}: {cause}") from None

    def __del__(self) -> None:
        for _, channel in self._receivers:
            channel.socket.close()


def check_room(specs: Mapping[str, Spec], path: Path) -> None:
    size, free = sum(spec.size for spec in specs.values()), shutil.disk_usage(path.parent).free
    if size > free:
        raise InvalidRequest(
            f"The tensors take {size:,} bytes, but {path.parent} has room for {free:,}. Set TMPDIR "
            "to a larger folder."
        )
