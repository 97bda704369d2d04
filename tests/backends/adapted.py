"""Checks of LoRA's terms that hold for every backend."""

import torch

from surefoot.backends.ops import Experts, Routing
from surefoot.backends.reference import ReferenceBackend
from surefoot.backends.weights import LowRank

INPUTS, WIDTH = 75, 41  # Neither fills a block.
# For each row, one of two adapters or none. The first has more rows than a tile or a task.
CHOICES = [0, None, 1, 1, *[0] * 26, None, 1]


def _random(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * shape[-1] ** -0.5


class _Layer:
    """One op on some matrices, and two adapters. The second leaves the first matrix alone."""

    def __init__(self, backend, op):
        self.backend, self.op = backend, op
        shapes = {"experts": [(2 * WIDTH, INPUTS), (INPUTS, WIDTH)] * 3, "heads": [(WIDTH, 25)] * 3}
        shapes = shapes.get(op, [(2 * WIDTH, INPUTS), (INPUTS, WIDTH)])
        self.matrices = [self._matrix(shape, seed) for seed, shape in enumerate(shapes)]
        self.experts = Experts(self.matrices[::2], self.matrices[1::2])
        backend.allow_adapters(self.matrices, len(CHOICES))
        self.adapters = {None: None}
        for choice, rank in enumerate((3, 35)):
            terms = [self._term(*shape, rank, seed) for seed, shape in enumerate(shapes)]
            pairs = list(zip(self.matrices, terms, strict=True))
            self.adapters[choice] = backend.adapter(pairs[choice:])

    def __call__(self, rows, adapted=True):
        backend = self.backend
        x = (8 * _random(len(CHOICES), INPUTS, seed=9))[rows].to(backend.device)
        backend.select_adapters([(self.adapters[CHOICES[row]], 1) for row in rows if adapted])
        if self.op == "heads":
            return backend.linear_per_head(x, self.matrices).cpu()
        if self.op == "experts":
            routes = backend.route(x[:, :3].contiguous(), Routing(2, renormalize=True))
            return backend.experts(x, routes, self.experts).cpu()
        return backend.linear(backend.linear(x, self.matrices[0]), self.matrices[1], x).cpu()

    def _matrix(self, shape, seed):
        weight, gated = _random(*shape, seed=seed), shape[0] == 2 * WIDTH
        if self.op == "int8":
            weight = ReferenceBackend("float32").quantize(weight, "int8")
        bias = None if self.op == "heads" else _random(shape[0], seed=seed)
        return self.backend.matrix(weight, bias, activation="silu" if gated else None, gated=gated)

    def _term(self, outputs, inputs, rank, seed):
        b = _random(outputs, rank, seed=seed + 20)
        b[: outputs // 2, :1] = b[outputs // 2 :, -1:] = 0  # As where modules are fused.
        return LowRank(_random(rank, inputs, seed=seed + 10), b)


OPS = ["mlp", "int8", "heads", "experts"]


def check(backend, op, tolerance):
    ours, rows = _Layer(backend, op), list(range(len(CHOICES)))
    together, expected = ours(rows), _Layer(ReferenceBackend(backend.precision), op)(rows)
    assert ((together - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance
    for some in ([0], [31, 29, 1]):
        assert torch.equal(ours(some).view(torch.int32), together[some].view(torch.int32))
    same = (ours(rows, adapted=False).view(torch.int32) == together.view(torch.int32)).all(1)
    assert same.tolist() == [choice is None for choice in CHOICES]
