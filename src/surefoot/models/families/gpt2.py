"""GPT-2: learned positions, layer norms, biases everywhere, and matrices stored transposed."""

from functools import partial

from torch import Tensor

from surefoot.backends.ops import Attention, Matrix, Rows
from surefoot.core.errors import ConfigError
from surefoot.models.layers.blocks import Block, Norm, SelfAttention
from surefoot.models.layers.mlp import load_mlp
from surefoot.models.loader import Loader
from surefoot.models.model import Config, Count, Length, Model, Positive, Size, activation


class Gpt2Config(Config, kw_only=True):
    vocab_size: Size = 50257
    n_positions: Length = 1024
    n_embd: Size = 768
    n_layer: Count = 12
    n_head: Count = 12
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

    def max_ranks(self) -> int:
        return min(self.n_head, self.n_inner or self.n_embd, self.vocab_size)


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
        self.layers, self.head_dim = config.n_layer, config.n_embd // config.n_head
        self._heads = load.shard.heads(config.n_head, config.n_head, self.head_dim)
        self.shard = load.shard

        self.embedding, self.head = self.load_tables(config, load)
        root = _root(load)
        positions = {f"{root}wpe": config.n_positions}
        if load.stage.is_first:
            self.positions = load.linear(positions, self.hidden_size, quantize=False)
        else:
            load.ignore(*positions)
        self.load_blocks(load, f"{root}h", self._load_block)
        self.norm = self._load_norm(load, f"{root}ln_f")

    @classmethod
    def load_tables(cls, config: Gpt2Config, load: Loader) -> tuple[Matrix, Matrix]:
        shape, tied = (config.vocab_size, config.n_embd), config.tie_word_embeddings
        return load.embedding_and_head(f"{_root(load)}wte", "lm_head", shape, tied)

    def embed(self, rows: Rows) -> Tensor:
        tokens = self.shard.embed(self.ops, self.embedding, self.vocab_size, rows)
        return self.ops.add_positions(tokens, self.positions, rows)

    def _load_block(self, load: Loader, name: str, layer: int) -> Block:
        linear = partial(load.linear, bias=True, transposed=True)
        projection = partial(load.projection, bias=True, transposed=True)
        config, hidden, heads = self.config, self.hidden_size, self._heads
        up, down = f"{name}.mlp.c_fc", f"{name}.mlp.c_proj"
        sizes = hidden, config.n_inner or 4 * hidden, hidden
        scale = self.head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= layer + 1
        return Block(
            self._load_norm(load, f"{name}.ln_1"),
            SelfAttention(
                linear({f"{name}.attn.c_attn": 3 * hidden}, hidden, rows=heads.qkv_rows),
                Attention(heads.queries, heads.kv, self.head_dim, scale),
                projection(f"{name}.attn.c_proj", hidden, heads.results),
            ),
            self._load_norm(load, f"{name}.ln_2"),
            load_mlp(load, up, down, sizes, config.activation_function, transposed=True),
        )

    def _load_norm(self, load: Loader, name: str) -> Norm:
        weight, bias = (load.vector(f"{name}.{p}", self.hidden_size) for p in ("weight", "bias"))
        return Norm(weight, self.config.layer_norm_epsilon, bias)


def _root(load: Loader) -> str:
    return load.prefix("ln_f", "transformer.", "")
