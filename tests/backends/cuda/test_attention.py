from dataclasses import replace
from random import Random
from unittest.mock import patch

import msgspec
import torch

from surefoot.backends.cuda import metadata
from surefoot.backends.cuda.metadata import RUN, SPLITS
from surefoot.backends.ops import Attention
from surefoot.backends.reference import ReferenceBackend
from surefoot.core.batch import PAGE_SIZE, Branch, Span, pages_for
from tests.backends.cuda.support import ON_GPU, assert_close, filled, opened, randn, with_precisions

TOKENS, POISON = 50, 49
PAGES, SCRATCH = 30, 27 * PAGE_SIZE
SHAPES = {
    "grouped": dict(heads=6, kv_heads=2, head_dim=24, rotated=24, sinks=[3.0, -9, 0, 1, 200, 5]),
    "plain": dict(heads=1, kv_heads=1, head_dim=16, sinks=[2.0]),
    "windowed": dict(heads=2, kv_heads=1, head_dim=40, rotated=12, window=41, normed=True),
    "skipping": dict(heads=3, kv_heads=1, head_dim=8, rotated=8, skip=1),
    "large": dict(heads=2, kv_heads=1, head_dim=512, rotated=512),
    "latent": dict(heads=3, kv_heads=1, head_dim=8, rotated=8, latent_dim=40),
    "fp8": dict(heads=4, kv_heads=2, head_dim=24, rotated=24, window=41),
    "latent int8": dict(heads=2, kv_heads=1, head_dim=8, latent_dim=24),
    "biased": dict(heads=2, kv_heads=2, head_dim=72, biased=9),
}
FIRST = ["llama", "windowed"]
if ON_GPU:
    SHAPES |= {
        "llama": dict(heads=32, kv_heads=8, head_dim=128, rotated=128),
        "gemma": dict(heads=8, kv_heads=4, head_dim=256, rotated=256, window=100, normed=True),
        "one group": dict(heads=71, kv_heads=1, head_dim=64, rotated=64),
        "deepseek": dict(heads=16, kv_heads=1, head_dim=64, rotated=64, latent_dim=512),
        "llama fp8": dict(heads=32, kv_heads=8, head_dim=128, rotated=128),
    }


def kv_format(shape):
    return next((name for name in ("fp8", "int8") if shape.endswith(name)), None)


def layer_of(shape, precision):
    return Layer(opened(precision, kv_format(shape)), **SHAPES[shape])


