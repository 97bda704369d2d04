from dataclasses import replace

import pytest
import torch

from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.dequantize import dequantize
from surefoot.backends.ops import Experts, Routing
from surefoot.backends.reference import ReferenceBackend
from surefoot.backends.samples import random_two_level
from surefoot.backends.weights import FP4_GROUP_SIZES, TWO_LEVEL_GROUP_SIZES, Quantized
from surefoot.core.batch import Span
from tests.backends.fp4 import random_fp4

FLOATS = ("float32", "float16", "bfloat16")
QUANTIZED = ("int8", "int8+zeros", "int4", "int4+zeros", "int4+order", "fp8", "mxfp4", "nvfp4")
# Rounding the inputs to 8 bits, of a bfloat16 or of an integer, errs by well under 1%.
TOLERANCE = {"float32": 1e-5, "float16": 1e-3}


def precision_of(kind):
    return kind if kind in FLOATS else "float32"


def random_weight(kind, outputs, inputs, group_size=64, scale_dtype=torch.float16):
    if kind in FLOATS:
        return torch.randn(outputs, inputs) / inputs**0.5
    if kind in FP4_GROUP_SIZES:
        return random_fp4(kind, outputs, inputs)
    kind, _, extra = kind.partition("+")
    order = torch.randint(inputs, (inputs + 40,), dtype=torch.int32) if extra == "order" else None
    columns = inputs if order is None else len(order)
    group_size = group_size or columns
    shape = outputs, -(-columns // group_size)
    levels = 16 if kind == "int4" else 256
    values = torch.randint(levels, (outputs, columns), dtype=torch.uint8)
    if kind == "fp8":
        values[values & 0x7F == 0x7F] = 0  # The two NaNs.
    scales = (torch.randn(shape) * 3 / levels / inputs**0.5).to(scale_dtype)
    zeros = torch.randint(levels, shape, dtype=torch.uint8) if extra == "zeros" else None
    return Quantized(kind, values, scales, group_size, zeros, order)


def error(ours, expected):
    assert ours.shape == expected.shape
    return float((ours - expected).norm() / expected.norm())


@pytest.mark.parametrize("kind", FLOATS + QUANTIZED)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "activation", "gated", "group_size", "scale_dtype"),
    [
        (1, 64, 32, None, False, 32, torch.float16),
        (3, 6, 45, "gelu", False, None, torch.float32),
        (19, 70, 100, "silu", True, 64, torch.bfloat16),
        (7, 40, 70, "clamped_swiglu", True, 32, torch.float16),
        (50, 97, 700, "gelu_tanh", False, 128, torch.float16),
    ],
)
def test_linear_matches_the_reference(
    isa, kind, rows, outputs, inputs, activation, gated, group_size, scale_dtype
):
    weight = random_weight(kind, outputs, inputs, group_size, scale_dtype)
    x, bias = torch.randn(rows, inputs), torch.randn(outputs) / 4
    if activation == "clamped_swiglu":
        bias *= 30  # Past the limits.
    residual = torch.randn(rows, outputs // 2 if gated else outputs) / 4
    precision = precision_of(kind)

    ours, expected = (
        backend.linear(
            x, backend.matrix(weight, bias, activation=activation, gated=gated), residual
        )
        for backend in (CpuBackend(precision, isa, 2), ReferenceBackend(precision))
    )

    assert error(ours, expected) < TOLERANCE.get(kind, 1.5e-2)


@pytest.mark.parametrize("kind", FLOATS + QUANTIZED)
@pytest.mark.parametrize("inputs", [75, 5000])  # Many long rows are summed in stretches.
def test_a_row_has_the_same_bits_for_any_rows_and_threads(isa, kind, inputs):
    weight, x = random_weight(kind, 70, inputs), torch.randn(300, inputs)
    one, three = (CpuBackend(precision_of(kind), isa, threads) for threads in (1, 3))
    matrix = one.matrix(weight, activation="silu")
    alone = torch.cat([one.linear(row, matrix) for row in x.split(1)])

    for rows in [*range(2, 20), 31, 32, 33, 49, 130, 300]:
        assert torch.equal(three.linear(x[-rows:], matrix), alone[-rows:]), rows


@pytest.mark.parametrize("kind", [*FLOATS, *QUANTIZED[:4], *QUANTIZED[5:], *TWO_LEVEL_GROUP_SIZES])
def test_leaves_are_added_in_pairs_before_the_bias_and_the_residual(isa, kind):
    leaves = [128, 256, 128, 384, 1152, 128, 256, 128]  # Stretches end within them, and between.
    inputs, backend = sum(leaves), CpuBackend(precision_of(kind), isa, 2)
    draw = random_two_level if kind in TWO_LEVEL_GROUP_SIZES else random_weight
    weight, bias = draw(kind, 40, inputs), torch.randn(40)
    x, residual = torch.randn(50, inputs), torch.randn(50, 40)
    leaf_of = torch.repeat_interleave(torch.tensor(leaves))
    plain, cut = backend.matrix(weight), backend.matrix(weight, bias, leaves=leaves)

    a, b, c, d, e, f, g, h = (backend.linear(x * (leaf_of == i), plain) for i in range(8))
    expected = ((a + b) + (c + d)) + ((e + f) + (g + h)) + bias + residual

    for rows in (1, 7, 50):
        assert torch.equal(backend.linear(x[:rows], cut, residual[:rows]), expected[:rows]), rows


@pytest.mark.parametrize("leaves", [[128] * 3, [128, 128], [256, 256], [200, 184], [-128, 512]])
def test_leaves_that_do_not_fit_are_refused(isa, leaves):
    with pytest.raises(ValueError, match="leaves"):
        CpuBackend("float32", isa, 1).matrix(torch.ones(8, 384), leaves=leaves)


def test_a_wide_output_layer_has_the_same_bits_for_many_long_rows(isa):
    backend, x = CpuBackend("bfloat16", isa, 2), torch.randn(200, 3000)
    head = backend.matrix(torch.randn(170, 3000, dtype=torch.bfloat16).repeat(100, 1))

    out = backend.linear(x[: 200 if isa == "amx" else 96], head)

    assert torch.equal(out[5:6], backend.linear(x[5:6], head))
    assert torch.equal(out[:, :170], out[:, -170:])


@pytest.mark.parametrize("kind", ["int8", "int8+zeros", "int4", "int4+zeros"])
@pytest.mark.parametrize("rows", [1, 16])
def test_integer_sums_are_exact_at_the_ends_of_the_range(isa, kind, rows):
    top = 15 if "int4" in kind else 255
    values = torch.tensor([0, top, top, 0], dtype=torch.uint8)[:, None].repeat(1, 64)
    zeros = torch.tensor([[top], [0], [top], [0]], dtype=torch.uint8) if "zeros" in kind else None
    weight = Quantized(kind[:4], values, torch.ones(4, 1), 64, zeros)
    x = torch.tensor([-127.0, 127.0]).repeat(8)[:rows, None].repeat(1, 64)
    backend = CpuBackend("float32", isa, 1)

    expected = x @ (values.float() - ((top + 1) // 2 if zeros is None else zeros)).T
    assert torch.equal(backend.linear(x, backend.matrix(weight)), expected)


@pytest.mark.parametrize("kind", FP4_GROUP_SIZES)
@pytest.mark.parametrize("rows", [1, 16])
def test_fp4_sums_are_exact_for_every_value_and_at_the_ends_of_the_range(isa, kind, rows):
    weight = random_fp4(kind, 40, 64)
    weight.values[:16] = torch.arange(16)[:, None]
    scales = (2.0 ** torch.randint(-2, 3, weight.scales.shape)).to(weight.scales.dtype)
    weight = replace(weight, scales=scales, output_scales=None)
    x = torch.randint(-127, 128, (16, 64)).float()
    x[:4], x[:, ::32] = torch.tensor([[127.0], [-127.0]]).repeat(2, 64), 127
    x[2:4, 2::4] = x[2:4, 3::4] = -x[2:4, 1::4]  # AVX2 sums these inputs apart from the others.
    backend = CpuBackend("float32", isa, 1)

    ours = torch.cat([backend.linear(part, backend.matrix(weight)) for part in x.split(rows)])

    assert torch.equal(ours, x @ dequantize(weight).T)


@pytest.mark.parametrize("kind", TWO_LEVEL_GROUP_SIZES)
@pytest.mark.parametrize("super_size", [32, 256])
def test_two_levels_of_scales_match_the_reference_for_any_rows(isa, kind, super_size):
    weight, x = random_two_level(kind, 70, 352, super_size), torch.randn(50, 352)
    backend, reference = CpuBackend("float32", isa, 2), ReferenceBackend("float32")
    matrix, expected = (
        b.matrix(weight, activation="silu", gated=True) for b in (backend, reference)
    )
    whole, table = backend.linear(x, matrix), backend.matrix(weight)
    look_up = backend.compile(lambda rows: backend.embed(table, rows), 70, eager=True)

    assert error(whole, reference.linear(x, expected)) < 1.5e-2
    for rows in range(1, 20):
        assert torch.equal(backend.linear(x[-rows:], matrix), whole[-rows:]), rows
    assert torch.equal(look_up([Span([0, 1, 2], 0, range(70))]), dequantize(weight))


@pytest.mark.parametrize("kind", TWO_LEVEL_GROUP_SIZES)
@pytest.mark.parametrize("rows", [1, 16])
def test_two_level_sums_are_exact_for_every_value_and_at_the_ends_of_the_range(isa, kind, rows):
    weight = random_two_level(kind, 70, 64)
    weight.values[: 2**weight.bits] = torch.arange(2**weight.bits)[:, None]
    for factors in (weight.scales, weight.mins, weight.super_scales, weight.super_mins):
        if factors is not None:
            factors.copy_(torch.randint(-2, 3, factors.shape))
    x = torch.randint(-127, 128, (16, 64)).float()
    x[:4], x[:, ::32] = torch.tensor([[127.0], [-127.0]]).repeat(2, 64), 127
    x[2:4, 2::4] = x[2:4, 3::4] = -x[2:4, 1::4]
    backend = CpuBackend("float32", isa, 1)

    ours = torch.cat([backend.linear(part, backend.matrix(weight)) for part in x.split(rows)])

    assert torch.equal(ours, x @ dequantize(weight).T)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"super_size": 32}, "do not match the super-groups"),
        ({"super_size": 0}, "do not match the super-groups"),
        ({"super_size": 80}, "super-groups of whole blocks"),
        ({"super_scales": None}, "super-groups of whole blocks"),
        ({"super_mins": None}, "on both levels"),
        ({"kind": "iq4"}, "alone have mins"),
        ({"kind": "q6_k"}, "fixed group size"),
        ({"scales": torch.ones(4, 2)}, "must be int8"),
    ],
)
def test_two_levels_have_one_layout(isa, change, message):
    with pytest.raises(ValueError, match=message):
        CpuBackend("float32", isa, 1).matrix(replace(random_two_level("q4_k", 4, 64), **change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group_size": 32}, "fixed group size"),
        ({"scales": torch.ones(4, 4)}, "a byte each"),
        ({"kind": "int4"}, "a byte each"),
        ({"zeros": torch.zeros(4, 4, dtype=torch.uint8)}, "zeros need integers"),
    ],
)
def test_fp4_has_one_layout(isa, change, message):
    with pytest.raises(ValueError, match=message):
        CpuBackend("float32", isa, 1).matrix(replace(random_fp4("nvfp4", 4, 64), **change))


