"""Loads a mixture of experts, from any of the layouts in which they are stored."""

from surefoot.backends.ops import Experts, Routing
from surefoot.models.families.llama import LlamaConfig, load_gated_mlp
from surefoot.models.layers.blocks import Mixture
from surefoot.models.loader import Loader
from surefoot.models.model import activation


def load_mixture(
    load: Loader,
    config: LlamaConfig,
    name: str,
    *,
    count: int,
    width: int,
    top_k: int,
    renormalize: bool,
) -> Mixture:
    hidden, experts = config.hidden_size, f"{name}.experts"
    router = load.unquantized(f"{name}.gate", count, hidden)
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
    return Mixture(router, Routing(top_k, renormalize), Experts(gate_ups, downs), load.shard)
