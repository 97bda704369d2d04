"""GPT-NeoX and Pythia: layer norms, partial rope, and an ungated MLP beside the attention."""

import torch

from surefoot.backends.ops import Matrix
from surefoot.models.families.llama import Llama, LlamaConfig
from surefoot.models.layers.blocks import Block, Mixer, Mlp, Norm, ParallelBlock
from surefoot.models.layers.mlp import load_mlp
from surefoot.models.loader import Loader
from surefoot.models.model import Count, Positive, Size


class GptNeoxConfig(LlamaConfig, kw_only=True):
    vocab_size: Size = 50432
    hidden_size: Size = 6144
    intermediate_size: Size = 24576
    num_hidden_layers: Count = 44
    num_attention_heads: Count = 64
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    use_parallel_residual: bool = True
    rotary_pct: Positive = 0.25
    rotary_emb_base: Positive | None = None

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        self.num_key_value_heads = self.head_dim = None
        self.partial_rotary_factor = self.partial_rotary_factor or self.rotary_pct
        self.rope_theta = self.rotary_emb_base or self.rope_theta
        super().__post_init__()

    def load_norm(self, load: Loader, name: str, size: int | None = None) -> Norm:
        weight, bias = (load.vector(f"{name}.{p}", self.hidden_size) for p in ("weight", "bias"))
        return Norm(weight, self.layer_norm_eps, bias)


class GptNeox(Llama):
    architectures = ("GPTNeoXForCausalLM",)
    model_types = ("gpt_neox",)
    config_type = GptNeoxConfig
    config: GptNeoxConfig
    prefixes = ("gpt_neox.", "")
    embedding_name = "embed_in"
    head_names = ("embed_out", "lm_head")
    norm_name = "final_layer_norm"
    out_name = "dense"

    def load_block(self, load: Loader, name: str, layer: int) -> Block:
        return (ParallelBlock if self.config.use_parallel_residual else Block)(
            self.config.load_norm(load, f"{name}.input_layernorm"),
            self.load_mixer(load, name, layer),
            self.config.load_norm(load, f"{name}.post_attention_layernorm"),
            self.load_mlp(load, name, layer),
        )

    def load_mixer(self, load: Loader, block: str, layer: int) -> Mixer:
        return self.load_attention(load, f"{block}.attention", layer)

    def load_qkv(self, load: Loader, name: str, queries: int, keys: int) -> Matrix:
        # The stored matrix holds q, k and v for one head at a time.
        stored = torch.arange(3 * queries).view(-1, 3, self.head_dim).transpose(0, 1).flatten()
        parts, rows = {f"{name}.query_key_value": len(stored)}, self.own_heads(load).qkv_rows
        return load.linear(parts, self.hidden_size, bias=self.has_qkv_bias(), rows=stored[rows])

    def load_mlp(self, load: Loader, block: str, layer: int) -> Mlp:
        hidden, width = self.hidden_size, self.config.intermediate_size
        up, down = f"{block}.mlp.dense_h_to_4h", f"{block}.mlp.dense_4h_to_h"
        return load_mlp(load, up, down, (hidden, width, hidden), self.config.hidden_act)
