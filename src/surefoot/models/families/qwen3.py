"""Qwen3: Llama with a norm on each query and key head."""

from typing import ClassVar

from surefoot.models.families.llama import Llama
from surefoot.models.families.qwen2 import Qwen2Config
from surefoot.models.model import Size


class Qwen3Config(Qwen2Config, kw_only=True):
    head_dim: Size | None = 128


class Qwen3(Llama):
    architectures = ("Qwen3ForCausalLM",)
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)
    config_type = Qwen3Config
    qk_norms = ("q_norm", "k_norm")
