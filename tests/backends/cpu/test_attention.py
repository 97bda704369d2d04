from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest
import torch

from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.ops import Attention
from surefoot.backends.reference import ReferenceBackend
from surefoot.core.batch import PAGE_SIZE, Branch, Span

TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2, "fp8": 1e-2, "int8": 1e-2}
PAGES, SCRATCH = 20, 16 * PAGE_SIZE
TOKENS, POISON = 50, 49
SHAPES = {
    "plain": dict(heads=2, kv_heads=2, head_dim=64),
    "grouped": dict(heads=6, kv_heads=2, head_dim=24, rotated=24, sinks=[3.0, -9, 0, 1, 200, 5]),
    "one group": dict(heads=40, kv_heads=1, head_dim=8, rotated=8),
    "windowed": dict(heads=4, kv_heads=2, head_dim=96, rotated=36, window=41, normed=True),
    "narrow window": dict(heads=2, kv_heads=1, head_dim=32, window=3, sinks=[-1.0, 2.0]),
    "latent": dict(heads=16, kv_heads=1, head_dim=8, rotated=8, latent_dim=40),
    "biased": dict(heads=4, kv_heads=2, head_dim=72, reach=50),
}

# Each format meets each shape only with --thorough.
USUAL = {
    "float32": SHAPES,
    "float16": ["plain", "grouped", "windowed", "narrow window"],
    "bfloat16": SHAPES,
    "fp8": ["windowed", "latent"],
    "int8": ["grouped"],
}
pytestmark = pytest.mark.parametrize(
    ("precision", "shape"),
    [
        pytest.param(precision, shape, marks=[pytest.mark.thorough] * (shape not in usual))
        for precision, usual in USUAL.items()
        for shape in SHAPES
    ],
)


def cpu(precision, isa, threads):
    dtype, kv_format = formats(precision)
    return CpuBackend(dtype, isa, threads, kv_format)


def formats(precision):
    return ("float32", precision) if precision in ("fp8", "int8") else (precision, None)


