"""Loads a mixture of experts, from any of the layouts in which they are stored."""

from dataclasses import replace

from surefoot.backends.ops import Experts, Matrix, Routing
from surefoot.models.families.llama import LlamaConfig, load_gated_mlp
from surefoot.models.layers.blocks import Mixture, Mlp
from surefoot.models.loader import Loader
from surefoot.models.model import activation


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
    hidden, experts = config.hidden_size, f"{name}.experts"
    router, routing = load_router(load, name, count, hidden, routing)
    if load.has(f"{experts}.gate_up_proj"):
        inner = load.mlp_indices(f"{experts}.down_proj", width)
        gate_ups = load.stacked_linears(
            f"{experts}.gate_up_proj",
            (count, 2 * width, hidden),
            activation=activation(config.hidden_act),
            gated=True,
            rows=inner,
        )
        downs = load.stacked_linears(f"{experts}.down_proj", (count, hidden, width), columns=inner)
    else:
        numbered = load.has(f"{experts}.0.w1")
        *ups, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
        mlps = [
            load_gated_mlp(load, config, f"{experts}.{i}", width, ups, down) for i in range(count)
        ]
        gate_ups, downs = [mlp.up for mlp in mlps], [mlp.down for mlp in mlps]
    return Mixture(router, routing, Experts(gate_ups, downs), load.shard, shared, shared_gate)


def load_router(
    load: Loader, name: str, count: int, hidden: int, routing: Routing
) -> tuple[Matrix, Routing]:
    """Sigmoid routing gets its stored bias."""
    if routing.scoring == "sigmoid":
        routing = replace(routing, bias=load.vector(f"{name}.gate.e_score_correction_bias", count))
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
