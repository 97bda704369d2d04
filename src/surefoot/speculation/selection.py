"""Chooses which guesses the target verifies: a best-first search over all trees of a step."""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from itertools import count
from typing import NamedTuple

from surefoot.speculation.proposers.base import Proposer
from surefoot.speculation.tree import Node, Tree

# Matmuls work on blocks of rows, so one more row may cost much and those after it nothing. The
# search looks this many rows ahead before it stops.
_LOOKAHEAD = 32


class Selection(NamedTuple):
    nodes: list[Node]  # Likeliest first, so parents come before their children. No roots.
    tokens: float  # How many the step is expected to yield.


class TreeBuilder:
    def __init__(self, trees: list[Tree], proposers: Sequence[Proposer]) -> None:
        self._proposers = proposers
        self.roots = [self._ask(Node(tree)) for tree in trees]

    def select(self, seconds: Sequence[float], sunk: float = 0.0) -> Selection:
        """The nodes that give the most tokens per second. With `n` of them, a step takes
        `sunk + seconds[n]`. Trees grow only as far as the search goes.
        """
        order = count()  # Breaks ties, so that nodes are never compared.
        frontier = [(-r.candidates[0][0], next(order), r, 0) for r in self.roots if r.candidates]
        heapify(frontier)
        room = {root.tree: root.tree.limits.drafts for root in self.roots}
        nodes: list[Node] = []
        tokens = float(len(self.roots))
        best_count, best_tokens, best_rate = 0, tokens, tokens / (sunk + seconds[0])

        while frontier and len(nodes) + 1 < len(seconds):
            key, _, parent, rank = heappop(frontier)
            if not room[parent.tree]:
                continue
            chance, size = -key, len(nodes)
            # No later node is likelier than this one. Stop if more like it would not pay.
            for total in range(size + 1, min(size + 1 + _LOOKAHEAD, len(seconds))):
                if (tokens + chance * (total - size)) / (sunk + seconds[total]) >= best_rate:
                    break
            else:
                break

            token = parent.candidates[rank][1]
            node = parent.children.get(token) or self._ask(parent.add_child(token))
            node.path_chance = chance
            nodes.append(node)
            room[node.tree] -= 1
            tokens += chance
            if (rate := tokens / (sunk + seconds[size + 1])) >= best_rate:
                best_count, best_tokens, best_rate = size + 1, tokens, rate

            if node.candidates:
                heappush(frontier, (-chance * node.candidates[0][0], next(order), node, 0))
            if rank + 1 < len(parent.candidates):
                sibling = parent.path_chance * parent.candidates[rank + 1][0]
                heappush(frontier, (-sibling, next(order), parent, rank + 1))
        return Selection(nodes[:best_count], best_tokens)

    def likeliest(self, nodes: int) -> Selection:
        return self.select([1.0] * (nodes + 1))

    def _ask(self, node: Node) -> Node:
        if not node.is_leaf:
            node.add([offer for proposer in self._proposers for offer in proposer.offer(node)])
        return node
