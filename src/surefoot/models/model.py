"""What every family provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct
from torch import Tensor

from surefoot.backends.ops import Activation, Backend, KVCache, Matrix, Rows
from surefoot.core.batch import Batch
from surefoot.models.loader import Loader

Size = Annotated[int, Meta(gt=0, lt=2**31)]
Depth = Annotated[int, Meta(gt=0, le=4096)]
Positive = Annotated[float, Meta(gt=0)]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


class Config(Struct, kw_only=True):
    """The keys of config.json that a family reads, with the defaults that transformers gives them.

    `__post_init__` raises a ValueError for settings that the family cannot honour.
    """

    def context_length(self) -> int:
        raise NotImplementedError


class Model(ABC):
    architectures: ClassVar[tuple[str, ...]]
    model_types: ClassVar[tuple[str, ...]]
    config_type: ClassVar[type[Config]]

    ops: Backend
    vocab_size: int
    hidden_size: int
    layers: int
    kv_heads: int
    head_dim: int
    head: Matrix
    weight_bytes: int

    @abstractmethod
    def __init__(self, config: Any, load: Loader, max_model_len: int) -> None: ...

    @abstractmethod
    def forward(self, rows: Rows, caches: Sequence[KVCache]) -> Tensor:
        """Each row's state after the final norm. It calls ops alone, so it can be recorded."""

    def compile(
        self, caches: Sequence[KVCache], max_rows: int, eager: bool
    ) -> Callable[[Batch], Tensor]:
        """The way to run `forward`. A result lasts until the next call."""
        run = self.ops.compile(lambda rows: self.forward(rows, caches), max_rows, eager)

        def prepared(batch: Batch) -> Tensor:
            self.prepare(batch)
            return run(batch)

        return prepared

    def prepare(self, batch: Batch) -> None:  # noqa: B027
        """Whatever must precede a pass and cannot be recorded."""
