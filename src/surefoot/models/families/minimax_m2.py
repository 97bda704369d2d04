"""MiniMax-M2: sigmoid-routed experts, partial rope, and norms on q and k that span all heads."""

from dataclasses import dataclass, replace

from torch import Tensor

from surefoot.backends.ops import Backend, Matrix, Routing, Rows
from surefoot.models.caches import LayerCaches
from surefoot.models.families.llama import Llama, LlamaConfig
from surefoot.models.layers.blocks import Mixture, Norm, SelfAttention
from surefoot.models.layers.experts import check_routing, load_mixture
from surefoot.models.loader import Loader
from surefoot.models.model import Count, Length, Positive, Size
from surefoot.models.shard import head_indices


class MiniMaxM2Config(LlamaConfig, kw_only=True):
    vocab_size: Size = 200064
    hidden_size: Size = 3072
    intermediate_size: Size = 1536
    num_hidden_layers: Count = 62
    num_attention_heads: Count = 48
    num_key_value_heads: Count | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Length = 196608
    rope_theta: Positive = 5_000_000.0
    rotary_dim: Size | None = None
    num_local_experts: Size = 256
    num_experts_per_tok: Size = 8

    def __post_init__(self) -> None:
        if self.rotary_dim and self.head_size and not self.partial_rotary_factor:
            self.partial_rotary_factor = self.rotary_dim / self.head_size
        check_routing(self.routing(), self.num_local_experts)
        super().__post_init__()

    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok, renormalize=True, scoring="sigmoid")


@dataclass(frozen=True)
class NormedProjection:
    """The norm needs all heads, so every rank computes them all, and then picks its own."""

    matrix: Matrix
    norm: Norm
    own: slice | None

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        normed = self.norm(ops, ops.linear(x, self.matrix))
        return ops.columns(normed, self.own) if self.own else normed


@dataclass(frozen=True, kw_only=True)
class NormedAttention(SelfAttention):
    """Its `qkv` gives only the values."""

    q: NormedProjection
    k: NormedProjection

    def mix(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        qkv = ops.concat([self.q(ops, x), self.k(ops, x), ops.linear(x, self.qkv)])
        return ops.attention(qkv, rows, caches[0], self.attention)


class MiniMaxM2(Llama):
    architectures = ("MiniMaxM2ForCausalLM",)
    model_types = ("minimax_m2",)
    config_type = MiniMaxM2Config
    config: MiniMaxM2Config

    def load_attention(self, load: Loader, name: str, layer: int) -> SelfAttention:
        config, hidden, size = self.config, self.hidden_size, self.head_dim
        queries, keys = config.num_attention_heads * size, config.kv_heads * size
        own, own_kv = load.shard.own_heads(config.num_attention_heads, config.kv_heads)
        results = load.shard.cut_heads(config.num_attention_heads, config.kv_heads, size)

        def normed(part: str, width: int, heads: range) -> NormedProjection:
            return NormedProjection(
                load.linear({f"{name}.{part}_proj": width}, hidden),
                config.load_norm(load, f"{name}.{part}_norm", width),
                slice(heads.start * size, heads.stop * size) if load.shard.group else None,
            )

        whole = config.attention(layer, self.rotations, None, None)
        return NormedAttention(
            load.linear({f"{name}.v_proj": keys}, hidden, rows=head_indices(own_kv, size)),
            replace(whole, heads=len(own), kv_heads=len(own_kv)),
            load.projection(f"{name}.o_proj", hidden, results),
            q=normed("q", queries, own),
            k=normed("k", keys, own_kv),
        )

    def load_mlp(self, load: Loader, block: str, layer: int) -> Mixture:
        return load_mixture(
            load,
            self.config,
            load.prefix(".gate", f"{block}.block_sparse_moe", f"{block}.mlp"),
            count=self.config.num_local_experts,
            width=self.config.intermediate_size,
            routing=self.config.routing(),
        )