@pytest.mark.parametrize("kind", FLOATS + QUANTIZED)
def test_a_nan_reaches_its_own_row_and_no_other(isa, kind):
    backend = CpuBackend(precision_of(kind), isa, 2)
    x = torch.randn(20, 64)
    x[7, :32] = torch.nan

    out = backend.linear(x, backend.matrix(random_weight(kind, 40, 64), activation="silu"))

    assert out.isnan().all(dim=1).tolist() == [row == 7 for row in range(20)]
    assert out.isnan().sum() == 40


@pytest.mark.parametrize("kind", [kind for kind in FLOATS + QUANTIZED if "order" not in kind])
def test_a_packed_table_gives_back_its_weights(isa, kind):
    weight, positions = random_weight(kind, 70, 100), torch.randn(70, 100)

    def look_up(backend):
        tokens, places = backend.matrix(weight), backend.matrix(positions)
        run = backend.compile(
            lambda rows: backend.add_positions(backend.embed(tokens, rows, 2.0), places, rows),
            max_rows=70,
            eager=False,
        )
        return run([Span([0, 1, 2], 0, range(69, -1, -1))])

    precision = precision_of(kind)
    assert torch.equal(look_up(CpuBackend(precision, isa, 2)), look_up(ReferenceBackend(precision)))


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantizing_errs_less_than_plain_rounding(isa, kind):
    weight = torch.randn(40, 1000) / 30
    weight[3] = 0

    def restored(backend):
        rounded = backend.quantize(weight, kind)
        scales = rounded.scales.float().repeat_interleave(32, dim=1)[:, :1000]
        return (rounded.values.float() - (8 if kind == "int4" else 128)) * scales

    ours = restored(CpuBackend("float32", isa, 2))

    assert error(ours, weight) < error(restored(ReferenceBackend("float32")), weight)
    assert torch.equal(ours, restored(CpuBackend("float32", "portable", 1)))


