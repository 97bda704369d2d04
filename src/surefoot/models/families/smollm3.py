"""SmolLM3: Llama in which every few layers have no rope."""

from surefoot.models.families.llama import Llama, WindowedConfig
from surefoot.models.model import Count, Length, Positive, Size


class SmolLm3Config(WindowedConfig, kw_only=True):
    vocab_size: Size = 128256
    hidden_size: Size = 2048
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    tie_word_embeddings: bool = True
    max_position_embeddings: Length = 32768
    rope_theta: Positive = 2_000_000.0
    no_rope_layers: list[int] | None = None  # Despite the name, 1 means that a layer has rope.
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool = False
    sliding_window: Length | None = None

    def __post_init__(self) -> None:
        if self.no_rope_layers and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers must have an entry for each layer")
        super().__post_init__()

    def has_rope(self, layer: int) -> bool:
        if self.no_rope_layers:
            return bool(self.no_rope_layers[layer])
        return (layer + 1) % self.no_rope_layer_interval != 0

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and not self.has_rope(layer)


class SmolLm3(Llama):
    architectures = ("SmolLM3ForCausalLM",)
    model_types = ("smollm3",)
    config_type = SmolLm3Config
