"""The ops that models are written against, and that every backend provides.

Activations are float32 `[rows, width]`. Every op computes a row from that row alone, and attention
from its path alone, with the same bits for any batch and any number of threads. Ranks divide
outputs and heads, so the bits of one do not depend on how many others a matrix or a layer has.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from surefoot.backends.ranks.group import Group
from surefoot.backends.weights import LowRank, Quantized, Weight
from surefoot.core.batch import Batch, Replay
from surefoot.core.config import KVFormat, Precision, Quantization
from surefoot.core.draws import Draw, PendingDraws, Ranking, Report, Score

# "clamped_swiglu" is gpt-oss's: `g * sigmoid(1.702 * g)`, where `g` is `min(x, 7)`. What it gates
# is first clamped to ±7, and then increased by 1.
Activation = Literal["silu", "gelu_tanh", "gelu", "sigmoid", "relu2", "clamped_swiglu"]

# These belong to the backend that made them. Others only pass them back.
Matrix = Any
Adapter = Any
KVCache = Any  # Of one layer.
RecurrentCache = Any  # Of one `Recurrent` op.
Rows = Any  # A batch, in the backend's form.

MOST_LEAVES, LEAF_UNIT = 8, 128  # See `Backend.matrix`.
Join = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Attention:
    """One layer's attention. Heads are normed, and then rotated."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # Counts the row itself.
    # float32 [positions, 2, d / 2]: cosines and sines. Dimension i < d / 2 pairs with i + d / 2.
    rope: Tensor | None = None
    q_norm: Tensor | None = None  # float32 [head_dim]: the weights of an RMS norm per head.
    k_norm: Tensor | None = None
    norm_eps: float = 0.0
    skip: int = 0  # The first positions that no later row sees. A row always sees itself.
    borrows: bool = False  # It has only queries, and reads the KV that an earlier layer stored.
    # float32 [heads]: one more score for each head, unscaled. It joins the softmax, with no value.
    sinks: Tensor | None = None
    # Latent attention (MLA). Values have this size, and each also serves as the rest of its key, so
    # a query has a second part of this size. Those parts are neither normed nor rotated.
    latent_dim: int = 0
    # Whether it follows `Span.bidirectional`. A window still limits only how far back a row sees.
    bidirectional: bool = False
    # float32 [heads, 2 * reach + 1]: added to the scaled scores. Entry `reach + d` is for a key `d`
    # positions after its query. Keys that are further away take the first or the last entry.
    position_bias: Tensor | None = None

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim


@dataclass(frozen=True)
class Convolution:
    """A causal depthwise convolution over a row and its ancestors, with zeros before position 0."""

    weight: Tensor  # float32 [taps, channels]. The last tap multiplies the row itself.
    bias: Tensor | None = None
    activation: Activation | None = None

    @property
    def row_floats(self) -> int:
        return self.weight.shape[1]

    @property
    def state_floats(self) -> int:
        """The inputs of the last rows."""
        return (len(self.weight) - 1) * self.row_floats


@dataclass(frozen=True)
class LinearAttention:
    """The gated delta rule, or Mamba2's scan. Each head has a state S of `[key_dim, value_dim]`.

    With `dt = clamp(softplus(gate + dt_bias), *dt_limits)`, a row first multiplies S by
    `exp(a * dt)`, and then goes on by its rule:

    - "delta": q and k are divided by `sqrt(sum of squares + 1e-6)`, and q by `sqrt(key_dim)` too.
      S grows by `outer(k, sigmoid(b) * (v - k @ S))`, and the result is `q @ S`.
    - "mamba2", where q, k and v are its C, B and x: S grows by `outer(k, dt * v)`, and the result
      is `q @ S + d * v`.

    Every row takes this recurrence, in a prompt too, and S stays in float32. So the bits do not
    depend on where a prompt is cut into chunks.
    """

    rule: Literal["delta", "mamba2"]
    heads: int
    key_heads: int  # Head `i` takes the q and k of key head `i // (heads // key_heads)`.
    key_dim: int
    value_dim: int
    a: Tensor  # float32 [heads], and negative: `-exp(A_log)`.
    dt_bias: Tensor  # float32 [heads]
    d: Tensor | None = None  # float32 [heads], for "mamba2".
    dt_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def row_floats(self) -> int:
        """Its keys, values and gates."""
        return self.key_heads * self.key_dim + self.heads * (self.value_dim + 2)

    @property
    def state_floats(self) -> int:
        return self.heads * self.key_dim * self.value_dim


Recurrent = Convolution | LinearAttention


