"""The layers that families share. Each adds its result to `residual`, if one is given.

On a rank, a layer holds its shard of the matrices, and still returns the whole result.
"""

from dataclasses import dataclass

from torch import Tensor

from surefoot.backends.ops import Attention, Backend, Experts, Matrix, Routing, Rows
from surefoot.models.caches import Kept, LayerCaches, Paged
from surefoot.models.shard import WHOLE, Shard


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


@dataclass(frozen=True)
class SelfAttention:
    qkv: Matrix
    attention: Attention
    out: Matrix
    shard: Shard = WHOLE

    @property
    def keeps(self) -> tuple[Kept, ...]:
        return (Paged(self.attention.kv_heads, self.attention.head_dim, self.attention.window),)

    def __call__(
        self,
        ops: Backend,
        x: Tensor,
        rows: Rows,
        caches: LayerCaches,
        residual: Tensor | None = None,
    ) -> Tensor:
        return self.project(ops, self.attend(ops, x, rows, caches), residual)

    def attend(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        return ops.attention(ops.linear(x, self.qkv), rows, caches[0], self.attention)

    def project(self, ops: Backend, attended: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.shard.all_reduce(
            ops, ops.linear(attended, self.out, self.shard.on_rank_0(residual))
        )


@dataclass(frozen=True)
class Mlp:
    up: Matrix  # With its activation, and its gate if it has one.
    down: Matrix
    shard: Shard = WHOLE

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
        part = ops.linear(ops.linear(x, self.up), self.down, self.shard.on_rank_0(residual))
        return self.shard.all_reduce(ops, part)


@dataclass(frozen=True)
class Mixture:
    router: Matrix
    routing: Routing
    experts: Experts
    shard: Shard = WHOLE

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
        routes = ops.route(ops.linear(x, self.router), self.routing)
        part = ops.experts(x, routes, self.experts, self.shard.on_rank_0(residual))
        return self.shard.all_reduce(ops, part)


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: SelfAttention
    mlp_norm: Norm
    mlp: Mlp | Mixture

    def __call__(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        return self.finish(ops, x, self.attend(ops, x, rows, caches))

    def attend(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        return self.attention.attend(ops, self.attention_norm(ops, x), rows, caches)

    def finish(self, ops: Backend, x: Tensor, attended: Tensor) -> Tensor:
        """Everything after attention. It needs no KV, so it can run on a subset of the rows."""
        x = self.attention.project(ops, attended, residual=x)
        return self.mlp(ops, self.mlp_norm(ops, x), residual=x)
