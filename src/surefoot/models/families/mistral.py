"""Mistral: Llama with a sliding window."""

from surefoot.models.families.llama import Llama, WindowedConfig
from surefoot.models.model import Count, Length, Size


class MistralConfig(WindowedConfig, kw_only=True):
    intermediate_size: Size = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Length = 131072


class Mistral(Llama):
    architectures = ("MistralForCausalLM",)
    model_types = ("mistral",)
    config_type = MistralConfig
