"""Gives a model its image encoder, if it has one that can be served."""

import logging
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from surefoot.checkpoints import Checkpoint
from surefoot.checkpoints.image_settings import image_settings
from surefoot.core.config import EngineConfig, max_rows
from surefoot.core.errors import CheckpointError, ConfigError
from surefoot.models.encoders.encoder import Encoder
from surefoot.models.encoders.gemma4 import Gemma4Encoder, Gemma4UnifiedEncoder
from surefoot.models.encoders.inputs import ImageInputs
from surefoot.models.encoders.qwen_vl import QwenEncoder
from surefoot.models.encoders.siglip import Gemma3Encoder, SmolVlmEncoder
from surefoot.models.families.llama import Llama
from surefoot.models.loader import Loader
from surefoot.models.model import Model

logger = logging.getLogger(__name__)

CPU_PIXELS = 2**20
ENCODERS = (SmolVlmEncoder, QwenEncoder, Gemma3Encoder, Gemma4Encoder, Gemma4UnifiedEncoder)
_BY_MODEL_TYPE: dict[Any, type[Encoder]] = {t: each for each in ENCODERS for t in each.model_types}


def add_encoder(model: Model, checkpoint: Checkpoint, load: Loader, config: EngineConfig) -> None:
    """A model whose encoder cannot be loaded still serves text, and keeps the reason."""
    kind = _BY_MODEL_TYPE.get(str(checkpoint.config.get("model_type")))
    if not checkpoint.config.get("vision_config"):
        return
    if kind is None or not isinstance(model, Llama):
        model.no_images = "images are not supported in its family, nor on transformers' code"
        return
    try:
        settings = image_settings(checkpoint, config)
    except (CheckpointError, ConfigError) as error:
        model.no_images = str(error).rstrip(".")
        return
    is_sized = config.mm_processor_kwargs.keys() & {"size", "max_pixels"}
    if kind is QwenEncoder and model.ops.device.type == "cpu" and not is_sized:
        settings = _for_a_cpu(settings, model)
    try:
        encoder = kind(checkpoint, settings, load, model)
        mropes = list(model.rotations.values()) if encoder.info.mrope else []
        for table in mropes:
            table.add_spare_entries(max_rows(config), encoder.mrope_section)
    except (CheckpointError, ValueError) as error:
        model.no_images = "its image encoder could not be loaded, as the log says"
        if load.shard.rank == 0:
            logger.warning("Serving only text, as with --language-model-only: %s", error)
        return
    encoder.info = replace(encoder.info, settings=settings)
    # A later stage has loaded it only to learn the same of it as the first, failures included.
    model.images = ImageInputs(encoder, model.hidden_size, mropes, encodes=model.stage.is_first)


def layers_after_images(checkpoint: Checkpoint, config: EngineConfig) -> int:
    """After how many of the model's first layers its encoder adds to the residual stream."""
    kind = _BY_MODEL_TYPE.get(str(checkpoint.config.get("model_type")))
    if kind and checkpoint.config.get("vision_config") and not config.language_model_only:
        with suppress(CheckpointError):  # Then it serves only text.
            return len(kind.deep_layers(checkpoint))
    return 0


def _for_a_cpu(settings: dict[str, Any], model: Model) -> dict[str, Any]:
    """Qwen allows 16 megapixels. Their patches all see each other, which is too much for a CPU."""
    match settings:
        case {"size": {"longest_edge": int(pixels)} as size} if pixels > CPU_PIXELS:
            if model.shard.rank == 0:
                logger.info(
                    "On a CPU, images are scaled down to %d pixels. For the model's own limit, "
                    "give --mm-processor-kwargs.max_pixels %d.",
                    *(CPU_PIXELS, pixels),
                )
            return settings | {"size": {**size, "longest_edge": CPU_PIXELS}}
    return settings
