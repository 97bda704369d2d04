"""Phi-3: Llama whose q/k/v and gate/up are stored fused, often with longrope."""

from typing import Any

from surefoot.backends.ops import Matrix
from surefoot.models.families.llama import Llama, WindowedConfig, load_gated_mlp
from surefoot.models.layers.blocks import Mlp
from surefoot.models.loader import Loader
from surefoot.models.model import Length, Positive, Size


class Phi3Config(WindowedConfig, kw_only=True):
    vocab_size: Size = 32064
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Length = 4096
    original_max_position_embeddings: Length | None = 4096
    sliding_window: Length | None = None

    def rope_settings(self, layer: int) -> dict[str, Any]:
        settings = super().rope_settings(layer)
        if (settings.get("rope_type") or settings.get("type")) in ("su", "yarn"):
            return settings | {"rope_type": "longrope"}
        return settings


class Phi3(Llama):
    architectures = ("Phi3ForCausalLM",)
    model_types = ("phi3",)
    config_type = Phi3Config

    def load_qkv(self, load: Loader, name: str, queries: int, keys: int) -> Matrix:
        parts = {f"{name}.qkv_proj": queries + 2 * keys}
        return load.linear(parts, self.hidden_size, rows=self.own_heads(load).qkv_rows)

    def load_mlp(self, load: Loader, block: str, layer: int) -> Mlp:
        width = self.config.intermediate_size
        return load_gated_mlp(load, self.config, f"{block}.mlp", width, ups=["gate_up_proj"])
