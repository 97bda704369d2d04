"""Reads how a checkpoint wants its images resized and normalized."""

from typing import Any

from surefoot.checkpoints.checkpoint import Checkpoint
from surefoot.checkpoints.files import read_json
from surefoot.core.config import EngineConfig
from surefoot.core.errors import CheckpointError, ConfigError

_COMPLETE = "image_processor_type"  # Only a whole set of settings has this key.


def image_settings(checkpoint: Checkpoint, config: EngineConfig) -> dict[str, Any]:
    """The keywords of its image processor in transformers, under `--mm-processor-kwargs`.

    If images are not to be served, the error that it raises says why.
    """
    if config.language_model_only:
        raise ConfigError("--language-model-only is set")
    if config.limit_mm_per_prompt.get("image") == 0:
        raise ConfigError("--limit-mm-per-prompt allows no image")
    if _COMPLETE in config.mm_processor_kwargs:  # New weights are loaded with the old settings.
        return config.mm_processor_kwargs
    settings: dict[str, Any] = {_COMPLETE: ""}
    for given in (_stored(checkpoint), config.mm_processor_kwargs):
        settings |= {key: value for key, value in given.items() if value is not None}
        # Qwen's older names for the two ends of `size`.
        for old, new in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
            if old in settings:
                settings["size"] = settings.get("size", {}) | {new: settings.pop(old)}
    return settings


def _stored(checkpoint: Checkpoint) -> dict[str, Any]:
    combined = checkpoint.files.optional("processor_config.json")
    if combined and isinstance(nested := read_json(combined).get("image_processor"), dict):
        return nested
    if path := checkpoint.files.optional("preprocessor_config.json"):
        return read_json(path)
    raise CheckpointError("the checkpoint has no preprocessor_config.json")
