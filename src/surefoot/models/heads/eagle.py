"""EAGLE and EAGLE-2, which have the same weights. It predicts the target's next final state."""

from collections.abc import Sequence

from torch import Tensor

from surefoot.backends.ops import Rows
from surefoot.models.caches import LayerCaches
from surefoot.models.heads.base import Target
from surefoot.models.heads.decoder import Decoder, DecoderConfig
from surefoot.models.loader import Loader


class Eagle(Decoder):
    config_type = DecoderConfig

    def __init__(
        self, config: DecoderConfig, load: Loader, target: Target, max_model_len: int
    ) -> None:
        target.check(config.hidden_size, config.vocab_size)
        super().__init__(config, load, target, max_model_len)
        self.outputs = [target.output()] * 2
        self.fc = self.load_fc(load, 2 * self.hidden_size)
        first = f"{self.root}layers.0"
        self.attention = self.load_attention(load, first, 0, self.hidden_size)
        self.mlp_norm, self.mlp = self.load_mlp(load, first)
        self.blocks = self.load_later_blocks(load)

    def forward(
        self, stage: int, states: Sequence[Tensor], rows: Rows, caches: Sequence[LayerCaches]
    ) -> Tensor:
        ops = self.ops
        x = ops.linear(ops.concat([ops.embed(self.embedding, rows), *states]), self.fc)
        x = self.attention(ops, x, rows, caches[0], residual=x)
        x = self.mlp(ops, self.mlp_norm(ops, x), residual=x)
        for block, cache in zip(self.blocks, caches[1:], strict=True):
            x = block(ops, x, rows, cache)
        return x
