"""Loads an MLP that has no gate."""

from surefoot.models.layers.blocks import Mlp
from surefoot.models.loader import Loader
from surefoot.models.model import activation


def load_mlp(
    load: Loader,
    up: str,
    down: str,
    sizes: tuple[int, int, int],
    then: str,
    *,
    bias: bool = True,
    transposed: bool = False,
    expert: bool = False,
) -> Mlp:
    """`sizes` are those of its input, its inner layer and its output. `then` is its activation."""
    inputs, width, outputs = sizes
    inner = load.shard.cut(width) if expert else load.shard.cut_inner(width)
    matrix = load.linear(
        {up: width},
        inputs,
        bias=bias,
        activation=activation(then),
        transposed=transposed,
        rows=inner.indices,
    )
    return Mlp(
        matrix,
        load.projection(down, outputs, inner, bias=bias, transposed=transposed, expert=expert),
    )