class Layer:
    """Attention over a table of each token's queries, keys and values, and a borrower of its KV."""

    def __init__(
        self, backend, heads, kv_heads, head_dim, rotated=0, normed=False, sinks=None, **options
    ):
        torch.manual_seed(0)
        if reach := options.pop("reach", 0):
            options["position_bias"] = torch.randn(heads, 2 * reach + 1)
        latent, values_at = options.get("latent_dim", 0), (heads + kv_heads) * head_dim
        table = torch.randn(TOKENS, values_at + kv_heads * (latent or head_dim) + heads * latent)
        table[:, values_at:] *= 2 * torch.rand(TOKENS, 1)  # Each token needs another scale.
        table[POISON, values_at : values_at + kv_heads * (latent or head_dim) : 2] = torch.inf
        angles = torch.arange(PAGES * PAGE_SIZE)[:, None] * torch.rand(rotated // 2)
        rope = torch.stack([angles.cos(), angles.sin()], dim=1) if rotated else None
        norms = [torch.rand(head_dim) + 0.5 if normed else None for _ in "qk"]
        layer = Attention(
            heads, kv_heads, head_dim, (head_dim + latent) ** -0.5, None, rope, *norms, 1e-6
        )
        layer = replace(layer, sinks=sinks and torch.tensor(sinks), bidirectional=True, **options)
        qkv = backend.matrix(table)
        self.backend, self.cache = backend, backend.kv_cache(PAGES, kv_heads, head_dim, latent)
        queries = backend.matrix(torch.randn(TOKENS, heads * (head_dim + latent)))

        def forward(rows):
            own = backend.attention(backend.embed(qkv, rows), rows, self.cache, layer)
            borrower = replace(layer, borrows=True, bidirectional=False)
            borrowed = backend.attention(backend.embed(queries, rows), rows, self.cache, borrower)
            return backend.concat([own, borrowed])

        self._run = backend.compile(forward, max_rows=PAGES * PAGE_SIZE, eager=False)

    def __call__(self, *spans):
        return self._run(spans).clone()


def random_tokens(random, count):
    return random.choices(range(POISON), k=count)


def random_tree(random, count):
    """Branches in scattered scratch slots, and the tokens on the path to each."""
    branches, paths = [], []
    for slot in random.sample(range(SCRATCH, PAGES * PAGE_SIZE), count):
        parent = random.choice([len(paths) - 1] * 4 + list(range(-1, len(paths), 8)))
        slots, path = (branches[parent].slots, paths[parent]) if parent >= 0 else ([], [])
        branches.append(Branch(random.randrange(POISON), [*slots, slot]))
        paths.append([*path, branches[-1].token])
    return branches, paths


def assert_close_to(ours, expected, precision):
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < TOLERANCE[precision]


def test_attention_matches_the_reference(isa, precision, shape):
    random, tree = Random(0), [Branch(1, [SCRATCH])]
    batches = [
        [Span([5, 2, 9], 0, random_tokens(random, 70)), Span([1], 0, [3])],
        [Span([1], 1, [4]), Span([5, 2, 9], 70, [7], random_tree(random, 30)[0])],
        [Span([5, 2, 9], 9, random_tokens(random, 61), tree, bidirectional=[(9, 50), (55, 70)])],
    ]

    ours, expected = (
        torch.cat([layer(*batch) for batch in batches])
        for backend in (cpu(precision, isa, 2), ReferenceBackend(*formats(precision)))
        for layer in [Layer(backend, **SHAPES[shape])]
    )

    assert_close_to(ours, expected, precision)


def test_chunks_threads_and_stale_slots_change_no_bit(isa, precision, shape):
    random = Random(1)
    tokens = random_tokens(random, 150)
    whole = Layer(cpu(precision, isa, 1), **SHAPES[shape])(Span(range(5), 0, tokens))
    layer = Layer(cpu(precision, isa, 3), **SHAPES[shape])
    layer(Span(range(PAGES), 0, [POISON] * (PAGES * PAGE_SIZE)))

    start = 0
    while start < len(tokens):
        chunk = tokens[start : start + random.choice([1, 1, 2, 7, 33])]
        out = layer(Span([0], 0, [1, POISON]), Span([9, 3, 7, 12, 4], start, chunk))
        assert torch.equal(out[2:], whole[start : start + len(chunk)]), start
        assert out[0].isfinite().all() and out[1].isnan().all()
        start += len(chunk)


def test_a_bidirectional_range_has_the_same_bits_in_any_chunk(isa, precision, shape):
    tokens, ranges = random_tokens(Random(3), 150), [(5, 70), (70, 72), (90, 140)]
    whole = Layer(cpu(precision, isa, 1), **SHAPES[shape])(
        Span(range(5), 0, tokens, bidirectional=ranges)
    )
    layer = Layer(cpu(precision, isa, 3), **SHAPES[shape])
    layer(Span(range(PAGES), 0, [POISON] * (PAGES * PAGE_SIZE)))

    for start, end in pairwise([0, 5, 70, 81, 141, 150]):
        within = [pair for pair in ranges if start <= pair[0] < end]
        chunk = Span([9, 3, 7, 12, 4], start, tokens[start:end], bidirectional=within)
        assert torch.equal(layer(Span([0], 0, [1, 2]), chunk)[2:], whole[start:end]), start
    with pytest.raises(ValueError, match="must lie within its chain"):
        layer(Span(range(5), 0, tokens[:60], bidirectional=ranges))


@pytest.mark.slow
def test_a_long_context_has_the_same_bits_however_threads_divide_it(isa, precision, shape):
    """Segments end at 256 and 512. Chunks, a bidirectional range and a path cross those ends."""
    tokens, pages, ranges = random_tokens(Random(4), 530), range(17), [(250, 262)]
    prompt = Span(pages, 0, tokens, bidirectional=ranges)
    whole = Layer(cpu(precision, isa, 1), **SHAPES[shape])(prompt)
    layer = Layer(cpu(precision, isa, 7), **SHAPES[shape])

    for start, end in pairwise([0, 245, 270, 271, 500, 511, 512, 513, 530]):
        chunk = Span(pages, start, tokens[start:end], bidirectional=ranges * (start == 245))
        assert torch.equal(layer(chunk), whole[start:end]), start
    slots = range(19 * PAGE_SIZE, 20 * PAGE_SIZE)
    path = [Branch(token, slots[: depth + 1]) for depth, token in enumerate(tokens[505:])]
    assert torch.equal(layer(Span(pages, 504, tokens[504:505], path)), whole[504:])

    reference = Layer(ReferenceBackend(*formats(precision)), **SHAPES[shape])
    assert_close_to(whole, reference(prompt), precision)


def test_a_window_takes_its_own_pages_and_reads_none_behind_it(isa, precision, shape):
    random, window = Random(2), SHAPES[shape].get("window")
    tokens, branches = random_tokens(random, 150), random_tree(random, 20)[0]
    layer = Layer(cpu(precision, isa, 2), **SHAPES[shape])
    whole = layer(Span(range(5), 0, tokens, branches))
    layer(Span(range(PAGES), 0, [POISON] * (PAGES * PAGE_SIZE)))

    # Neither the table that the layer should ignore nor a stale entry names a page that exists.
    for start in range(0, 150, 15):
        behind = max(0, start + 1 - window) // PAGE_SIZE if window else 0
        own, other = [PAGES] * behind + [9, 3, 7, 9 if window else 1, 4][behind:], [PAGES] * 5
        pages, window_pages = (other, own) if window else (own, other)
        tree = branches if start == 135 else ()
        out = layer(Span(pages, start, tokens[start : start + 15], tree, window_pages))
        assert torch.equal(out, whole[start : start + len(out)]), start


@pytest.mark.parametrize("length", [1, 29, 64, 95])
def test_a_draft_row_has_the_bits_of_its_path_as_a_prompt(isa, precision, shape, length):
    random = Random(length)
    tokens, (branches, paths) = random_tokens(random, length), random_tree(random, 45)
    layer = Layer(cpu(precision, isa, 2), **SHAPES[shape])
    layer(Span(range(PAGES), 0, [POISON] * (PAGES * PAGE_SIZE)))
    expected = [layer(Span(range(8, 14), 0, tokens + path))[length - 1 :] for path in paths]

    # The tree grows over two passes.
    pages = [4, 2, 6, 0, 1]
    first = layer(Span(pages, 0, tokens, branches[:20]))[length - 1 :]
    second = layer(Span(pages, length, [], branches[20:]))
    assert torch.equal(first[0], expected[0][0])
    assert torch.equal(torch.cat([first[1:], second]), torch.stack([rows[-1] for rows in expected]))

    # An accepted path, once copied into the pages, serves as if it had been computed there.
    slots, path = branches[-1].slots, paths[-1]
    places = [divmod(length + depth, PAGE_SIZE) for depth in range(len(path))]
    layer.backend.copy_slots([layer.cache], slots, [pages[p] * PAGE_SIZE + at for p, at in places])
    following = layer(Span(pages, length + len(path), [5]))
    assert torch.equal(following[0], layer(Span(range(8, 14), 0, tokens + path + [5]))[-1])
