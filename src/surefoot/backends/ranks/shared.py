"""Ranks on one machine's CPUs, which exchange their parts through shared memory.

The memory is a file without a name, which the others open through rank 0's entry in /proc. So it
goes when the last rank does, however that ends, and the size of /dev/shm does not matter.
"""

import os
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed import Store  # type: ignore[attr-defined]

from surefoot.backends.cpu import isa
from surefoot.backends.ranks.group import RankSpec

if TYPE_CHECKING:
    from surefoot.backends.ops import Backend


class Unshareable(Exception):
    """Some rank cannot reach the memory. All ranks raise it alike."""


class SharedGroup:
    transport = "shared memory"

    def __init__(self, spec: RankSpec, store: Store, instruction_set: str) -> None:
        self.rank, self.size = spec.rank, spec.size
        self._store = store  # A FileStore must not end just as its file is being removed.
        self._gathered = torch.empty(0, dtype=torch.float32)
        with ExitStack() as offer:
            problem = ""
            try:
                path = _create_memory(store, offer) if spec.rank == 0 else _find_memory(store)
                self.exchange = isa.kernels(instruction_set).Exchange(path, spec.rank, spec.size)
            except (OSError, RuntimeError) as error:
                problem = f"on rank {spec.rank}, {error}."
            store.set(f"problem {spec.rank}", problem)
            problems = [store.get(f"problem {rank}").decode() for rank in range(spec.size)]
        if any(problems):
            raise Unshareable(next(filter(None, problems)))

    @staticmethod
    def serves(backend: "Backend") -> bool:
        return backend.device.type == "cpu" and backend.isa in isa.supported()

    def sum(self, part: Tensor, out: Tensor) -> None:
        self.exchange.sum(part.numpy(), out.numpy())

    def join(self, part: Tensor, widths: Sequence[int], out: Tensor) -> None:
        self.exchange.gather(part.numpy(), widths, out.numpy())

    def gather(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        rows, width = len(part) if self.rank == 0 else 0, sum(widths)
        if rows * width > len(self._gathered):  # Fresh memory would cost a fault per page.
            self._gathered = torch.empty(rows * width, dtype=torch.float32)
        out = self._gathered.numpy()[: rows * width].reshape(rows, width)
        self.exchange.gather(part.numpy(), widths, None if self.rank else out, to_all=False)
        return torch.from_numpy(out)

    def check(self) -> None:
        pass  # Nothing is queued.

    def close(self) -> None:
        self.exchange.leave()


def _create_memory(store: Store, offer: ExitStack) -> str:
    name, path = f"surefoot-{secrets.token_hex(8)}", ""
    try:
        if not hasattr(os, "memfd_create"):
            raise OSError("the system is not Linux")
        file = os.memfd_create(name)
        offer.callback(os.close, file)
        path = f"/proc/{os.getpid()}/fd/{file}"
    finally:
        store.set("memory", f"{name} {path}")
    return path


def _find_memory(store: Store) -> str:
    name, path = store.get("memory").decode().split(" ")
    # In another container or on another machine, the same path is some other process's file.
    if name not in os.readlink(path):
        raise OSError("rank 0's process is not visible from this one")
    return path
