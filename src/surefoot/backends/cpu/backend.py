"""The ops, on the native kernels."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from surefoot.backends.cpu.isa import kernels
from surefoot.backends.cpu.recording import Recording
from surefoot.backends.cpu.threads import thread_cpus
from surefoot.backends.ops import (
    Activation,
    Adapter,
    Attention,
    Convolution,
    Experts,
    Join,
    KVCache,
    Matrix,
    Pass,
    Recurrent,
    RecurrentCache,
    Routing,
    Rows,
)
from surefoot.backends.ranks.group import Group, join_runs
from surefoot.backends.ranks.shared import SharedGroup
from surefoot.backends.side_by_side import SideBySide
from surefoot.backends.synchronous import FinishedDraws, fill_placeholders
from surefoot.backends.weights import LowRank, Quantized, Weight
from surefoot.core.batch import Batch, Replay
from surefoot.core.config import KVFormat, Precision, Quantization
from surefoot.core.draws import Draw, Drawn, Ranking, Report, Score

_GROUP_SIZE = 32
_WEIGHTS_PER_SLICE = 1 << 21  # Bounds the float32 copy that quantizing reads.


class CpuBackend:
    """Serves one thread at a time. `surefoot.backends.ops.Backend` describes the methods."""

    device = torch.device("cpu")
    asynchronous = False

    def __init__(
        self, precision: Precision, isa: str, threads: int, kv_format: KVFormat | None = None
    ) -> None:
        self.precision = precision
        self.kv_format = kv_format
        self.isa = isa
        self.threads = threads
        self._native = kernels(isa)
        self._machine = self._native.Machine(threads, thread_cpus(threads))
        self._format = self._native.Format[precision]
        self._kv_format = self._native.Format[kv_format or precision]
        self._adapter_rows = self._native.AdapterRows()
        self._recording: Recording | None = None
        self._logits = torch.empty(0, dtype=torch.float32)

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
        formats = self._native.Format
        if isinstance(weight, Quantized):
            scale_type = str(weight.scales.dtype).removeprefix("torch.")
            parts = {
                "format": formats[weight.kind],
                "values": _bytes(weight.values),
                "scale_format": formats["fp8" if scale_type.startswith("float8") else scale_type],
                "scales": _bytes(weight.scales),
                "group_size": weight.group_size,
                "zeros": _bytes(weight.zeros if weight.mins is None else weight.mins),
                "order": _array(weight.order),
                "output_scales": _array(weight.output_scales),
                "super_size": weight.super_size,
                "super_scales": _bytes(weight.super_scales),
                "super_mins": _bytes(weight.super_mins),
            }
        else:
            values = _bytes(weight.to(getattr(torch, self.precision)))
            parts = {"format": self._format, "values": values}
        return self._native.Matrix(
            self._machine,
            bias=None if bias is None else _array(bias.float()),
            activation=self._native.Activation[activation or "none"],
            gated=gated,
            leaves=leaves,
            **parts,
        )

    def quantize(self, weight: Tensor, kind: Quantization) -> Quantized:
        outputs, inputs = weight.shape
        values = torch.empty(outputs, inputs, dtype=torch.uint8)
        scales = torch.empty(outputs, -(-inputs // _GROUP_SIZE), dtype=torch.float16)
        bits = 4 if kind == "int4" else 8
        rows = max(1, _WEIGHTS_PER_SLICE // inputs)
        for part, *results in zip(*(t.split(rows) for t in (weight, values, scales)), strict=True):
            self._native.quantize(self._machine, _array(part.float()), bits, *map(_bytes, results))
        return Quantized(kind, values, scales, _GROUP_SIZE)

    def allow_adapters(self, matrices: Sequence[Matrix], max_rows: int) -> None:
        pass  # A recorded op looks up its rows' terms each time that it runs.

    def adapter(self, terms: Iterable[tuple[Matrix, LowRank]]) -> Adapter:
        adapter, dtype = self._native.Adapter(), getattr(torch, self.precision)
        for matrix, term in terms:
            adapter.add(matrix, self._format, *(_bytes(each.to(dtype)) for each in term))
        return adapter

    def select_adapters(self, runs: Sequence[tuple[Adapter | None, int]]) -> None:
        self._adapter_rows.select(runs)

    def to_int4(self, matrix: Matrix) -> Matrix:
        return matrix.to_int4(self._machine)

    def kv_cache(
        self, pages: int, kv_heads: int, head_dim: int, latent_dim: int = 0, quantized: bool = True
    ) -> KVCache:
        shape = kv_heads, head_dim, latent_dim or head_dim
        return self._native.KVCache(self._kv_format if quantized else self._format, pages, *shape)

    def recurrent_cache(self, layer: Recurrent, states: int, scratch: int) -> RecurrentCache:
        if isinstance(layer, Convolution):
            activation = self._native.Activation[layer.activation or "none"]
            weights = _array(layer.weight), _array(layer.bias)
            return self._native.Convolution(*weights, activation, states, scratch)
        if (layer.d is None) != (layer.rule == "delta"):
            raise ValueError("Mamba2's scan needs d, and the delta rule takes none.")
        shape = layer.heads, layer.key_heads, layer.key_dim, layer.value_dim
        vectors = map(_array, (layer.a, layer.dt_bias, layer.d))
        return self._native.LinearAttention(*shape, *vectors, *layer.dt_limits, states, scratch)

    def page_bytes(self, kv_heads: int, head_dim: int, latent_dim: int = 0) -> int:
        shape = kv_heads, head_dim, latent_dim or head_dim
        return int(self._native.KVCache.page_bytes(self._kv_format, *shape))

    def profile(self, worst_step: Callable[[], None]) -> None:
        return None

    def embed(
        self, table: Matrix, rows: Rows, scale: float = 1.0, first: int | None = None
    ) -> Tensor:
        return self._issue("embed", (rows.count, table.columns), table, rows, scale, first)

    def add_positions(self, x: Tensor, table: Matrix, rows: Rows) -> Tensor:
        return self._issue("add_positions", x.shape, x, table, rows)

    def feed(self, buffer: Tensor, rows: Rows) -> Tensor:
        return buffer if self._recording else buffer[: rows.count]

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        shape = len(parts[0]), sum(part.shape[1] for part in parts)
        return self._issue("concat", shape, [_array(part) for part in parts])

    def columns(self, x: Tensor, own: slice) -> Tensor:
        return self._issue("columns", (len(x), own.stop - own.start), x, own.start)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._issue("add", x.shape, x, y)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return self._issue("multiply", x.shape, x, y)

    def scale(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._issue("scale", x.shape, x, weight)

    def activate(self, x: Tensor, bias: Tensor, activation: Activation | None) -> Tensor:
        return self._issue(
            "activate", x.shape, x, bias, self._native.Activation[activation or "none"]
        )

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, groups: int = 1) -> Tensor:
        return self._issue("rms_norm", x.shape, x, weight, eps, groups)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._issue("layer_norm", x.shape, x, weight, bias, eps)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if isinstance(matrix, SideBySide):
            return matrix.linear(self, x, residual)
        return self._issue("linear", (len(x), matrix.width), x, matrix, residual)

    def linear_per_head(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        shape = len(x), len(matrices) * matrices[0].width
        return self._issue("linear_per_head", shape, x, matrices)

    def route(self, router_logits: Tensor, routing: Routing) -> Tensor:
        choice = routing.top_k, routing.renormalize, routing.scoring == "sigmoid", routing.bias
        groups = routing.groups, routing.top_groups
        scales = routing.scale, routing.expert_scales
        shape = len(router_logits), 2 * routing.top_k
        return self._issue("route", shape, router_logits, *choice, *groups, *scales)

    def experts(
        self,
        x: Tensor,
        routes: Tensor,
        experts: Experts,
        residual: Tensor | None = None,
        join: Join | None = None,
    ) -> Tensor:
        ups, downs = experts.ups, experts.downs
        if join:
            inner = len(x), routes.shape[1] // 2 * ups[0].width
            x, ups = join(self._issue("experts", inner, x, routes, ups, (), None)), ()
        return self._issue("experts", (len(x), downs[0].width), x, routes, ups, downs, residual)

    def sum_ranks(self, x: Tensor, group: Group) -> Tensor:
        if isinstance(group, SharedGroup):
            return self._issue("sum_ranks", x.shape, x, group.exchange)

        def through_torch(part: Any, out: Any) -> None:
            group.sum(torch.from_numpy(part), torch.from_numpy(out))

        return self._issue("call", x.shape, x, through_torch)

    def join_ranks(self, x: Tensor, group: Group, widths: Sequence[int], runs: int = 1) -> Tensor:
        shape = len(x), runs * sum(widths)
        if isinstance(group, SharedGroup):
            return self._issue("join_ranks", shape, x, group.exchange, widths, runs)

        def through_torch(part: Any, out: Any) -> None:
            join_runs(group, torch.from_numpy(part), widths, torch.from_numpy(out))

        return self._issue("call", shape, x, through_torch)

    def attention(self, qkv: Tensor, rows: Rows, cache: KVCache, layer: Attention) -> Tensor:
        rope = None if layer.rope is None else layer.rope.flatten(1)
        settings = layer.heads, layer.scale, layer.window, layer.skip, rope
        norms = layer.q_norm, layer.k_norm, layer.norm_eps
        options = layer.borrows, layer.sinks, bool(layer.latent_dim), layer.bidirectional
        arguments = *settings, *norms, *options, layer.position_bias
        shape = len(qkv), layer.heads * layer.value_dim
        return self._issue("attention", shape, qkv, rows, cache, *arguments)

    def convolve(self, x: Tensor, rows: Rows, cache: RecurrentCache) -> Tensor:
        return self._issue("convolve", x.shape, x, rows, cache)

    def convolve_blocks(self, x: Tensor, kernel: Tensor, adjustments: Tensor, size: int) -> Tensor:
        return self._issue("convolve_blocks", x.shape, x, kernel, adjustments, size)

    def linear_attention(
        self, qkv: Tensor, gates: Tensor, rows: Rows, cache: RecurrentCache
    ) -> Tensor:
        return self._issue("linear_attention", (len(qkv), cache.width), qkv, gates, rows, cache)

    def compile(self, forward: Callable[[Rows], Tensor], max_rows: int, eager: bool) -> Pass:
        rows, machine = self._native.Rows(), self._machine

        def call(batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
            rows.load(fill_placeholders(batch, last_tokens))
            return forward(rows)

        if eager:
            return call

        program = self._native.Program(self._adapter_rows)
        self._recording = Recording(program, max_rows)
        try:
            result = forward(rows)
        finally:
            self._recording = None

        def replay(batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
            rows.load(fill_placeholders(batch, last_tokens))
            program.run(machine, rows.count)
            return result[: rows.count]

        return replay

    def logits(
        self, states: Tensor, rows: Sequence[int], head: Matrix, cap: float | None = None
    ) -> Tensor:
        size = len(rows) * head.width
        if size > len(self._logits):  # Fresh memory for every step would cost a fault per page.
            self._logits = torch.empty(size, dtype=torch.float32)
        out = self._logits.numpy()[:size].reshape(len(rows), head.width)
        program = self._native.Program(self._adapter_rows)
        program.linear(states.numpy()[list(rows)], head, None, out)
        if cap:
            program.soft_cap(cap, out)
        program.run(self._machine, len(rows))
        return torch.from_numpy(out)

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> FinishedDraws:
        answers = self._native.draw(self._machine, logits.numpy(), draws) if draws else ()
        return FinishedDraws(
            [Drawn(a) if isinstance(a, int) else Drawn(a[0], Score(*a)) for a in answers]
        )

    def score(
        self, logits: Tensor, rows: Sequence[int], tokens: Sequence[int], report: Report
    ) -> list[Score | None]:
        answers = self._native.score(self._machine, logits.numpy(), rows, tokens, report)
        return [None if isinstance(answer, int) else Score(*answer) for answer in answers]

    def rank(self, logits: Tensor, draws: Sequence[Draw], count: int) -> list[Ranking]:
        answers = self._native.rank(self._machine, logits.numpy(), draws, count)
        return [Ranking(*answer) for answer in answers]

    def copy_slots(
        self, caches: Sequence[KVCache], sources: Sequence[int], targets: Sequence[int]
    ) -> None:
        self._native.copy_slots(self._machine, caches, sources, targets)

    def replay(self, caches: Sequence[RecurrentCache], replays: Sequence[Replay]) -> None:
        self._native.replay(self._machine, caches, replays)

    def progress(self) -> int:
        return int(self._machine.progress)

    def _issue(self, op: str, shape: Sequence[int], *arguments: Any) -> Tensor:
        """Add an op to the recording, or if there is none, run it at once."""
        recording = self._recording
        program = recording.program if recording else self._native.Program(self._adapter_rows)
        out = recording.buffer(shape[1]) if recording else torch.empty(*shape, dtype=torch.float32)
        arrays = (_array(value) if isinstance(value, Tensor) else value for value in arguments)
        getattr(program, op)(*arrays, _array(out))
        if not recording:
            program.run(self._machine, len(out))
        return out


def _array(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.detach().contiguous().numpy()


def _bytes(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    return _array(tensor.flatten().contiguous().view(torch.uint8).view(len(tensor), -1))
