from dataclasses import replace
from typing import get_args

import pytest
import torch

from surefoot.backends.cuda.backend import CudaBackend
from surefoot.backends.dequantize import dequantize
from surefoot.backends.ops import Activation, Experts, Routing
from surefoot.backends.reference import ReferenceBackend
from surefoot.backends.samples import random_two_level
from surefoot.backends.weights import FP4_GROUP_SIZES, TWO_LEVEL_GROUP_SIZES, Quantized
from surefoot.core.batch import Span
from tests.backends.cuda.support import (
    ON_GPU,
    assert_close,
    new_device,
    opened,
    randn,
    with_precisions,
)
from tests.backends.fp4 import random_fp4

FORMATS = {
    "float": {},
    "int4": {"kind": "int4"},
    "int4 zeros 128": {"kind": "int4", "group": 128, "zeros": True, "scales": torch.bfloat16},
    "int4 act-order": {"kind": "int4", "group": 64, "zeros": True, "ordered": True},
    "int8 zeros 96": {"kind": "int8", "group": 96, "zeros": True},
    "int8 channels": {"kind": "int8", "group": None, "scales": torch.float32},
    "fp8 blocks": {"kind": "fp8", "group": 128, "scales": torch.float32},
    "fp8 reordered": {"kind": "fp8", "group": None, "ordered": True},
    "mxfp4": {"kind": "mxfp4"},
    "nvfp4": {"kind": "nvfp4"},
}


def weight(outputs, inputs, seed=0, kind=None, **options):
    if kind is None:
        return randn(outputs, inputs, seed=seed) * inputs**-0.5
    if kind in FP4_GROUP_SIZES:
        return random_fp4(kind, outputs, inputs, seed)
    return quantized(outputs, inputs, torch.Generator().manual_seed(seed), kind, **options)