@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_quantizing_does_not_hide_a_damaged_weight(isa, damage):
    backend, weight = CpuBackend("float32", isa, 1), torch.randn(3, 64)
    weight[1, 40] = damage

    out = backend.linear(torch.ones(1, 64), backend.matrix(backend.quantize(weight, "int4")))

    assert out.isfinite().tolist() == [[True, False, True]]


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int4"])
@pytest.mark.parametrize("gated", [False, True])
def test_experts_match_the_reference_and_ignore_the_batch(isa, kind, gated):
    inner, activation = (100, "silu") if gated else (50, "relu2")
    weights = [(random_weight(kind, inner, 40), random_weight(kind, 40, 50)) for _ in range(6)]
    # Experts run together only where their matrices are alike.
    weights[2] = random_weight(kind, 2 * inner, 40), random_weight(kind, 40, 100)
    weights[4] = random_weight("float32", inner, 40), weights[4][1]
    x, residual = torch.randn(23, 40), torch.randn(23, 40) / 10
    routes = ReferenceBackend("float32").route(torch.randn(23, 6), Routing(4, renormalize=True))

    def mix(backend, rows):
        ups = [backend.matrix(w, activation=activation, gated=gated) for w, _ in weights]
        experts = Experts(ups, [backend.matrix(w) for _, w in weights])
        parts = zip(x.split(rows), routes.split(rows), residual.split(rows), strict=True)
        return torch.cat([backend.experts(a, b, experts, c) for a, b, c in parts])

    precision = precision_of(kind)
    ours = mix(CpuBackend(precision, isa, 2), 23)

    assert error(ours, mix(ReferenceBackend(precision), 23)) < TOLERANCE.get(kind, 2e-2)
    assert torch.equal(ours, mix(CpuBackend(precision, isa, 1), 1))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("groups", [(1, 1), (4, 2)])
