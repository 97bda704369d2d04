"""Runs transformers' modules with the backend's ops in place of their heavy calls.

Each row goes in as a sequence of one token. So nothing but our attention can carry anything from
one row to another, whatever the model's code does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, handle_torch_function
from transformers import AttentionInterface, AttentionMaskInterface

from surefoot.backends.ops import Attention, Backend, KVCache, Matrix, Rows
from surefoot.models.generic.attention import Mask
from surefoot.models.layers.projections import JoinedExperts
from surefoot.models.shard import UNCUT, WHOLE, Cut, Shard

_NAME = "surefoot"
# On a CPU, torch computes these with vector code, but the end of a tensor with scalar code, whose
# last bit differs. Padding leaves no such end, so a row's bits do not depend on where it lies.
_PADDED = (
    *(torch.sigmoid, Tensor.sigmoid, functional.sigmoid, functional.logsigmoid),
    *(functional.silu, functional.gelu, functional.softplus, functional.mish, functional.elu),
)
_VECTOR_FLOATS = 32
_TRANSPOSE = vars(torch._C.TensorBase)["T"].__get__


class Linear(NamedTuple):
    matrix: Matrix
    outputs: int
    cut: Cut = UNCUT  # Of the outputs.


@dataclass
class Parts:
    """What stands for transformers' parameters and modules."""

    ops: Backend
    table: Tensor  # The weight of the token embedding.
    shard: Shard = WHOLE
    linears: dict[Tensor, Linear] = field(default_factory=dict)  # By their weights.
    experts: dict[nn.Module, JoinedExperts] = field(default_factory=dict)
    attentions: list[Attention] = field(default_factory=list)  # In the order of their calls.


def connect(network: Any) -> None:
    """Make its attention call the `Substitutes` that are active."""
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, Mask)
    for module in network.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = _NAME


def connect_experts(module: nn.Module) -> None:
    module.forward = partial(_experts, module)


def _attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return handle_torch_function(_attention, (), *args, **kwargs)


def _experts(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return handle_torch_function(_experts, (), module, *args, **kwargs)


class Substitutes(TorchFunctionMode):
    """Active for one pass. `embedded` is each row's entry of the token embedding."""

    def __init__(
        self, parts: Parts, embedded: Tensor, rows: Rows = None, caches: Sequence[KVCache] = ()
    ) -> None:
        self.parts, self.ops, self.shard = parts, parts.ops, parts.shard
        self.embedded, self.rows = embedded, rows
        self.layers: Iterator[tuple[Attention, KVCache]] = zip(
            parts.attentions, caches, strict=False
        )
        self._handlers: dict[object, Callable[..., Any]] = {
            functional.linear: self._linear,
            torch.addmm: self._addmm,
            _TRANSPOSE: _transposed,
            functional.embedding: self.embedding,
            _attention: self.attention,
            _experts: self.experts,
            **{each: partial(_padded, each) for each in _PADDED if self.ops.device.type == "cpu"},
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handlers.get(func, func)(*args, **kwargs or {})

    def multiply(self, x: Tensor, weight: Tensor, transposed: bool) -> Tensor | None:
        """None if the weight is not one of ours."""
        if (linear := self.parts.linears.get(weight)) is None:
            return None
        if not len(x):
            return x.new_empty(0, linear.outputs)
        return linear.cut.join(self.ops, self.ops.linear(x, linear.matrix))

    def embedding(self, ids: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if weight is self.parts.table:
            return self.embedded.view(*ids.shape, -1)
        return functional.embedding(ids, weight, *args, **kwargs)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
    ) -> tuple[Tensor, None]:
        whole, cache = next(self.layers)
        size, value_size = whole.head_dim, value.shape[-1]
        own, kv = (
            slice(r.start, r.stop) for r in self.shard.own_heads(whole.heads, whole.kv_heads)
        )
        heads = [query[:, own], key[:, kv], value[:, kv]]
        if query.shape[-1] != value_size:  # Zeros change neither the scores nor the values.
            heads = [functional.pad(each, (0, size - each.shape[-1])) for each in heads]
        sinks = None if options.get("s_aux") is None else options["s_aux"][own].contiguous()
        layer = replace(whole, heads=heads[0].shape[1], kv_heads=heads[1].shape[1], sinks=sinks)
        y = self.ops.attention(torch.cat(heads, 1).flatten(1).float(), self.rows, cache, layer)
        y = self.shard.cut_heads(whole.heads, whole.kv_heads, size).join(self.ops, y)
        return y.view(len(y), 1, whole.heads, size)[..., :value_size].contiguous(), None

    def experts(
        self, module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        routes = torch.cat([top_k_index.float(), top_k_weights.float()], 1)
        y = self.parts.experts[module](self.ops, _rows(hidden_states), routes)
        return y.view(hidden_states.shape)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if (y := self.multiply(_rows(input), weight, False)) is None:
            return functional.linear(input, weight, bias)
        y = y.view(*input.shape[:-1], y.shape[1])
        return y if bias is None else y + bias

    def _addmm(self, bias: Tensor, x: Tensor, weight: Tensor, **factors: Any) -> Tensor:
        """The linear layer of GPT-2 and its kin."""
        y = None if factors else self.multiply(_rows(x), weight, True)
        return torch.addmm(bias, x, weight, **factors) if y is None else y + bias


class _Transposed(NamedTuple):
    """Turns `x @ weight.T` into a call that `Substitutes` knows."""

    weight: Tensor

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)


def _transposed(tensor: Tensor) -> Tensor | _Transposed:
    return _Transposed(tensor) if isinstance(tensor, nn.Parameter) else tensor.T


def _rows(x: Tensor) -> Tensor:
    # Always a new view: a backend may keep a rounded copy with its result, which the model's code
    # may since have changed in place.
    return x.reshape(-1, x.shape[-1]).float().contiguous()


def _padded(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    flat, rest = x.contiguous().view(-1), -x.numel() % _VECTOR_FLOATS
    y = function(functional.pad(flat, (0, rest)) if rest else flat, *args, **kwargs)
    return y[: len(flat)].view(x.shape)
