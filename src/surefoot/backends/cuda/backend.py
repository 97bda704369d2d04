"""The ops, on the Triton kernels."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from surefoot.backends.cuda import attention, matmul, recurrent, sampler
from surefoot.backends.cuda.adapters import Adapter, Adapters
from surefoot.backends.cuda.attention import KVCache
from surefoot.backends.cuda.device import Device
from surefoot.backends.cuda.experts import FusedExperts, PerHead, route
from surefoot.backends.cuda.graphs import GraphRunner
from surefoot.backends.cuda.kernels import rowwise as kernels
from surefoot.backends.cuda.matrix import Layout, Matrix, Sums, pack, unpack_floats
from surefoot.backends.cuda.metadata import Field, Rows
from surefoot.backends.cuda.quantize import quantize
from surefoot.backends.cuda.rowwise import launch_tiles, rounded, with_rounded_copy
from surefoot.backends.cuda.self_check import (
    check_attention,
    check_batch_invariance,
    check_recurrent,
    retry_without_overlap,
)
from surefoot.backends.ops import (
    Activation,
    Attention,
    DeviceMemory,
    Experts,
    Join,
    Pass,
    Recurrent,
    Routing,
)
from surefoot.backends.ranks.group import Group, join_runs
from surefoot.backends.side_by_side import SideBySide
from surefoot.backends.weights import LowRank, Quantized, Weight
from surefoot.core.batch import Replay, Span
from surefoot.core.config import KVFormat, Precision, Quantization
from surefoot.core.draws import Draw, Ranking, Report, Score

DEFAULT_UTILIZATION = 0.9


class CudaBackend:
    """Serves one thread at a time. `surefoot.backends.ops.Backend` describes the methods.

    Ops only put work into the device's queue. The host waits when it needs an answer.
    """

    threads = 1
    asynchronous = True

    def __init__(
        self,
        precision: Precision,
        device: Device,
        utilization: float = DEFAULT_UTILIZATION,
        self_check: bool = False,
        kv_format: KVFormat | None = None,
    ) -> None:
        """With `self_check`, attention, recurrent layers, each pass and the output layer are
        checked before their first use, which also compiles them. The checks overwrite the first
        slot of the KV.
        """
        self.precision = precision
        self.kv_format = kv_format
        self.isa = device.name
        self.device = device.torch_device
        self._device = device
        self._utilization = utilization
        self._self_check = self_check
        self._checked_heads: set[tuple[int, int]] = set()
        self._recurrent_shapes: set[tuple[object, ...]] = set()
        self._checked_outputs: set[Layout] = set()
        self._dtype: torch.dtype = getattr(torch, precision)
        self._fused_experts: dict[int, FusedExperts] = {}  # By the id of their `Experts`.
        self._per_head: dict[int, PerHead] = {}  # By the id of their matrices.
        self._adapters = Adapters(device, self._dtype)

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
        with self._device.guard():
            sums = Sums(tuple(leaves), whole_outputs or weight.shape[0])
            return pack(weight, bias, activation, gated, sums, self._dtype, self._device)

    def quantize(self, weight: Tensor, kind: Quantization) -> Quantized:
        with self._device.guard():
            return quantize(weight, kind, self.device)

    def allow_adapters(self, matrices: Sequence[Matrix], max_rows: int) -> None:
        with self._device.guard():
            self._adapters.allow(matrices, max_rows)

    def adapter(self, terms: Iterable[tuple[Matrix, LowRank]]) -> Adapter:
        with self._device.guard():
            return self._adapters.pack(terms)

    def select_adapters(self, runs: Sequence[tuple[Adapter | None, int]]) -> None:
        with self._device.guard():
            self._adapters.select(runs)

    def to_int4(self, matrix: Matrix) -> Matrix:
        (weight, bias), layout = unpack_floats(matrix), matrix.layout
        rounded = self.quantize(weight, "int4")
        options = layout.activation, layout.gated, matrix.sums
        with self._device.guard():
            return pack(rounded, bias, *options, self._dtype, self._device)

    def kv_cache(
        self, pages: int, kv_heads: int, head_dim: int, latent_dim: int = 0, quantized: bool = True
    ) -> KVCache:
        device, sizes = self._device, (head_dim, latent_dim)
        kv_format = self.kv_format if quantized else None
        with device.guard():
            if self._self_check and sizes not in self._checked_heads:
                self._checked_heads.add(sizes)
                plain = CudaBackend(self.precision, device, kv_format=kv_format)
                retry_without_overlap(device, partial(check_attention, plain, *sizes))
            return attention.new_cache(device, self._dtype, kv_format, pages, kv_heads, *sizes)

    def recurrent_cache(self, layer: Recurrent, states: int, scratch: int) -> recurrent.States:
        with self._device.guard():
            cache = recurrent.new_states(self._device, layer, states, scratch)
            if self._self_check and cache.shape not in self._recurrent_shapes:
                plain = CudaBackend(self.precision, self._device)
                retry_without_overlap(self._device, partial(check_recurrent, plain, layer))
            self._recurrent_shapes.add(cache.shape)
            return cache

    def page_bytes(self, kv_heads: int, head_dim: int, latent_dim: int = 0) -> int:
        shape = kv_heads, head_dim, latent_dim
        empty = attention.new_cache(self._device, self._dtype, self.kv_format, 0, *shape)
        return sum(tensor.stride(0) * tensor.itemsize for tensor in empty.tensors)

    def profile(self, worst_step: Callable[[], None]) -> DeviceMemory | None:
        with self._device.guard():
            memory = self._device.profile(worst_step, self._utilization)
        # That step has run every self-check. The graphs that serve are captured after it, so they
        # use kernel overlap only if all checks have passed with it.
        self._self_check = False
        return memory

    def embed(
        self, table: Matrix, rows: Rows, scale: float = 1.0, first: int | None = None
    ) -> Tensor:
        return matmul.embedding(self._device, table, rows, Field.TOKEN, first or 0, scale)

    def add_positions(self, x: Tensor, table: Matrix, rows: Rows) -> Tensor:
        return matmul.embedding(self._device, table, rows, Field.POSITION, residual=x)

    def feed(self, buffer: Tensor, rows: Rows) -> Tensor:
        return buffer[: rows.padded]

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        out = self._device.empty(len(parts[0]), sum(part.shape[1] for part in parts))
        self._device.enqueue(partial(torch.cat, out=out), list(parts), 1)
        return out

    def columns(self, x: Tensor, own: slice) -> Tensor:
        out = self._device.empty(len(x), own.stop - own.start)
        self._device.enqueue(out.copy_, x[:, own])
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._add(x, y, y.shape[1], None)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return self._multiply(x, y, y.shape[1])

    def scale(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._multiply(x, weight, 0)

    def activate(self, x: Tensor, bias: Tensor, activation: Activation | None) -> Tensor:
        return self._add(x, bias, 0, activation)

    def sum_ranks(self, x: Tensor, group: Group) -> Tensor:
        out = torch.empty_like(x)
        self._device.enqueue(group.sum, x, out)
        return out

    def join_ranks(self, x: Tensor, group: Group, widths: Sequence[int], runs: int = 1) -> Tensor:
        out = self._device.empty(len(x), runs * sum(widths))
        self._device.enqueue(join_runs, group, x, widths, out)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, groups: int = 1) -> Tensor:
        return self._norm(x, weight, None, eps, groups)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._norm(x, weight, bias, eps, 1)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if isinstance(matrix, SideBySide):
            return matrix.linear(self, x, residual)
        return self._linear(x, matrix, residual)

    def linear_per_head(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        if id(matrices) not in self._per_head:  # In the pass that precedes any capture.
            self._per_head[id(matrices)] = PerHead(self._device, matrices)
        return self._per_head[id(matrices)](rounded(self._device, x, self._dtype), self._adapters)

    def route(self, router_logits: Tensor, routing: Routing) -> Tensor:
        return route(self._device, router_logits, routing)

    def experts(
        self,
        x: Tensor,
        routes: Tensor,
        experts: Experts,
        residual: Tensor | None = None,
        join: Join | None = None,
    ) -> Tensor:
        if id(experts) not in self._fused_experts:  # In the pass that precedes any capture.
            self._fused_experts[id(experts)] = FusedExperts(self._device, experts, self._dtype)
        return self._fused_experts[id(experts)](x, routes, residual, self._adapters, join)

    def attention(self, qkv: Tensor, rows: Rows, cache: KVCache, layer: Attention) -> Tensor:
        return attention.attend(self._device, self._dtype, qkv, rows, cache, layer)

    def convolve(self, x: Tensor, rows: Rows, cache: recurrent.ConvolutionStates) -> Tensor:
        return cache(x, rows)

    def convolve_blocks(self, x: Tensor, kernel: Tensor, adjustments: Tensor, size: int) -> Tensor:
        out = torch.empty_like(x)
        arguments = x, kernel, adjustments, size, out, with_rounded_copy(out, self._dtype)
        taps, group = len(kernel), kernel.numel() // adjustments.shape[1]
        launch_tiles(
            self._device, kernels.convolve_blocks, x.shape, *arguments, TAPS=taps, GROUP=group
        )
        return out

    def linear_attention(
        self, qkv: Tensor, gates: Tensor, rows: Rows, cache: recurrent.LinearAttentionStates
    ) -> Tensor:
        return cache(qkv, gates, rows)

    def compile(self, forward: Callable[[Rows], Tensor], max_rows: int, eager: bool) -> Pass:
        has_states = bool(self._recurrent_shapes)
        new_runner = partial(GraphRunner, self._device, forward, max_rows, eager, has_states)

        def checked() -> Pass:
            run = new_runner()  # Again for a retry, since graphs capture the overlap setting.
            check_batch_invariance(self, "a pass", lambda n: run([Span([0], 0, [0])] * n), max_rows)
            return run

        new_pass = partial(retry_without_overlap, self._device, checked)
        new_eager = partial(GraphRunner, self._device, forward, max_rows, True, has_states)
        with self._device.guard():
            return self._adapters.compile(new_pass if self._self_check else new_runner, new_eager)

    def logits(
        self, states: Tensor, rows: Sequence[int], head: Matrix, cap: float | None = None
    ) -> Tensor:
        with self._device.guard():
            if not rows:
                return self._device.empty(0, head.layout.width)
            assert min(rows) >= 0 and max(rows) < len(states)
            if self._self_check and head.layout not in self._checked_outputs:
                self._checked_outputs.add(head.layout)
                check = partial(check_batch_invariance, self, "the output layer")
                retry_without_overlap(
                    self._device, lambda: check(lambda n: self.logits(states, [0] * n, head, cap))
                )
            logits = self._linear(states, head, picks=self._device.upload(array("i", rows)))
            if cap:
                launch_tiles(self._device, kernels.soft_cap, logits.shape, logits, float(cap))
            return logits

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> sampler.QueuedDraws:
        with self._device.guard():
            return sampler.draw(self._device, logits, draws)

    def score(
        self, logits: Tensor, rows: Sequence[int], tokens: Sequence[int], report: Report
    ) -> list[Score | None]:
        with self._device.guard():
            return sampler.score(self._device, logits, rows, tokens, report)

    def rank(self, logits: Tensor, draws: Sequence[Draw], count: int) -> list[Ranking]:
        with self._device.guard():
            return sampler.rank(self._device, logits, draws, count)

    def copy_slots(
        self, caches: Sequence[KVCache], sources: Sequence[int], targets: Sequence[int]
    ) -> None:
        with self._device.guard():
            if sources:
                attention.copy_slots(self._device, caches, sources, targets)

    def replay(self, caches: Sequence[recurrent.States], replays: Sequence[Replay]) -> None:
        with self._device.guard():
            if caches and replays:
                recurrent.replay(self._device, caches, replays)

    def progress(self) -> int:
        return self._device.progress

    def _linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, picks: Tensor | None = None
    ) -> Tensor:
        read = partial(rounded, self._device, x, self._dtype, picks=picks)
        inputs, addend = read(orders=matrix.order), None
        if self._adapters.add_to(matrix):
            addend = self._adapters.addend(inputs if matrix.order is None else read(), matrix)
        return matmul.linear(self._device, inputs, matrix, residual, addend)

    def _add(self, x: Tensor, y: Tensor, y_stride: int, activation: Activation | None) -> Tensor:
        out = torch.empty_like(x)
        launch_tiles(self._device, kernels.add, x.shape, x, y, y_stride, out, ACTIVATION=activation)
        return out

    def _multiply(self, x: Tensor, y: Tensor, y_stride: int) -> Tensor:
        out = torch.empty_like(x)
        arguments = x, y, y_stride, out, with_rounded_copy(out, self._dtype)
        launch_tiles(self._device, kernels.multiply, x.shape, *arguments, PER_ROW=y_stride == 1)
        return out

    def _norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, groups: int
    ) -> Tensor:
        out, shape = torch.empty_like(x), (len(x) * groups, x.shape[1] // groups)
        arguments = x, weight, bias, float(eps), out, with_rounded_copy(out, self._dtype)
        launch_tiles(self._device, kernels.norm, shape, *arguments, whole_rows=True, GROUPS=groups)
        return out
