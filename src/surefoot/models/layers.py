"""The layers that families share. Each adds its result to `residual`, if one is given."""

from dataclasses import dataclass

from torch import Tensor

from surefoot.backends.ops import Attention, Backend, Experts, KVCache, Matrix, Rows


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

    def __call__(
        self, ops: Backend, x: Tensor, rows: Rows, cache: KVCache, residual: Tensor | None = None
    ) -> Tensor:
        attended = ops.attention(ops.linear(x, self.qkv), rows, cache, self.attention)
        return ops.linear(attended, self.out, residual)


@dataclass(frozen=True)
class Mlp:
    up: Matrix  # With its activation, and its gate if it has one.
    down: Matrix

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.linear(ops.linear(x, self.up), self.down, residual)


@dataclass(frozen=True)
class Mixture:
    router: Matrix
    experts: Experts

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.experts(x, ops.linear(x, self.router), self.experts, residual)


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: SelfAttention
    mlp_norm: Norm
    mlp: Mlp | Mixture

    def __call__(self, ops: Backend, x: Tensor, rows: Rows, cache: KVCache) -> Tensor:
        x = self.attention(ops, self.attention_norm(ops, x), rows, cache, residual=x)
        return self.mlp(ops, self.mlp_norm(ops, x), residual=x)
