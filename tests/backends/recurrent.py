"""Checks of the recurrent ops, for any backend.

Each takes backends in float32. Where it takes two, they must give the same bits.
"""

from random import Random

import torch

from surefoot.backends.ops import Convolution, LinearAttention
from surefoot.backends.reference import ReferenceBackend
from surefoot.core.batch import ZERO_STATE, Branch, Replay, Span

TOKENS, POISON = 50, 49
STATES, SCRATCH, MAX_ROWS = 8, 64, 256
PAGES = range(8)  # Recurrent ops read none of them.


def convolution(taps, channels, biased, activation):
    bias = torch.randn(channels) if biased else None
    return Convolution(torch.randn(taps, channels), bias, activation)


def linear_attention(rule, heads, *shape, **limits):
    """Its decays are near 1, so that a wrong state shows many rows later."""
    d = torch.randn(heads) if rule == "mamba2" else None
    a, dt_bias = -0.03 * torch.rand(heads), torch.randn(heads)
    return LinearAttention(rule, heads, *shape, a, dt_bias, d, **limits)


LAYERS = {
    "convolution": lambda: convolution(4, 1100, True, "silu"),
    "short convolution": lambda: convolution(3, 21, False, None),
    "delta": lambda: linear_attention("delta", 4, 2, 16, 32),
    "uneven delta": lambda: linear_attention("delta", 3, 1, 21, 83),
    "mamba2": lambda: linear_attention("mamba2", 6, 2, 20, 40, dt_limits=(0.2, 1.5)),
}
# Small enough for Triton's interpreter, and as large as real models have them.
OTHER_SIZES = {
    "small convolution": lambda: convolution(4, 520, True, "silu"),
    "small delta": lambda: linear_attention("delta", 2, 1, 40, 12),
    "small mamba2": lambda: linear_attention("mamba2", 2, 2, 8, 6, dt_limits=(0.2, 1.5)),
    "long keys": lambda: linear_attention("delta", 1, 1, 128, 24),
    "qwen3.8": lambda: linear_attention("delta", 48, 16, 128, 128),
    "nemotron": lambda: linear_attention("mamba2", 64, 8, 128, 64),
}


class Layer:
    """A recurrent op over a table of each token's inputs. Those of `POISON` are not finite."""

    def __init__(self, backend, name, eager=False):
        torch.manual_seed(0)
        layer = (LAYERS | OTHER_SIZES)[name]()
        if isinstance(layer, Convolution):
            op, widths = backend.convolve, [layer.row_floats]
        else:
            qkv = 2 * layer.key_heads * layer.key_dim + layer.heads * layer.value_dim
            op, widths = backend.linear_attention, [qkv, layer.heads * (2 - (layer.d is not None))]
        tables = [torch.randn(TOKENS, width) for width in widths]
        tables[0][POISON] = torch.nan
        matrices = [backend.matrix(table) for table in tables]
        on_device = {k: v.to(backend.device) for k, v in vars(layer).items() if torch.is_tensor(v)}
        self._backend = backend
        self.cache = backend.recurrent_cache(
            type(layer)(**vars(layer) | on_device), STATES, SCRATCH
        )
        self._run = backend.compile(
            lambda rows: op(*(backend.embed(each, rows) for each in matrices), rows, self.cache),
            MAX_ROWS,
            eager,
        )

    def __call__(self, *spans):
        return self._run(spans).cpu().clone()

    def replay(self, *replays):
        self._backend.replay([self.cache], replays)

    def poison(self):
        """Fill every state and scratch slot with NaNs, as a failed request might."""
        branches = [Branch(POISON, [slot]) for slot in range(SCRATCH)]
        self(span(0, [POISON] * 4, ZERO_STATE, [(4, slot) for slot in range(STATES)], branches))
        return self


def span(start, tokens, state=ZERO_STATE, saves=(), branches=()):
    return Span(PAGES, start, tokens, branches, state=state, saves=saves)


