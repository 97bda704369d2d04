"""DFlash and its successors DFlash2 and DSpark, which guess a whole block of tokens in one pass.

A block is the last token, called its anchor, and then mask tokens. Its rows see each other, and a
context whose KV every layer makes straight from the target's states.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surefoot.backends.ops import Backend, Matrix, Rows
from surefoot.checkpoints import Checkpoint
from surefoot.core.batch import Batch
from surefoot.core.errors import CheckpointError
from surefoot.models.caches import LayerCaches
from surefoot.models.families.gemma3 import rounded_root
from surefoot.models.families.gemma4 import Gemma4, Gemma4Config
from surefoot.models.families.qwen3 import Qwen3
from surefoot.models.heads.base import Head, Target, TargetMismatch
from surefoot.models.heads.block_config import BlockConfig, Qwen3LayersConfig, read_block_config
from surefoot.models.heads.transitions import MarkovBias, Selector, Transitions
from surefoot.models.layers.blocks import SelfAttention
from surefoot.models.loader import Loader

CONTEXT, BLOCK = 0, 1  # Its stages.
_SUBLAYERS = "attention", "mlp"


class _WithoutTables:
    @classmethod
    def load_tables(cls, config: Any, load: Loader) -> tuple[Matrix, Matrix]:
        return None, None  # The head loads them, since they may be the target's.


class _Gemma4Layers(_WithoutTables, Gemma4):
    pass


class _Qwen3Layers(_WithoutTables, Qwen3):
    config: Qwen3LayersConfig

    def load_attention(self, load: Loader, name: str, layer: int) -> SelfAttention:
        mixer, order = super().load_attention(load, name, layer), self._rope_order()
        q_norm, k_norm = mixer.attention.q_norm, mixer.attention.k_norm
        assert q_norm is not None and k_norm is not None
        attention = replace(mixer.attention, q_norm=q_norm[order], k_norm=k_norm[order])
        return replace(mixer, attention=attention)

    def load_qkv(self, load: Loader, name: str, queries: int, keys: int) -> Matrix:
        rows = torch.arange(queries + 2 * keys)
        rotated = rows[: queries + keys].view(-1, self.head_dim)
        rotated[:] = rotated[:, self._rope_order()]
        parts = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        return load.linear(parts, self.hidden_size, bias=self.has_qkv_bias(), rows=rows)

    def _rope_order(self) -> Tensor:
        """The attention op pairs a head's two halves, so interleaved pairs are sorted so."""
        order, rotated = torch.arange(self.head_dim), self.config.rope(0).dimensions
        if self.config.is_neox_style:
            return order
        return torch.cat([order[:rotated:2], order[1:rotated:2], order[rotated:]])


@dataclass(frozen=True)
class _Convolutions:
    """DFlash2 convolves a sublayer's input and its output. The input adjusts both kernels."""

    kernels: Tensor  # [2, taps, hidden]
    adjustments: Sequence[Matrix]  # One for each kernel.

    def around(
        self, sublayer: Callable[[Tensor], Tensor], ops: Backend, x: Tensor, size: int
    ) -> Tensor:
        before, after = (ops.linear(x, matrix) for matrix in self.adjustments)
        y = sublayer(ops.convolve_blocks(x, self.kernels[0], before, size))
        return ops.convolve_blocks(y, self.kernels[1], after, size)


