"""The convolution and linear attention, always from graphs with padding."""

from random import Random

import pytest
import torch

from surefoot.backends.cuda.backend import CudaBackend
from surefoot.backends.ops import Convolution, LinearAttention
from surefoot.backends.reference import ReferenceBackend
from surefoot.core.batch import ZERO_STATE, Branch, Replay, Span
from tests.backends.cuda.devices import MetaDevice, StrictDevice
from tests.backends.cuda.support import ON_GPU, assert_close, new_device, randn

TOKENS, POISON = 50, 49
STATES, SCRATCH, PAGES = 8, 64, range(40)
# A convolution's taps and channels, or a rule with its heads, key heads, key size and value size.
SHAPES = {
    "four taps": (4, 70),
    "two taps": (2, 520),
    "delta": ("delta", 2, 1, 40, 12),
    "mamba2": ("mamba2", 2, 2, 8, 6),
}
if ON_GPU:
    SHAPES |= {"qwen": ("delta", 48, 16, 128, 128), "nemotron": ("mamba2", 64, 8, 128, 64)}
WIDE = {"wide": ("delta", 3, 1, 128, 24)}  # Two programs share a head.


def layer_of(shape, device):
    """With decays near 1, so that a wrong state shows."""
    if len(shape) == 2:
        bias, activation = (None, "silu") if shape[0] == 4 else (randn(shape[1]).to(device), None)
        return Convolution(randn(*shape, seed=1).to(device), bias, activation)
    a, dt_bias, d = randn(3, shape[1]).to(device)
    mamba2 = (d, (0.3, 1.5)) if shape[0] == "mamba2" else ()
    return LinearAttention(*shape, -a.abs() / 50, dt_bias, *mamba2)


class Layers:
    """Like layers side by side, over tables of each token's inputs."""

    def __init__(self, backend, shape, count=1):
        layer, self.backend = layer_of(shape, backend.device), backend
        self.caches = [backend.recurrent_cache(layer, STATES, SCRATCH) for _ in range(count)]
        if isinstance(layer, Convolution):
            op, widths = backend.convolve, shape[1:]
        else:
            rule, heads, key_heads, key_dim, value_dim = shape
            op = backend.linear_attention
            widths = 2 * key_heads * key_dim + heads * value_dim, heads * (1 + (rule == "delta"))

        def table(width, seed):
            values = randn(TOKENS, width, seed=seed)
            values[POISON] = torch.nan
            return backend.matrix(values)

        tables = [[table(width, seed) for width in widths] for seed in range(count)]

        def forward(rows):
            inputs = ([backend.embed(each, rows) for each in own] for own in tables)
            pairs = zip(inputs, self.caches, strict=True)
            return backend.concat([op(*own, rows, cache) for own, cache in pairs])

        self._run = backend.compile(forward, 1024 if ON_GPU else 32, eager=False)

    def __call__(self, *spans):
        return self._run(spans).cpu().clone()

    def replay(self, *replays):
        self.backend.replay(self.caches, replays)


def ours(shape, count=1):
    layers = Layers(
        CudaBackend("float32", new_device() if ON_GPU else StrictDevice()), shape, count
    )
    for cache in layers.caches:
        cache.scratch.fill_(torch.nan)  # It spans the states too. A stale slot may hold anything.
    return layers


def span(tokens, state=ZERO_STATE, saves=(), branches=()):
    """Recurrent layers read neither pages nor positions."""
    return Span(PAGES, 0, tokens, branches, state=state, saves=saves)


def random_tree(random, count):
    """Branches in scattered scratch slots, and the tokens on the path to each."""
    branches, paths = [], []
    for slot in random.sample(range(SCRATCH), count):
        parent = random.choice([len(paths) - 1] * 3 + list(range(-1, len(paths), 3)))
        slots, path = (branches[parent].slots, paths[parent]) if parent >= 0 else ([], [])
        branches.append(Branch(random.randrange(POISON), [*slots, slot]))
        paths.append([*path, branches[-1].token])
    return branches, paths