def random_tokens(random, count):
    return random.choices(range(POISON), k=count)


def random_tree(random, count, slots=range(SCRATCH)):
    """Branches in scattered scratch slots, and the tokens on the path to each."""
    branches, paths = [], []
    for slot in random.sample(slots, count):
        parent = random.choice([len(paths) - 1] * 3 + list(range(-1, len(paths), 2)))
        before, path = (branches[parent].slots, paths[parent]) if parent >= 0 else ([], [])
        branches.append(Branch(random.randrange(POISON), [*before, slot]))
        paths.append([*path, branches[-1].token])
    return branches, paths


def check_against_the_reference(backend, name, length=70):
    random = Random(0)
    prompt = random_tokens(random, length)
    tree, other = (random_tree(random, 12, range(first, first + 20))[0] for first in (0, 30))

    def results(layer):
        first = layer(span(0, prompt, saves=[(2, 0), (length, 1)]), span(0, [3], saves=[(1, 2)]))
        second = layer(
            span(length, [7], 1, [(1, 1)], tree),
            span(2, [4, 5], 0, [(1, 3), (2, 4), (2, 0)]),
            span(1, [], 2, [], other),
        )
        layer.replay(Replay(1, tree[-1].slots), Replay(2, other[-1].slots))
        starts = [length + 1 + len(tree[-1].slots), 1 + len(other[-1].slots), 4, 3, 4]
        third = layer(*(span(at, [8], s) for at, s in zip(starts, [1, 2, 0, 3, 4], strict=True)))
        return torch.cat([first, second, third])

    ours, expected = (results(Layer(each, name)) for each in (backend, ReferenceBackend("float32")))

    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-5


def check_chunks(backend, other_backend, name, length=120):
    """Cuts, neighbours in the batch and what the slots held before change no bit."""
    random = Random(1)
    tokens = random_tokens(random, length)
    whole = Layer(backend, name, eager=True)(span(0, tokens))
    layer = Layer(other_backend, name).poison()

    start, state = 0, ZERO_STATE
    while start < length:
        chunk = tokens[start : start + random.choice([1, 1, 2, 7, 33])]
        # It goes on in place, or from a snapshot that it took anywhere in the chunk.
        snapshot, last = random.sample([slot for slot in range(1, STATES) if slot != state], 2)
        last = random.choice([last, state]) if start else last
        saves = [(random.randint(1, len(chunk)), snapshot), (len(chunk), last)]
        out = layer(span(0, [1, POISON], saves=[(2, 0)]), span(start, chunk, state, saves))
        assert torch.equal(out[2:], whole[start : start + len(chunk)]), start
        assert out[0].isfinite().all() and out[1].isnan().all()
        count, state = random.choice(saves)
        start += count


def check_trees(backend, other_backend, name, length, nodes=30):
    """A draft row has the bits of its path as a prompt, and so has the state after a replay."""
    random = Random(length)
    tokens, (branches, paths) = random_tokens(random, length), random_tree(random, nodes)
    chain = Layer(backend, name)
    expected = [chain(span(0, [*tokens, *path, 5]))[-2:] for path in paths]
    layer = Layer(other_backend, name).poison()

    # The tree grows over two passes.
    saves = [(length, slot) for slot in range(STATES)]
    first = layer(span(0, tokens, saves=saves, branches=branches[: nodes // 2]))[length:]
    second = layer(span(length, [], 0, [], branches[nodes // 2 :]))
    assert torch.equal(torch.cat([first, second]), torch.stack([rows[0] for rows in expected]))

    accepted = random.sample(range(nodes), STATES)
    layer.replay(*(Replay(slot, branches[node].slots) for slot, node in enumerate(accepted)))
    following = layer(*(span(length + len(paths[n]), [5], s) for s, n in enumerate(accepted)))
    assert torch.equal(following, torch.stack([expected[node][1] for node in accepted]))
