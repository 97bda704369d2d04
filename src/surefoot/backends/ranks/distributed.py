"""Ranks that exchange their parts through torch.distributed: NCCL between GPUs, or else gloo.

Their `all_reduce` is of no use here: it changes its order of adding with the size of the message.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import Store  # type: ignore[attr-defined]
from torch.nn.functional import pad

from surefoot.backends.ranks import nccl
from surefoot.backends.ranks.group import RankSpec, add_in_pairs

# Sending this many bytes takes about as long as one more exchange would.
_ROUND_TRIP_BYTES = 64 << 10
# A rank may wait through another's whole download. Hangs are for the watchdog to find.
_FOR_EVER = timedelta(days=7)
_POLL = timedelta(seconds=0.1)
_TRANSPORTS = {"cuda": "nccl", "cpu": "gloo"}


class DistributedGroup:
    def __init__(
        self, spec: RankSpec, store: Store, device: torch.device, timeout: timedelta
    ) -> None:
        self.rank, self.size = spec.rank, spec.size
        self.transport = _TRANSPORTS[device.type]
        make = nccl.process_group if self.transport == "nccl" else _gloo
        self._peers = make(spec, store, timeout)
        # NCCL connects on first use, which needs the store and must not fall into a CUDA graph.
        self._exchange(torch.zeros(self.size, 1, device=device))
        self._peers._set_default_timeout(_FOR_EVER)

    def sum(self, part: Tensor, out: Tensor) -> None:
        values, total = part.view(-1), out.view(-1)
        if (self.size - 2) * part.nbytes <= _ROUND_TRIP_BYTES:
            total.copy_(add_in_pairs(self._exchange(values.expand(self.size, -1)).unbind()))
            return
        # Each rank adds up one slice for all (reduce-scatter, then all-gather).
        # The additions are the same, and the traffic less.
        slices = self._exchange(pad(values, (0, -len(values) % self.size)).view(self.size, -1))
        own = add_in_pairs(slices.unbind())
        total.copy_(self._exchange(own.expand(self.size, -1)).view(-1)[: len(total)])

    def join(self, part: Tensor, widths: Sequence[int], out: Tensor) -> None:
        torch.cat(self._collect(part, widths, self.size), dim=1, out=out)

    def gather(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        return torch.cat(self._collect(part, widths, 1), dim=1)

    def post(
        self, received: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int]
    ) -> Callable[[], None]:
        """Starts an all-to-all with these sizes for each rank. Returns what waits for its end."""
        work = self._process_group().alltoall_base(received, sent, incoming, outgoing)

        def wait() -> None:
            while self.transport == "gloo" and not work.is_completed():
                self._process_group()
                with suppress(RuntimeError):  # A failure is raised again below, unlike a timeout.
                    work.wait(_POLL)
            work.wait()

        return wait

    def check(self) -> None:
        if self.transport == "nccl" and (peers := self._peers) is not None:
            nccl.check(peers)

    def close(self) -> None:
        last, self._peers = [self._peers], None
        if last[0] is not None:
            # Neither may be waited for. NCCL stops its kernels at once, but returns only when the
            # graphs that hold them are gone. Gloo ignores it, and ends after its last exchange.
            ending = threading.Thread(target=lambda: last.pop().abort(), name="leave", daemon=True)
            ending.start()
            ending.join(1)

    def _collect(self, part: Tensor, widths: Sequence[int], receivers: int) -> list[Tensor]:
        """All ranks' parts. Only the first `receivers` ranks get their rows."""
        rows = len(part) if self.rank < receivers else 0
        incoming = [rows * width for width in widths]
        outgoing = [part.numel()] * receivers + [0] * (self.size - receivers)
        received = part.new_empty(sum(incoming))
        copies = part.view(-1).expand(receivers, -1).contiguous()
        self.post(received, copies.view(-1), incoming, outgoing)()
        pieces = zip(received.split(incoming), widths, strict=True)
        return [piece.view(rows, width) for piece, width in pieces]

    def _exchange(self, parts: Tensor) -> Tensor:
        """Send row `i` to rank `i`. Row `i` of the result is what rank `i` has sent."""
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        self.post(received, parts, [], [])()
        return received

    def _process_group(self) -> Any:
        if (peers := self._peers) is None:
            raise RuntimeError("This rank has left its group.")
        return peers


def _gloo(spec: RankSpec, store: Store, timeout: timedelta) -> Any:
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    # By default it would listen on the address of the machine's name.
    options._devices = [gloo.create_device(hostname=spec.host, lazy_init=False)]
    options._threads, options._timeout = 1, timeout
    return gloo(store, spec.rank, spec.size, options)
