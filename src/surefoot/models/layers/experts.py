"""Loads a mixture of experts, from any of the layouts in which they are stored."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from surefoot.backends.ops import Experts, Matrix, Routing
from surefoot.core.errors import CheckpointError
from surefoot.models.families.llama import LlamaConfig, load_gated_mlp
from surefoot.models.layers.blocks import Mixture, Mlp
from surefoot.models.layers.projections import JoinedExperts, JoinedProjection
from surefoot.models.loader import Loader
from surefoot.models.model import activation

_BIAS = ".e_score_correction_bias"


def load_mixture(
    load: Loader,
    config: LlamaConfig,
    name: str,
    *,
    count: int,
    width: int,
    routing: Routing,
    shared: Mlp | None = None,
    shared_gate: Matrix | None = None,
) -> Mixture:
    router, routing = load_router(load, name, count, config.hidden_size, routing)
    experts = load_experts(load, config, f"{name}.experts", count, width)
    return Mixture(router, routing, experts, shared, shared_gate)


def load_experts(
    load: Loader, config: LlamaConfig, name: str, count: int, width: int
) -> JoinedExperts:
    if load.has(gate_up := f"{name}.gate_up_proj"):
        return load_stacked_experts(load, config, gate_up, f"{name}.down_proj", count, width)
    numbered = load.has(f"{name}.0.w1")
    *ups, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
    names = [f"{name}.{i}" for i in range(count)]
    mlps = [load_gated_mlp(load, config, each, width, ups, down, expert=True) for each in names]
    return as_experts(mlps)


def as_experts(mlps: Sequence[Mlp]) -> JoinedExperts:
    """For MLPs of one shape, whose projections were loaded as an `expert`'s."""
    down = mlps[0].down
    assert isinstance(down, JoinedProjection)
    matrices = Experts([mlp.up for mlp in mlps], [mlp.down.matrix for mlp in mlps])
    return JoinedExperts(matrices, down.inputs, down.outputs)


def load_stacked_experts(
    load: Loader, config: LlamaConfig, gate_up: str, down: str, count: int, width: int
) -> JoinedExperts:
    """`gate_up` and `down` each name one tensor that holds all the experts."""
    hidden, then = config.hidden_size, activation(config.hidden_act)
    inner, outputs = load.shard.cut(width), load.shard.cut(hidden)

    def read(transposed: bool) -> JoinedExperts:
        stacked = partial(load.stacked_linears, transposed=transposed)
        shape = count, 2 * width, hidden
        ups = stacked(gate_up, shape, activation=then, gated=True, rows=inner.indices)
        downs = stacked(down, (count, hidden, width), rows=outputs.indices)
        return JoinedExperts(Experts(ups, downs), inner, outputs)

    try:
        return read(transposed=False)
    except CheckpointError:
        with contextlib.suppress(CheckpointError):
            return read(transposed=True)  # As Qwen3-VL is published. Only the shapes tell.
        raise


def load_router(
    load: Loader, name: str, count: int, hidden: int, routing: Routing
) -> tuple[Matrix, Routing]:
    """Sigmoid routing gets its stored bias."""
    if routing.scoring == "sigmoid":
        owner = load.prefix(_BIAS, f"{name}.gate", name)
        routing = replace(routing, bias=load.vector(owner + _BIAS, count))
    return load.linear({f"{name}.gate": count}, hidden, quantize=False), routing


def check_routing(routing: Routing, count: int) -> None:
    """Raises a ValueError if a config's routing cannot choose among `count` experts."""
    size, rest = divmod(count, routing.groups)
    if rest or routing.top_groups > routing.groups or (routing.groups > 1 and size < 2):
        raise ValueError(
            f"{count} experts cannot form n_group = {routing.groups} equal groups of two or more, "
            f"of which topk_group = {routing.top_groups} are chosen"
        )
    if routing.top_k > size * routing.top_groups:
        raise ValueError("num_experts_per_tok is more than the number of experts to choose from")