def quantized(
    outputs, inputs, random, kind, group=32, zeros=False, scales=torch.float16, ordered=False
):
    def integers(high, *shape, dtype=torch.uint8):
        return torch.randint(high, shape, generator=random, dtype=dtype)

    columns = inputs + 32 * ordered  # An order may repeat inputs, and leave some out.
    levels, shape = 16 if kind == "int4" else 256, (outputs, -(-columns // (group or columns)))
    values = integers(levels, outputs, columns)
    if kind == "fp8":
        values[values & 127 == 127] = 1  # No NaN.
    return Quantized(
        kind,
        values,
        ((torch.rand(shape, generator=random) + 0.5) / levels * 3 * columns**-0.5).to(scales),
        group or columns,
        integers(levels, *shape) if zeros else None,
        integers(inputs, columns, dtype=torch.int32) if ordered else None,
    )


def both(precision, work):
    return work(opened(precision)), work(ReferenceBackend(precision))


@with_precisions("format", FORMATS, quick="int4 zeros 128")
def test_every_format_matches_the_reference(format, precision):
    turn = list(FORMATS).index(format)
    activation, gated = [None, "silu", "gelu", "gelu_tanh"][turn % 4], turn % 3 == 1
    x, bias, residual = randn(19, 203), randn(134), randn(19, 67 if gated else 134)

    def work(backend):
        stored = weight(134, 203, **FORMATS[format])
        matrix = backend.matrix(stored, bias, activation=activation, gated=gated)
        return backend.linear(x.to(backend.device), matrix, residual.to(backend.device))

    assert_close(*both(precision, work), precision)


@with_precisions(
    "format",
    FORMATS if ON_GPU else ["int4 act-order", "float", "nvfp4"],
    ["float", "int4 zeros 128", "fp8 blocks"],
)
def test_no_row_count_changes_a_bit(format, precision):
    """The narrow matrix is split along its columns, unevenly."""
    shapes = [(70, 1090), *([(4096, 11008), (22016, 4096)] if ON_GPU else [])]
    counts = [1, 2, 16, 17, 33, 64, 65, 128, 129, 700] if ON_GPU else [1, 17, 65, 129]
    backend = opened(precision)
    for outputs, inputs in shapes:
        stored, x = weight(outputs, inputs, **FORMATS[format]), randn(counts[-1], inputs)
        options = {"bias": randn(outputs), "activation": "silu", "gated": True}
        matrix, reference = backend.matrix(stored, **options), ReferenceBackend(precision)
        whole = backend.linear(x.to(backend.device), matrix)
        expected = reference.linear(x[-3:], reference.matrix(stored, **options))
        assert_close(whole[-3:], expected, precision)
        for count in counts[:-1]:
            part = backend.linear(x[-count:].to(backend.device), matrix)
            assert torch.equal(part, whole[-count:]), (outputs, count)


@with_precisions("format", ["float", "int4 zeros 128", "int8 zeros 96", "fp8 blocks", "nvfp4"])
def test_tables_are_looked_up_and_serve_as_output_layers(format, precision):
    def work(backend):
        table, positions = backend.matrix(weight(150, 136, **FORMATS[format])), randn(9, 136)
        positions = backend.matrix(positions)

        def forward(rows):
            x = backend.add_positions(backend.embed(table, rows, 1.5, first=20), positions, rows)
            return backend.concat([x, x])

        states = backend.compile(forward, 8, eager=True)([Span([0], 3, [20, 169, 19, 170, 90])])
        return torch.cat([states[:3], backend.logits(states[:, 136:], [4, 0, 3], table)], dim=1)

    assert_close(*both(precision, work), precision)


@pytest.mark.parametrize("kind", FP4_GROUP_SIZES)
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("major", [8, 9])
def test_every_fp4_value_is_read_exactly_with_every_scale(kind, precision, major):
    """In a row, MXFP4's scales lie up to 2^24 apart. NVFP4's take their whole range."""
    device, stored = new_device(), random_fp4(kind, 16, 256)
    device.capability = major, 0
    stored.values[:] = (torch.arange(16)[:, None] + torch.arange(256) * 7) % 16
    if kind == "mxfp4":
        bits = torch.tensor([24, 0, 1, 5, 23, 12, 7, 20]) + 60 + 8 * torch.arange(16)[:, None]
    else:
        bits = torch.arange(256).view(16, 16).T % 127
    stored = replace(stored, scales=bits.byte().contiguous().view(stored.scales.dtype))
    backend = CudaBackend(precision, device)
    table = backend.matrix(stored)

    run = backend.compile(lambda rows: backend.embed(table, rows), 16, eager=True)

    assert torch.equal(run([Span([0], 0, range(16))]).cpu(), dequantize(stored))


@pytest.mark.parametrize("kind", TWO_LEVEL_GROUP_SIZES)
@pytest.mark.parametrize(("major", "super_size"), [(8, 256), (9, 32)])
def test_two_levels_of_scales_are_read_exactly(kind, major, super_size):
    device, stored = new_device(), random_two_level(kind, 16, 288, super_size)
    device.capability = major, 0
    backend, x = CudaBackend("float32", device), randn(3, 288)
    table = backend.matrix(stored)

    run = backend.compile(lambda rows: backend.embed(table, rows), 16, eager=True)

    assert torch.equal(run([Span([0], 0, range(16))]).cpu(), dequantize(stored))
    assert_close(backend.linear(x.to(backend.device), table), x @ dequantize(stored).T, "float32")


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("major", [8, 9])
def test_every_value_is_read_exactly_with_every_zero_point(kind, precision, major):
    """A lookup does no other arithmetic, so the interpreter can run it in bfloat16 too."""
    device, levels = new_device(), 16 if kind == "int4" else 256
    device.capability = major, 0
    values = (torch.arange(16)[:, None] + torch.arange(256) * 7).remainder(levels).byte()
    zeros = torch.arange(128).view(16, 8).mul(levels - 1).div(127).byte()
    if kind == "fp8":
        values[1:][values[1:] & 127 == 127], zeros = 0, None  # Only the first row keeps its NaN.
    stored = Quantized(kind, values, 2.0 ** -torch.arange(8).expand(16, 8), 32, zeros)
    backend, expected = CudaBackend(precision, device), dequantize(stored)
    table = backend.matrix(stored)

    run = backend.compile(lambda rows: backend.embed(table, rows), 16, eager=True)
    ours = run([Span([0], 0, range(16))]).cpu()

    assert torch.equal(ours[1:], expected[1:])
    assert ours[0].isnan().all() if kind == "fp8" else torch.equal(ours[0], expected[0])


@with_precisions("width", [72, 4100])
def test_norms_and_sums_match_the_reference(precision, width):
    def work(backend):
        x, scale, bias = (t.to(backend.device) for t in (randn(3, width) + 2, *randn(2, width)))
        normed = backend.rms_norm(x, scale, 1e-5), backend.layer_norm(x, scale, bias, 1e-5)
        return [
            *normed,
            backend.rms_norm(x, scale, 1e-5, groups=4),
            backend.add(*normed),
            backend.multiply(*normed),
            backend.scale(x, scale),
            backend.multiply(x, x[:, :1].contiguous()),
            backend.convolve_blocks(x, torch.stack([scale, bias]), x[:, :8].contiguous(), 2),
            *(backend.activate(x, bias, activation) for activation in get_args(Activation)),
        ]

    for ours, expected in zip(*both(precision, work), strict=True):
        assert_close(ours, expected, "float32")


def test_capped_logits_match_the_reference():
    bias = torch.cat([randn(97) * 40, torch.tensor([1e30, -1e30, torch.nan])])

    def work(backend):
        head = backend.matrix(randn(100, 32), bias)
        return backend.logits(randn(3, 32).to(backend.device), [2, 0], head, cap=30.0)

    torch.testing.assert_close(*both("float32", work), rtol=0, atol=1e-4, equal_nan=True)


ROUTINGS = {
    "softmax": (5, Routing(2, False)),
    "renormalized": (128, Routing(8, True)),
    "scaled experts": (6, Routing(3, True, expert_scales=randn(6))),
    "sigmoid": (7, Routing(3, True, "sigmoid", scale=2.5)),
    "biased softmax": (6, Routing(2, False, bias=randn(6) / 4)),
    "groups": (15, Routing(4, True, "sigmoid", randn(15) / 4 - 1, 3, 2, 2.5)),
    "tied groups": (16, Routing(3, False, "sigmoid", None, 4, 1)),
    "all groups": (8, Routing(3, True, "sigmoid", randn(8), 2, 2)),
}


@pytest.mark.parametrize("name", ROUTINGS)
def test_routes_match_the_reference_and_stay_valid_without_finite_logits(name):
    (count, routing), backend = ROUTINGS[name], opened("float32")
    logits, top_k = randn(40, count).round(), routing.top_k  # With ties.
    if routing.bias is None and routing.groups > 1:
        logits = logits.clamp(0, 1)  # Otherwise, sums that are equal might round differently.
    logits[0], logits[1], logits[2, 1], logits[3] = torch.nan, torch.inf, torch.nan, -torch.inf
    expected = ReferenceBackend("float32").route(logits, routing)[4:]
    vectors = {k: v.to(backend.device) for k, v in vars(routing).items() if torch.is_tensor(v)}
    routing = replace(routing, **vectors)

    ours = backend.route(logits.to(backend.device), routing).cpu()

    assert torch.equal(ours[4:, :top_k], expected[:, :top_k])
    assert_close(ours[4:, top_k:], expected[:, top_k:], "float32")
    assert all(len(set(ids) & set(range(count))) == top_k for ids in ours[:, :top_k].tolist())
    assert ours[0, top_k:].isnan().all() and ours[2, top_k:].isnan().any()


def mixture(backend, formats, top_k, activation):
    gated = activation != "relu2"
    ups, downs, outputs = [], [], 80 if gated else 40
    for seed, options in enumerate(FORMATS[name] for name in formats):
        bias = randn(outputs, seed=seed) * (6 if activation == "clamped_swiglu" else 1)
        stored = weight(outputs, 48, seed, **options)
        ups.append(
            backend.matrix(stored, bias if gated else None, activation=activation, gated=gated)
        )
        downs.append(backend.matrix(weight(48, 40, seed + 10, **options)))
    experts, routing = Experts(ups, downs), Routing(top_k, renormalize=gated)

    def run(x, logits):
        x, logits = x.to(backend.device), logits.to(backend.device)
        return backend.experts(x, backend.route(logits, routing), experts, x)

    return run


MIXTURES = {
    "alike": (["float"] * 5, 2, "silu"),
    "mixed and ungated": (
        ["int4 act-order", "float", "int4 act-order", "int8 channels"],
        3,
        "relu2",
    ),
    "fp4 and clamped": (["mxfp4", "nvfp4", "mxfp4", "nvfp4"], 2, "clamped_swiglu"),
}


@with_precisions("kind", MIXTURES, quick="alike")
def test_experts_match_the_reference_with_the_same_bits_in_any_batch(kind, precision):
    rows = 300 if ON_GPU else 37
    x, logits = randn(rows, 48), randn(rows, len(MIXTURES[kind][0])).round()  # With ties.
    logits[:, 2] += 2  # One expert gets more than a tile, and more than its share.
    ours, reference = both(precision, lambda backend: mixture(backend, *MIXTURES[kind]))

    whole = ours(x, logits)
    assert_close(whole, reference(x, logits), precision)

    logits[1] = torch.nan
    few = ours(x[:3], logits[:3])
    assert few[1].isnan().all() and torch.equal(few[::2], whole[:3:2])


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_rounding_at_load_beats_plain_rounding(kind):
    floats = randn(40, 203).bfloat16()
    floats[0] = 0
    ours, plain = both("float32", lambda backend: backend.quantize(floats, kind))
    assert (dequantize(ours) - floats).norm() < 0.97 * (dequantize(plain) - floats).norm()
    assert not dequantize(ours)[0].any()

    floats[3, 5] = torch.nan
    damaged = replace(ours, scales=opened("float32").quantize(floats, kind).scales)
    assert dequantize(damaged).isnan().any(1).nonzero().tolist() == [[3]]