def shapes(named, quick=None):
    """States are float32 in every precision. `make gpu` has time only for real models' shapes."""

    def marks(name):
        later = ON_GPU and name not in ("four taps", "qwen", "nemotron")
        return [pytest.mark.exhaustive] * later + [pytest.mark.slow] * (name != quick)

    cases = [pytest.param(shape, id=name, marks=marks(name)) for name, shape in named.items()]
    return pytest.mark.parametrize("shape", cases)


@shapes(SHAPES | WIDE, quick="delta")
def test_chains_snapshots_trees_and_replays_match_the_reference(shape):
    tree = [Branch(7, [5]), Branch(8, [5, 0]), Branch(9, [3])]

    def work(layers):
        first = layers(span([1], saves=[(1, 4)]), span([2, 3, 4], saves=[(1, 0), (1, 1), (2, 2)]))
        second = layers(span([5], 0, [(1, 0)], tree), span([], 2, (), [Branch(6, [9])]))
        layers.replay(Replay(0, [5, 0]), Replay(2, [9]))
        return torch.cat([first, second, layers(*(span([10], state) for state in (0, 1, 2, 4)))])

    expected = work(Layers(ReferenceBackend("float32"), shape))
    assert_close(work(ours(shape)), expected, "float32")


@shapes(SHAPES)
def test_cuts_snapshots_and_poisoned_neighbours_change_no_bit(shape):
    random, layers = Random(1), ours(shape)
    tokens = random.choices(range(POISON), k=600 if ON_GPU else 13)
    whole = layers(span(tokens, saves=[(6, 5)]))

    start, state = 0, ZERO_STATE
    while start < len(tokens):
        chunk = tokens[start : start + random.choice([1, 2, 5, 33 if ON_GPU else 1])]
        out = layers(span([1, POISON], saves=[(2, 0)]), span(chunk, state, [(len(chunk), 1)]))
        assert torch.equal(out[2:], whole[start : start + len(chunk)]), start
        assert out[0].isfinite().all() and out[1].isnan().all()
        start, state = start + len(chunk), 1
    assert torch.equal(layers(span(tokens[6:9], state=5)), whole[6:9])


@shapes(SHAPES)
def test_a_branch_and_its_replay_have_the_bits_of_a_chain(shape):
    random, layers = Random(2), ours(shape, count=2)  # One launch replays both.
    branches, paths = random_tree(random, 60 if ON_GPU else 7)
    assert max(map(len, paths)) > 3 and len({*map(len, paths)}) < len(paths)

    # The tree grows over two passes.
    first = layers(span([3, 4], saves=[(2, 0), (2, 1), (2, 2)], branches=branches[:3]))[2:]
    drafted = torch.cat([first, layers(span([], 2, (), branches[3:]))])
    longest = max(range(len(paths)), key=lambda index: len(paths[index]))
    layers.replay(Replay(2, branches[longest].slots), Replay(1, branches[0].slots))
    following = layers(span([5], 2), span([5], 1))

    assert torch.equal(following[0], layers(span([3, 4, *paths[longest], 5]))[-1])
    assert torch.equal(following[1], layers(span([*paths[0], 5], 0))[-1])
    for row, path in zip(drafted, paths, strict=True):
        assert torch.equal(row, layers(span(path, 0))[-1]), path


def test_a_replay_takes_one_launch_for_each_shape_and_no_wait():
    device = MetaDevice()
    backend = CudaBackend("float16", device)
    layers = [layer_of(shape, "meta") for shape in [SHAPES["four taps"], SHAPES["delta"]] * 24]
    backend.replay([backend.recurrent_cache(each, 2, 4) for each in layers], [Replay(1, [0, 3])])
    assert device.events == ["save_inputs", "scan_states"]
