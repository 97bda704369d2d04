"""Mixers that keep one state for a sequence, where attention keeps KV for every token."""

from dataclasses import dataclass

from torch import Tensor

from surefoot.backends.ops import Activation, Backend, Convolution, LinearAttention, Matrix, Rows
from surefoot.models.caches import Kept, LayerCaches
from surefoot.models.layers.blocks import Mixer, Norm
from surefoot.models.layers.projections import Projection
from surefoot.models.loader import Loader


@dataclass(frozen=True)
class GatedLinearAttention(Mixer):
    """A gated delta net or a Mamba2 layer, by the rule of its `attention`."""

    qkv: Matrix
    gates: Matrix
    output_gate: Matrix  # With its activation.
    convolution: Convolution
    attention: LinearAttention
    norm: Norm
    out: Projection
    # Of ranks that share a group of Mamba2's heads, each computes all and keeps these results.
    kept: slice | None = None

    @property
    def keeps(self) -> tuple[Kept, ...]:
        return self.convolution, self.attention

    def mix(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        qkv, gates = ops.linear(x, self.qkv), ops.linear(x, self.gates)
        output_gate = ops.linear(x, self.output_gate)
        y = ops.linear_attention(ops.convolve(qkv, rows, caches[0]), gates, rows, caches[1])
        weight, eps = self.norm.weight, self.norm.eps
        if self.attention.rule == "mamba2":  # It gates first, and then norms each group of heads.
            y = ops.rms_norm(ops.multiply(y, output_gate), weight, eps, self.attention.key_heads)
            return ops.columns(y, self.kept) if self.kept else y
        return ops.multiply(ops.rms_norm(y, weight, eps, self.attention.heads), output_gate)


@dataclass(frozen=True)
class ShortConvolution(Mixer):
    """`c * convolution(b * x)`, where all three are projections of the row."""

    b: Matrix
    c: Matrix
    x: Matrix
    convolution: Convolution
    out: Projection

    @property
    def keeps(self) -> tuple[Kept, ...]:
        return (self.convolution,)

    def mix(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        gated = ops.multiply(ops.linear(x, self.b), ops.linear(x, self.x))
        return ops.multiply(ops.convolve(gated, rows, caches[0]), ops.linear(x, self.c))


def load_convolution(
    load: Loader,
    name: str,
    channels: int,
    taps: int,
    own: Tensor,
    *,
    bias: bool = False,
    activation: Activation | None = None,
) -> Convolution:
    """The channels `own` of a depthwise Conv1d, in that order."""
    weight = load.vector(f"{name}.weight", channels, 1, taps)[own, 0].T.contiguous()
    return Convolution(
        weight, load.vector(f"{name}.bias", channels)[own] if bias else None, activation
    )


def load_decay(load: Loader, name: str, heads: int, own: Tensor) -> tuple[Tensor, Tensor]:
    """The `a` and `dt_bias` of the heads `own`."""
    a = -load.vector(f"{name}.A_log", heads).exp()
    return a[own], load.vector(f"{name}.dt_bias", heads)[own]
