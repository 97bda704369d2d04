"""A head with its optimizer: initialization, training steps, evaluation, and checkpoint state."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from surefoot.core.errors import SurefootError
from surefoot.training.data.packing import PackedRows
from surefoot.training.data.samples import Sample
from surefoot.training.eagle3.acceptance import Acceptance, measure
from surefoot.training.eagle3.export import NOT_FINITE
from surefoot.training.eagle3.initialization import initialize
from surefoot.training.eagle3.loss import draft_loss
from surefoot.training.eagle3.network import Network
from surefoot.training.eagle3.optimizer import Shampoo
from surefoot.training.target import Target

LEARNING_RATE = 0.002  # A higher one would undo the initialization.
MLP_LEARNING_RATE = 0.005  # The MLP has no such initialization to protect.
_WARMUP_STEPS = 10
_INITIALIZATION_ROWS = 32768


class Trainer:
    def __init__(self, target: Target, device: torch.device) -> None:
        self.network = Network(target).to(device)
        self.batch_rows = 1024 if device.type == "cpu" else 8192
        self.steps = 0
        self._device = device
        self._optimizer = Shampoo(
            {
                matrix: MLP_LEARNING_RATE if name in ("gate", "up", "down") else LEARNING_RATE
                for name, matrix in self.network.named_parameters()
            }
        )

    def initialize(self, samples: Iterable[Sample]) -> None:
        rows = next(self.batches(samples, _INITIALIZATION_ROWS))
        initialize(self.network, rows)

    def batches(self, samples: Iterable[Sample], size: int | None = None) -> Iterator[PackedRows]:
        batch: list[Sample] = []
        for sample in samples:
            batch.append(sample)
            if sum(len(sample.tokens) for sample in batch) >= (size or self.batch_rows):
                yield PackedRows.pack(batch, self._device)
                batch = []
        if batch:
            yield PackedRows.pack(batch, self._device)

    def step(self, rows: PackedRows, done: float) -> float:
        """`done` is the share of the training that is over. Returns the loss."""
        loss = draft_loss(self.network, rows)
        if not loss.isfinite():
            raise SurefootError(NOT_FINITE)
        loss.backward()
        self.steps += 1
        self._optimizer.update(min(self.steps / _WARMUP_STEPS, max(1 - done, 0)))
        return loss.item()

    def measure(self, samples: Iterable[Sample]) -> Acceptance:
        return measure(self.network, self.batches(samples))

    def state(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "steps": self.steps,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self._optimizer.load_state_dict(state["optimizer"])
        self.steps = state["steps"]
