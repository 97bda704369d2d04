"""BERT and RoBERTa: encoders with learned positions, whose norms follow each residual sum."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import ClassVar, Literal

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from surefoot.backends.ops import Attention, Backend, Matrix, Pass, Rows
from surefoot.core.batch import Batch
from surefoot.core.errors import ConfigError
from surefoot.core.pooling import SECOND_SEGMENT
from surefoot.models.caches import Borrowed, Kept, LayerCaches
from surefoot.models.layers.blocks import Block, Norm, SelfAttention
from surefoot.models.layers.mlp import load_mlp
from surefoot.models.loader import Loader
from surefoot.models.model import Config, Count, Length, Model, Positive, Size, activation


class BertConfig(Config, kw_only=True):
    vocab_size: Size = 30522
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-12
    max_position_embeddings: Length = 512
    type_vocab_size: int = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        activation(self.hidden_act)

    def context_length(self) -> int:
        return self.max_position_embeddings

    def max_ranks(self) -> int:
        return min(self.num_attention_heads, self.intermediate_size, self.vocab_size)

    def checked(self, max_model_len: int) -> Config:
        if max_model_len > self.context_length():
            raise ConfigError(
                f"This model has learned only {self.context_length()} positions, so "
                f"--max-model-len cannot be {max_model_len}."
            )
        return self

    def positions(self, tokens: np.ndarray) -> np.ndarray:
        """Each token's row of the table of positions."""
        return np.arange(len(tokens))