class Layer:
    """Attention over a table of each token's queries, keys and values."""

    def __init__(
        self, backend, heads, kv_heads, head_dim, rotated=0, normed=False, pages=PAGES, **reach
    ):
        latent, values_at = reach.get("latent_dim", 0), (heads + kv_heads) * head_dim
        table = randn(TOKENS, values_at + kv_heads * (latent or head_dim) + heads * latent)
        table[POISON, values_at : values_at + kv_heads * (latent or head_dim) : 2] = torch.inf
        angles = randn(PAGES * PAGE_SIZE, rotated // 2)
        rope = torch.stack([angles.cos(), angles.sin()], 1).to(backend.device) if rotated else None
        q, k = (1 + randn(2, head_dim).to(backend.device) / 4) if normed else (None, None)
        settings = {"rope": rope, "q_norm": q, "k_norm": k, "norm_eps": 1e-6, **reach}
        if distance := settings.pop("biased", 0):
            settings["position_bias"] = randn(heads, 2 * distance + 1).to(backend.device)
        if "sinks" in settings:
            settings["sinks"] = torch.tensor(settings["sinks"], device=backend.device)
        layer = Attention(heads, kv_heads, head_dim, (head_dim + latent) ** -0.5, **settings)
        qkv = backend.matrix(table)
        self.backend, self.cache = backend, backend.kv_cache(pages, kv_heads, head_dim, latent)
        if pages < 1000:
            filled(self.cache, torch.nan)  # A stale slot may hold anything.
        self._run = backend.compile(
            lambda batch: backend.attention(backend.embed(qkv, batch), batch, self.cache, layer),
            max_rows=PAGES * PAGE_SIZE,
            eager=False,
        )

    def __call__(self, *spans):
        return self._run(spans).cpu().clone()


def random_tokens(random, count):
    return random.choices(range(POISON), k=count)


def random_tree(random, count):
    """Branches in scattered scratch slots, and the tokens on the path to each."""
    branches, paths = [], []
    for slot in random.sample(range(SCRATCH, PAGES * PAGE_SIZE), count):
        parent = random.choice([len(paths) - 1] * 4 + list(range(-1, len(paths), 4)))
        slots, path = (branches[parent].slots, paths[parent]) if parent >= 0 else ([], [])
        branches.append(Branch(random.randrange(POISON), [*slots, slot]))
        paths.append([*path, branches[-1].token])
    return branches, paths


@with_precisions("shape", SHAPES, FIRST, quick="plain")
def test_attention_matches_the_reference(shape, precision):
    random = Random(0)
    batches = [
        [Span([5, 2, 9], 0, random_tokens(random, 70)), Span([1], 0, [3])],
        [Span([1], 1, [4]), Span([5, 2, 9], 70, [7], random_tree(random, 6)[0])],
    ]
    ours, expected = (
        torch.cat([layer(*batch) for batch in batches])
        for backend in (opened, ReferenceBackend)
        for layer in [Layer(backend(precision, kv_format(shape)), **SHAPES[shape])]
    )
    assert_close(ours, expected, "bfloat16" if ON_GPU and kv_format(shape) else precision)


@with_precisions("shape", SHAPES if ON_GPU else ["windowed", "plain", "latent int8"], FIRST)
def test_chunks_and_poisoned_neighbours_change_no_bit(shape, precision):
    random = Random(1)
    tokens = random_tokens(random, 600 if ON_GPU else 70)
    layer, pages = layer_of(shape, precision), random.sample(range(1, 27), 19)
    whole = layer(Span(pages[::-1], 0, tokens))
    filled(layer.cache, torch.nan)

    start = 0
    while start < len(tokens):
        chunk = tokens[start : start + random.choice([1, 7, 33])]
        out = layer(Span([0], 0, [1, POISON]), Span(pages, start, chunk))
        assert torch.equal(out[2:], whole[start : start + len(chunk)]), start
        assert out[0].isfinite().all() and out[1].isnan().all()
        start += len(chunk)


@with_precisions("shape", SHAPES if ON_GPU else ["windowed", "skipping", "fp8"], FIRST)
def test_a_draft_row_has_the_bits_of_its_path_as_a_prompt(shape, precision):
    for length in (1, 29, 61, 64, 253, 256, 509) if ON_GPU else (61,):
        random = Random(length)
        tokens = random_tokens(random, length)
        branches, paths = random_tree(random, 70 if ON_GPU else 8)
        layer, pages = layer_of(shape, precision), random.sample(range(27), 20)

        # The tree grows over two passes.
        first = layer(Span(pages, 0, tokens, branches[:3]))[length:]
        drafted = torch.cat([first, layer(Span(pages, length, [], branches[3:]))])

        # An accepted path, once copied into the pages, serves as if it had been computed there.
        slots, path = max(((b.slots, p) for b, p in zip(branches, paths, strict=True)), key=depth)
        assert length != 61 or len(path) > 3, "the path must cross into the next block"
        places = [divmod(length + depth, PAGE_SIZE) for depth in range(len(path))]
        targets = [pages[page] * PAGE_SIZE + at for page, at in places]
        narrow = layer.backend.kv_cache(PAGES, 1, 4)
        alike = layer.backend.kv_cache(PAGES, layer.cache.keys.shape[1], SHAPES[shape]["head_dim"])
        layer.backend.copy_slots([narrow, alike, layer.cache], slots, targets)
        following = layer(Span(pages, length + len(path), [5]))

        assert torch.equal(following[0], layer(Span(pages, length, [*path, 5]))[-1])
        for row, path in zip(drafted, paths, strict=True):
            assert torch.equal(row, layer(Span(pages, length, path))[-1]), (length, path)


@with_precisions("shape", ["plain", "llama", "gemma"] if ON_GPU else ["plain"], FIRST)
def test_splits_merged_in_registers_have_the_bits_of_those_merged_in_memory(shape, precision):
    """A batch with much work is not split, and one with little is. The KV is written directly."""
    start, count = 2 * RUN - 3, 40
    layer, pages = layer_of(shape, precision), range(20)
    for seed, tensor in enumerate(layer.cache.tensors):
        tensor.copy_(randn(*tensor.shape, seed=seed))
    tokens = random_tokens(Random(2), count)
    prompt = Span(pages, start, tokens)

    with patch.object(metadata, "UNSPLIT_SHARE", 1):
        assert metadata.build_metadata([prompt], count)[1] == 0
        unsplit = layer(prompt)
    assert metadata.build_metadata([prompt], count)[1] == count

    assert torch.equal(layer(prompt), unsplit)
    for index in (0, 2, 3, count - 1):
        assert torch.equal(layer(Span(pages, start + index, [tokens[index]]))[0], unsplit[index])


@with_precisions("shape", ["windowed", "biased", "gemma"] if ON_GPU else ["windowed"], FIRST)
def test_bidirectional_ranges_match_the_reference_whether_split_or_not(shape, precision):
    """The second range crosses into the next split. The KV before the chain is zero."""
    start, tree = RUN - 14, [Branch(1, [SCRATCH])]
    ranges = [(start + 1, start + 6), (start + 9, start + 20)]
    span = Span(range(9), start, random_tokens(Random(4), 22), bidirectional=ranges)

    def work(backend, bidirectional, span):
        layer = Layer(backend(precision), bidirectional=bidirectional, **SHAPES[shape])
        filled(layer.cache, 0)
        return layer(span)

    for bidirectional in (False, True):
        with_tree = msgspec.structs.replace(span, branches=tree)
        split = work(opened, bidirectional, with_tree)
        assert_close(split, work(ReferenceBackend, bidirectional, with_tree), precision)
    with patch.object(metadata, "UNSPLIT_SHARE", 1):
        assert torch.equal(work(opened, True, span), split[:-1])


def test_long_prompts_and_many_streams_keep_few_partial_results():
    def split_rows(*batch):
        return metadata.build_metadata(batch, sum(span.rows for span in batch))[1]

    stream, long_stream = Span(range(17), 512, [1]), Span(range(4096), 100_000, [1])
    assert split_rows(Span(range(512), 8192, [1] * 8192)) == split_rows(*[stream] * 256) == 0
    assert split_rows(*[stream] * 256, long_stream) == 1
    assert split_rows(*[stream] * 8) == 8
    assert max(split_rows(Span(range(512), 999, [1] * n)) for n in range(64, 2048, 64)) <= 512


@with_precisions("head_dim", [16], quick=16)
def test_a_window_reads_its_own_pages_and_a_borrower_reads_the_same(head_dim, precision):
    """The pages behind the window are given back, and their entries point outside the cache."""
    tokens, tree = random_tokens(Random(3), 72), [Branch(1, [3]), Branch(2, [3, 1])]
    owner = Attention(2, 1, head_dim, 0.25, window=6)

    def work(backend, stale):
        qkv, queries = (backend.matrix(randn(TOKENS, n * head_dim, seed=n)) for n in (4, 2))
        cache = filled(backend.kv_cache(6, 1, head_dim), torch.nan)

        def forward(rows):
            own = backend.attention(backend.embed(qkv, rows), rows, cache, owner)
            borrower = replace(owner, borrows=True)
            return backend.concat(
                [own, backend.attention(backend.embed(queries, rows), rows, cache, borrower)]
            )

        run, unused = backend.compile(forward, 70, eager=True), [stale] * 3
        first = run([Span(unused, 0, tokens[:70], window_pages=[4, 1, 3])]).clone()
        later = Span(unused, 70, tokens[70:], tree, window_pages=[stale, stale, 3])
        return torch.cat([first, run([Span([5], 0, [7]), later])])

    assert_close(work(opened(precision), 2**25), work(ReferenceBackend(precision), 2), precision)


def depth(pair):
    return len(pair[1])


@with_precisions("head_dim", [16])
def test_a_context_that_wraps_around_the_splits_in_a_huge_pool(head_dim, precision):
    """It has over 2**31 values. Only the pages in use are touched, and written directly."""
    length, count = SPLITS * RUN + RUN - 2, 2**31 // (PAGE_SIZE * head_dim) + 200
    used = pages_for(length + 4) + 1
    kv = randn(used, 2, 1, PAGE_SIZE, head_dim)

    def work(backend, pool):
        layer, pages = Layer(backend, 2, 1, head_dim, pages=pool), range(pool - used, pool)
        if isinstance(backend, ReferenceBackend):
            layer.cache[:] = kv.permute(0, 3, 2, 1, 4).flatten(0, 1).flatten(2)
        else:
            layer.cache.keys[-used:], layer.cache.values[-used:] = kv.unbind(1)
        slots = range(pages[-1] * PAGE_SIZE, pool * PAGE_SIZE)
        tree = [Branch(token, slots[: token + 1]) for token in range(3)]
        drafted = layer(Span(pages, length, [9], tree))
        assert torch.equal(drafted, layer(Span(pages, length, [9, 0, 1, 2])))
        return drafted

    assert_close(work(opened(precision), count), work(ReferenceBackend(precision), used), precision)
