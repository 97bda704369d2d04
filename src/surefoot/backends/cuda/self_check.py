"""The checks at start: every kernel against the reference, and against itself in other batches."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor

from surefoot.backends.cuda.device import Device
from surefoot.backends.ops import Attention, Backend, Convolution, Experts, Recurrent, Routing, Rows
from surefoot.backends.reference import ReferenceBackend
from surefoot.backends.samples import random_two_level
from surefoot.backends.weights import TWO_LEVEL_GROUP_SIZES, Kind, LowRank, Quantized, Weight
from surefoot.core.batch import PAGE_SIZE, Branch, Replay, Span
from surefoot.core.draws import Draw, Report, Sampling, Score
from surefoot.core.errors import ConfigError

logger = logging.getLogger(__name__)

# Relative to a row's norm. A few roundings of the operands stay well within these.
TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
_ROW_COUNTS = (1, 17, 33, 65, 129)  # With the most rows, they reach every variant of a matmul.
_OTHER_BITS = "gives a row other bits in another batch"

# A probe yields a result, and then smaller batches, which must equal its first rows to the bit.
Probe = Callable[[Backend], Iterator[Tensor]]


T = TypeVar("T")


class SelfCheckFailed(ConfigError):
    pass


def retry_without_overlap(device: Device, check: Callable[[], T]) -> T:
    """Kernel overlap is untested on real GPUs, so a check that fails is run again without it."""
    try:
        return check()
    except SelfCheckFailed as failure:
        if not device.overlaps:
            raise
        logger.warning(
            "Turning kernel overlap (programmatic dependent launch) off, which is slower, and "
            "checking again. %s",
            failure,
        )
    device.overlaps = False
    return check()


def check_kernels(backend: Backend) -> None:
    for name, probe in PROBES.items():
        check_probe(backend, name, probe)


def check_attention(backend: Backend, head_dim: int, latent_dim: int = 0) -> None:
    """Each head size has its own kernels, so this runs when a model allocates its KV."""
    check_probe(backend, "attention", partial(_attention, head_dim, latent_dim))


def check_recurrent(backend: Backend, layer: Recurrent) -> None:
    """Each shape has its own kernels, so this runs when a model allocates its states."""
    name = "the convolution" if isinstance(layer, Convolution) else "linear attention"
    check_probe(backend, name, partial(_recurrent, layer))


def check_probe(backend: Backend, name: str, probe: Probe) -> None:
    if fault := _find_fault(backend, probe):
        raise _failure(backend, f"{name} {fault}")


def check_batch_invariance(
    backend: Backend, name: str, run: Callable[[int], Tensor], max_rows: int = _ROW_COUNTS[-1]
) -> None:
    """`run` computes some number of rows, of which the first is always the same.

    No document promises that tensor cores add in one order whatever the tile. So this is checked
    with the same kernels that the model uses.
    """
    counts = sorted({min(count, max_rows) for count in (*_ROW_COUNTS, max_rows)})
    alone, *others = (run(count)[0].view(torch.int32).tolist() for count in counts)
    if any(other != alone for other in others):
        raise _failure(backend, f"{name} {_OTHER_BITS}")


def _failure(backend: Backend, fault: str) -> SelfCheckFailed:
    return SelfCheckFailed(
        f"The self-check has failed on {backend.isa} in {backend.precision}: {fault}. Please "
        "report this. Another --dtype, another release of Triton or --device cpu may work."
    )


def _find_fault(backend: Backend, probe: Probe) -> str | None:
    ours, *others = (result.cpu() for result in probe(backend))
    expected = next(probe(ReferenceBackend(backend.precision, backend.kv_format)))
    if ours.shape != expected.shape:
        return "differs from the reference in its shape"
    error = float(((ours - expected).norm(dim=1) / expected.norm(dim=1)).max())
    # One last bit can round a number in an 8-bit KV to its other neighbour.
    if not error < TOLERANCE["bfloat16" if backend.kv_format else backend.precision]:
        return f"differs from the reference by {error:.2g} of its size"
    if not all(torch.equal(other, ours[: len(other)]) for other in others):
        return _OTHER_BITS
    return None


def _random(*shape: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def _weight(kind: str, outputs: int, columns: int, seed: int = 1) -> Weight:
    weight: Tensor = _random(outputs, columns, seed=seed) * columns**-0.5
    if kind == "fp8":
        values = (weight * 64).to(torch.float8_e4m3fn).view(torch.uint8)
        return Quantized("fp8", values, torch.full((outputs, 1), 1 / 64), columns)
    if kind == "float":
        return weight
    if kind in TWO_LEVEL_GROUP_SIZES:
        return random_two_level(kind, outputs, columns)
    if kind == "int8":
        return ReferenceBackend("float32").quantize(weight, "int8")
    steps = (weight * 3 * columns**0.5 + 8).clamp(0, 15).to(torch.uint8)
    if kind == "mxfp4":
        scales = _random(outputs, columns // 32).abs().to(torch.float8_e8m0fnu)
        return Quantized("mxfp4", steps, scales, 32)
    if kind == "nvfp4":
        scales = _random(outputs, columns // 16).abs().to(torch.float8_e4m3fn)
        return Quantized("nvfp4", steps, scales, 16, output_scales=_random(outputs) / 100)
    # As GPTQ and AWQ store theirs.
    scales = _random(outputs, columns // 128).abs() / 100
    return Quantized("int4", steps, scales.half(), 128, steps[:, ::128].clamp(6, 9))


def _matmul(kind: str, backend: Backend) -> Iterator[Tensor]:
    matrix = backend.matrix(_weight(kind, 128, 1024))
    x, residual = (_random(129, n).to(backend.device) for n in (1024, 128))
    for rows in (129, 1):
        yield backend.linear(x[:rows], matrix, residual[:rows])


def _leaves(backend: Backend) -> Iterator[Tensor]:
    """A matrix. Then the sum of its halves, as two ranks hold them."""
    weight, leaves = _random(64, 1152) / 32, (128,) * 7 + (256,)
    x = _random(17, 1152, seed=1).to(backend.device)
    yield backend.linear(x, backend.matrix(weight, leaves=leaves))
    halves = [
        backend.linear(x[:, own].contiguous(), backend.matrix(weight[:, own], leaves=held))
        for own, held in ((slice(512), leaves[:4]), (slice(512, None), leaves[4:]))
    ]
    yield backend.add(*halves)


def _mlp(backend: Backend) -> Iterator[Tensor]:
    ordered = _weight("int8", 64, 64)
    assert isinstance(ordered, Quantized)
    down = backend.matrix(replace(ordered, order=torch.arange(64, dtype=torch.int32).flip(0)))
    up = backend.matrix(_weight("float", 128, 64), _random(128), activation="silu", gated=True)
    inputs, weight, bias = (t.to(backend.device) for t in (_random(5, 64), *_random(2, 64, seed=2)))
    for x in (inputs, inputs[:1]):
        y = backend.linear(backend.linear(backend.rms_norm(x, weight, 1e-5), up), down)
        y = backend.layer_norm(backend.add(x, y), weight, bias, 1e-5)
        gated = backend.multiply(
            backend.rms_norm(x, weight, 1e-5, groups=2), backend.scale(y, bias)
        )
        convolved = backend.convolve_blocks(y, inputs[:2], x, size=3)
        yield backend.concat([y, backend.activate(y, bias, "gelu"), gated, convolved])


def _experts(backend: Backend) -> Iterator[Tensor]:
    gated = partial(backend.matrix, activation="silu", gated=True)
    gate_ups = [gated(_weight("float", 128, 64, seed)) for seed in range(3)]
    downs = [backend.matrix(_weight("float", 64, 64, seed)) for seed in range(3, 6)]
    experts, routing = Experts(gate_ups, downs), Routing(top_k=2, renormalize=True)
    x, logits = _random(40, 64).to(backend.device), _random(40, 3).to(backend.device)
    for rows in (40, 1):
        yield backend.experts(x[:rows], backend.route(logits[:rows], routing), experts, x[:rows])


def _per_head(backend: Backend) -> Iterator[Tensor]:
    matrices = [backend.matrix(_weight("float", 64, 32, seed)) for seed in range(3)]
    x = _random(40, 3 * 32).to(backend.device)
    for rows in (40, 1):
        yield backend.linear_per_head(x[:rows], matrices)


def _adapters(backend: Backend) -> Iterator[Tensor]:
    matrix = backend.matrix(_weight("float", 128, 1024), activation="silu", gated=True)
    backend.allow_adapters([matrix], 40)
    terms = [LowRank(_random(rank, 1024) / 32, _random(128, rank) / 4) for rank in (24, 8)]
    first, second = (backend.adapter([(matrix, term)]) for term in terms)
    x = _random(40, 1024).to(backend.device)
    for runs in ([(first, 20), (None, 3), (second, 17)], [(first, 1)]):
        backend.select_adapters(runs)
        yield backend.linear(x[: sum(count for _, count in runs)], matrix)
    backend.allow_adapters([], 0)


def _grouped_routing(backend: Backend) -> Iterator[Tensor]:
    bias, logits = (t.to(backend.device) for t in (_random(16, seed=1) / 4, _random(9, 16)))
    routing = Routing(
        3, True, "sigmoid", bias, groups=4, top_groups=2, scale=8.0, expert_scales=1 + bias
    )
    for rows in (9, 1):
        yield backend.route(logits[:rows], routing)


def _attention(head_dim: int, latent_dim: int, backend: Backend) -> Iterator[Tensor]:
    """The last rows of a prompt. Then the same from a graph, as drafts, and after those drafts."""
    length, drafts = 260, 6
    table = backend.matrix(_random(length, 3 * head_dim + (3 * latent_dim or head_dim)))
    angles = _random(length, head_dim // 2)
    rope = torch.stack([angles.cos(), angles.sin()], dim=1).to(backend.device)
    layer = Attention(
        2, 1, head_dim, (head_dim + latent_dim) ** -0.5, rope=rope, latent_dim=latent_dim
    )
    cache = backend.kv_cache(10, 1, head_dim, latent_dim)

    def forward(rows: Rows) -> Tensor:
        return backend.attention(backend.embed(table, rows), rows, cache, layer)

    pages, start, scratch = range(9, 0, -1), length - drafts - 1, range(drafts)
    whole = backend.compile(forward, length, eager=True)([Span(pages, 0, range(length))])
    yield whole[start:].flip(0)

    run = backend.compile(forward, 8, eager=False)
    run([Span(pages, start, [0] * drafts)])  # Other keys, which the copy must replace.
    branches = [Branch(start + depth, scratch[: depth + 1]) for depth in range(drafts)]
    drafted = run([Span(pages, start, [], branches)]).clone()
    places = (divmod(position, PAGE_SIZE) for position in range(start, start + drafts))
    backend.copy_slots([cache], scratch, [pages[page] * PAGE_SIZE + at for page, at in places])
    last_tokens = torch.tensor([0, length - 1], dtype=torch.int32, device=backend.device)
    yield torch.cat([drafted, run([Span(pages, length - 1, [~1])], last_tokens)]).flip(0)


def _recurrent(layer: Recurrent, backend: Backend) -> Iterator[Tensor]:
    """A prompt. Then the same from a graph: a chunk, a tree, and a row after the tree's replay.

    Only the layer's shape is used, so that a checkpoint's weights cannot fail the check.
    """

    def drawn(like: Tensor | None, seed: int) -> Any:
        return None if like is None else _random(*like.shape, seed=seed).to(backend.device)

    if isinstance(layer, Convolution):
        layer = replace(layer, weight=drawn(layer.weight, 1), bias=drawn(layer.bias, 2))
        op: Callable[..., Tensor] = backend.convolve
        widths = [layer.row_floats]
    else:
        a = -drawn(layer.a, 1).abs() / 10
        layer = replace(layer, a=a, dt_bias=drawn(layer.dt_bias, 2), d=drawn(layer.d, 3))
        qkv = 2 * layer.key_heads * layer.key_dim + layer.heads * layer.value_dim
        op, widths = backend.linear_attention, [qkv, layer.heads * (1 + (layer.rule == "delta"))]
    tables = [backend.matrix(_random(9, width)) for width in widths]
    cache = backend.recurrent_cache(layer, states=2, scratch=4)

    def forward(rows: Rows) -> Tensor:
        return op(*[backend.embed(table, rows) for table in tables], rows, cache)

    yield backend.compile(forward, 9, eager=True)([Span([0], 0, range(9))])

    run = backend.compile(forward, 8, eager=False)
    chunk = run([Span([0], 0, range(4), saves=[(3, 0)])])[:3].clone()
    tree = [Branch(5, [2]), Branch(6, [2, 0]), Branch(7, [2, 0, 3]), Branch(0, [2, 1])]
    drafted = run([Span([0], 3, [3, 4], tree, state=0, saves=[(2, 1)])])[:5].clone()
    backend.replay([cache], [Replay(1, [2, 0, 3])])
    yield torch.cat([chunk, drafted, run([Span([0], 8, [8], state=1, saves=[(1, 1)])])])


def _sampler(backend: Backend) -> Iterator[Tensor]:
    size, report = 5008, Report(3, [7])
    logits = (3 * _random(2, size)).to(backend.device)
    settings = [
        Sampling(),
        Sampling(temperature=1.5, seed=2**63 + 1),
        Sampling(temperature=1.5, seed=2, top_k=40, top_p=0.8, min_p=0.01),
        Sampling(temperature=1.5, seed=3, top_p=0.5),
        Sampling(logit_bias={5: 30.0, 9: 29.0}, repetition_penalty=1.1, frequency_penalty=2.0),
    ]
    draws = [
        Draw(i % 2, 9, sampling, size - 8, [9, 5, 5], 1, [1], b"\xff\xef" * 300, report)
        for i, sampling in enumerate(settings)
    ]
    scores = [drawn.score for drawn in backend.draw(logits, draws).result()]
    scores += backend.score(logits, [1], [11], report)
    rows = [_numbers(score) for score in scores]
    for ranking in backend.rank(logits, draws[:2], 3):
        rows.append([*(bit for token in ranking.tokens for bit in _bits(token)), *ranking.chances])
    yield torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def _numbers(score: Score | None) -> list[float]:
    if score is None:
        return [0.0]
    bits = [bit for n in (score.token, score.rank, *score.top_tokens) for bit in _bits(n)]
    return [*bits, score.logprob, *score.top_logprobs, *score.asked_logprobs]


def _bits(number: int) -> list[float]:
    """Spread out, so that a wrong token is a large error."""
    return [10.0 * (number >> place & 1) for place in range(13)]


PROBES: dict[str, Probe] = {
    **{f"the {kind} matmul": partial(_matmul, kind) for kind in ("float", *get_args(Kind))},
    "a matmul that ranks share": _leaves,
    "an MLP with its norms": _mlp,
    "the mixture of experts": _experts,
    "the matmul per head": _per_head,
    "LoRA": _adapters,
    "routing by groups": _grouped_routing,
    "the sampler": _sampler,
}