@dataclass(frozen=True)
class Routing:
    """How a row chooses its experts, and weighs them. Ties go to the lowest id."""

    top_k: int
    renormalize: bool  # Whether the chosen scores are divided by their sum plus 1e-20.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    bias: Tensor | None = None  # float32 [experts]. Added to the scores for the choice alone.
    # The experts form equal groups, ranked by the sum of their best two biased scores. Only the
    # experts of the `top_groups` best can be chosen.
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0  # Multiplies the weights, last.
    expert_scales: Tensor | None = None  # float32 [experts]. The same, for each expert.


@dataclass(frozen=True)
class Experts:
    """MLPs of one shape. Each of `ups` has its activation, and its gate if it has one."""

    ups: Sequence[Matrix]
    downs: Sequence[Matrix]


class DeviceMemory(NamedTuple):
    name: str  # Unique to the device.
    step: int  # The most bytes that the step took at once.
    total: int
    free: int  # Within the share that the engine may fill.


class Pass(Protocol):
    """A compiled forward pass. Its result lasts until the next call."""

    def __call__(self, batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
        """A negative token `~i` stands for `last_tokens[i]`, which is int32 and on the device."""


class Backend(Protocol):
    precision: Precision  # Of float matrices, and of the KV unless it has a format.
    kv_format: KVFormat | None
    isa: str  # What the bits depend on: the instruction set, or the kind of device.
    threads: int
    device: torch.device  # Where activations lie.
    # Whether calls only queue work on a device. Waiting for it is then costly, and rows are cheap.
    asynchronous: bool

    # Loading. The backend keeps no reference to the weights that it is given.

    def matrix(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gated: bool = False,
        leaves: Sequence[int] = (),
        whole_outputs: int = 0,
    ) -> Matrix:
        """Prepare `activation(x @ weight.T + bias)`.

        If gated, the first half of the outputs is the gate: `activation(gate) * rest`.

        `leaves` cuts a sum that ranks may share into 1, 2, 4 or 8 runs of these many columns, each
        a multiple of `LEAF_UNIT`. A leaf is summed from zero, and takes any `output_scales`. Leaves
        are added in pairs, as `Group.sum` adds ranks, and then come an adapter's term, the bias and
        the residual, each rounded to float32. So ranks that hold equal numbers of leaves get the
        bits of the whole matrix. Such a weight has no `order`, and is not an expert's.

        A rank that has only some outputs gives the number of all as `whole_outputs`. A backend may
        choose its order of adding by that, and never by the rank's own number.
        """

    def quantize(self, weight: Tensor, kind: Quantization) -> Quantized:
        """Round a float weight to symmetric integers in groups of 32."""

    def allow_adapters(self, matrices: Sequence[Matrix], max_rows: int) -> None:
        """Name the matrices that LoRA adapters may add to, before their passes are compiled."""

    def adapter(self, terms: Iterable[tuple[Matrix, LowRank]]) -> Adapter:
        """Prepare what one adapter adds to some of those matrices."""

    def select_adapters(self, runs: Sequence[tuple[Adapter | None, int]]) -> None:
        """From now on, each run of rows has its adapter in every op that multiplies by a matrix.

        The runs cover all rows, or there are none. A term is added before the bias and the
        activation, and a row without an adapter keeps its bits.
        """

    def to_int4(self, matrix: Matrix) -> Matrix:
        """A rounded copy of a float matrix, for a draft. It need not round as `quantize` does."""

    def kv_cache(
        self, pages: int, kv_heads: int, head_dim: int, latent_dim: int = 0, quantized: bool = True
    ) -> KVCache:
        """Reserve one layer's KV. Memory is taken as pages are first written.

        With a `kv_format`, each head's key and each head's value has its own scale: its largest
        magnitude over 127 or 448, rounded to bfloat16. So what is stored of a token depends on no
        other token. fp8 is e4m3, in which magnitudes below the smallest normal one become zero.
        If not `quantized`, it holds floats in any case: an image encoder's KV is not kept.
        """

    def recurrent_cache(self, layer: Recurrent, states: int, scratch: int) -> RecurrentCache:
        """Reserve slots for `states` states, and for the inputs of `scratch` draft rows.

        A tree keeps no state per node. A branch stores its inputs in its scratch slot, where its
        descendants and `replay` find them.
        """

    def page_bytes(self, kv_heads: int, head_dim: int, latent_dim: int = 0) -> int:
        """The size of one page of one layer."""

    def profile(self, worst_step: Callable[[], None]) -> DeviceMemory | None:
        """Run the step, and measure the device's memory. None, and no run, if it is the host's."""

    # The forward pass. Norm weights and rope tables are float32, on `device`.

    def embed(
        self, table: Matrix, rows: Rows, scale: float = 1.0, first: int | None = None
    ) -> Tensor:
        """Look up each row's token. A table can also serve `linear`, as a tied output layer.

        With `first`, the table is a shard that starts at that token, and other tokens give zeros.
        """

    def add_positions(self, x: Tensor, table: Matrix, rows: Rows) -> Tensor:
        """Add the table's entry for each row's position."""

    def feed(self, buffer: Tensor, rows: Rows) -> Tensor:
        """The start of `buffer`, as an activation. Its owner fills it before each pass.

        It is float32 `[max_rows, width]`, on `device`. The rest may hold anything.
        """

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Join activations side by side."""

    def columns(self, x: Tensor, own: slice) -> Tensor:
        """A copy of some neighbouring columns."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        """Element by element. If `y` has one column, that multiplies the whole row."""

    def scale(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x * weight`, where `weight` is a vector like a norm's."""

    def activate(self, x: Tensor, bias: Tensor, activation: Activation | None) -> Tensor:
        """`activation(x + bias)`, where `bias` is a vector like a norm's weights."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, groups: int = 1) -> Tensor:
        """Each of `groups` equal parts of a row is normed by itself. `weight` spans them all."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor: ...

    def linear_per_head(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        """Multiply each head of a row by its own matrix. Those are of floats, and of one shape."""

    def route(self, router_logits: Tensor, routing: Routing) -> Tensor:
        """`[rows, 2 * top_k]`: the ids of each row's experts, best first, and then their weights.

        The ids are valid even if the logits are not finite.
        """

    def experts(
        self,
        x: Tensor,
        routes: Tensor,
        experts: Experts,
        residual: Tensor | None = None,
        join: Join | None = None,
    ) -> Tensor:
        """The weighted sum of the experts that `route` has chosen.

        `join` turns the results of the ups into the inputs of the downs, and changes no bits by
        being there. In both, a row has those of its experts side by side, in its route's order.
        """

    def sum_ranks(self, x: Tensor, group: Group) -> Tensor:
        """Add up all ranks' `x`, as `Group.sum` does. Waiting for them is not progress."""

    def join_ranks(self, x: Tensor, group: Group, widths: Sequence[int], runs: int = 1) -> Tensor:
        """All ranks' `x` side by side (all-gather). Each of a row's equal `runs` is joined apart.

        `widths` has each rank's width of one run.
        """

    def attention(self, qkv: Tensor, rows: Rows, cache: KVCache, layer: Attention) -> Tensor:
        """Store each row's keys and values, and attend to its path.

        `qkv` holds all query heads, then all key heads, then all value heads. With a
        `latent_dim`, the second parts of all query heads follow.
        """

    def convolve(self, x: Tensor, rows: Rows, cache: RecurrentCache) -> Tensor:
        """Apply the `Convolution` that the cache was made for."""

    def convolve_blocks(self, x: Tensor, kernel: Tensor, adjustments: Tensor, size: int) -> Tensor:
        """A causal depthwise convolution inside each block of `size` rows. It keeps no state.

        `kernel` is float32 `[taps, width]`, and tap `t` multiplies the row `t` before. A row's
        `adjustments`, `[taps, groups]`, are added to it: each to an equal part of the channels.
        """

    def linear_attention(
        self, qkv: Tensor, gates: Tensor, rows: Rows, cache: RecurrentCache
    ) -> Tensor:
        """Apply the `LinearAttention` that the cache was made for. Gives all heads' results.

        `qkv` holds the q of all key heads, then their k, then the v of all heads. `gates` holds
        each head's gate and then, for the delta rule, each head's b.
        """

    def compile(self, forward: Callable[[Rows], Tensor], max_rows: int, eager: bool) -> Pass:
        """Turn a forward pass, made of the ops above alone, into a function of a batch.

        Unless eager, it may be recorded once and replayed.
        """

    # Around the forward pass.

    def logits(
        self, states: Tensor, rows: Sequence[int], head: Matrix, cap: float | None = None
    ) -> Tensor:
        """Apply the output layer to some rows. A result lasts until the next call.

        `states` may be a slice of a result's columns. A `cap` gives `cap * tanh(logits / cap)`.
        """

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> PendingDraws: ...

    def score(
        self, logits: Tensor, rows: Sequence[int], tokens: Sequence[int], report: Report
    ) -> list[Score | None]:
        """Score a known token after each row, raw. None where the logits are not finite."""

    def rank(self, logits: Tensor, draws: Sequence[Draw], count: int) -> list[Ranking]: ...

    def copy_slots(
        self, caches: Sequence[KVCache], sources: Sequence[int], targets: Sequence[int]
    ) -> None: ...

    def replay(self, caches: Sequence[RecurrentCache], replays: Sequence[Replay]) -> None:
        """Each state gets the bits that a chain of those rows would have left."""

    def progress(self) -> int:
        """A count that rises with every op. Any thread may read it at any time."""
