"""Tells a head's kind from its checkpoint, and builds it."""

import functools
import re
from contextlib import closing

from surefoot.backends.ops import Matrix
from surefoot.checkpoints import Checkpoint
from surefoot.checkpoints.weights import RandomWeights, StoredWeights, Weights
from surefoot.core.config import Quantization
from surefoot.core.errors import CheckpointError, ConfigError
from surefoot.models.families.gemma4 import Gemma4Config
from surefoot.models.families.llama import Llama, LlamaConfig
from surefoot.models.heads.assistant import Assistant
from surefoot.models.heads.base import Head, Target, TargetMismatch
from surefoot.models.heads.block import BlockHead
from surefoot.models.heads.eagle import Eagle
from surefoot.models.heads.eagle3 import Eagle3
from surefoot.models.heads.mlp import MlpSpeculator
from surefoot.models.heads.mtp import Layout, Mtp, announces_mtp, layouts
from surefoot.models.loader import Loader
from surefoot.models.model import MAX_COUNT, Model
from surefoot.models.registry import load_vocabulary, read_config

# `surefoot train-draft` writes this into config.json. Later releases must still read it.
FORMAT_KEY, FORMAT = "surefoot_head_format", 1

_BLOCK_METHODS = "dflash", "dflash2", "dspark"  # As `speculators` calls them.
_BLOCK_ARCHITECTURES = re.compile(
    r"(DFlash2?|DSpark|Lfm2DSpark)DraftModel|(Qwen3|Ling|Gemma4)DSparkModel"
    r"|(DFlash)?MuseGlimmerAssistantModel"
)


def is_head(checkpoint: Checkpoint, dummy: bool = False) -> bool:
    """Otherwise it is a draft model. With `dummy`, no weights are looked at."""
    return _kind(checkpoint, dummy) is not None


def borrows_kv(checkpoint: Checkpoint) -> bool:
    """Whether it is a head that reads the target's KV, so that every rank has a part in it."""
    return bool(re.search(r"gemma4_?(unified_?)?assistant", _names(checkpoint)))


def first_lender(target: Checkpoint) -> int:
    """The earliest layer whose KV such a head reads: that of each type's last layer."""
    config = read_config(target)
    if not isinstance(config, Gemma4Config):
        return MAX_COUNT  # The head is refused as it loads.
    last = {config.slides(layer): layer for layer in range(config.num_hidden_layers)}
    return min(map(config.kv_owner, last.values()))


def load_head(
    checkpoint: Checkpoint,
    target_checkpoint: Checkpoint,
    model: Model,
    *,
    max_model_len: int,
    quantization: Quantization | None = None,
    dummy: bool = False,
) -> Head:
    """`model` may be one rank's shard of the target. The head is whole, unless it borrows KV."""
    kind = _kind(checkpoint, dummy)
    assert kind
    # `speculators` nests the layers' settings, and the original has them beside the head's own.
    nested = checkpoint.config.get("transformer_layer_config")
    nested = nested if isinstance(nested, dict) else checkpoint.text_config
    settings = checkpoint.config | nested
    target = _target(model, target_checkpoint, quantization, dummy)
    config = kind.read_config(checkpoint, settings, target)

    group = model.shard.group if kind.borrows else None
    with closing(_weights(checkpoint, dummy)) as weights:
        try:
            load = Loader(weights, model.ops, quantization, group)
            head = kind(config, load, target, max_model_len)
        except TargetMismatch as error:
            raise ConfigError(
                f"The draft head {checkpoint.name} does not fit {target_checkpoint.name}: {error}. "
                "Use a head that was trained for this model, or make one with "
                "`surefoot train-draft`."
            ) from None
        weights.check_all_used()
    head.weight_bytes = load.bytes_loaded
    return head


def check_mtp(checkpoint: Checkpoint, target_checkpoint: Checkpoint, dummy: bool = False) -> None:
    """Refuse a checkpoint that has no MTP head. Only the tensors' names are read."""
    with closing(_weights(checkpoint, dummy)) as weights:
        _mtp_layout(checkpoint, target_checkpoint, weights)


