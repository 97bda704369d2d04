"""Which part of a model one rank holds, and how the ranks' results are joined.

Attention and linear attention are split by heads, a short convolution by channels, an MLP or an
expert by its intermediate dimension, and the embedding and the LM head by vocabulary. Everything
else is replicated. `layers/projections.py` brings the ranks' results together again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.backends.ops import LEAF_UNIT, MOST_LEAVES, Backend, Matrix, Rows
from surefoot.backends.ranks import Group

_BLOCK = 32  # The kernels work, and round their inputs, in blocks of this many values.


@dataclass(frozen=True)
class Cut:
    """One side of a matrix, divided into a run for each rank."""

    widths: tuple[int, ...]
    group: Group | None

    @property
    def width(self) -> int:
        return sum(self.widths)

    @property
    def own(self) -> slice:
        rank = self.group.rank if self.group else 0
        return slice(sum(self.widths[:rank]), sum(self.widths[: rank + 1]))

    @property
    def indices(self) -> Tensor:
        return torch.arange(self.own.start, self.own.stop)

    def take(self, ops: Backend, whole: Tensor) -> Tensor:
        """This rank's columns of an activation that all ranks have."""
        return ops.columns(whole, self.own) if self.group else whole

    def join(self, ops: Backend, own: Tensor, runs: int = 1) -> Tensor:
        return ops.join_ranks(own, self.group, self.widths, runs) if self.group else own


UNCUT = Cut((), None)


@dataclass(frozen=True)
class Heads:
    """One rank's heads of a layer's attention."""

    queries: int
    kv: int
    qkv_rows: Tensor  # Its rows of the fused QKV matrix.
    results: Cut  # Of the attention, and so of the output projection's inputs.


@dataclass(frozen=True)
class Shard:
    group: Group | None = None

    @property
    def rank(self) -> int:
        return self.group.rank if self.group else 0

    @property
    def size(self) -> int:
        return self.group.size if self.group else 1

    def cut(self, width: int) -> Cut:
        """In whole blocks, if each rank can have one."""
        unit = _BLOCK if width >= _BLOCK * self.size else 1
        return Cut(_widths(width, unit, self.size), self.group)

    def cut_inner(self, width: int) -> Cut:
        """For the inputs of a projection: between its leaves, if that is possible."""
        leaves = leaves_of(width)
        if leaves and len(leaves) % self.size == 0:
            return Cut(_widths(width, LEAF_UNIT, self.size), self.group)
        return self.cut(width)

    def cut_heads(self, heads: int, kv_heads: int, head_dim: int) -> Cut:
        dealt = (_deal_heads(heads, kv_heads, rank, self.size)[0] for rank in range(self.size))
        return Cut(tuple(len(own) * head_dim for own in dealt), self.group)

    def own_heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        return _deal_heads(heads, kv_heads, self.rank, self.size)

    def heads(self, heads: int, kv_heads: int, head_dim: int) -> Heads:
        own, kv = self.own_heads(heads, kv_heads)
        queries, keys = head_indices(own, head_dim), head_indices(kv, head_dim) + heads * head_dim
        rows = torch.cat([queries, keys, keys + kv_heads * head_dim])
        return Heads(len(own), len(kv), rows, self.cut_heads(heads, kv_heads, head_dim))

    def own_leaves(self, inputs: Cut) -> tuple[int, ...]:
        """Empty unless every rank's inputs are an equal number of the leaves of their sum."""
        leaves = leaves_of(inputs.width)
        count, rest = divmod(len(leaves), self.size)
        if rest or inputs.widths != self.cut_inner(inputs.width).widths:
            return ()
        return leaves[self.rank * count :][:count]

    def embed(
        self, ops: Backend, table: Matrix, vocab_size: int, rows: Rows, scale: float = 1.0
    ) -> Tensor:
        if self.group is None:
            return ops.embed(table, rows, scale)
        # Only one rank has each token, and the others add zeros.
        own = ops.embed(table, rows, scale, self.cut(vocab_size).own.start)
        return ops.sum_ranks(own, self.group)

    def logits(
        self,
        ops: Backend,
        head: Matrix,
        vocab_size: int,
        states: Tensor,
        rows: Sequence[int],
        cap: float | None = None,
    ) -> Tensor:
        part = ops.logits(states, rows, head, cap)
        return self.group.gather(part, self.cut(vocab_size).widths) if self.group else part


WHOLE = Shard()


def head_indices(heads: range, size: int) -> Tensor:
    """Where some heads lie, among heads of `size` values each."""
    return torch.arange(heads.start * size, heads.stop * size)


def leaves_of(width: int) -> tuple[int, ...]:
    """As `Backend.matrix` takes them. They depend on the width alone, and not on the ranks."""
    units, rest = divmod(width, LEAF_UNIT)
    if rest or units < 2:
        return ()
    return _widths(width, LEAF_UNIT, min(MOST_LEAVES, 1 << units.bit_length() - 1))


def _deal_heads(heads: int, kv_heads: int, rank: int, ranks: int) -> tuple[range, range]:
    """A rank has whole KV heads with all of their queries, or shares one with other ranks."""
    per_kv = heads // kv_heads
    if ranks <= kv_heads:
        kv = _share(kv_heads, rank, ranks)
        return range(kv.start * per_kv, kv.stop * per_kv), kv
    replicas = [_share(ranks, head, kv_heads) for head in range(kv_heads)]
    head, sharing = next((h, each) for h, each in enumerate(replicas) if rank in each)
    own = _share(per_kv, sharing.index(rank), len(sharing))
    return range(head * per_kv + own.start, head * per_kv + own.stop), range(head, head + 1)


def _share(count: int, index: int, shares: int) -> range:
    """Split `count` items evenly. Share 0 is among the smallest, since rank 0 also schedules."""
    return range(index * count // shares, (index + 1) * count // shares)


def _widths(width: int, unit: int, count: int) -> tuple[int, ...]:
    """Even shares in whole units. Those for twice the `count` divide each of these in two."""
    shares = (_share(-(-width // unit), index, count) for index in range(count))
    return tuple(min(each.stop * unit, width) - each.start * unit for each in shares)