class RobertaConfig(BertConfig, kw_only=True):
    """Positions count on from the id of the padding token, which itself is not counted."""

    vocab_size: Size = 50265
    pad_token_id: Size = 1

    def context_length(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def positions(self, tokens: np.ndarray) -> np.ndarray:
        counted = tokens != self.pad_token_id
        return np.asarray(counted.cumsum() * counted + self.pad_token_id)


@dataclass(frozen=True)
class _Block(Block):
    def mix(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        return self.mixer.mix(ops, x, rows, caches)

    def finish(self, ops: Backend, x: Tensor, mixed: Tensor) -> Tensor:
        x = self.mixer_norm(ops, self.mixer.project(ops, mixed, residual=x))
        return self.mlp_norm(ops, self.mlp(ops, x, residual=x))


class Bert(Model):
    """Each span must be a whole text, with a bidirectional range over all of it."""

    architectures: ClassVar[tuple[str, ...]] = ("BertModel",)
    model_types: ClassVar[tuple[str, ...]] = ("bert",)
    config_type: ClassVar[type[Config]] = BertConfig

    prefix: ClassVar[str] = "bert."  # Of the tensors' names, if the model was saved with a head.
    qkv_names: ClassVar[tuple[str, ...]] = ("self.query", "self.key", "self.value")
    out_name: ClassVar[str] = "output.dense"
    attention_norm_name: ClassVar[str] = "output.LayerNorm"

    def __init__(self, config: BertConfig, load: Loader, max_model_len: int) -> None:
        self.config, self.ops, self.shard = config, load.backend, load.shard
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self.layers, root = config.num_hidden_layers, self._root(load)
        self.embedding, self.head = self.load_tables(config, load)

        def table(name: str, rows: int) -> Tensor:
            return load.vector(f"{root}embeddings.{name}_embeddings.weight", rows, self.hidden_size)

        self._positions = table("position", config.max_position_embeddings)
        types = config.type_vocab_size
        self._types = table("token_type", types) if types else torch.zeros_like(self._positions[:1])
        self._max_model_len = max_model_len
        self._places = torch.empty(0)  # Each row's position and type, embedded.
        self.norm = self._load_norm(load, f"{root}embeddings.LayerNorm")  # Here it comes first.

        attention = self.load_attention(load, root, max_model_len)
        self.load_blocks(
            load,
            f"{root}encoder.layer",
            lambda own, name, _: self._load_block(own, name, attention),
        )
        buffers = (f"{root}embeddings.{name}_ids" for name in ("position", "token_type"))
        load.ignore(*buffers, "cls", "lm_head")

    @classmethod
    def load_tables(cls, config: BertConfig, load: Loader) -> tuple[Matrix, Matrix]:
        name = f"{cls._root(load)}embeddings.word_embeddings"
        shape, load.wants_head = (config.vocab_size, config.hidden_size), False
        return load.embedding_and_head(name, "lm_head", shape, tied=False)

    @property
    def keeps(self) -> list[tuple[Kept, ...]]:
        """No later pass reads the KV, so every layer writes over that of its stage's first."""
        first = self.stage.first
        return [(Borrowed(first),) if i > first else kept for i, kept in enumerate(super().keeps)]

    @property
    def max_overrun(self) -> int:
        return self._max_model_len

    def embed(self, rows: Rows) -> Tensor:
        words = self.shard.embed(self.ops, self.embedding, self.vocab_size, rows)
        return self.norm(self.ops, self.ops.add(words, self.ops.feed(self._places, rows)))

    def forward(
        self, rows: Rows, caches: Sequence[LayerCaches], taps: Sequence[int] = ()
    ) -> Tensor:
        return self.run_layers(rows, caches)[0]

    def compile(
        self, caches: Sequence[LayerCaches], max_rows: int, eager: bool, taps: Sequence[int] = ()
    ) -> Pass:
        max_rows += self.max_overrun
        if len(self._places) < max_rows:
            self._places = torch.zeros(max_rows, self.hidden_size, device=self.ops.device)
        run = super().compile(caches, max_rows, eager)
        return lambda batch, last_tokens=None: run(self._place(batch))

    def compile_unfinished(self, caches: Sequence[LayerCaches], max_rows: int, eager: bool) -> Pass:
        """Most encoders pool all of their rows, so nothing is left for later."""
        return self.compile(caches, max_rows, eager)

    def finish(self, unfinished: Tensor, rows: Sequence[int]) -> Tensor:
        return unfinished[list(rows)]

    def load_attention(self, load: Loader, root: str, max_model_len: int) -> Attention:
        """This rank's part of every layer's attention."""
        heads = self.config.num_attention_heads
        own, size = len(load.shard.own_heads(heads, heads)[0]), self.hidden_size // heads
        return Attention(own, own, size, size**-0.5, bidirectional=True)

    def _place(self, batch: Batch) -> Batch:
        """Fill `_places`, and return the batch with plain token ids."""
        given = np.fromiter(chain.from_iterable(span.tokens for span in batch), np.int64)
        segments, tokens = np.divmod(given, SECOND_SEGMENT)
        ends = accumulate((len(span.tokens) for span in batch), initial=0)
        texts = [tokens[first:end] for first, end in pairwise(ends)]
        positions = np.concatenate([self.config.positions(text) for text in texts])
        types = np.minimum(segments, len(self._types) - 1)
        indices = torch.from_numpy(np.stack([positions, types])).to(self.ops.device)
        torch.index_select(self._positions, 0, indices[0], out=self._places[: len(tokens)])
        self._places[: len(tokens)] += self._types.index_select(0, indices[1])
        return [replace(s, tokens=text.tolist()) for s, text in zip(batch, texts, strict=True)]

    def _load_block(self, load: Loader, name: str, attention: Attention) -> _Block:
        config, hidden, width = self.config, self.hidden_size, self.config.intermediate_size
        count = config.num_attention_heads
        heads = load.shard.heads(count, count, attention.head_dim)
        qkv = {f"{name}.attention.{part}": hidden for part in self.qkv_names}
        out = f"{name}.attention.{self.out_name}"
        up, down = f"{name}.intermediate.dense", f"{name}.output.dense"
        return _Block(
            self._load_norm(load, f"{name}.attention.{self.attention_norm_name}"),
            SelfAttention(
                load.linear(qkv, hidden, bias=True, rows=heads.qkv_rows),
                attention,
                load.projection(out, hidden, heads.results, bias=True),
            ),
            self._load_norm(load, f"{name}.output.LayerNorm"),
            load_mlp(load, up, down, (hidden, width, hidden), config.hidden_act),
        )

    def _load_norm(self, load: Loader, name: str) -> Norm:
        # The first checkpoints of BERT have TensorFlow's names.
        parts = ("gamma", "beta") if load.has(f"{name}.gamma") else ("weight", "bias")
        weight, bias = (load.vector(f"{name}.{part}", self.hidden_size) for part in parts)
        return Norm(weight, self.config.layer_norm_eps, bias)

    @classmethod
    def _root(cls, load: Loader) -> str:
        return load.prefix("embeddings.word_embeddings", "", cls.prefix)


class Roberta(Bert):
    architectures = ("RobertaModel", "XLMRobertaModel", "CamembertModel")
    model_types = ("roberta", "xlm-roberta", "camembert")
    config_type = RobertaConfig
    prefix = "roberta."
