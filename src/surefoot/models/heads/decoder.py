"""What the kinds of EAGLE share: Llama's or Qwen3's layers, over a KV of their own."""

from dataclasses import replace

from surefoot.backends.ops import Matrix
from surefoot.core.batch import Batch
from surefoot.models.caches import Paged
from surefoot.models.families.llama import WindowedConfig, load_gated_mlp
from surefoot.models.heads.base import Head, Target
from surefoot.models.layers.blocks import Block, Mlp, Norm, SelfAttention
from surefoot.models.layers.rope import RopeTables
from surefoot.models.loader import Loader
from surefoot.models.model import Count, Length


class DecoderConfig(WindowedConfig, kw_only=True):
    num_hidden_layers: Count = 1
    sliding_window: Length | None = None

    def slides_by_default(self, layer: int) -> bool:
        return False


class Decoder(Head):
    """The row of token i, which reads state i - 1, lies at position i.

    Heads are trained with that row at position i - 1, but rope depends only on distances. Shifted
    by one, a KV page depends on no token of the next page, as prefix caching requires. Position 0
    has no state to read, so attention skips it.
    """

    def __init__(
        self, config: DecoderConfig, load: Loader, target: Target, max_model_len: int
    ) -> None:
        self.config, self.ops = config, load.backend
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self.layers, self.kv_heads = config.num_hidden_layers, config.kv_heads
        self.head_dim = config.head_size
        self.keeps = [(Paged(self.kv_heads, self.head_dim),)] * self.layers
        self.rotations = RopeTables(config.ropes(), max_model_len, self.ops.device)

        self.root = load.prefix("fc", "", "model.")
        self.embedding = self.load_embedding(load, self.root, target)

    def prepare(self, batch: Batch) -> None:
        self.rotations.fill(batch)

    def load_fc(self, load: Loader, inputs: int) -> Matrix:
        name = f"{self.root}fc"
        return load.linear({name: self.hidden_size}, inputs, bias=load.has(f"{name}.bias"))

    def load_attention(self, load: Loader, block: str, layer: int, inputs: int) -> SelfAttention:
        """Configs spell biases and the heads' norms in several ways, so the tensors decide."""
        config, name = self.config, f"{block}.self_attn"
        q_norm, k_norm = (
            config.load_norm(load, norm, self.head_dim).weight if load.has(norm) else None
            for norm in (f"{name}.q_norm", f"{name}.k_norm")
        )
        attention = replace(config.attention(layer, self.rotations, q_norm, k_norm), skip=1)
        queries, keys = config.num_attention_heads * self.head_dim, self.kv_heads * self.head_dim
        parts = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        qkv = load.linear(parts, inputs, bias=load.has(f"{name}.q_proj.bias"))
        out, results = f"{name}.o_proj", load.shard.cut(queries)
        bias = load.has(f"{out}.bias")
        return SelfAttention(
            qkv, attention, load.projection(out, self.hidden_size, results, bias=bias)
        )

    def load_mlp(self, load: Loader, block: str) -> tuple[Norm, Mlp]:
        norm = self.config.load_norm(load, f"{block}.post_attention_layernorm")
        return norm, load_gated_mlp(
            load, self.config, f"{block}.mlp", self.config.intermediate_size
        )

    def load_later_blocks(self, load: Loader) -> list[Block]:
        """Layers after the first are plain ones. Most heads have none."""
        names = {layer: f"{self.root}layers.{layer}" for layer in range(1, self.layers)}
        return [
            Block(
                self.config.load_norm(load, f"{name}.input_layernorm"),
                self.load_attention(load, name, layer, self.hidden_size),
                *self.load_mlp(load, name),
            )
            for layer, name in names.items()
        ]
