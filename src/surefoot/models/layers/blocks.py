"""The layers that families share. Each adds its result to `residual`, if one is given.

A block is a mixer, which is attention or a recurrent layer, and then a feed-forward part. On a
rank, a layer holds its shard of the matrices, and still returns the whole result.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from surefoot.backends.ops import Attention, Backend, Matrix, Routing, Rows
from surefoot.models.caches import Kept, LayerCaches, Paged
from surefoot.models.layers.projections import JoinedExperts, Projection


@dataclass(frozen=True)
class Norm:
    """An RMS norm or, with a bias, a layer norm."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        if self.bias is None:
            return ops.rms_norm(x, self.weight, self.eps)
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


class Mixer(ABC):
    """The part of a block in which a row reads earlier rows."""

    out: Projection

    @property
    @abstractmethod
    def keeps(self) -> tuple[Kept, ...]: ...

    @abstractmethod
    def mix(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        """Everything before the output projection. `caches` matches `keeps`."""

    def project(self, ops: Backend, mixed: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.out(ops, mixed, residual)

    def __call__(
        self,
        ops: Backend,
        x: Tensor,
        rows: Rows,
        caches: LayerCaches,
        residual: Tensor | None = None,
    ) -> Tensor:
        return self.project(ops, self.mix(ops, x, rows, caches), residual)


@dataclass(frozen=True)
class SelfAttention(Mixer):
    qkv: Matrix
    attention: Attention
    out: Projection
    output_gate: Matrix | None = None  # With its activation.

    @property
    def keeps(self) -> tuple[Kept, ...]:
        return (Paged(self.attention.kv_heads, self.attention.head_dim, self.attention.window),)

    def mix(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        attended = ops.attention(ops.linear(x, self.qkv), rows, caches[0], self.attention)
        if self.output_gate is None:
            return attended
        return ops.multiply(attended, ops.linear(x, self.output_gate))


@dataclass(frozen=True)
class Mlp:
    up: Matrix  # With its activation, and its gate if it has one.
    down: Projection

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down(ops, ops.linear(x, self.up), residual)


@dataclass(frozen=True)
class Mixture:
    router: Matrix
    routing: Routing
    experts: JoinedExperts
    shared: Mlp | None = None  # An expert that every row takes.
    shared_gate: Matrix | None = None  # Its one output weighs the shared expert, which has no bias.
    latent: tuple[Matrix, Matrix] | None = None  # Into the routed experts' own width, and back.

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.shared is not None:
            inner = ops.linear(x, self.shared.up)
            if self.shared_gate is not None:
                inner = ops.multiply(inner, ops.linear(x, self.shared_gate))
            residual = self.shared.down(ops, inner, residual)
        routes = ops.route(ops.linear(x, self.router), self.routing)
        if self.latent is None:
            return self.experts(ops, x, routes, residual)
        into, back = self.latent
        return ops.linear(self.experts(ops, ops.linear(x, into), routes), back, residual)


@dataclass(frozen=True)
class MixerBlock:
    """A block without a feed-forward part."""

    mixer_norm: Norm
    mixer: Mixer

    @property
    def keeps(self) -> tuple[Kept, ...]:
        return self.mixer.keeps

    def __call__(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        return self.finish(ops, x, self.mix(ops, x, rows, caches))

    def mix(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        return self.mixer.mix(ops, self.mixer_norm(ops, x), rows, caches)

    def finish(self, ops: Backend, x: Tensor, mixed: Tensor) -> Tensor:
        """Everything after `mix`. It needs no cache, so it can run on a subset of the rows."""
        return self.mixer.project(ops, mixed, residual=x)


@dataclass(frozen=True)
class Block(MixerBlock):
    mlp_norm: Norm
    mlp: Mlp | Mixture

    def finish(self, ops: Backend, x: Tensor, mixed: Tensor) -> Tensor:
        x = super().finish(ops, x, mixed)
        return self.mlp(ops, self.mlp_norm(ops, x), residual=x)


@dataclass(frozen=True)
class ParallelBlock(Block):
    """The feed-forward part reads the block's input, as the mixer does."""

    def finish(self, ops: Backend, x: Tensor, mixed: Tensor) -> Tensor:
        return self.mlp(ops, self.mlp_norm(ops, x), self.mixer.project(ops, mixed, residual=x))


@dataclass(frozen=True)
class SandwichBlock(Block):
    """Each part's output is normed too, before it joins the residual stream."""

    attended_norm: Norm
    mlp_output_norm: Norm

    def finish(self, ops: Backend, x: Tensor, mixed: Tensor) -> Tensor:
        x = ops.add(x, self.attended_norm(ops, self.mixer.project(ops, mixed)))
        return ops.add(x, self.mlp_output_norm(ops, self.mlp(ops, self.mlp_norm(ops, x))))


@dataclass(frozen=True)
class FeedForwardBlock:
    """A block without a mixer."""

    mlp_norm: Norm
    mlp: Mlp | Mixture

    @property
    def keeps(self) -> tuple[Kept, ...]:
        return ()

    def __call__(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        return self.mlp(ops, self.mlp_norm(ops, x), residual=x)


AnyBlock = MixerBlock | FeedForwardBlock
