"""LFM2 and LFM2.5: Llama's block, in which a gated short convolution mostly replaces attention."""

from typing import Literal

from surefoot.models.families.llama import Llama, LlamaConfig, load_gated_mlp
from surefoot.models.layers.blocks import Block, Mixer
from surefoot.models.layers.recurrent import ShortConvolution, load_convolution
from surefoot.models.loader import Loader
from surefoot.models.model import MAX_SIZE, Count, Length, Positive, Size


class Lfm2Config(LlamaConfig, kw_only=True):
    vocab_size: Size = 65536
    hidden_size: Size = 2560
    intermediate_size: Size = 12288
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Length = 128_000
    rope_theta: Positive = 1_000_000.0
    norm_eps: Positive = 1e-5
    tie_word_embeddings: bool = True
    layer_types: list[Literal["full_attention", "conv"]] | None = None
    conv_L_cache: Count = 3
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Size = 256
    # Older names, which win over the newer.
    block_ff_dim: Size | None = None
    tie_embedding: bool | None = None
    full_attn_idxs: list[int] | None = None  # Read only if there is no `layer_types`.

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        self.rms_norm_eps = self.norm_eps
        self.intermediate_size = self.block_ff_dim or self.intermediate_size
        if self.tie_embedding is not None:
            self.tie_word_embeddings = self.tie_embedding
        if not 0 < self.mlp_width <= MAX_SIZE:
            raise ValueError(f"the MLP's width cannot be {self.mlp_width}")
        super().__post_init__()

    @property
    def mlp_width(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width, unit = 2 * self.intermediate_size // 3, self.block_multiple_of
        if self.block_ffn_dim_multiplier is None:
            return width
        return -(-int(self.block_ffn_dim_multiplier * width) // unit) * unit

    def max_ranks(self) -> int:
        return min(super().max_ranks(), self.mlp_width, self.hidden_size)

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return self.full_attn_idxs is None or layer in self.full_attn_idxs


class Lfm2(Llama):
    architectures = ("Lfm2ForCausalLM",)
    model_types = ("lfm2",)
    config_type = Lfm2Config
    config: Lfm2Config
    norm_name = "embedding_norm"
    out_name = "out_proj"
    qk_norms = ("q_layernorm", "k_layernorm")

    def load_block(self, load: Loader, name: str, layer: int) -> Block:
        config, mlp = self.config, f"{name}.feed_forward"
        return Block(
            config.load_norm(load, f"{name}.operator_norm"),
            self.load_mixer(load, name, layer),
            config.load_norm(load, f"{name}.ffn_norm"),
            load_gated_mlp(load, config, mlp, config.mlp_width, ("w1", "w3"), "w2"),
        )

    def load_mixer(self, load: Loader, block: str, layer: int) -> Mixer:
        if self.config.attends(layer):
            return super().load_mixer(load, block, layer)
        name = f"{block}.conv"
        hidden, taps, bias = self.hidden_size, self.config.conv_L_cache, self.config.conv_bias
        channels = load.shard.cut_inner(hidden)
        own = channels.indices
        b, c, x = (
            load.linear({f"{name}.in_proj": 3 * hidden}, hidden, bias=bias, rows=own + i * hidden)
            for i in range(3)
        )
        convolution = load_convolution(load, f"{name}.conv", hidden, taps, own, bias=bias)
        out = load.projection(f"{name}.out_proj", hidden, channels, bias=bias)
        return ShortConvolution(b, c, x, convolution, out)
