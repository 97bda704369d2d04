"""The one way from a checkpoint to a backend: each weight is read, packed, and then let go."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from surefoot.backends.ops import Activation, Backend, Matrix
from surefoot.backends.weights import Quantized, Weight
from surefoot.checkpoints.fusing import fuse
from surefoot.checkpoints.weights import Weights
from surefoot.core.config import Quantization
from surefoot.core.errors import CheckpointError

logger = logging.getLogger(__name__)


class Loader:
    def __init__(
        self, weights: Weights, backend: Backend, quantization: Quantization | None
    ) -> None:
        self.backend = backend
        self.bytes_loaded = 0
        self._weights = weights
        self._quantization = quantization

    def has(self, name: str) -> bool:
        return self._weights.has(name)

    def prefix(self, name: str, *candidates: str) -> str:
        """Exporters nest modules differently. Find the prefix of `name`, or else take the first."""
        return next((prefix for prefix in candidates if self.has(prefix + name)), candidates[0])

    def vector(self, name: str, size: int) -> Tensor:
        self.bytes_loaded += 4 * size
        return self._weights.tensor(name, size).to(torch.float32, copy=True)

    def linear(
        self,
        parts: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        activation: Activation | None = None,
        gated: bool = False,
        transposed: bool = False,
    ) -> Matrix:
        """One matrix from the modules in `parts`, each given with its number of outputs."""
        # Rounded one by one, so that no float copy of the whole is ever made.
        stored = (self._weights.matrix(n, size, inputs, transposed) for n, size in parts.items())
        rounded = [self._round(part, self._quantization) for part in stored]
        weight = fuse(rounded, inputs)
        if isinstance(weight, Tensor) and any(isinstance(part, Quantized) for part in rounded):
            logger.warning(
                "%s run as one matrix but mix formats, so it is kept in %s.",
                ", ".join(parts),
                self.backend.precision,
            )
        del rounded
        biases = [self.vector(f"{name}.bias", size) for name, size in parts.items() if bias]
        return self._pack(weight, torch.cat(biases) if bias else None, activation, gated)

    def stacked_linears(
        self,
        name: str,
        shape: tuple[int, int, int],
        *,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> list[Matrix]:
        """The matrices of one tensor `[count, outputs, inputs]`."""
        return [
            self._pack(self._round(part, self._quantization), None, activation, gated)
            for part in self._weights.stacked(name, *shape)
        ]

    def sensitive(self, module: str, outputs: int, inputs: int) -> Matrix:
        """A small matrix that is never quantized at load: a router, or learned positions."""
        return self._pack(self._weights.matrix(module, outputs, inputs))

    def embedding_and_head(
        self, embedding: str, head: str, shape: tuple[int, int], tied: bool
    ) -> tuple[Matrix, Matrix]:
        """Load these first: they are the largest, so their passing copies would set the peak."""
        if tied and self.has(head) and not self.has(embedding):
            embedding = head
        elif tied and self.has(head):
            tied = self._equal(embedding, head, shape)
            if not tied:
                logger.warning(
                    "config.json ties %s to %s, but the stored weights differ. Both are used.",
                    head,
                    embedding,
                )
        table = self._table(embedding, shape, looked_up=True)
        return table, table if tied else self._table(head, shape, looked_up=False)

    def _table(self, module: str, shape: tuple[int, int], looked_up: bool) -> Matrix:
        """The embedding and the output layer get eight bits in either mode."""
        kind: Quantization | None = "int8" if self._quantization else None
        weight = self._round(self._weights.matrix(module, *shape), kind)
        if looked_up and isinstance(weight, Quantized) and weight.order is not None:
            raise CheckpointError(
                f"config.json quantizes the embedding {module} in act-order, or in groups that "
                "are not multiples of 32. Use a checkpoint that leaves it in floats."
            )
        return self._pack(weight)

    def _equal(self, first: str, second: str, shape: tuple[int, int]) -> bool:
        a, b = self._weights.matrix(first, *shape), self._weights.matrix(second, *shape)
        return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)

    def _round(self, weight: Weight, kind: Quantization | None) -> Weight:
        return (
            self.backend.quantize(weight, kind) if kind and isinstance(weight, Tensor) else weight
        )

    def _pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Matrix:
        if isinstance(weight, Quantized):
            self.bytes_loaded += weight.values.numel() // (2 if weight.kind == "int4" else 1)
            self.bytes_loaded += weight.scales.nbytes
            self.bytes_loaded += 0 if weight.zeros is None else weight.zeros.nbytes
        else:
            self.bytes_loaded += weight.numel() * getattr(torch, self.backend.precision).itemsize
        return self.backend.matrix(weight, bias, activation=activation, gated=gated)
