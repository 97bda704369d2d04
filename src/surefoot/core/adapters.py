"""A LoRA adapter, as the front hands it to the engine."""

from msgspec import Struct


class LoraSettings(Struct, frozen=True):
    """The keys of PEFT's adapter_config.json that decide what its tensors add."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_parameters: list[str] | None = None


class AdapterFiles(Struct, frozen=True):
    """It holds the weights themselves, so neither a restart nor another node needs the files."""

    digest: str  # A hash of the settings and the weights. Sequences name their adapter by it.
    path: str  # Of the weights.
    settings: LoraSettings
    weights: bytes