def load_mtp(
    checkpoint: Checkpoint,
    target_checkpoint: Checkpoint,
    model: Model,
    *,
    quantization: Quantization | None = None,
    dummy: bool = False,
) -> Head:
    """Like `load_head`. `checkpoint` is the target's own, or that of a model of the same shape."""
    target = _target(model, target_checkpoint, quantization, dummy)
    with closing(_weights(checkpoint, dummy)) as weights:
        layout = _mtp_layout(checkpoint, target_checkpoint, weights)
        assert isinstance(model, Llama)
        load = Loader(weights, model.ops, quantization)
        head = Mtp(layout, load, target, model)
    head.weight_bytes = load.bytes_loaded
    return head


def _mtp_layout(checkpoint: Checkpoint, target_checkpoint: Checkpoint, weights: Weights) -> Layout:
    config, announced = read_config(target_checkpoint), announces_mtp(checkpoint)
    if not isinstance(config, LlamaConfig):
        raise CheckpointError(f"{target_checkpoint.name} is of a family that has no MTP heads.")
    if isinstance(config, Gemma4Config):
        raise CheckpointError(
            f"{checkpoint.name} has no MTP head. Gemma 4's is a checkpoint of its own, the "
            "assistant: name that with --speculative-model."
        )
    for layout in layouts(config):
        if announced if isinstance(weights, RandomWeights) else weights.has(layout.fc):
            return layout
    if announced:
        raise CheckpointError(
            f"{checkpoint.name} has no MTP head, although its config.json describes one. "
            "Fine-tuning and quantizing often drop those tensors."
        )
    raise CheckpointError(f"{checkpoint.name} has no MTP head.")


def _kind(checkpoint: Checkpoint, dummy: bool) -> type[Head] | None:
    config = checkpoint.config
    if (found := config.get(FORMAT_KEY, FORMAT)) != FORMAT:
        raise CheckpointError(
            f"{checkpoint.config_path}: {FORMAT_KEY} is {found!r}, but this release reads only "
            f"{FORMAT}. Upgrade Surefoot."
        )
    if borrows_kv(checkpoint):
        return Assistant
    method, names = config.get("speculators_model_type"), _names(checkpoint)
    if method in _BLOCK_METHODS or (
        not method and any(map(_BLOCK_ARCHITECTURES.fullmatch, checkpoint.architectures))
    ):
        return BlockHead
    # Several kinds have EAGLE-3's keys and tensors but compute something else. P-EAGLE is one.
    other_kind = re.search(r"medusa|dflash|dspark|peagle|(?<!eagle3)(?<!eagle)draftmodel", names)
    if method not in (None, "eagle3") or other_kind or config.get("ptd_token_id") is not None:
        raise CheckpointError(
            f"{checkpoint.name} is a draft head of a kind that is not supported. Supported: EAGLE "
            "and EAGLE-2 in their original layout, EAGLE-3, DFlash, DFlash2 and DSpark with "
            "Qwen3's layers, the MLP speculator, and the assistants of Gemma 4 and Muse Glimmer."
        )
    if "mlp_speculator" in names:
        return MlpSpeculator
    if method or "eagle3" in names or "draft_vocab_size" in config:
        return Eagle3
    # The original heads claim to be a shallow Llama, so only their tensors tell.
    if "eagle" not in names and config.get("num_hidden_layers") not in range(1, 5):
        return None
    with closing(_weights(checkpoint, dummy)) as weights:
        root = "model." if weights.has("model.fc") else ""
        if any(weights.has(f"{root}{layer}.hidden_norm") for layer in ("midlayer", "layers.0")):
            return Eagle3
        return Eagle if "eagle" in names or weights.has(f"{root}fc") else None


def _names(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.config.get('architectures')} {checkpoint.config.get('model_type')}".lower()


def _weights(checkpoint: Checkpoint, dummy: bool) -> Weights:
    return RandomWeights() if dummy else StoredWeights(checkpoint)


def _target(
    model: Model, checkpoint: Checkpoint, quantization: Quantization | None, dummy: bool
) -> Target:
    """A head shares the target's embedding and LM head, unless it needs a whole or int8 copy.

    The last stage of a pipeline has the embedding only if that is tied.
    """

    @functools.cache
    def copies() -> tuple[Matrix, Matrix]:
        return load_vocabulary(checkpoint, model.ops, quantization=quantization, dummy=dummy)

    whole, quantized_enough = model.shard.size == 1, model.quantization or not quantization
    return Target(
        model,
        model.hidden_size,
        model.vocab_size,
        model.layers,
        embedding=lambda: model.embedding if whole and model.embedding else copies()[0],
        output=lambda: model.head if whole and quantized_enough else copies()[1],
    )
