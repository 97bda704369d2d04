"""What every family provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar

import msgspec
from msgspec import Meta, Struct
from torch import Tensor

from surefoot.backends.ops import Activation, Backend, Matrix, Pass, Rows
from surefoot.checkpoints import Checkpoint
from surefoot.core.batch import Batch
from surefoot.core.config import Quantization
from surefoot.core.errors import CheckpointError
from surefoot.core.images import NO_ENCODER
from surefoot.models.caches import Borrowed, Kept, LayerCaches
from surefoot.models.layers.blocks import AnyBlock, MixerBlock, Norm
from surefoot.models.loader import AbsentLoader, Loader
from surefoot.models.partition import Outline
from surefoot.models.shard import WHOLE, Shard
from surefoot.models.stage import ALL_LAYERS, Inbox, Stage

if TYPE_CHECKING:
    from surefoot.models.encoders.inputs import ImageInputs
    from surefoot.models.pooling.head import PoolingHead

# The bounds lie far above any real model. They keep a typo from allocating gigabytes of indices
# before the first tensor's shape is checked.
MAX_COUNT, MAX_SIZE, MAX_LENGTH = 4096, 2**22, 2**31 - 1
Count = Annotated[int, Meta(gt=0, le=MAX_COUNT)]  # Of layers or heads.
Size = Annotated[int, Meta(gt=0, le=MAX_SIZE)]  # Of one side of a matrix.
Length = Annotated[int, Meta(gt=0, le=MAX_LENGTH)]  # In tokens.
Positive = Annotated[float, Meta(gt=0, le=1e30)]
Factor = Annotated[float, Meta(ge=1e-6, le=1e6)]

T = TypeVar("T")

# A "tap" selects a hidden state for a draft head (vLLM's aux hidden states). Tap i is the input of
# layer i, tap `layers` is the last layer's output, and FINAL is the state after the final norm.
FINAL = -1

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "sigmoid": "sigmoid",
    "relu2": "relu2",
    "swigluoai": "clamped_swiglu",
}


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def parse_config(checkpoint: Checkpoint, settings: dict[str, Any], config_type: type[T]) -> T:
    try:
        # Not strict, so that 4096.0 and "1e-5" pass for the numbers that they spell.
        return msgspec.convert(settings, config_type, strict=False)
    except ValueError as error:
        raise CheckpointError(f"{checkpoint.config_path}: {error}.") from error


class Config(Struct, kw_only=True):
    """The keys of config.json that a family reads, with the defaults that transformers gives them.

    `__post_init__` raises a ValueError for settings that the family cannot honour.
    """

    def context_length(self) -> int:
        raise NotImplementedError

    def max_ranks(self) -> int:
        """The largest tensor-parallel size: a rank needs a query head, an MLP unit and a token."""
        return 1

    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        """A factor on the output layer's results, and a soft cap after that."""
        return 1.0, None

    def checked(self, max_model_len: int) -> "Config":
        """For checks that need the context's length. They run before any weights are fetched."""
        return self


