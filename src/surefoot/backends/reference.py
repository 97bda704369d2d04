"""The ops in plain torch: slow, and the oracle for every other backend.

Each op computes in float64 and rounds its result to float32, which hides the order of torch's sums.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from surefoot.backends.dequantize import dequantize
from surefoot.backends.ops import Activation, Attention, Experts, Pass
from surefoot.backends.ranks.group import Group
from surefoot.backends.synchronous import FinishedDraws, fill_placeholders
from surefoot.backends.weights import Quantized, Weight
from surefoot.core.batch import PAGE_SIZE, Batch
from surefoot.core.config import Precision, Quantization
from surefoot.core.draws import (
    NONE_ALLOWED,
    NOT_FINITE,
    Draw,
    Drawn,
    Ranking,
    Report,
    Sampling,
    Score,
)

_ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


@dataclass(frozen=True)
class _Matrix:
    weight: Tensor  # Inputs are rounded to its dtype.
    order: Tensor | None
    bias: Tensor | None
    activation: Activation | None
    gated: bool


@dataclass(frozen=True)
class _Rows:
    tokens: Tensor
    positions: Tensor
    paths: list[Tensor]  # Each row's KV slots, from position 0 to its own.


class ReferenceBackend:
    isa = "reference"
    device = torch.device("cpu")
    asynchronous = False

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.threads = torch.get_num_threads()
        self._dtype: torch.dtype = getattr(torch, precision)
        self._progress = 0

    def matrix(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> _Matrix:
        self._progress += 1
        if isinstance(weight, Quantized):
            order = None if weight.order is None else weight.order.long()
            dense = dequantize(weight)
        else:
            order, dense = None, weight.to(self._dtype, copy=True)
        bias = None if bias is None else bias.to(torch.float32, copy=True)
        return _Matrix(dense, order, bias, activation, gated)

    def quantize(self, weight: Tensor, kind: Quantization) -> Quantized:
        middle = 8 if kind == "int4" else 128
        outputs, inputs = weight.shape
        groups = functional.pad(weight.float(), (0, -inputs % 32)).reshape(outputs, -1, 32)
        scales = (groups.abs().amax(-1) / (middle - 1)).half()
        steps = (groups / scales[..., None]).nan_to_num(0).round().clamp(-middle, middle - 1)
        values = (steps + middle).to(torch.uint8).reshape(outputs, -1)[:, :inputs]
        return Quantized(kind, values.contiguous(), scales, group_size=32)

    def kv_cache(self, pages: int, kv_heads: int, head_dim: int) -> Tensor:
        return torch.empty(pages * PAGE_SIZE, 2, kv_heads, head_dim, dtype=self._dtype)

    def page_bytes(self, kv_heads: int, head_dim: int) -> int:
        return PAGE_SIZE * 2 * kv_heads * head_dim * self._dtype.itemsize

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

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._result(x + y)

    def activate(self, x: Tensor, bias: Tensor, activation: Activation) -> Tensor:
        return self._result(_ACTIVATIONS[activation](x.double() + bias))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._result(_rms_norm(x.double(), weight, eps))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        centred = x.double() - x.double().mean(-1, keepdim=True)
        return self._result(_rms_norm(centred, weight, eps) + bias)

    def linear(self, x: Tensor, matrix: _Matrix, residual: Tensor | None = None) -> Tensor:
        if matrix.order is not None:
            x = x[:, matrix.order]
        x = x.to(matrix.weight.dtype).double()
        # In slices, so that a large matrix is never widened whole.
        y = torch.cat([x @ part.double().T for part in matrix.weight.split(1024)], dim=1)
        if matrix.bias is not None:
            y = y + matrix.bias
        if matrix.gated:
            gate, rest = y.chunk(2, dim=1)
            y = _ACTIVATIONS[matrix.activation](gate) * rest
        else:
            y = _ACTIVATIONS[matrix.activation](y)
        return self._result(y if residual is None else y + residual)

    def experts(
        self, x: Tensor, router_logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        chosen = _best_first(router_logits)[:, : experts.top_k]
        shares = router_logits.double().softmax(-1).gather(1, chosen)
        if experts.renormalize:
            shares = shares / shares.sum(-1, keepdim=True)
        y = torch.zeros(len(x), len(experts.downs[0].weight), dtype=torch.float64)
        for expert, (gate_up, down) in enumerate(zip(experts.gate_ups, experts.downs, strict=True)):
            rows, ranks = torch.where(chosen == expert)
            if len(rows):
                output = self.linear(self.linear(x[rows], gate_up), down)
                y[rows] += shares[rows, ranks, None] * output
        return self._result(y if residual is None else y + residual)

    def sum_ranks(self, x: Tensor, group: Group) -> Tensor:
        out = torch.empty_like(x)
        group.sum(x, out)
        return self._result(out)

    def attention(self, qkv: Tensor, rows: _Rows, cache: Tensor, layer: Attention) -> Tensor:
        heads = qkv.double().reshape(len(qkv), -1, layer.head_dim)
        q, k, v = heads.split([layer.heads, layer.kv_heads, layer.kv_heads], dim=1)
        if layer.q_norm is not None:
            q = _rms_norm(q, layer.q_norm, layer.norm_eps)
        if layer.k_norm is not None:
            k = _rms_norm(k, layer.k_norm, layer.norm_eps)
        if layer.rope is not None:
            q, k = _rotate(q, layer.rope[rows.positions]), _rotate(k, layer.rope[rows.positions])
        own_slots = torch.stack([path[-1] for path in rows.paths])
        cache[own_slots] = torch.stack([k, v], dim=1).float().to(cache.dtype)

        outputs = []
        for query, path in zip(q, rows.paths, strict=True):
            seen = min(layer.window or len(path), len(path) - layer.skip)
            visible = path[-max(seen, 1) :]
            keys, values = cache[visible].double().permute(1, 2, 0, 3)  # [kv_heads, path, head_dim]
            scores = query.reshape(layer.kv_heads, -1, layer.head_dim) @ keys.mT * layer.scale
            outputs.append((scores.softmax(-1) @ values).flatten())
        return self._result(torch.stack(outputs))

    def compile(self, forward: Callable[[_Rows], Tensor], max_rows: int, eager: bool) -> Pass:
        def run(batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
            rows = _rows(fill_placeholders(batch, last_tokens))
            assert len(rows.paths) <= max_rows
            return forward(rows)

        return run

    def logits(self, states: Tensor, rows: Sequence[int], head: _Matrix) -> Tensor:
        return self.linear(states[list(rows)], head)

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> FinishedDraws:
        self._progress += 1
        return FinishedDraws([_draw(logits[draw.row].double(), draw) for draw in draws])

    def score(
        self, logits: Tensor, rows: Sequence[int], tokens: Sequence[int], report: Report
    ) -> list[Score | None]:
        self._progress += 1
        return [
            _score(logits[row].double(), token, report) if logits[row].isfinite().all() else None
            for row, token in zip(rows, tokens, strict=True)
        ]

    def rank(self, logits: Tensor, draws: Sequence[Draw], count: int) -> list[Ranking]:
        self._progress += 1
        return [_rank(logits[draw.row].double(), draw, count) for draw in draws]

    def copy_slots(
        self, caches: Sequence[Tensor], sources: Sequence[int], targets: Sequence[int]
    ) -> None:
        self._progress += 1
        for cache in caches:
            cache[list(targets)] = cache[list(sources)]

    def progress(self) -> int:
        return self._progress

    def _result(self, value: Tensor) -> Tensor:
        self._progress += 1
        return value.float()


def _rows(batch: Batch) -> _Rows:
    tokens: list[int] = []
    paths = []
    for span in batch:
        positions = torch.arange(span.start + len(span.tokens))
        pages = torch.tensor(list(span.pages), dtype=torch.int64)
        chain = pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        tokens += [*span.tokens, *(branch.token for branch in span.branches)]
        paths += [chain[: span.start + i + 1] for i in range(len(span.tokens))]
        paths += [torch.cat([chain, torch.tensor(list(b.slots))]) for b in span.branches]
    return _Rows(torch.tensor(tokens), torch.tensor([len(path) - 1 for path in paths]), paths)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def _rotate(heads: Tensor, rope: Tensor) -> Tensor:
    cos, sin, half = rope[:, None, 0], rope[:, None, 1], rope.shape[-1]
    a, b, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def _best_first(values: Tensor) -> Tensor:
    """Ids by falling value. Ties go to the lowest id."""
    return values.argsort(dim=-1, descending=True, stable=True)


def _top(values: Tensor, count: int) -> list[int]:
    best = _best_first(values)[:count]
    return best[values[best] > -math.inf].tolist()


def _draw(raw: Tensor, draw: Draw) -> Drawn:
    if not raw.isfinite().all():
        return Drawn(NOT_FINITE)
    logits = _apply_rules(raw, draw)
    if logits.max() == -math.inf:
        return Drawn(NONE_ALLOWED)
    if draw.sampling.temperature == 0:
        token = int(logits.argmax())
    else:
        logits = _truncate(logits / draw.sampling.temperature, draw.sampling)
        token = int((logits - logits.max() + _noise(draw, len(logits))).argmax())
    if draw.report is None:
        return Drawn(token)
    reported = raw if draw.report.mode.startswith("raw") else logits
    return Drawn(token, _score(reported, token, draw.report))


def _rank(raw: Tensor, draw: Draw, count: int) -> Ranking:
    if not raw.isfinite().all():
        return Ranking([], [])
    logits = _apply_rules(raw, draw)
    if draw.sampling.temperature:
        logits = logits / draw.sampling.temperature + _noise(draw, len(logits))
    tokens = _top(logits, count)
    return Ranking(tokens, logits.softmax(0)[tokens].float().tolist())


def _score(logits: Tensor, token: int, report: Report) -> Score:
    values = (logits.log_softmax(0) if report.mode.endswith("logprobs") else logits).float()
    top = _top(logits, report.top)
    return Score(
        token,
        logprob=float(values[token]),
        rank=1 + int((logits > logits[token]).sum()),
        top_tokens=top,
        top_logprobs=values[top].tolist(),
        asked_logprobs=values[list(report.token_ids)].tolist(),
    )


def _apply_rules(raw: Tensor, draw: Draw) -> Tensor:
    """Apply the bias and the penalties, and set barred tokens to minus infinity."""
    size, sampling = len(raw), draw.sampling

    def counts(tokens: Sequence[int]) -> Tensor:
        # A draft's vocabulary may be smaller than its target's, so ids may lie past its end.
        return torch.tensor(list(tokens), dtype=torch.int64).bincount(minlength=size)[:size]

    logits = raw.clone()
    for token, bias in sampling.logit_bias.items():
        if token < size:
            logits[token] += bias

    generated = counts(draw.history[draw.prompt_length :]).double()
    seen = counts(draw.history) if sampling.penalize_prompt else generated
    penalty = sampling.repetition_penalty
    logits = torch.where(seen > 0, (logits / penalty).where(logits > 0, logits * penalty), logits)
    logits -= sampling.frequency_penalty * generated
    logits -= sampling.presence_penalty * generated.sign()

    barred = (torch.arange(size) >= draw.vocab_size) | (counts(draw.banned) > 0)
    if draw.allowed is not None:
        mask = np.frombuffer(draw.allowed.ljust(size // 8 + 1, b"\0"), np.uint8)
        barred |= torch.from_numpy(np.unpackbits(mask, count=size, bitorder="little") == 0)
    return logits.masked_fill(barred, -math.inf)


def _truncate(logits: Tensor, sampling: Sampling) -> Tensor:
    """Apply min_p, top_k and top_p, in that order."""
    order = _best_first(logits)
    mass = (logits[order] - logits.max()).exp()
    kept = mass >= sampling.min_p
    if sampling.top_k:
        kept[sampling.top_k :] = False
    if sampling.top_p < 1:
        reached = (mass * kept).cumsum(0)
        kept[1:] &= reached[:-1] < sampling.top_p * reached[-1]
    return logits.index_fill(0, order[~kept], -math.inf)


def _noise(draw: Draw, size: int) -> Tensor:
    """Gumbel noise for each token id. It is finite for every output of the generator."""
    key = _mix64(_mix64(draw.sampling.seed + 0x9E3779B97F4A7C15) + draw.position)
    low, high = np.uint32(key & 0xFFFFFFFF), np.uint32(key >> 32)
    bits = _mix32(_mix32(np.arange(size, dtype=np.uint32) ^ low) + high)
    uniform = np.minimum((bits + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))


def _mix64(z: int) -> int:
    """The finalizer of SplitMix64."""
    z %= 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def _mix32(h: NDArray[Any]) -> NDArray[Any]:
    """The finalizer of MurmurHash3, on uint32."""
    h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(h ^ h >> 16)
