"""What every kind of head provides, and what it may ask of its target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from msgspec import Struct
from torch import Tensor

from surefoot.backends.ops import Backend, Matrix, Rows
from surefoot.checkpoints import Checkpoint
from surefoot.core.batch import Batch
from surefoot.models.caches import Kept, LayerCaches
from surefoot.models.loader import Loader
from surefoot.models.model import FINAL, Model, parse_config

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

    def checked_taps(self, taps: list[int]) -> list[int]:
        if not all(0 <= tap <= self.layers for tap in taps):
            raise TargetMismatch(f"it reads layers {taps}, but there are {self.layers}")
        return taps


class Head(ABC):
    """A row pairs a token with the state of the row before it, and predicts the next token.

    A stage is the pass for one depth of the draft. In stage 0 that state is the target's hidden
    state. In later stages it is the head's own output. A `BlockHead` has other stages.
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

    @classmethod
    def read_config(cls, checkpoint: Checkpoint, settings: dict[str, Any], target: Target) -> Any:
        return parse_config(checkpoint, settings, cls.config_type)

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

    def load_embedding(self, load: Loader, root: str, target: Target) -> Matrix:
        """Its own, or else the target's."""
        if load.has(name := f"{root}embed_tokens"):
            return load.linear({name: self.vocab_size}, self.hidden_size)
        target.check(self.hidden_size, self.vocab_size)
        return target.embedding()

    def load_output(self, load: Loader, size: int | None, target: Target) -> Matrix:
        """Its own output layer for `size` tokens, which sets `token_ids`, or else the target's."""
        load.ignore("d2t", "t2d", "verifier_lm_head.weight", "verifier_norm.weight")
        size = size or self.vocab_size
        if size == self.vocab_size and not load.has("lm_head"):
            target.check(self.hidden_size, size)
            return target.output()
        output = load.linear({"lm_head": size}, self.hidden_size)
        if size != self.vocab_size or load.has("d2t"):
            ids = torch.arange(size) + load.integers("d2t", size)
            if ids.min() < 0 or ids.max() >= self.vocab_size:
                raise TargetMismatch(
                    f"its d2t leads to token ids from {ids.min()} to {ids.max()}, but the "
                    f"vocabulary has {self.vocab_size}"
                )
            self.token_ids = ids
        return output
