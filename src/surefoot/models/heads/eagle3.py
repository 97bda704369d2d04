"""EAGLE-3, in the original layout and in that of `speculators`. It fuses several layers' states."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct
from torch import Tensor

from surefoot.backends.ops import Rows
from surefoot.models.caches import LayerCaches
from surefoot.models.heads.base import Target
from surefoot.models.heads.decoder import Decoder, DecoderConfig
from surefoot.models.loader import Loader
from surefoot.models.model import Size

# Keys of `eagle_config` that would change the layers, each with the one value that is supported.
_FIXED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "eh_proj_before_attn": False,
    "parallel_draft_step": 1,
}


class _NvidiaConfig(Struct):
    """`eagle_config`, as ModelOpt and TensorRT-LLM write it."""

    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_fc: bool | None = None
    return_hidden_post_norm: bool | None = None


class Eagle3Config(DecoderConfig, kw_only=True):
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    eagle_config: dict[str, Any] | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    def __post_init__(self) -> None:
        nested = self.eagle_config or {}
        for key, supported in _FIXED.items():
            if nested.get(key) not in (None, supported):
                raise ValueError(f"eagle_config.{key} cannot be {json.dumps(nested[key])}")
        nvidia = msgspec.convert(nested, _NvidiaConfig, strict=False)
        self.norm_before_fc |= bool(nvidia.norm_before_fc)
        self.norm_output |= bool(nvidia.return_hidden_post_norm)
        if not self.eagle_aux_hidden_state_layer_ids:
            # A nested id names the layer that a state leaves, and a top-level id the one it enters.
            left = nvidia.eagle_aux_hidden_state_layer_ids or []
            self.eagle_aux_hidden_state_layer_ids = [layer + 1 for layer in left]
        super().__post_init__()

    def taps(self, layers: int) -> list[int]:
        return self.eagle_aux_hidden_state_layer_ids or [2, layers // 2, layers - 3]


class Eagle3(Decoder):
    config_type = Eagle3Config
    config: Eagle3Config

    def __init__(
        self, config: Eagle3Config, load: Loader, target: Target, max_model_len: int
    ) -> None:
        target.check(config.target_hidden_size or config.hidden_size, config.vocab_size)
        self.taps = target.checked_taps(config.taps(target.layers))
        super().__init__(config, load, target, max_model_len)
        root, fused = self.root, len(self.taps) * target.hidden_size

        self.outputs = [self.load_output(load, config.draft_vocab_size, target)] * 2
        self.fc = self.load_fc(load, fused)
        self.tap_norms = [
            config.load_norm(load, f"{root}fc_norm.{part}", target.hidden_size)
            for part in range(len(self.taps) if config.fc_norm else 0)
        ]
        self.fc_norm = None
        if config.norm_before_fc:
            self.fc_norm = config.load_norm(load, f"{root}input_norm", fused)

        first = load.prefix(".hidden_norm", f"{root}layers.0", f"{root}midlayer")
        self.token_norm = config.load_norm(load, f"{first}.input_layernorm")
        self.state_norm = config.load_norm(load, f"{first}.hidden_norm")
        self.attention = self.load_attention(load, first, 0, 2 * self.hidden_size)
        self.mlp_norm, self.mlp = self.load_mlp(load, first)
        self.blocks = self.load_later_blocks(load)
        self.norm = config.load_norm(load, f"{root}norm")

    def forward(
        self, stage: int, states: Sequence[Tensor], rows: Rows, caches: Sequence[LayerCaches]
    ) -> Tensor:
        ops = self.ops
        state = states[0] if stage else self.fuse(states)
        normed = self.state_norm(ops, state)
        pair = ops.concat([self.token_norm(ops, ops.embed(self.embedding, rows)), normed])
        residual = normed if self.config.norm_before_residual else state
        x = self.attention(ops, pair, rows, caches[0], residual)
        x = self.mlp(ops, self.mlp_norm(ops, x), residual=x)
        for block, cache in zip(self.blocks, caches[1:], strict=True):
            x = block(ops, x, rows, cache)
        final = self.norm(ops, x)
        return final if self.config.norm_output else ops.concat([final, x])

    def fuse(self, states: Sequence[Tensor]) -> Tensor:
        ops = self.ops
        if self.tap_norms:
            states = [norm(ops, state) for norm, state in zip(self.tap_norms, states, strict=True)]
        joined = ops.concat(states)
        return ops.linear(self.fc_norm(ops, joined) if self.fc_norm else joined, self.fc)