def test_routing_matches_the_reference(isa, scoring, renormalize, biased, groups):
    bias = torch.randn(24) / 10 - 1 if biased else None
    scales, logits = torch.rand(24) if biased else None, torch.randn(200, 24)
    routing = Routing(5, renormalize, scoring, bias, *groups, 2.5, scales)
    logits[0] = 1  # A tie goes to the lowest ids.
    logits[1] += 20  # In float32 these sigmoids would tie.
    logits[-3:, 7] = torch.tensor([torch.nan, torch.inf, -torch.inf])

    ours = CpuBackend("float32", isa, 2).route(logits, routing)

    expected = ReferenceBackend("float32").route(logits, routing)
    torch.testing.assert_close(ours[:-3], expected[:-3], rtol=1e-6, atol=0)
    assert all(len(set(ids) & set(range(24))) == 5 for ids in ours[-3:, :5].tolist())
    assert ours[-3, 5:].isnan().any()


@pytest.mark.parametrize("width", [1, 7, 577])
@pytest.mark.parametrize("activation", ["sigmoid", "relu2"])
def test_gating_and_norms_by_group_match_the_reference(isa, width, activation):
    x, gate, factor = torch.randn(40, 3 * width), torch.randn(40, 3 * width), torch.randn(40, 1)
    weight, bias = torch.randn(2, 3 * width)

    def gated(backend):
        normed = backend.multiply(backend.rms_norm(x, weight, 1e-5, groups=3), factor)
        return backend.multiply(
            normed, backend.activate(backend.scale(gate, weight), bias, activation)
        )

    ours, expected = gated(CpuBackend("float32", isa, 2)), gated(ReferenceBackend("float32"))

    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("taps", "groups", "size"), [(2, 5, 8), (3, 1, 2), (1, 35, 7)])
def test_convolutions_in_blocks_match_the_reference(isa, taps, groups, size):
    arguments = torch.randn(40, 35), torch.randn(taps, 35), torch.randn(40, taps * groups), size

    ours, expected = (
        backend.convolve_blocks(*arguments)
        for backend in (CpuBackend("float32", isa, 2), ReferenceBackend("float32"))
    )

    assert error(ours, expected) < 1e-5


def test_capped_logits_match_the_reference(isa):
    weight, states = torch.randn(100, 32), torch.randn(3, 32)
    bias = torch.cat([torch.randn(97) * 40, torch.tensor([1e30, -1e30, torch.nan])])

    ours, expected = (
        backend.logits(states, [2, 0], backend.matrix(weight, bias), cap=30.0)
        for backend in (CpuBackend("float32", isa, 2), ReferenceBackend("float32"))
    )

    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("width", [1, 7, 64, 577])
def test_norms_match_the_reference(isa, width):
    x, weight, bias = torch.randn(40, width) + 3, torch.randn(width), torch.randn(width)

    ours, expected = (
        backend.add(backend.rms_norm(x, weight, 1e-5), backend.layer_norm(x, weight, bias, 1e-5))
        for backend in (CpuBackend("float32", isa, 2), ReferenceBackend("float32"))
    )

    assert error(ours, expected) < 1e-5
