"""Proposes from a head that guesses a whole block of tokens in one pass."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from surefoot.core.batch import PAGE_SIZE, Span, pages_for
from surefoot.core.draws import Draw
from surefoot.core.sequence import Seq
from surefoot.speculation.calibration import Offer
from surefoot.speculation.control.costs import Work
from surefoot.speculation.proposers.base import Proposer
from surefoot.speculation.proposers.draft_model import DraftModel
from surefoot.speculation.tree import Node, Tree
from surefoot.workers.worker import BlockRunner

# With transitions, each depth is ranked after the likeliest tokens of the depth before.
_BEAM, _BEAM_ROWS = 8, 64  # At most, for one tree and, down to two each, for all.
_LEAST_CHANCE = 0.02

# All that the head's guess after a node depends on: the tree, the depth and, perhaps, the token.
_Place = tuple[Tree, int, int | None]


class DraftBlock(DraftModel, Proposer):
    """Only roots are expanded. That leaves candidates for every depth, which it then offers to
    each node as the tree grows, like a proposer that runs no model.
    """

    def __init__(
        self, runner: BlockRunner, marks: bytearray, scratch: range, max_chain_rows: int
    ) -> None:
        super().__init__(runner, marks, scratch, max_chain_rows)
        self._head, self.reach = runner, runner.depth
        self._guesses: dict[_Place, tuple[dict[int, float], list[Offer]]] = {}

    def backlog(self, seq: Seq) -> int | None:
        """In rows of a block's pass, since a token of the context costs only a part of one."""
        tokens = super().backlog(seq)
        if tokens is None or seq.pending != 1:  # The target's states are not all there.
            return None
        return 1 + math.ceil((tokens - 1) * self._head.context_share)

    def catch_up_work(self, backlog: int, length: int) -> Work:
        """Context rows are only projected into the KV, so nothing attends."""
        return Work(backlog, 0, 0, 0, 1)

    def prepare(self, behind: list[Seq]) -> Work:
        self._guesses = {}
        work = Work.of(self._store_context(behind), outputs=0)
        return Work(math.ceil(work.rows * self._head.context_share), 0, 0, 0, work.spans)

    def can_expand(self, node: Node) -> bool:
        return not node.path

    def expand(self, nodes: list[Node]) -> dict[Node, list[Offer]]:
        self._store_context([root.tree.seq for root in nodes])
        roots = [root for root in nodes if self.backlog(root.tree.seq) == 1]
        for blocks in self._passes(roots):
            self._guess(blocks)
        for root in roots:  # Lookup has grown the trees already.
            for level in list(_levels(root))[1:]:
                for node in level:
                    node.add(self.offer(node))
        return {root: self.offer(root) for root in roots}

    def offer(self, node: Node) -> list[Offer]:
        if node.is_leaf or not (guess := self._guesses.get(self._place(node))):
            return []
        node.tree.shares[node.path], offers = guess
        return offers

    def _store_context(self, seqs: list[Seq]) -> list[Span]:
        if spans := list(self._chains(seqs, hold_back=1).values()):
            self._head.store_context(spans)
            self._mark(spans)
        return spans

    def _passes(self, roots: list[Node]) -> Iterator[dict[Node, Span]]:
        """A block writes its KV after the context's. Past that page, it takes scratch pages."""
        head, scratch = self._head, self._scratch_slots
        masks = [head.mask_token] * (head.block_rows - 1)
        spare_pages = range(scratch.start // PAGE_SIZE, scratch.stop // PAGE_SIZE)
        blocks: dict[Node, Span] = {}
        spare = spare_pages
        for root in roots:
            seq = root.tree.seq
            start, own = len(seq.tokens) - 1, pages_for(len(seq.tokens))
            end = start + head.block_rows
            more = pages_for(end) - own
            if more > len(spare) or (len(blocks) + 1) * head.block_rows > len(scratch):
                yield blocks
                blocks, spare = {}, spare_pages
            pages, spare = [*seq.pages[:own], *spare[:more]], spare[more:]
            blocks[root] = Span(pages, start, [root.token, *masks], bidirectional=[(start, end)])
        if blocks:
            yield blocks

    def _guess(self, blocks: dict[Node, Span]) -> None:
        head = self._head
        head.forward(list(blocks.values()))
        ends = range(head.block_rows, (len(blocks) + 1) * head.block_rows, head.block_rows)
        head.project([row for end in ends for row in range(end - head.depth, end)])
        first_rows = {root: index * head.depth for index, root in enumerate(blocks)}
        if head.has_transitions:
            self._search(first_rows)
            return
        draws: dict[_Place, Draw] = {}
        for root, row in first_rows.items():
            draw = self._draw(row, root)
            for depth in range(min(head.depth, root.tree.max_depth)):
                draws[root.tree, depth, None] = draw
                # One ranking serves all paths, so it cannot follow a grammar any further.
                allowed = None if root.tree.rules.grammar else draw.allowed
                draw = replace(draw, row=draw.row + 1, position=draw.position + 1, allowed=allowed)
        self._rank(draws)

    def _search(self, first_rows: dict[Node, int]) -> None:
        """A beam search, depth by depth. The tokens that lookup has guessed compete for places."""
        width = min(max(_BEAM_ROWS // len(first_rows), 2), _BEAM)
        beams = {root: [Node(root.tree)] for root in first_rows}
        grown = {root: list(_levels(root)) for root in first_rows}
        for depth in range(self._head.depth):
            rows = {
                node: first_rows[root] + depth
                for root, beam in beams.items()
                for node in beam
                if not node.is_leaf
            }
            if not rows:
                return
            self._head.follow(list(rows.values()), [node.token for node in rows])
            self._rank({self._place(node): self._draw(row, node) for row, node in enumerate(rows)})
            for root, beam in beams.items():
                nodes = [node for level in grown[root][depth + 1 : depth + 2] for node in level]
                nodes += [child for node in beam if node in rows for child in self._children(node)]
                beams[root] = _likeliest(nodes, width)

    def _children(self, node: Node) -> Iterator[Node]:
        """They do not join the tree."""
        shares, _ = self._guesses[self._place(node)]
        for token, share in shares.items():
            if node.path_chance * share >= _LEAST_CHANCE:
                child = Node(node.tree, (*node.path, token), chr(token))
                child.path_chance = node.path_chance * share
                yield child

    def _rank(self, draws: dict[_Place, Draw]) -> None:
        (tree, _, _), *_ = draws
        rankings = self._head.rank(list(draws.values()), tree.limits.branching)
        for (place, draw), ranking in zip(draws.items(), rankings, strict=True):
            self._guesses[place] = self._judge(draw, ranking)

    def _place(self, node: Node) -> _Place:
        return node.tree, len(node.path), node.token if self._head.has_transitions else None


def _levels(root: Node) -> Iterator[list[Node]]:
    level = [root]
    while level:
        yield level
        level = [child for node in level for child in node.children.values()]


def _likeliest(nodes: list[Node], count: int) -> list[Node]:
    """No two of them end with the same token."""
    best: dict[int, Node] = {}
    for node in sorted(nodes, key=lambda node: -node.path_chance):
        best.setdefault(node.token, node)
    return list(best.values())[:count]
