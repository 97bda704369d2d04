"""Shards give the bits of the whole. The ranks take turns on one device, so one GPU is enough."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import pytest
import torch

from surefoot.backends.cuda import matmul
from surefoot.backends.ranks.group import add_in_pairs
from surefoot.backends.reference import ReferenceBackend
from surefoot.backends.weights import Quantized
from surefoot.checkpoints.peft_files import read_adapter
from surefoot.models.sites import Sites
from surefoot.workers.adapters import pack_adapter
from tests import tiny, tiny_adapters
from tests.backends.cuda.support import ON_GPU, assert_close, opened, randn, with_precisions
from tests.backends.cuda.test_matmul import FORMATS, weight
from tests.models.helpers import TOKENS, load_on, model_logprobs
from tests.models.test_shards import EIGHT_LEAVES, widened

PROMPT = TOKENS if ON_GPU else TOKENS[:4]
LEAVES = (128, 128, 256, 128, 128, 128, 128, 256)

slow_in_the_interpreter = (lambda test: test) if ON_GPU else pytest.mark.thorough


class TakingTurns:
    """A `Group` of threads. One runs at a time, since Triton's interpreter has global state."""

    def __init__(self, rank, parts, barrier, turn):
        self.rank, self.size = rank, len(parts)
        self._parts, self._barrier, self._turn = parts, barrier, turn

    def sum(self, part, out):
        out.copy_(add_in_pairs(self._all(part)))

    def join(self, part, widths, out):
        out.copy_(self.gather(part, widths))

    def gather(self, part, widths):
        return torch.cat(self._all(part), dim=1)

    def _all(self, part):
        self._parts[self.rank] = part.clone()
        self._turn.release()
        try:
            self._barrier.wait()
            parts = list(self._parts)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return parts


def on_one_device(size, work):
    """Rank 0's `work(group)`."""
    parts, barrier, turn = [None] * size, threading.Barrier(size), threading.Lock()

    def rank(index):
        try:
            with turn:
                return work(TakingTurns(index, parts, barrier, turn))
        except threading.BrokenBarrierError:
            return None  # Another rank's error says why.
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as threads:
        first, *_ = threads.map(rank, range(size))
    return first


def assert_like_whole(folder, precision, sizes, adapter=None, **options):
    def logprobs(group):
        backend, sites = opened(precision), adapter and Sites()
        model = load_on(backend, folder, group=group, sites=sites, **options)
        if adapter:
            backend.allow_adapters(sites.matrices, len(PROMPT))
            packed = pack_adapter(backend, sites, read_adapter(str(adapter)))
            backend.select_adapters([(packed, len(PROMPT) // 2)])
        return model_logprobs(model, PROMPT, eager=True)

    whole = logprobs(None)
    for size in sizes:
        assert torch.equal(on_one_device(size, logprobs), whole), size


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch):
    """Then even tiny matrices are split, and a shard's own shape would ask for other splits."""
    monkeypatch.setattr(matmul, "_SPLIT_COLUMNS", 32)
    monkeypatch.setattr(matmul, "_PROGRAMS", 32)


def columns_of(stored, own):
    if not isinstance(stored, Quantized):
        return stored[:, own]
    groups = slice(own.start // stored.group_size, own.stop // stored.group_size)
    zeros = None if stored.zeros is None else stored.zeros[:, groups]
    parts = stored.values[:, own], stored.scales[:, groups], stored.group_size, zeros
    return Quantized(stored.kind, *parts, output_scales=stored.output_scales)


@with_precisions(
    "format",
    ["float", "nvfp4", *(["mxfp4", "int4 zeros 128", "fp8 blocks"] if ON_GPU else [])],
    ["float", "nvfp4"],
)
def test_leaves_add_up_alike_on_any_ranks_and_for_any_rows(format, precision):
    """With few rows, each leaf has its own programs. With many, a program takes them in turn."""
    outputs, rows = (4096, 700) if ON_GPU else (40, 129)
    backend, stored = opened(precision), weight(outputs, sum(LEAVES), **FORMATS[format])
    x, edges = randn(rows, sum(LEAVES)), list(accumulate(LEAVES, initial=0))

    def summed(size, rows):
        parts = []
        for first, stop in pairwise(range(0, len(LEAVES) + 1, len(LEAVES) // size)):
            own = slice(edges[first], edges[stop])
            matrix = backend.matrix(columns_of(stored, own), leaves=LEAVES[first:stop])
            parts.append(backend.linear(x[:rows, own].contiguous().to(backend.device), matrix))
        return add_in_pairs(parts)

    whole, reference = summed(1, rows), ReferenceBackend(precision)
    assert_close(whole[:3], reference.linear(x[:3], reference.matrix(stored)), precision)
    for size, count in [(1, 1), (2, rows), (4, 17), (8, 1)]:
        assert torch.equal(summed(size, count), whole[:count]), size


@with_precisions("quantization", [None, "int4"] if ON_GPU else [None], [None])
def test_a_model_has_the_bits_of_one_rank(quantization, precision):
    options = {"hidden_size": 128, "num_hidden_layers": 1, "attention_bias": True}
    folder = tiny.shared("llama", **EIGHT_LEAVES, **options)
    assert_like_whole(folder, precision, (2, 3, 4, 8) if ON_GPU else [2], quantization=quantization)


@slow_in_the_interpreter
@with_precisions("family", ["llama", "mixtral"], ["mixtral"])
def test_adapters_and_experts(family, precision, tmp_path):
    folder = tiny.shared_wide(family, num_hidden_layers=1)
    assert_like_whole(folder, precision, [2], tiny_adapters.build(tmp_path, folder))


@slow_in_the_interpreter
@with_precisions(
    "family", tiny.FAMILIES if ON_GPU else ["nemotron_h", "qwen3_5_moe"], ["qwen3_5_moe"]
)
def test_every_family(family, precision):
    assert_like_whole(tiny.shared(family, **widened(family)), precision, [2, 8] if ON_GPU else [8])
