"""Llama. Most other families are this one with a few methods replaced."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from torch import Tensor

from surefoot.backends.ops import Attention, Matrix, Rows
from surefoot.core.batch import Batch
from surefoot.models.layers.blocks import AnyBlock, Block, Mixer, Mixture, Mlp, Norm, SelfAttention
from surefoot.models.layers.rope import Rope, RopeTables, warn_of_long_frequencies
from surefoot.models.loader import Loader
from surefoot.models.model import (
    MAX_COUNT,
    Config,
    Count,
    Length,
    Model,
    Positive,
    Size,
    activation,
)
from surefoot.models.shard import Heads


class LlamaConfig(Config, kw_only=True):
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    max_position_embeddings: Length = 2048
    original_max_position_embeddings: Length | None = None
    partial_rotary_factor: Positive | None = None
    rope_theta: Positive = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # The newer spelling, which holds theta too.

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_size > MAX_COUNT:
            raise ValueError(f"head_dim cannot be {self.head_size}")
        activation(self.hidden_act)
        self.ropes()

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def context_length(self) -> int:
        return self.rope(0).context_length()

    def max_ranks(self) -> int:
        widths = self.hidden_size, self.intermediate_size, self.vocab_size
        return min(self.num_attention_heads, *widths)

    def attention(
        self,
        layer: int,
        rotations: RopeTables,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
    ) -> Attention:
        """A layer's attention, with all of its heads."""
        return Attention(
            heads=self.num_attention_heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_size,
            scale=self.attention_scale(),
            window=self.window(layer),
            rope=rotations[self.rope(layer)].table if self.has_rope(layer) else None,
            q_norm=q_norm,
            k_norm=k_norm,
            norm_eps=self.rms_norm_eps,
        )

    def has_rope(self, layer: int) -> bool:
        return True

    def attention_scale(self) -> float:
        return float(self.head_size**-0.5)

    def window(self, layer: int) -> int | None:
        return None

    def rope_settings(self, layer: int) -> dict[str, Any]:
        settings = self.rope_scaling or self.rope_parameters or {}
        by_type = settings.get("sliding_attention" if self.window(layer) else "full_attention")
        return by_type if isinstance(by_type, dict) else settings

    def rope(self, layer: int) -> Rope:
        defaults = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
        }
        # Model cards say to add rope_scaling by hand, which must not lose a newer config's theta.
        defaults |= {k: v for k, v in (self.rope_parameters or {}).items() if k in defaults and v}
        overrides = {
            "head_dim": self.head_size,
            "max_position_embeddings": self.max_position_embeddings,
            "original_max_position_embeddings": self.original_max_position_embeddings,
        }
        return Rope.parse(defaults, self.rope_settings(layer), overrides)

    def ropes(self) -> list[Rope]:
        return [self.rope(layer) for layer in range(self.num_hidden_layers)]

    def load_norm(self, load: Loader, name: str, size: int | None = None) -> Norm:
        return Norm(load.vector(f"{name}.weight", size or self.hidden_size), self.rms_norm_eps)


class WindowedConfig(LlamaConfig, kw_only=True):
    """For families in which some or all layers attend to a sliding window."""

    sliding_window: Length | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        super().__post_init__()

    def slides_by_default(self, layer: int) -> bool:
        return True

    def slides(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        return self.slides_by_default(layer)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer) else None