class Model(ABC):
    architectures: ClassVar[tuple[str, ...]]
    model_types: ClassVar[tuple[str, ...]]
    config_type: ClassVar[type[Config]]

    ops: Backend
    vocab_size: int
    hidden_size: int
    layers: int
    shard: Shard = WHOLE  # `keeps`, `embedding`, `head` and `weight_bytes` are per rank.
    # Another stage's blocks have no matrices, and a table that this stage does not need is None.
    stage: Stage = ALL_LAYERS
    inbox: Inbox
    shared_taps: Sequence[int] = ()  # Those that its own later layers read.
    blocks: Sequence[AnyBlock]
    norm: Norm
    embedding: Matrix
    head: Matrix
    logit_scale: float = 1.0
    logit_cap: float | None = None  # A soft cap, after the scale.
    pooling: "PoolingHead | None" = None  # If it has one, `head` is only a stand-in.
    weight_bytes: int
    quantization: Quantization | None = None  # What was applied at load.
    float_matrices: Sequence[tuple[Matrix, int]] = ()  # See `Loader`.
    images: "ImageInputs | None" = None  # None if it takes no images,
    no_images = NO_ENCODER  # and then why.

    @abstractmethod
    def __init__(self, config: Any, load: Loader, max_model_len: int) -> None: ...

    @classmethod
    def read_config(cls, checkpoint: Checkpoint) -> Config:
        return parse_config(checkpoint, checkpoint.text_config, cls.config_type)

    @classmethod
    def outline(cls, config: Any, load: AbsentLoader, max_model_len: int) -> Outline:
        model = cls(config, load, max_model_len=1)  # Or its rope tables would take memory.
        borrowers = {
            layer: kept.layer
            for layer, keeps in enumerate(model.all_keeps)
            for kept in keeps
            if isinstance(kept, Borrowed)
        }
        reason = "the layers that share a KV must lie in one stage"
        ties = {
            tie: reason for end, first in borrowers.items() for tie in range(first + 1, end + 1)
        }
        return Outline.of(load.layer_weights, model.vocab_size, model.hidden_size, ties)

    @classmethod
    @abstractmethod
    def load_tables(cls, config: Any, load: Loader) -> tuple[Matrix, Matrix]:
        """The embedding and the output layer."""

    @abstractmethod
    def embed(self, rows: Rows) -> Tensor:
        """The tokens' embeddings."""

    def load_blocks(
        self, load: Loader, root: str, load_block: Callable[[Loader, str, int], AnyBlock]
    ) -> None:
        """Layer `i` is the module `root.i`."""
        names = [f"{root}.{layer}" for layer in range(self.layers)]
        self.blocks = [load_block(load.for_layer(i, name), name, i) for i, name in enumerate(names)]
        self.stage, self.inbox = load.stage, Inbox(load.stage, load.shard, load.backend)

    def open_inbox(self, taps: Iterable[int], max_rows: int) -> None:
        """Each stage of a pipeline must be told the same `taps`: those that the last one needs."""
        inner = [tap for tap in (*taps, *self.shared_taps) if tap != FINAL]
        self.inbox.open(inner, max_rows + self.max_overrun, self.hidden_size)

    def inputs(self, rows: Rows) -> Tensor:
        """The residual stream that enters the first layer. Later stages have it only as a tap."""
        if self.stage.is_first:
            return self._with_images(self.embed(rows), 0)
        return self.inbox.read_tap(0, rows)

    @property
    def all_keeps(self) -> list[tuple[Kept, ...]]:
        """What each layer keeps between passes."""
        return [block.keeps for block in self.blocks]

    @property
    def keeps(self) -> list[tuple[Kept, ...]]:
        """The same, with nothing for the layers of other stages."""
        return [kept if self.stage.holds(i) else () for i, kept in enumerate(self.all_keeps)]

    def with_ops(self, ops: Backend) -> Self:
        """The same layers, whose passes go through these ops."""
        twin = copy(self)
        twin.ops = ops
        return twin

    @property
    def max_overrun(self) -> int:
        """How many rows a step may have beyond its budget, to reach the end of a range."""
        return self.images.info.max_overrun if self.images else 0

    def forward(
        self, rows: Rows, caches: Sequence[LayerCaches], taps: Sequence[int] = ()
    ) -> Tensor:
        """Each row's hidden state after the final norm, concatenated with its state at each tap.

        It may call only the backend's ops, because the pass is recorded once and then replayed.
        A stage other than the last gives what the next one needs instead.
        """
        if not self.stage.is_last:
            return self.inbox.outgoing(*self.run_layers(rows, caches, self.inbox.taps))
        x, tapped = self.run_layers(rows, caches, taps)
        final = self.norm(self.ops, x)
        tapped |= {self.layers: x, FINAL: final}
        return self.ops.concat([final, *(tapped[tap] for tap in taps)]) if taps else final

    def run_layers(
        self,
        rows: Rows,
        caches: Sequence[LayerCaches],
        taps: Sequence[int] = (),
        end: int | None = None,
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The residual stream after the stage's layers, or before layer `end`, and the states at
        the taps before that.
        """
        first, tapped = self.stage.first, self.inbox.read(rows)
        x = tapped.pop(first) if first else self.inputs(rows)
        for layer in range(first, (self.stage.end or self.layers) if end is None else end):
            if layer in taps:
                tapped[layer] = x
            x = self._with_images(self.blocks[layer](self.ops, x, rows, caches[layer]), layer + 1)
        return x, tapped

    def compile(
        self, caches: Sequence[LayerCaches], max_rows: int, eager: bool, taps: Sequence[int] = ()
    ) -> Pass:
        """Record `forward` as a function of a batch. Each call overwrites the previous result."""
        return self._compile(lambda rows: self.forward(rows, caches, taps), max_rows, eager)

    def compile_unfinished(self, caches: Sequence[LayerCaches], max_rows: int, eager: bool) -> Pass:
        """Like `compile`, but the pass stops after the last mixer, before its projection.

        The caches are complete by then, so `finish` need run only on the rows that need logits.
        """

        def forward(rows: Rows) -> Tensor:
            layer, last = self._last_mixer()
            x, _ = self.run_layers(rows, caches, end=layer)
            return self.ops.concat([x, last.mix(self.ops, x, rows, caches[layer])])

        return self._compile(forward, max_rows, eager)

    def finish(self, unfinished: Tensor, rows: Sequence[int]) -> Tensor:
        """Complete some rows of a `compile_unfinished` pass, bit for bit as `forward` would."""
        picked, hidden = unfinished[list(rows)], self.hidden_size
        layer, last = self._last_mixer()
        x = last.finish(self.ops, picked[:, :hidden].contiguous(), picked[:, hidden:].contiguous())
        for block in self.blocks[layer + 1 :]:
            x = block(self.ops, x, None, ())  # Without a mixer, it reads neither rows nor caches.
        return self.norm(self.ops, x)

    def logits(self, states: Tensor, rows: Sequence[int]) -> Tensor:
        """A collective whose result is on rank 0. The next call, on any model, overwrites it."""
        if self.logit_scale != 1:
            states = states * self.logit_scale
        return self.shard.logits(self.ops, self.head, self.vocab_size, states, rows, self.logit_cap)

    def prepare(self, batch: Batch) -> None:  # noqa: B027
        """Runs before each pass, for work that cannot be recorded, as on the rope table."""

    def _with_images(self, x: Tensor, layer: int) -> Tensor:
        return self.images.enter(x, layer) if self.images else x

    def _last_mixer(self) -> tuple[int, MixerBlock]:
        return [(i, each) for i, each in enumerate(self.blocks) if isinstance(each, MixerBlock)][-1]

    def _compile(self, forward: Callable[[Rows], Tensor], max_rows: int, eager: bool) -> Pass:
        run = self.ops.compile(forward, max_rows, eager)
        if images := self.images:
            most = max_rows + images.info.max_overrun
            run = images.around(run, self.ops.compile(forward, most, eager=True))

        def prepared(batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
            self.prepare(batch)
            return run(batch, last_tokens)

        return prepared
