"""Gemma 4's assistant: a few narrow layers that have only queries, and read the target's KV.

Each reads the last of the target's layers of its own type. Drafted tokens add nothing to that KV.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from surefoot.backends.ops import Rows
from surefoot.core.batch import Batch
from surefoot.core.errors import ConfigError
from surefoot.models.caches import LayerCaches
from surefoot.models.families.gemma4 import Gemma4, Gemma4Config, NormedAttention
from surefoot.models.heads.base import UNCOVERED, Head, Target, TargetMismatch
from surefoot.models.layers.blocks import Mixer
from surefoot.models.loader import Loader
from surefoot.models.model import Size


class AssistantConfig(Gemma4Config, kw_only=True):
    backbone_hidden_size: Size = 1536
    # The E models' assistants guess only among the tokens of a few clusters.
    use_ordered_embeddings: bool = False
    num_centroids: Size = 2048
    centroid_intermediate_top_k: Size = 32

    def __post_init__(self) -> None:
        self.num_kv_shared_layers = self.num_hidden_layers
        self.final_logit_softcapping = None
        super().__post_init__()
        if self.hidden_size_per_layer_input:
            raise ValueError("an assistant's hidden_size_per_layer_input must be 0")
        if self.use_ordered_embeddings and self.vocab_size % self.num_centroids:
            raise ValueError("num_centroids must divide vocab_size")
        if self.use_ordered_embeddings and self.centroid_intermediate_top_k > self.num_centroids:
            raise ValueError("centroid_intermediate_top_k is more than num_centroids")

    def kv_owner(self, layer: int) -> int:
        return layer  # None of its own layers is. `_lenders` finds the target's.


class _Layers(Gemma4):
    def load_mixer(self, load: Loader, block: str, layer: int) -> Mixer:
        mixer = super().load_mixer(load, block, layer)
        assert isinstance(mixer, NormedAttention)
        # The target keeps only the window of its next row, and these rows lie one before that.
        window = mixer.attention.window and max(mixer.attention.window - 1, 1)
        return replace(mixer, attention=replace(mixer.attention, window=window))


class Assistant(Head):
    config_type = AssistantConfig
    borrows = True

    def __init__(
        self, config: AssistantConfig, load: Loader, target: Target, max_model_len: int
    ) -> None:
        if not isinstance(target.model, Gemma4):
            raise TargetMismatch("it reads the KV of a Gemma 4")
        target.check(config.backbone_hidden_size, config.vocab_size)
        if load.shard.size > config.max_ranks():
            raise ConfigError(
                f"The assistant cannot run at tensor-parallel size {load.shard.size}: each rank "
                f"needs at least one of its attention heads. Use at most {config.max_ranks()}."
            )
        self.ops, self._target, self._config = load.backend, target.model, config
        self.vocab_size, self.hidden_size = target.vocab_size, target.hidden_size
        self.lenders = _lenders(config, target.model.config)

        self.layers, narrow = _Layers(config, load, max_model_len), config.hidden_size
        self.outputs = [self.layers.head]
        self.into = load.linear({"pre_projection": narrow}, 2 * self.hidden_size)
        self.back = load.linear({"post_projection": self.hidden_size}, narrow)
        self.centroids = None
        if config.use_ordered_embeddings:
            count = config.num_centroids
            self.centroids = load.linear({"masked_embedding.centroids": count}, narrow)
            tokens = load.integers("masked_embedding.token_ordering", self.vocab_size)
            if tokens.min() < 0 or tokens.max() >= self.vocab_size:
                raise TargetMismatch("its token_ordering has ids that are not in the vocabulary")
            self.clusters = tokens.view(count, -1).to(self.ops.device, copy=True)

    def prepare(self, batch: Batch) -> None:
        self.layers.prepare(batch)

    def forward(
        self, stage: int, states: Sequence[Tensor], rows: Rows, caches: Sequence[LayerCaches]
    ) -> Tensor:
        ops = self.ops
        x = ops.linear(ops.concat([self._target.embed(rows), *states]), self.into)
        for block, lender in zip(self.layers.blocks, self.lenders, strict=True):
            x = block(ops, x, rows, caches[lender])
        final = self.layers.norm(ops, x)
        scores = [] if self.centroids is None else [ops.linear(final, self.centroids)]
        return ops.concat([final, *scores, ops.linear(final, self.back)])

    def logits(self, stage: int, results: Tensor) -> Tensor:
        narrow = self._config.hidden_size
        logits = self.layers.logits(results[:, :narrow], range(len(results)))
        if self.centroids is None or self.layers.shard.rank:
            return logits
        scores = results[:, narrow : -self.hidden_size]
        best = scores.topk(self._config.centroid_intermediate_top_k).indices
        tokens = self.clusters[best].flatten(1)
        kept = logits.gather(1, tokens)
        return logits.fill_(UNCOVERED).scatter_(1, tokens, kept)


def _lenders(config: AssistantConfig, target: Gemma4Config) -> list[int]:
    """For each layer, the one of the target whose KV it reads."""
    last = {target.slides(layer): layer for layer in range(target.num_hidden_layers)}
    lenders = []
    for layer in range(config.num_hidden_layers):
        lender = last.get(config.slides(layer))
        if lender is None or target.heads(lender) != config.heads(layer):
            heads, size, window, *_ = config.heads(layer)
            raise TargetMismatch(
                f"its layer {layer} expects {heads} KV heads of {size}, "
                + (f"with a window of {window}" if window else "without a window")
            )
        lenders.append(lender)
    return lenders
