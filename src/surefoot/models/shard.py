"""Which part of a model one rank holds, and how the ranks' results are joined.

Attention and linear attention are split by heads, a short convolution by channels, an MLP or an
expert by its intermediate dimension, and the embedding and the LM head by vocabulary. The ranks'
outputs are summed, except that logits are gathered. Everything else is replicated.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.backends.ops import Backend, Matrix, Rows
from surefoot.backends.ranks import Group

_BLOCK = 32  # The kernels work, and round their inputs, in blocks of this many values.


@dataclass(frozen=True)
class Heads:
    """One rank's heads of a layer's attention."""

    queries: int
    kv: int
    qkv_rows: Tensor  # Its rows of the fused QKV matrix.
    out_columns: Tensor  # Its columns of the output projection.


@dataclass(frozen=True)
class Shard:
    group: Group | None = None

    @property
    def rank(self) -> int:
        return self.group.rank if self.group else 0

    @property
    def size(self) -> int:
        return self.group.size if self.group else 1

    def own_slice(self, width: int) -> slice:
        """This rank's slice of an MLP's intermediate dimension, or of the vocabulary."""
        return _rank_slice(width, self.rank, self.size)

    def own_heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        """A rank has whole KV heads with all of their queries, or shares one with other ranks."""
        per_kv = heads // kv_heads
        if self.size <= kv_heads:
            kv = _share(kv_heads, self.rank, self.size)
            return range(kv.start * per_kv, kv.stop * per_kv), kv
        replicas = [_share(self.size, head, kv_heads) for head in range(kv_heads)]
        head, ranks = next((h, ranks) for h, ranks in enumerate(replicas) if self.rank in ranks)
        own = _share(per_kv, ranks.index(self.rank), len(ranks))
        return range(head * per_kv + own.start, head * per_kv + own.stop), range(head, head + 1)

    def heads(self, heads: int, kv_heads: int, head_dim: int) -> Heads:
        own, kv = self.own_heads(heads, kv_heads)
        queries, keys = head_indices(own, head_dim), head_indices(kv, head_dim) + heads * head_dim
        rows = torch.cat([queries, keys, keys + kv_heads * head_dim])
        return Heads(len(own), len(kv), rows, queries)

    def on_rank_0(self, term: Tensor | None) -> Tensor | None:
        """Only rank 0 adds a residual or a bias, so that the all-reduce counts it once."""
        return term if self.rank == 0 else None

    def all_reduce(self, ops: Backend, part: Tensor) -> Tensor:
        return ops.sum_ranks(part, self.group) if self.group else part

    def embed(
        self, ops: Backend, table: Matrix, vocab_size: int, rows: Rows, scale: float = 1.0
    ) -> Tensor:
        if self.group is None:
            return ops.embed(table, rows, scale)
        return self.all_reduce(ops, ops.embed(table, rows, scale, self.own_slice(vocab_size).start))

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
        if self.group is None:
            return part
        spans = (_rank_slice(vocab_size, rank, self.size) for rank in range(self.size))
        return self.group.gather(part, [span.stop - span.start for span in spans])


WHOLE = Shard()


def head_indices(heads: range, size: int) -> Tensor:
    """Where some heads lie, among heads of `size` values each."""
    return torch.arange(heads.start * size, heads.stop * size)


def _share(count: int, index: int, shares: int) -> range:
    """Split `count` items evenly. Share 0 is among the smallest, since rank 0 also schedules."""
    return range(index * count // shares, (index + 1) * count // shares)


def _rank_slice(width: int, rank: int, ranks: int) -> slice:
    unit = _BLOCK if width >= _BLOCK * ranks else 1
    units = _share(-(-width // unit), rank, ranks)
    return slice(units.start * unit, min(units.stop * unit, width))
