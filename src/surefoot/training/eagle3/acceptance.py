"""Measures a head's acceptance rate on the target's greedy answers, without an engine."""

from collections.abc import Iterable
from itertools import product
from math import prod

import torch
from msgspec import Struct
from torch.nn.functional import linear

from surefoot.training.data.packing import PackedRows
from surefoot.training.eagle3.network import Network, Unrolling

NODES = 16  # The root included.
# How often a typical head's first choice is right, its second, and so on.
_RATES = (0.5, 0.12, 0.06, 0.035, 0.025, 0.018)
_PATHS = [path for depth in range(1, 6) for path in product(range(len(_RATES)), repeat=depth)]
# A fixed draft tree of the likeliest nodes. Node (0, 2) is the third choice after the first choice.
TREE = set(sorted(_PATHS, key=lambda path: -prod(_RATES[rank] for rank in path))[: NODES - 1])


class Acceptance(Struct, frozen=True):
    first_token: float  # How often the head's first choice is right.
    tokens_per_step: float  # With a tree of one fixed shape.


@torch.no_grad()
def measure(network: Network, batches: Iterable[PackedRows]) -> Acceptance:
    right = guesses = tokens = steps = 0
    for rows in batches:
        paths = _accepted_paths(network, rows)
        right += sum(path[:1] == (0,) for path in paths.values())
        guesses += len(paths)
        row = 0
        for origin, path in paths.items():
            if origin >= row:
                tokens, steps = tokens + len(path) + 1, steps + 1
                row = origin + len(path) + 1
    return Acceptance(right / guesses, tokens / steps)


def _accepted_paths(network: Network, rows: PackedRows) -> dict[int, tuple[int, ...]]:
    """For each row that a step could start from, the deepest node that would be accepted."""
    unrolling = Unrolling(network, rows, (rows.answered & (rows.following > 1)).nonzero()[:, 0])
    paths: dict[int, tuple[int, ...]] = dict.fromkeys(unrolling.origins.tolist(), ())
    readout = network.readout[network.vocabulary]
    while len(unrolling.origins):
        parts = unrolling.advance().split(256)
        best = torch.cat([linear(part, readout).topk(len(_RATES)).indices for part in parts])
        reached = unrolling.reached
        hits = network.vocabulary[best] == rows.tokens[reached + 1, None]
        origins, following = unrolling.origins.tolist(), rows.following[reached].tolist()
        alive = []
        for index, rank in hits.nonzero().tolist():
            path = (*paths[origins[index]], rank)
            if path in TREE:
                paths[origins[index]] = path
                if (*path, 0) in TREE and following[index] > 1:
                    alive.append(index)
        unrolling.keep(reached.new_tensor(alive))
    return paths
