"""The settings of DFlash, DFlash2 and DSpark heads, from each of their published layouts.

z-lab and SpecForge nest them under `dflash_config`. DeepSpec and Muse Glimmer's assistant have
them at the top. So has `speculators`, with other names and defaults.
"""

import json
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from surefoot.checkpoints import Checkpoint
from surefoot.core.errors import CheckpointError
from surefoot.models.families.gemma4 import Gemma4Config
from surefoot.models.families.llama import WindowedConfig
from surefoot.models.model import MAX_SIZE, Count, Factor, Length, Size, parse_config

_SizeOrZero = Annotated[int, Meta(ge=0, le=MAX_SIZE)]
# Keys with which related heads change what is computed, and the values that do not.
_FIXED = {
    "projector_type": ("dflash", "dflash2", "dspark"),
    "attention_mode": ("gqa", "mha"),
    "attention_value_scale": (1,),
    "use_aux_hidden_state": (True,),
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
    "use_attn_output_gate": (False,),
    "use_hc": (False,),
    "zero_centered_gamma": (False,),
    "mtp_t1_residual": (False,),
    "clip_attn_output": (False,),
    "clip_mlp_output": (False,),
}
_SYNONYMS = {
    "causal": "is_causal",
    "swa_window_size": "sliding_window",
    "rope_is_neox_style": "is_neox_style",
    "logit_scale": "output_multiplier",
    "dspark_target_layer_ids": "target_layer_ids",
    "eagle_aux_hidden_state_layer_ids": "aux_hidden_state_layer_ids",
}


class BlockSettings(Struct, kw_only=True):
    block_size: Annotated[int, Meta(gt=0, le=128)] = 16  # Rows: the anchor, and then masks.
    mask_token_id: _SizeOrZero
    # Whether each row predicts the token after its own. If not, each mask predicts its own.
    sample_from_anchor: bool = False
    target_layer_ids: list[int] | None = None  # It reads these layers' outputs,
    aux_hidden_state_layer_ids: list[int] | None = None  # or these layers' inputs.
    target_hidden_size: Size | None = None
    draft_vocab_size: Size | None = None

    is_causal: bool | None = None  # Of all layers, inside the block. If None, see the next.
    sliding_window_non_causal: bool = False
    input_embedding_scale: Factor = 1.0
    output_multiplier: Factor = 1.0
    final_logit_softcapping: Annotated[float, Meta(ge=0, le=1e30)] | None = None

    # DFlash2
    conv_kernel_size: Annotated[int, Meta(ge=0, le=128)] = 0
    conv_group_size: _SizeOrZero = 16
    selector_rank: _SizeOrZero = 0
    selector_top_k: _SizeOrZero = 16

    # DSpark
    markov_rank: _SizeOrZero = 0
    markov_head_type: Literal["vanilla"] = "vanilla"

    def __post_init__(self) -> None:
        if self.block_size == 1 and not self.sample_from_anchor:
            raise ValueError("a block_size of 1 leaves no token to guess")
        if self.markov_rank and self.selector_rank:
            raise ValueError("markov_rank and selector_rank exclude each other")
        if self.selector_rank and not self.selector_top_k:
            raise ValueError("selector_top_k cannot be 0")

    def taps(self, target_layers: int, own_layers: int) -> list[int]:
        if self.aux_hidden_state_layer_ids:
            return self.aux_hidden_state_layer_ids
        left = self.target_layer_ids
        if not left and own_layers == 1:
            left = [target_layers // 2]
        elif not left:  # Spread evenly from layer 1 to the third from the end.
            gaps = own_layers - 1
            left = [round(1 + i * (target_layers - 4) / gaps) for i in range(own_layers)]
        return [layer + 1 for layer in left]

    def is_bidirectional(self, window: int | None) -> bool:
        if self.is_causal is None:
            return window is None or self.sliding_window_non_causal
        return not self.is_causal


class Qwen3LayersConfig(WindowedConfig, kw_only=True):
    num_hidden_layers: Count = 5
    sliding_window: Length | None = None
    use_swa: bool = False  # All layers have the window, unless `layer_types` picks some.
    is_neox_style: bool = True  # If not, rope pairs neighbouring dimensions.

    def __post_init__(self) -> None:
        if self.use_swa and "sliding_attention" not in (self.layer_types or ()):
            self.layer_types = None
        super().__post_init__()

    def slides_by_default(self, layer: int) -> bool:
        return self.use_swa


class BlockConfig(NamedTuple):
    block: BlockSettings
    layers: Qwen3LayersConfig | Gemma4Config


def read_block_config(
    checkpoint: Checkpoint, given: dict[str, Any], vocab_size: int
) -> BlockConfig:
    """`vocab_size` is the target's, which some heads do not repeat."""
    settings: dict[str, Any] = {"vocab_size": vocab_size}
    for part in (given, given.get("dspark_config"), given.get("dflash_config")):
        for key, value in part.items() if isinstance(part, dict) else ():
            if value is not None:
                settings[_SYNONYMS.get(key, key)] = value
    for key, harmless in _FIXED.items():
        if settings.get(key, harmless[0]) not in harmless:
            raise CheckpointError(
                f"{checkpoint.config_path}: {key} cannot be {json.dumps(settings[key])}."
            )

    name = str(settings.get("architectures")).lower()
    if "speculators_model_type" in settings:
        # Its first releases had neither this key nor `sample_from_anchor`. As vLLM reads them:
        settings.setdefault("sliding_window_non_causal", True)
    elif "dspark" in name:
        settings.setdefault("sample_from_anchor", not settings.get("dspark_bonus_anchor"))
    elif "museglimmer" in name:
        settings.setdefault("is_causal", False)
        if isinstance(settings.get("sliding_window"), int):
            settings["sliding_window"] += 1  # Its window does not count the row itself.
    elif settings.get("use_swa") and "sliding_attention" not in str(settings.get("layer_types")):
        settings.setdefault("is_causal", False)

    block = parse_config(checkpoint, settings, BlockSettings)
    if "gemma4" in name:
        plain = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
        return BlockConfig(block, parse_config(checkpoint, settings | plain, Gemma4Config))
    return BlockConfig(block, parse_config(checkpoint, settings, Qwen3LayersConfig))
