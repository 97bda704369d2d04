"""Qwen3-Next: Qwen3.5 with experts, but the inputs of its delta nets are stored fused."""

import torch
from torch import Tensor

from surefoot.backends.ops import Matrix, Routing
from surefoot.models.families.llama import load_gated_mlp
from surefoot.models.families.qwen3_5_moe import Qwen35Moe, Qwen35MoeConfig
from surefoot.models.layers.blocks import Mixture, Mlp
from surefoot.models.loader import Loader
from surefoot.models.model import Count, Size, activation


class Qwen3NextConfig(Qwen35MoeConfig, kw_only=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 5632
    num_hidden_layers: Count = 48
    num_experts: Size = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok, self.norm_topk_prob)


class Qwen3Next(Qwen35Moe):
    architectures = ("Qwen3NextForCausalLM",)
    model_types = ("qwen3_next",)
    config_type = Qwen3NextConfig
    config: Qwen3NextConfig

    def load_mlp(self, load: Loader, block: str, layer: int) -> Mlp | Mixture:
        config = self.config
        if (layer + 1) % config.decoder_sparse_step or layer in (config.mlp_only_layers or ()):
            return load_gated_mlp(load, config, f"{block}.mlp", config.intermediate_size)
        return super().load_mlp(load, block, layer)

    def load_delta_inputs(
        self, load: Loader, name: str, channels: Tensor, values: Tensor, heads: Tensor
    ) -> tuple[Matrix, Matrix, Matrix]:
        config, hidden, count = self.config, self.hidden_size, self.config.linear_num_value_heads

        def interleaved(*widths: int) -> list[Tensor]:
            """The rows of each part of a matrix that holds all parts for one key head at a time."""
            key_heads = config.linear_num_key_heads
            rows = torch.arange(sum(widths)).view(key_heads, -1)
            return [part.flatten() for part in rows.split([w // key_heads for w in widths], dim=1)]

        widths = (config.linear_keys,) * 2 + (config.linear_values,) * 2
        qkvz, ba = {f"{name}.in_proj_qkvz": sum(widths)}, {f"{name}.in_proj_ba": 2 * count}
        (*qkv, z), (b, a) = interleaved(*widths), interleaved(count, count)
        if load.has(f"{name}.in_proj_qkv"):  # A GGUF file has them apart.
            if load.sites:
                stem = f"{name}.in_proj_"
                load.sites.split(f"{stem}qkvz", {f"{stem}qkv": torch.cat(qkv), f"{stem}z": z})
                load.sites.split(f"{stem}ba", {f"{stem}b": b, f"{stem}a": a})
            return super().load_delta_inputs(load, name, channels, values, heads)
        then = activation(config.output_gate_type)
        return (
            load.linear(qkvz, hidden, rows=torch.cat(qkv)[channels]),
            load.linear(ba, hidden, rows=torch.cat([a[heads], b[heads]]), quantize=False),
            load.linear(qkvz, hidden, rows=z[values], activation=then),
        )
