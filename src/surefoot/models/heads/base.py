"""What every kind of head provides, and what it may ask of its target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from msgspec import Struct
from torch import Tensor

from surefoot.backends.ops import Backend, Matrix, Rows
from surefoot.core.batch import Batch
from surefoot.models.caches import Kept, LayerCaches
from surefoot.models.loader import Loader
from surefoot.models.model import FINAL, Model

# The logit of a token that a head leaves out. An infinity would count as a fault.
UNCOVERED = -1e30


class TargetMismatch(Exception):
    """The head was made for another target."""


@dataclass(frozen=True)
class Target:
    model: Model  # This rank's shard.
    hidden_size: int
    vocab_size: int
    layers: int
    # The target's unsharded embedding and LM head. A call may load a copy, so call only if needed.
    embedding: Callable[[], Matrix]
    output: Callable[[], Matrix]

    def check(self, hidden_size: int, vocab_size: int) -> None:
        """Refuse a head that expects other sizes."""
        sizes = {
            "hidden size": (hidden_size, self.hidden_size),
            "vocabulary size": (vocab_size, self.vocab_size),
        }
        if wrong := [f"a {name} of {a}, not {b}" for name, (a, b) in sizes.items() if a != b]:
            raise TargetMismatch(f"it expects {', and '.join(wrong)}")


class Head(ABC):
    """A row pairs a token with the state of the row before it, and predicts the next token.

    A stage is the pass for one depth of the draft. In stage 0 that state is the target's hidden
    state. In later stages it is the head's own output.
    """

    config_type: ClassVar[type[Struct]]
    # Whether it attends to the target's KV. Then its `caches` are the target's, it is sharded like
    # the target, and all of a sequence's rows lie at the target's last computed position.
    borrows: ClassVar[bool] = False

    ops: Backend
    vocab_size: int
    hidden_size: int  # Of its own states.
    weight_bytes: int
    outputs: list[Matrix]  # The output layer of each stage.
    taps: Sequence[int] = (FINAL,)  # The target's hidden states that it reads; see `FINAL`.
    depth: int | None = None  # The most tokens that it drafts. If None, its last stage repeats.
    token_ids: Tensor | None = None  # The token of each logit, if it has fewer than the target.
    keeps: Sequence[tuple[Kept, ...]] = ()  # What each of its layers keeps, if it attends.

    @abstractmethod
    def __init__(self, config: Any, load: Loader, target: Target, max_model_len: int) -> None: ...

    @abstractmethod
    def forward(
        self, stage: int, states: Sequence[Tensor], rows: Rows, caches: Sequence[LayerCaches]
    ) -> Tensor:
        """`states` has a tensor for each tap in stage 0, and else one. It may call only ops.

        A row of the result starts with the output layer's input, and ends with the row's state.
        Where those are the same, it holds them once.
        """

    def logits(self, stage: int, results: Tensor) -> Tensor:
        """For some rows of what `forward` gave."""
        inputs = results[:, : self.hidden_size]
        return self.ops.logits(inputs, range(len(results)), self.outputs[stage])

    def prepare(self, batch: Batch) -> None:  # noqa: B027
        """Runs before each pass, for work that cannot be recorded, as on the rope table."""
