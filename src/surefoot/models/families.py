"""Picks a checkpoint's family and builds its model."""

from contextlib import closing

import msgspec

from surefoot.backends.ops import Backend
from surefoot.checkpoints import Checkpoint
from surefoot.checkpoints.formats import declared_format
from surefoot.checkpoints.weights import RandomWeights, StoredWeights, Weights
from surefoot.core.config import Quantization
from surefoot.core.errors import CheckpointError
from surefoot.models.gemma3 import Gemma3
from surefoot.models.gpt2 import Gpt2
from surefoot.models.llama import Llama
from surefoot.models.loader import Loader
from surefoot.models.mistral import Mistral
from surefoot.models.mixtral import Mixtral
from surefoot.models.model import Config, Model
from surefoot.models.phi3 import Phi3
from surefoot.models.qwen2 import Qwen2
from surefoot.models.qwen3 import Qwen3
from surefoot.models.qwen3_moe import Qwen3Moe

FAMILIES: tuple[type[Model], ...] = (
    Llama,
    Mistral,
    Mixtral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Phi3,
    Gemma3,
    Gpt2,
)


def context_length(checkpoint: Checkpoint) -> int:
    """The most tokens that the model is meant for, rope scaling included."""
    return read_config(checkpoint).context_length()


def load_model(
    checkpoint: Checkpoint,
    backend: Backend,
    *,
    max_model_len: int,
    quantization: Quantization | None = None,
    dummy: bool = False,
) -> Model:
    """`quantization` applies to the matrices that are stored as floats."""
    config = read_config(checkpoint)
    if dummy and (stored := declared_format(checkpoint)):
        quantization = "int4" if stored.bits == 4 else "int8"
    weights: Weights = RandomWeights() if dummy else StoredWeights(checkpoint)
    with closing(weights):
        load = Loader(weights, backend, quantization)
        model = _family(checkpoint)(config, load, max_model_len)
        weights.check_all_used()
    model.weight_bytes = load.bytes_loaded
    return model


def read_config(checkpoint: Checkpoint) -> Config:
    try:
        # Not strict, so that 4096.0 and "1e-5" pass for the numbers that they spell.
        return msgspec.convert(
            checkpoint.text_config, _family(checkpoint).config_type, strict=False
        )
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{checkpoint.config_path}: {error}.") from error


def _family(checkpoint: Checkpoint) -> type[Model]:
    """Go by the architecture where there is one: a classifier has its generator's model_type."""
    listed, model_type = checkpoint.config.get("architectures"), checkpoint.config.get("model_type")
    names = [str(name) for name in (listed if isinstance(listed, list) else [listed]) if name]
    for family in FAMILIES:
        known = {name.lower() for name in family.architectures}  # Old configs write "LLaMA".
        if known & set(map(str.lower, names)) or (not names and model_type in family.model_types):
            return family
    if names or model_type:
        problem = f"the architecture {', '.join(names) or model_type} is not supported"
    else:
        problem = "neither `architectures` nor `model_type` is given"
    supported = ", ".join(name for family in FAMILIES for name in family.architectures)
    raise CheckpointError(f"{checkpoint.config_path}: {problem}. Supported: {supported}.")
