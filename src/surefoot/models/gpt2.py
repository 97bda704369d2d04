"""GPT-2: learned positions, layer norms, biases everywhere, and matrices stored transposed."""

from collections.abc import Sequence

from torch import Tensor

from surefoot.backends.ops import Activation, Attention, KVCache, Matrix, Rows
from surefoot.core.errors import ConfigError
from surefoot.models.layers import Block, Mlp, Norm, SelfAttention
from surefoot.models.loader import Loader
from surefoot.models.model import Config, Depth, Model, Positive, Size, activation


class Gpt2Config(Config, kw_only=True):
    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Depth = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        if self.n_embd % self.n_head:
            raise ValueError("n_embd must be a multiple of n_head")
        activation(self.activation_function)

    def context_length(self) -> int:
        return self.n_positions


class Gpt2(Model):
    architectures = ("GPT2LMHeadModel",)
    model_types = ("gpt2",)
    config_type = Gpt2Config

    def __init__(self, config: Gpt2Config, load: Loader, max_model_len: int) -> None:
        if max_model_len > config.n_positions:
            raise ConfigError(
                f"This model has learned only {config.n_positions} positions, so --max-model-len "
                f"cannot be {max_model_len}."
            )
        self.config, self.ops = config, load.backend
        self.vocab_size, self.hidden_size = config.vocab_size, config.n_embd
        self.layers, self.kv_heads = config.n_layer, config.n_head
        self.head_dim = config.n_embd // config.n_head

        root = load.prefix("ln_f", "transformer.", "")
        self.embedding, self.head = load.embedding_and_head(
            f"{root}wte", "lm_head", (self.vocab_size, self.hidden_size), config.tie_word_embeddings
        )
        self.positions = load.sensitive(f"{root}wpe", config.n_positions, self.hidden_size)
        self.blocks = [self._load_block(load, f"{root}h.{i}", i) for i in range(self.layers)]
        self.norm = self._load_norm(load, f"{root}ln_f")

    def forward(self, rows: Rows, caches: Sequence[KVCache]) -> Tensor:
        x = self.ops.add_positions(self.ops.embed(self.embedding, rows), self.positions, rows)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(self.ops, x, rows, cache)
        return self.norm(self.ops, x)

    def _load_block(self, load: Loader, name: str, layer: int) -> Block:
        def linear(part: str, outputs: int, inputs: int, then: Activation | None = None) -> Matrix:
            parts = {f"{name}.{part}": outputs}
            return load.linear(parts, inputs, bias=True, activation=then, transposed=True)

        config, hidden = self.config, self.hidden_size
        inner = config.n_inner or 4 * hidden
        scale = self.head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= layer + 1
        return Block(
            self._load_norm(load, f"{name}.ln_1"),
            SelfAttention(
                linear("attn.c_attn", 3 * hidden, hidden),
                Attention(config.n_head, config.n_head, self.head_dim, scale),
                linear("attn.c_proj", hidden, hidden),
            ),
            self._load_norm(load, f"{name}.ln_2"),
            Mlp(
                linear("mlp.c_fc", inner, hidden, activation(config.activation_function)),
                linear("mlp.c_proj", hidden, inner),
            ),
        )

    def _load_norm(self, load: Loader, name: str) -> Norm:
        weight, bias = (load.vector(f"{name}.{p}", self.hidden_size) for p in ("weight", "bias"))
        return Norm(weight, self.config.layer_norm_epsilon, bias)