class BlockHead(Head):
    """The stage `CONTEXT` stores the KV of the tokens whose states it is given. `BLOCK` runs spans
    of `block_rows` rows, of which the last `depth` predict a token each.
    """

    depth: int

    @classmethod
    def read_config(
        cls, checkpoint: Checkpoint, settings: dict[str, Any], target: Target
    ) -> BlockConfig:
        return read_block_config(checkpoint, settings, target.vocab_size)

    def __init__(
        self, config: BlockConfig, load: Loader, target: Target, max_model_len: int
    ) -> None:
        settings, layers = config
        self.ops, self.settings = load.backend, settings
        self.vocab_size, self.hidden_size = layers.vocab_size, layers.hidden_size
        target.check(settings.target_hidden_size or self.hidden_size, self.vocab_size)
        self.taps = target.checked_taps(settings.taps(target.layers, layers.num_hidden_layers))
        if settings.mask_token_id >= self.vocab_size:
            raise TargetMismatch(f"its mask_token_id {settings.mask_token_id} is not a token's id")
        self.depth = settings.block_size - (not settings.sample_from_anchor)

        root = load.prefix("norm", "", "model.")
        self.embedding = self.load_embedding(load, root, target)
        self.outputs = [self.load_output(load, settings.draft_vocab_size, target)] * 2
        self.embedding_scale = settings.input_embedding_scale
        positions = max_model_len + settings.block_size
        self.layers: _Gemma4Layers | _Qwen3Layers
        if isinstance(layers, Gemma4Config):
            self.layers = _Gemma4Layers(layers, load, positions)
            self.embedding_scale *= rounded_root(self.hidden_size, self.ops)
        else:
            self.layers = _Qwen3Layers(layers, load, positions)
        self.keeps = self.layers.keeps

        fc, norm = f"{root}fc", f"{root}hidden_norm"
        if load.has("encoder.fc"):  # Muse Glimmer's names.
            fc, norm = "encoder.fc", "encoder.output_norm_enc"
        self.fc = load.linear({fc: self.hidden_size}, len(self.taps) * target.hidden_size)
        self.context_norm = layers.load_norm(load, norm)

        self.blocks: list[Any] = []
        self.context_mixers = []
        blocks: Sequence[Any] = self.layers.blocks
        for block in blocks:
            both_ways = settings.is_bidirectional(block.mixer.attention.window)
            self.blocks.append(replace(block, mixer=_with(block.mixer, bidirectional=both_ways)))
            # Only the KV that it stores is wanted, so each row attends to nothing but itself.
            self.context_mixers.append(_with(block.mixer, window=1))
        self.convolutions = [
            [self._load_convolutions(load, f"{root}layers.{i}.{p}_conv") for p in _SUBLAYERS]
            for i in range(len(self.blocks) if settings.conv_kernel_size else 0)
        ]
        self.transitions = self._load_transitions(load, root)

        # A row's cost goes by the weights that it meets, here per unit of the hidden size.
        queries, keys = (
            n * layers.head_size for n in (layers.num_attention_heads, layers.kv_heads)
        )
        qkv = len(self.blocks) * (queries + 2 * keys)
        rest = len(self.blocks) * (queries + 3 * layers.intermediate_size)
        self.context_share = min((len(self.taps) * target.hidden_size + qkv) / (qkv + rest), 1.0)

    @property
    def block_rows(self) -> int:
        return self.depth + (not self.settings.sample_from_anchor)

    def prepare(self, batch: Batch) -> None:
        self.layers.prepare(batch)

    def forward(
        self, stage: int, states: Sequence[Tensor], rows: Rows, caches: Sequence[LayerCaches]
    ) -> Tensor:
        ops = self.ops
        if stage == CONTEXT:
            context = self.context_norm(ops, ops.linear(ops.concat(states), self.fc))
            for mixer, cache in zip(self.context_mixers, caches, strict=True):
                mixer.mix(ops, context, rows, cache)
            return context

        x = ops.embed(self.embedding, rows, self.embedding_scale)
        for layer, (block, cache) in enumerate(zip(self.blocks, caches, strict=True)):
            if not self.convolutions:
                x = block(ops, x, rows, cache)
                continue
            sublayers = partial(block.mixer, ops, rows=rows, caches=cache), partial(block.mlp, ops)
            norms = block.mixer_norm, block.mlp_norm
            for sublayer, norm, pair in zip(
                sublayers, norms, self.convolutions[layer], strict=True
            ):
                x = ops.add(x, pair.around(sublayer, ops, norm(ops, x), self.block_rows))
        return self.layers.norm(ops, x)

    def logits(self, stage: int, results: Tensor) -> Tensor:
        """Before any `transitions`."""
        scale, cap = self.settings.output_multiplier, self.settings.final_logit_softcapping
        return self.ops.logits(results * scale, range(len(results)), self.outputs[stage], cap)

    def _load_convolutions(self, load: Loader, name: str) -> _Convolutions:
        taps, group = self.settings.conv_kernel_size, self.settings.conv_group_size
        if not group or self.hidden_size % group:
            raise CheckpointError(
                f"The head's conv_group_size {group} must divide its hidden_size."
            )
        outputs = 2 * taps * self.hidden_size // group
        projection = {f"{name}.kernel_projection": outputs}
        return _Convolutions(
            load.vector(f"{name}.base_kernel", 2, taps, self.hidden_size),
            [
                load.linear(projection, self.hidden_size, rows=half)
                for half in torch.arange(outputs).chunk(2)
            ],
        )

    def _load_transitions(self, load: Loader, root: str) -> Transitions | None:
        # The engine learns each guess's chance as it runs, for all branches of a tree.
        load.ignore(f"{root}confidence_head")
        settings, tokens = self.settings, self.vocab_size
        shape = tokens, settings.draft_vocab_size or tokens
        if settings.markov_rank:
            return MarkovBias(load, f"{root}markov_head", shape, settings.markov_rank)
        if settings.selector_rank:
            sizes = self.hidden_size, settings.selector_rank, settings.selector_top_k
            return Selector(load, f"{root}candidate_selector", shape, *sizes)
        return None


def _with(mixer: Any, **attention: Any) -> Any:
    return replace(mixer, attention=replace(mixer.attention, **attention))
