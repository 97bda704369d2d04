"""The language models of Qwen3-VL: Qwen3, with or without experts, and with M-RoPE."""

from surefoot.models.families.qwen3 import Qwen3, Qwen3Config
from surefoot.models.families.qwen3_moe import Qwen3Moe, Qwen3MoeConfig
from surefoot.models.model import Count, Length, Positive, Size

_PREFIXES = ("model.language_model.", "language_model.model.", "model.")


class Qwen3VlConfig(Qwen3Config, kw_only=True):
    max_position_embeddings: Length = 128000
    rope_theta: Positive = 500_000.0


class Qwen3VlMoeConfig(Qwen3MoeConfig, kw_only=True):
    max_position_embeddings: Length = 128000
    rope_theta: Positive = 500_000.0
    intermediate_size: Size = 5632
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    moe_intermediate_size: Size = 1408
    num_experts: Size = 60
    num_experts_per_tok: Size = 4

    def __post_init__(self) -> None:
        self.norm_topk_prob = True  # transformers does not read the key.
        super().__post_init__()


class Qwen3Vl(Qwen3):
    architectures = ("Qwen3VLForConditionalGeneration",)
    model_types = ("qwen3_vl_text", "qwen3_vl")
    config_type = Qwen3VlConfig
    prefixes = _PREFIXES


class Qwen3VlMoe(Qwen3Moe):
    architectures = ("Qwen3VLMoeForConditionalGeneration",)
    model_types = ("qwen3_vl_moe_text", "qwen3_vl_moe")
    config_type = Qwen3VlMoeConfig
    prefixes = _PREFIXES
