"""Latent attention (MLA): all heads read their keys and values from one latent for each token.

The cache holds the latent, and one rotated key that all heads share. No head's key or value is ever
computed. Instead, its query is carried into the latent's space, and its result back out of it. This
is the "absorbed" form. The expanded one rounds differently, so prompts take this one too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from surefoot.backends.ops import Attention, Backend, Matrix, Rows
from surefoot.models.caches import Kept, LayerCaches, Paged
from surefoot.models.layers.blocks import Mixer, Norm
from surefoot.models.layers.projections import Projection


@dataclass(frozen=True)
class Compression:
    matrix: Matrix
    norm: Norm

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        return self.norm(ops, ops.linear(x, self.matrix))


@dataclass(frozen=True)
class LatentAttention(Mixer):
    """Ranks divide the query heads. Each computes and keeps the whole latent."""

    query_input: Compression | None  # Without it, queries come straight from the layer's input.
    rope_queries: Matrix
    plain_queries: Matrix
    into_latent: Sequence[Matrix]  # For each head, its key's matrix, transposed.
    rope_key: Matrix
    latent: Compression
    attention: Attention
    from_latent: Sequence[Matrix]  # For each head, its value's matrix.
    out: Projection

    @property
    def keeps(self) -> tuple[Kept, ...]:
        return (Paged(1, self.attention.head_dim, latent_dim=self.attention.latent_dim),)

    def mix(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        q = self.query_input(ops, x) if self.query_input else x
        parts = [
            ops.linear(q, self.rope_queries),
            ops.linear(x, self.rope_key),
            self.latent(ops, x),
            ops.linear_per_head(ops.linear(q, self.plain_queries), self.into_latent),
        ]
        attended = ops.attention(ops.concat(parts), rows, caches[0], self.attention)
        return ops.linear_per_head(attended, self.from_latent)
