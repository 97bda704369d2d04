"""A forward pass recorded as one native program: the CPU's counterpart of a CUDA graph."""

import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


class Recording:
    """Collects ops, and gives them output buffers of `max_rows` rows.

    Ops replay in the order in which they were recorded. So once the model's code drops an
    activation, no later op reads it, and its buffer can serve the next.
    """

    def __init__(self, program: Any, max_rows: int) -> None:
        self.program = program
        self._max_rows = max_rows
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def buffer(self, width: int) -> Tensor:
        free = self._free[width]
        buffer = free.pop() if free else torch.empty(self._max_rows, width, dtype=torch.float32)
        view = buffer.detach()  # The same memory, under an object that only the model holds.
        weakref.finalize(view, free.append, buffer)
        return view
