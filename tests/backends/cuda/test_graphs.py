from random import Random
from unittest.mock import patch

import pytest
import torch

from surefoot.backends.cuda import graphs
from surefoot.backends.cuda.backend import CudaBackend
from surefoot.backends.cuda.graphs import GRAPH_ROWS, GraphRunner
from surefoot.backends.cuda.metadata import Field
from surefoot.backends.ops import Attention, Experts, Routing
from surefoot.core.batch import PAGE_SIZE, Branch, Span, pages_for
from tests.backends.cuda.devices import StrictDevice
from tests.backends.cuda.support import ON_GPU, filled, needs_interpreter, new_device, randn


def strict_device():
    return new_device() if ON_GPU else StrictDevice()


def random_batch(random, rows):
    """Any mix of chains and trees with this many rows. No two spans share a slot."""
    batch, page = [], 0
    while rows:
        count = random.choice([1, random.randint(1, rows)])
        drafts = random.choice([0, random.randrange(min(count, 4))])
        tokens = random.choices(range(1, 50), k=count)
        pages = range(page, page + pages_for(count))
        slots = range(pages.stop * PAGE_SIZE, (pages.stop + 1) * PAGE_SIZE)
        branches = [Branch(tokens.pop(), slots[: depth + 1]) for depth in range(drafts)]
        batch.append(Span(pages, 0, tokens, branches))
        rows, page = rows - count, pages.stop + 1
    return batch


class Echo:
    """A pass that gives back each row's token and position, and remembers how it was called."""

    def __init__(self, device):
        self.device, self.calls = device, []

    def __call__(self, rows):
        self.calls.append(rows.padded)
        out = self.device.empty(rows.padded, 2)
        for column, field in enumerate([Field.TOKEN, Field.END]):
            self.device.enqueue(
                out[:, column].copy_, rows.metadata[rows.at(field) :][: rows.padded]
            )
        return out

    @staticmethod
    def expected(batch):
        return [
            [token, position + 1]
            for span in batch
            for position, token in enumerate([*span.tokens, *(b.token for b in span.branches)])
        ]


@pytest.mark.parametrize(
    "max_rows", [pytest.param(GRAPH_ROWS[-1] + 9, marks=pytest.mark.slow), 100]
)
def test_every_row_count_takes_the_smallest_graph_that_fits_or_runs_eagerly(max_rows):
    device, random = strict_device(), Random(0)
    echo = Echo(device)
    run = GraphRunner(device, echo, max_rows, eager=False)
    sizes = set(echo.calls)
    assert max(sizes) == min(max_rows, GRAPH_ROWS[-1])

    for count in random.sample(range(1, max_rows + 1), max_rows):
        batch, echo.calls = random_batch(random, count), []
        assert run(batch).tolist() == Echo.expected(batch)
        assert echo.calls == ([count] if count > max(sizes) else [])
        if not ON_GPU and not echo.calls:
            assert device.replayed.pop() == min(size for size in sizes if size >= count)
    assert ON_GPU or (device.captures, device.replayed) == (len(sizes), [])


def test_metadata_that_outgrows_its_buffer_runs_eagerly():
    device = strict_device()
    echo = Echo(device)
    with patch.object(graphs, "METADATA_WORDS", 200):
        run = GraphRunner(device, echo, 4, eager=False)
    echo.calls = []
    assert run([Span(range(300), 300 * PAGE_SIZE - 1, [7])]).tolist() == [[7, 300 * PAGE_SIZE]]
    assert echo.calls == [1]


def test_eager_passes_capture_nothing():
    echo = Echo(strict_device())
    GraphRunner(echo.device, echo, 9, eager=True)([Span([0], 0, [1, 2, 3])])
    assert echo.calls == [3]


@pytest.mark.parametrize("eager", [False, True])
def test_placeholders_are_filled_on_the_device(eager):
    echo = Echo(strict_device())
    run = GraphRunner(echo.device, echo, 8, eager)
    last_tokens = torch.tensor([11, 12, 13], dtype=torch.int32, device=echo.device.torch_device)
    batch = [Span([0], 0, [~2]), Span([1], 0, [5, 0, ~0]), Span([2], 0, [~2])]

    assert run(batch, last_tokens)[:, 0].tolist() == [13, 5, 0, 11, 13]
    assert ON_GPU or echo.device.waits == 0


def every_op(backend, max_rows, eager):
    def matrix(outputs, inputs=32, seed=0, **options):
        return backend.matrix(randn(outputs, inputs, seed=seed) * inputs**-0.5, **options)

    gated = {"activation": "silu", "gated": True}
    table, positions, qkv, router = matrix(50), matrix(max_rows), matrix(64), matrix(2)
    ups, downs = [matrix(32, 32, i, **gated) for i in (1, 2)], [matrix(32, 16, i) for i in (3, 4)]
    experts, layer = Experts(ups, downs), Attention(2, 1, 16, 0.25)
    cache = filled(backend.kv_cache(2 * max_rows, 1, 16), 0)
    fed, (scale, bias) = randn(max_rows, 32).to(backend.device), randn(2, 32).to(backend.device)

    def forward(rows):
        x = backend.add_positions(backend.embed(table, rows), positions, rows)
        x = backend.rms_norm(backend.add(x, backend.feed(fed, rows)), scale, 1e-5)
        x = backend.attention(backend.linear(x, qkv), rows, cache, layer)
        y = backend.experts(
            x, backend.route(backend.linear(x, router), Routing(1, True)), experts, x
        )
        return backend.concat([x, backend.activate(y, bias, "gelu")])

    return backend.compile(forward, max_rows, eager), cache


@pytest.mark.slow
def test_padded_replays_have_the_bits_of_eager_passes_and_write_no_other_slot():
    sizes = GRAPH_ROWS if ON_GPU else (1, 4)
    backend, most, random = CudaBackend("float16", strict_device()), sizes[-1] + 2, Random(0)
    with patch.object(graphs, "GRAPH_ROWS", sizes):
        (replay, cache), (run, eager_cache) = (every_op(backend, most, e) for e in (False, True))
    assert not any(tensor.any() for tensor in cache.tensors)
    for count in random.sample(range(1, most + 1), most):
        batch = random_batch(random, count)
        assert torch.equal(replay(batch), run(batch)), count
        assert all(map(torch.equal, cache.tensors, eager_cache.tensors)), count


@needs_interpreter
def test_the_strict_device_refuses_what_a_gpu_would():
    device = StrictDevice()
    for forbidden in (lambda rows: rows.metadata + 1, lambda rows: device.download(rows.metadata)):
        with pytest.raises(AssertionError, match="during a capture"):
            GraphRunner(device, forbidden, 1, eager=False)
