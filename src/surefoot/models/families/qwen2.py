"""Qwen1.5, Qwen2 and Qwen2.5: Llama with a bias on q, k and v."""

from surefoot.models.families.llama import Llama, WindowedConfig
from surefoot.models.model import Count, Length, Size


class Qwen2Config(WindowedConfig, kw_only=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Length = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.use_sliding_window else None


class Qwen2(Llama):
    architectures = ("Qwen2ForCausalLM",)
    model_types = ("qwen2",)
    config_type = Qwen2Config

    def has_qkv_bias(self) -> bool:
        return True
