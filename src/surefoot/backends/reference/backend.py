"""The ops in plain torch: slow, and the oracle for every other backend.

Each op computes in float64 and rounds its result to float32, which hides the order of torch's sums.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.backends.dequantize import dequantize
from surefoot.backends.ops import (
    Activation,
    Attention,
    Convolution,
    Experts,
    Join,
    Pass,
    Recurrent,
    Routing,
)
from surefoot.backends.ranks.group import Group, add_in_pairs, join_runs
from surefoot.backends.reference.recurrent import States
from surefoot.backends.reference.sampler import best_first, draw_token, rank_tokens, score_token
from surefoot.backends.side_by_side import SideBySide
from surefoot.backends.synchronous import FinishedDraws, fill_placeholders
from surefoot.backends.weights import LowRank, Quantized, Weight
from surefoot.core.batch import PAGE_SIZE, Batch, Replay, Span
from surefoot.core.config import KVFormat, Precision, Quantization
from surefoot.core.draws import (
    Draw,
    Ranking,
    Report,
    Score,
)

_ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "relu2": lambda x: x.relu().square(),
    "clamped_swiglu": lambda x: x.clamp(max=7) * (1.702 * x.clamp(max=7)).sigmoid(),
}


@dataclass(frozen=True, eq=False)
class _Matrix:
    weight: Tensor  # Inputs are rounded to its dtype.
    order: Tensor | None
    bias: Tensor | None
    activation: Activation | None
    gated: bool
    leaves: Sequence[int]


_Adapter = dict[_Matrix, LowRank]


@dataclass(frozen=True)
class _Rows:
    tokens: Tensor
    positions: Tensor
    # Each row's KV slots, from position 0 to its own or to the end of its bidirectional range.
    paths: list[Tensor]
    window_paths: list[Tensor]  # The same, for layers with a window.
    batch: Batch

    @property
    def rope_positions(self) -> Tensor:
        shifts = [span.rope_shift for span in self.batch for _ in range(span.rows)]
        return self.positions - torch.tensor(shifts)


class ReferenceBackend:
    isa = "reference"
    device = torch.device("cpu")
    asynchronous = False

    def __init__(self, precision: Precision, kv_format: KVFormat | None = None) -> None:
        self.precision = precision
        self.kv_format = kv_format
        self.threads = torch.get_num_threads()
        self._dtype: torch.dtype = getattr(torch, precision)
        # An 8-bit KV is kept as the floats that it stands for, so here it saves no memory.
        self._kv_dtype = torch.float32 if kv_format else self._dtype
        self._adapters: list[_Adapter] = []  # Of each row.
        self._progress = 0

    def matrix(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gated: bool = False,
        leaves: Sequence[int] = (),
        whole_outputs: int = 0,
    ) -> _Matrix:
        self._progress += 1
        if isinstance(weight, Quantized):
            order = None if weight.order is None else weight.order.long()
            dense = dequantize(weight)
        else:
            order, dense = None, weight.to(self._dtype, copy=True)
        bias = None if bias is None else bias.to(torch.float32, copy=True)
        return _Matrix(dense, order, bias, activation, gated, leaves)

    def quantize(self, weight: Tensor, kind: Quantization) -> Quantized:
        middle = 8 if kind == "int4" else 128
        outputs, inputs = weight.shape
        groups = functional.pad(weight.float(), (0, -inputs % 32)).reshape(outputs, -1, 32)
        scales = (groups.abs().amax(-1) / (middle - 1)).half()
        steps = (groups / scales[..., None]).nan_to_num(0).round().clamp(-middle, middle - 1)
        values = (steps + middle).to(torch.uint8).reshape(outputs, -1)[:, :inputs]
        return Quantized(kind, values.contiguous(), scales, group_size=32)

    def allow_adapters(self, matrices: Sequence[_Matrix], max_rows: int) -> None:
        pass

    def adapter(self, terms: Iterable[tuple[_Matrix, LowRank]]) -> _Adapter:
        return {m: LowRank(*(each.to(self._dtype, copy=True) for each in t)) for m, t in terms}

    def select_adapters(self, runs: Sequence[tuple[_Adapter | None, int]]) -> None:
        self._adapters = [adapter or {} for adapter, count in runs for _ in range(count)]

    def to_int4(self, matrix: _Matrix) -> _Matrix:
        weight = self.quantize(matrix.weight, "int4")
        return self.matrix(
            weight,
            matrix.bias,
            activation=matrix.activation,
            gated=matrix.gated,
            leaves=matrix.leaves,
        )

    def kv_cache(
        self, pages: int, kv_heads: int, head_dim: int, latent_dim: int = 0, quantized: bool = True
    ) -> Tensor:
        width = head_dim + (latent_dim or head_dim)  # A key, and then its value.
        dtype = self._kv_dtype if quantized else self._dtype
        cache = torch.empty(pages * PAGE_SIZE, kv_heads, width, dtype=dtype)
        vars(cache)["format"] = self.kv_format if quantized else None
        return cache

    def recurrent_cache(self, layer: Recurrent, states: int, scratch: int) -> States:
        return States(layer)

    def page_bytes(self, kv_heads: int, head_dim: int, latent_dim: int = 0) -> int:
        return self.kv_cache(1, kv_heads, head_dim, latent_dim).nbytes

    def profile(self, worst_step: Callable[[], None]) -> None:
        return None

    def embed(
        self, table: _Matrix, rows: _Rows, scale: float = 1.0, first: int | None = None
    ) -> Tensor:
        wanted = rows.tokens - (first or 0)
        held = wanted if first is None else wanted.clamp(0, len(table.weight) - 1)
        return self._result(table.weight[held].double().where((held == wanted)[:, None], 0) * scale)

    def add_positions(self, x: Tensor, table: _Matrix, rows: _Rows) -> Tensor:
        return self._result(x.double() + table.weight[rows.positions])

    def feed(self, buffer: Tensor, rows: _Rows) -> Tensor:
        return buffer[: len(rows.tokens)]

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return self._result(torch.cat(list(parts), dim=1))

    def columns(self, x: Tensor, own: slice) -> Tensor:
        return self._result(x[:, own].contiguous())

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._result(x + y)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return self._result(x * y)

    def scale(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._result(x * weight)

    def activate(self, x: Tensor, bias: Tensor, activation: Activation | None) -> Tensor:
        return self._result(_ACTIVATIONS[activation](x.double() + bias))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, groups: int = 1) -> Tensor:
        parts = x.double().unflatten(1, (groups, -1))
        return self._result(_rms_norm(parts, weight.view(groups, -1), eps).flatten(1))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        centred = x.double() - x.double().mean(-1, keepdim=True)
        return self._result(_rms_norm(centred, weight, eps) + bias)

    def linear(self, x: Tensor, matrix: _Matrix, residual: Tensor | None = None) -> Tensor:
        if isinstance(matrix, SideBySide):
            return matrix.linear(self, x, residual)
        return self._linear(x, matrix, self._adapters, residual)

    def _linear(
        self, x: Tensor, matrix: _Matrix, adapters: list[_Adapter], residual: Tensor | None = None
    ) -> Tensor:
        inputs = x if matrix.order is None else x[:, matrix.order]
        inputs = inputs.to(matrix.weight.dtype).double()
        leaves = matrix.leaves or [inputs.shape[1]]
        sums = list(map(_multiply, inputs.split(leaves, 1), matrix.weight.split(leaves, 1)))
        y = add_in_pairs([each.float() for each in sums]).double() if matrix.leaves else sums[0]
        for row, adapter in enumerate(adapters):
            if term := adapter.get(matrix):
                y[row] += term.b.double() @ (term.a.double() @ x[row].double())
        if matrix.bias is not None:
            y = y + matrix.bias
        if matrix.gated:
            gate, rest = y.chunk(2, dim=1)
            if matrix.activation == "clamped_swiglu":
                rest = rest.clamp(-7, 7) + 1
            y = _ACTIVATIONS[matrix.activation](gate) * rest
        else:
            y = _ACTIVATIONS[matrix.activation](y)
        return self._result(y if residual is None else y.float() + residual)

    def linear_per_head(self, x: Tensor, matrices: Sequence[_Matrix]) -> Tensor:
        return self.concat(list(map(self.linear, x.chunk(len(matrices), dim=1), matrices)))

    def route(self, router_logits: Tensor, routing: Routing) -> Tensor:
        logits = router_logits.double()
        scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
        biased = scores if routing.bias is None else scores + routing.bias
        if routing.top_groups < routing.groups:
            grouped = biased.unflatten(1, (routing.groups, -1))
            worst = best_first(grouped.topk(2).values.sum(-1))[:, routing.top_groups :]
            barred = worst[..., None].expand(-1, -1, grouped.shape[-1])
            biased = grouped.scatter(1, barred, -math.inf).flatten(1)
        chosen = best_first(biased)[:, : routing.top_k]
        weights = scores.gather(1, chosen)
        if routing.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if routing.expert_scales is not None:
            weights = weights * routing.expert_scales[chosen]
        return self._result(torch.cat([chosen, weights * routing.scale], dim=1))

    def experts(
        self,
        x: Tensor,
        routes: Tensor,
        experts: Experts,
        residual: Tensor | None = None,
        join: Join | None = None,
    ) -> Tensor:
        chosen, shares = routes.double().chunk(2, dim=1)
        pairs = {e: torch.where(chosen == e) for e in chosen.unique().long().tolist()}

        def run(matrices: Sequence[_Matrix], expert: int, inputs: Tensor) -> Tensor:
            own = [self._adapters[row] for row in pairs[expert][0]] if self._adapters else []
            return self._linear(inputs, matrices[expert], own)

        inner = {e: run(experts.ups, e, x[rows]) for e, (rows, _) in pairs.items()}
        if join:
            by_route = x.new_empty(*chosen.shape, inner[min(inner)].shape[1])
            for expert, places in pairs.items():
                by_route[places] = inner[expert]
            joined = join(by_route.flatten(1)).view(*chosen.shape, -1)
            inner = {expert: joined[places] for expert, places in pairs.items()}
        y = torch.zeros(len(x), len(experts.downs[0].weight), dtype=torch.float64)
        for expert, (rows, ranks) in pairs.items():
            y[rows] += shares[rows, ranks, None] * run(experts.downs, expert, inner[expert])
        return self._result(y if residual is None else y + residual)

    def sum_ranks(self, x: Tensor, group: Group) -> Tensor:
        out = torch.empty_like(x)
        group.sum(x, out)
        return self._result(out)

    def join_ranks(self, x: Tensor, group: Group, widths: Sequence[int], runs: int = 1) -> Tensor:
        out = x.new_empty(len(x), runs * sum(widths))
        join_runs(group, x, widths, out)
        return self._result(out)

    def attention(self, qkv: Tensor, rows: _Rows, cache: Tensor, layer: Attention) -> Tensor:
        def prepared(heads: Tensor, norm: Tensor | None) -> Tensor:
            heads = heads if norm is None else _rms_norm(heads, norm, layer.norm_eps)
            return heads if layer.rope is None else _rotate(heads, layer.rope[rows.rope_positions])

        count, size, stored = len(qkv), layer.head_dim, 0 if layer.borrows else layer.kv_heads
        shapes = [(layer.heads, size), (stored, size), (stored, layer.value_dim)]
        shapes.append((layer.heads, layer.latent_dim))
        parts = qkv.double().split([math.prod(shape) for shape in shapes], dim=1)
        q, k, v, rest = (
            part.view(count, *shape) for part, shape in zip(parts, shapes, strict=True)
        )
        queries = torch.cat([prepared(q, layer.q_norm), rest], dim=-1)
        paths = rows.window_paths if layer.window else rows.paths
        positions = rows.positions.tolist()
        if not layer.borrows:
            kv_format = vars(cache)["format"]
            kv = [_as_stored(x.float(), kv_format) for x in (prepared(k, layer.k_norm), v)]
            slots = torch.stack([path[own] for path, own in zip(paths, positions, strict=True)])
            cache[slots] = torch.cat(kv, -1).to(cache.dtype)

        outputs = []
        for query, path, own in zip(queries, paths, positions, strict=True):
            oldest = max(min(layer.skip, own), own + 1 - (layer.window or own + 1))
            visible = path[oldest : None if layer.bidirectional else own + 1]
            held = cache[visible].double().transpose(0, 1)  # [kv_heads, path, key and value]
            keys, values = held[..., : size + layer.latent_dim], held[..., size:]
            scores = query.unflatten(0, (layer.kv_heads, -1)) @ keys.mT * layer.scale
            if layer.position_bias is not None:
                reach = layer.position_bias.shape[1] // 2
                distances = (torch.arange(len(visible)) + oldest - own).clamp(-reach, reach)
                scores = scores + layer.position_bias[:, reach + distances].view(scores.shape)
            if layer.sinks is not None:
                scores = torch.cat([scores, layer.sinks.view(layer.kv_heads, -1, 1)], dim=-1)
            outputs.append((scores.softmax(-1)[..., : len(visible)] @ values).flatten())
        return self._result(torch.stack(outputs))

    def convolve(self, x: Tensor, rows: _Rows, cache: States) -> Tensor:
        assert isinstance(cache.layer, Convolution)
        return self._result(_ACTIVATIONS[cache.layer.activation](cache.run(x, rows.batch)))

    def convolve_blocks(self, x: Tensor, kernel: Tensor, adjustments: Tensor, size: int) -> Tensor:
        parts = adjustments.double().unflatten(1, (len(kernel), -1))
        weights = kernel + parts.repeat_interleave(x.shape[1] // parts.shape[2], dim=2)
        rows, taps = torch.arange(len(x))[:, None], torch.arange(len(kernel))
        terms = weights * x[(rows - taps).clamp(min=0)]
        return self._result(terms.where((taps <= rows % size)[..., None], 0).sum(1))

    def linear_attention(self, qkv: Tensor, gates: Tensor, rows: _Rows, cache: States) -> Tensor:
        return self._result(cache.run(torch.cat([qkv, gates], dim=1), rows.batch))

    def compile(self, forward: Callable[[_Rows], Tensor], max_rows: int, eager: bool) -> Pass:
        def run(batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
            rows = _rows(fill_placeholders(batch, last_tokens))
            assert len(rows.paths) <= max_rows
            return forward(rows)

        return run

    def logits(
        self, states: Tensor, rows: Sequence[int], head: _Matrix, cap: float | None = None
    ) -> Tensor:
        logits = self.linear(states[list(rows)], head)
        return self._result(cap * (logits.double() / cap).tanh()) if cap else logits

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> FinishedDraws:
        self._progress += 1
        return FinishedDraws([draw_token(logits[draw.row].double(), draw) for draw in draws])

    def score(
        self, logits: Tensor, rows: Sequence[int], tokens: Sequence[int], report: Report
    ) -> list[Score | None]:
        self._progress += 1
        return [
            score_token(logits[row].double(), token, report)
            if logits[row].isfinite().all()
            else None
            for row, token in zip(rows, tokens, strict=True)
        ]

    def rank(self, logits: Tensor, draws: Sequence[Draw], count: int) -> list[Ranking]:
        self._progress += 1
        return [rank_tokens(logits[draw.row].double(), draw, count) for draw in draws]

    def copy_slots(
        self, caches: Sequence[Tensor], sources: Sequence[int], targets: Sequence[int]
    ) -> None:
        self._progress += 1
        for cache in caches:
            cache[list(targets)] = cache[list(sources)]

    def replay(self, caches: Sequence[States], replays: Sequence[Replay]) -> None:
        self._progress += 1
        for cache in caches:
            for replay in replays:
                cache.replay(replay)

    def progress(self) -> int:
        return self._progress

    def _result(self, value: Tensor) -> Tensor:
        self._progress += 1
        return value.float()


def _multiply(x: Tensor, weight: Tensor) -> Tensor:
    # In slices, so that a large matrix is never widened whole.
    return torch.cat([x @ part.double().T for part in weight.split(1024)], dim=1)


def _rows(batch: Batch) -> _Rows:
    tokens = [t for span in batch for t in (*span.tokens, *(b.token for b in span.branches))]
    paths = [path for span in batch for path in _paths(span, span.pages)]
    window_paths = [path for s in batch for path in _paths(s, s.window_pages or s.pages)]
    positions = torch.tensor([position for span in batch for position in _positions(span)])
    return _Rows(torch.tensor(tokens), positions, paths, window_paths, batch)


def _positions(span: Span) -> list[int]:
    end = span.start + len(span.tokens)
    return [*range(span.start, end), *(end + len(branch.slots) - 1 for branch in span.branches)]


def _paths(span: Span, pages: Sequence[int]) -> list[Tensor]:
    positions = torch.arange(span.start + len(span.tokens))
    table = torch.tensor(list(pages), dtype=torch.int64)
    chain = table[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    ends = {own: end for first, end in span.bidirectional for own in range(first, end)}
    paths = [chain[: ends.get(own, own + 1)] for own in range(span.start, len(chain))]
    return paths + [torch.cat([chain, torch.tensor(list(b.slots))]) for b in span.branches]


def _as_stored(heads: Tensor, kv_format: KVFormat | None) -> Tensor:
    if kv_format is None:
        return heads
    largest = heads.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    scale = (largest / (448 if kv_format == "fp8" else 127)).bfloat16().float()
    steps = heads / scale
    if kv_format == "int8":
        return steps.round() * scale
    return steps.masked_fill(steps.abs() < 2**-6, 0).to(torch.float8_e4m3fn).float() * scale


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def _rotate(heads: Tensor, rope: Tensor) -> Tensor:
    cos, sin, half = rope[:, None, 0], rope[:, None, 1], rope.shape[-1]
    a, b, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)