class Llama(Model):
    architectures: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM",)
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    config_type: ClassVar[type[Config]] = LlamaConfig

    prefixes: ClassVar[tuple[str, ...]] = ("model.", "")
    embedding_name: ClassVar[str] = "embed_tokens"
    head_names: ClassVar[tuple[str, ...]] = ("lm_head", "language_model.lm_head")
    norm_name: ClassVar[str] = "norm"  # The final one.
    out_name: ClassVar[str] = "o_proj"
    qk_norms: ClassVar[tuple[str, str] | None] = None  # The names of the heads' norms, if any.

    def __init__(self, config: LlamaConfig, load: Loader, max_model_len: int) -> None:
        self.config, self.ops = config, load.backend
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self.layers, self.head_dim = config.num_hidden_layers, config.head_size
        self.shard = load.shard
        self.logit_scale, self.logit_cap = config.logit_scale_and_cap()
        self.rotations = RopeTables(config.ropes(), max_model_len, self.ops.device)
        if load.shard.rank == 0:
            ropes = [(rope.rope_type, rope.short_context()) for rope in self.rotations]
            warn_of_long_frequencies(ropes, max_model_len)

        self.embedding, self.head = self.load_tables(config, load)
        root = load.prefix(self.norm_name, *self.prefixes)
        self.load_blocks(load, f"{root}layers", self.load_block)
        self.norm = config.load_norm(load, root + self.norm_name)

    @classmethod
    def load_tables(cls, config: LlamaConfig, load: Loader) -> tuple[Matrix, Matrix]:
        return load.embedding_and_head(
            load.prefix(cls.norm_name, *cls.prefixes) + cls.embedding_name,
            next(filter(load.has, cls.head_names), cls.head_names[0]),
            (config.vocab_size, config.hidden_size),
            config.tie_word_embeddings,
        )

    def prepare(self, batch: Batch) -> None:
        self.rotations.fill(batch)

    def embed(self, rows: Rows) -> Tensor:
        return self.shard.embed(self.ops, self.embedding, self.vocab_size, rows)

    def own_heads(self, load: Loader) -> Heads:
        config = self.config
        return load.shard.heads(config.num_attention_heads, config.kv_heads, config.head_size)

    def load_block(self, load: Loader, name: str, layer: int) -> AnyBlock:
        return Block(
            self.config.load_norm(load, f"{name}.input_layernorm"),
            self.load_mixer(load, name, layer),
            self.config.load_norm(load, f"{name}.post_attention_layernorm"),
            self.load_mlp(load, name, layer),
        )

    def load_mixer(self, load: Loader, block: str, layer: int) -> Mixer:
        return self.load_attention(load, f"{block}.self_attn", layer)

    def load_attention(self, load: Loader, name: str, layer: int) -> SelfAttention:
        config, heads = self.config, self.own_heads(load)
        queries, keys = config.num_attention_heads * self.head_dim, config.kv_heads * self.head_dim
        norms = self.qk_norms if self.has_qk_norms() else None
        q_norm, k_norm = (
            config.load_norm(load, f"{name}.{norm}", self.head_dim).weight if norm else None
            for norm in norms or (None, None)
        )
        whole = config.attention(layer, self.rotations, q_norm, k_norm)
        attention = replace(whole, heads=heads.queries, kv_heads=heads.kv)
        qkv = self.load_qkv(load, name, queries, keys)
        out_name, bias = f"{name}.{self.out_name}", self.has_out_bias()
        out = load.projection(out_name, self.hidden_size, heads.results, bias=bias)
        return SelfAttention(qkv, attention, out)

    def load_qkv(self, load: Loader, name: str, queries: int, keys: int) -> Matrix:
        parts = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        rows = self.own_heads(load).qkv_rows
        return load.linear(parts, self.hidden_size, bias=self.has_qkv_bias(), rows=rows)

    def has_qkv_bias(self) -> bool:
        return self.config.attention_bias

    def has_out_bias(self) -> bool:
        return self.config.attention_bias

    def has_qk_norms(self) -> bool:
        return self.qk_norms is not None

    def load_mlp(self, load: Loader, block: str, layer: int) -> Mlp | Mixture:
        return load_gated_mlp(load, self.config, f"{block}.mlp", self.config.intermediate_size)


def load_gated_mlp(
    load: Loader,
    config: LlamaConfig,
    name: str,
    width: int,
    ups: Sequence[str] = ("gate_proj", "up_proj"),
    down: str = "down_proj",
    expert: bool = False,
) -> Mlp:
    """`ups` names the gate and the up projection, or one module that holds both."""
    hidden, bias = config.hidden_size, config.mlp_bias
    parts = {f"{name}.{up}": 2 * width // len(ups) for up in ups}
    inner = load.shard.cut(width) if expert else load.shard.cut_inner(width)
    then, rows = activation(config.hidden_act), inner.indices
    return Mlp(
        load.linear(
            parts, hidden, bias=bias, activation=then, gated=True, rows=rows, expert=expert
        ),
        load.projection(f"{name}.{down}", hidden, inner, bias=bias, expert=expert),
    )
