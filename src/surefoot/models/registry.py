"""Picks a checkpoint's family and builds its model."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version

from surefoot.backends.ops import Backend, Matrix
from surefoot.backends.ranks import Group
from surefoot.backends.reference import ReferenceBackend
from surefoot.checkpoints import Checkpoint
from surefoot.checkpoints.files import printable
from surefoot.checkpoints.formats import declared_format
from surefoot.checkpoints.weights import RandomWeights, StoredWeights, Weights
from surefoot.core.config import EngineConfig, Quantization
from surefoot.core.errors import CheckpointError, ConfigError
from surefoot.models.encoders.loading import add_encoder
from surefoot.models.families.deepseek_v3 import DeepseekV3
from surefoot.models.families.gemma3 import Gemma3
from surefoot.models.families.gemma4 import Gemma4
from surefoot.models.families.glm4_moe import Glm4Moe
from surefoot.models.families.gpt2 import Gpt2
from surefoot.models.families.gpt_neox import GptNeox
from surefoot.models.families.gpt_oss import GptOss
from surefoot.models.families.granite_moe import GraniteMoe
from surefoot.models.families.lfm2 import Lfm2
from surefoot.models.families.llama import Llama
from surefoot.models.families.minimax_m2 import MiniMaxM2
from surefoot.models.families.mistral import Mistral
from surefoot.models.families.mixtral import Mixtral
from surefoot.models.families.muse_glimmer import MuseGlimmer
from surefoot.models.families.nemotron_h import NemotronH
from surefoot.models.families.phi3 import Phi3
from surefoot.models.families.qwen2 import Qwen2
from surefoot.models.families.qwen3 import Qwen3
from surefoot.models.families.qwen3_5 import Qwen35
from surefoot.models.families.qwen3_5_moe import Qwen35Moe
from surefoot.models.families.qwen3_moe import Qwen3Moe
from surefoot.models.families.qwen3_next import Qwen3Next
from surefoot.models.families.qwen3_vl import Qwen3Vl, Qwen3VlMoe
from surefoot.models.families.smollm3 import SmolLm3
from surefoot.models.families.smolvlm import SmolVlm
from surefoot.models.loader import AbsentLoader, Loader
from surefoot.models.model import Config, Model
from surefoot.models.partition import Outline
from surefoot.models.pooling.bert import Bert, Roberta
from surefoot.models.pooling.head import PoolingHead
from surefoot.models.pooling.mpnet import Mpnet
from surefoot.models.sites import Sites
from surefoot.models.stage import ALL_LAYERS, Stage

FAMILIES: tuple[type[Model], ...] = (
    Llama,
    Mistral,
    Mixtral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen3Vl,
    Qwen3VlMoe,
    Qwen3Next,
    Qwen35,
    Qwen35Moe,
    NemotronH,
    Lfm2,
    Glm4Moe,
    DeepseekV3,
    MiniMaxM2,
    GraniteMoe,
    SmolLm3,
    SmolVlm,
    Phi3,
    Gemma3,
    Gemma4,
    MuseGlimmer,
    GptOss,
    Gpt2,
    GptNeox,
)
ENCODERS: tuple[type[Model], ...] = (Bert, Roberta, Mpnet)  # Of text. They only pool.


def context_length(checkpoint: Checkpoint) -> int:
    """The most tokens that the model is meant for, rope scaling included."""
    length, pooler = read_config(checkpoint).context_length(), checkpoint.pooler
    return min(length, pooler.max_tokens) if pooler and pooler.max_tokens else length


def check_ranks(checkpoint: Checkpoint, size: int) -> None:
    """Refuse a number of ranks that the model cannot be cut into. No weights are read."""
    most = read_config(checkpoint).max_ranks()
    if size > most:
        sizes = f"any size from 1 to {most}" if most > 1 else "size 1"
        raise ConfigError(
            f"{checkpoint.name} cannot run at tensor-parallel size {size}: each rank needs at "
            f"least one attention head and a part of each MLP. Use {sizes}."
        )


def outline(checkpoint: Checkpoint, max_model_len: int) -> Outline:
    """For cutting the model into stages. No weights are read."""
    load = AbsentLoader(ReferenceBackend("float32"))
    found = _family(checkpoint).outline(read_config(checkpoint), load, max_model_len)
    return found._replace(output=0) if checkpoint.pooler else found


def load_model(
    checkpoint: Checkpoint,
    backend: Backend,
    *,
    max_model_len: int,
    quantization: Quantization | None = None,
    dummy: bool = False,
    group: Group | None = None,
    sites: Sites | None = None,
    images: EngineConfig | None = None,
    stage: Stage = ALL_LAYERS,
) -> Model:
    """`quantization` applies to the matrices that are stored as floats.

    With a `group`, the model is this rank's shard, and all ranks must run the same passes.
    `sites` gets the places where LoRA adapters can add to it. Its image encoder is loaded only
    if `images` is given, with the settings in that. It holds only the weights of its `stage`.
    """
    check_ranks(checkpoint, group.size if group else 1)
    config = read_config(checkpoint).checked(max_model_len)
    with _loader(checkpoint, backend, quantization, dummy, group, sites) as load:
        load.stage, load.wants_embedding = stage, stage.is_first
        load.wants_head = stage.is_last and checkpoint.pooler is None
        model = _family(checkpoint)(config, load, max_model_len)
        if checkpoint.pooler:
            model.pooling = PoolingHead(checkpoint.pooler, checkpoint, load, model.vocab_size)
        model.float_matrices = list(load.float_matrices)  # Without an image encoder's.
        if images:
            add_encoder(model, checkpoint, load, images)
        load.check_all_used()
    model.weight_bytes = load.total_bytes() if stage.is_first else load.bytes_loaded
    model.quantization = quantization
    return model


def load_vocabulary(
    checkpoint: Checkpoint,
    backend: Backend,
    *,
    quantization: Quantization | None = None,
    dummy: bool = False,
) -> tuple[Matrix, Matrix]:
    """The whole embedding and output layer, for a draft head beside a sharded model."""
    with _loader(checkpoint, backend, quantization, dummy, None) as load:
        return _family(checkpoint).load_tables(read_config(checkpoint), load)


@contextmanager
def _loader(
    checkpoint: Checkpoint,
    backend: Backend,
    quantization: Quantization | None,
    dummy: bool,
    group: Group | None,
    sites: Sites | None = None,
) -> Iterator[Loader]:
    if dummy and (stored := declared_format(checkpoint)):
        quantization = "int4" if stored.bits == 4 else "int8"
    weights: Weights = RandomWeights() if dummy else StoredWeights(checkpoint)
    with closing(weights):
        yield Loader(weights, backend, quantization, group, sites)


def read_config(checkpoint: Checkpoint) -> Config:
    return _family(checkpoint).read_config(checkpoint)


def foreign_code(checkpoint: Checkpoint) -> tuple[str, ...]:
    """The versions of the libraries that compute a part of this model, and so decide its bits."""
    is_own = _family(checkpoint) in FAMILIES + ENCODERS
    return () if is_own else (version("transformers"), version("torch"))


def _family(checkpoint: Checkpoint) -> type[Model]:
    """A generator goes by its architecture, since one model_type has many kinds of head."""
    names, model_type = checkpoint.architectures, checkpoint.config.get("model_type")
    by_type = checkpoint.pooler or not names
    families = FAMILIES + ENCODERS if checkpoint.pooler else FAMILIES
    for each in families if checkpoint.model_impl != "transformers" else ():
        known = {name.lower() for name in each.architectures}  # Old configs write "LLaMA".
        if known & set(map(str.lower, names)) or (by_type and model_type in each.model_types):
            return each

    from surefoot.models.generic.model import Generic
    from surefoot.models.generic.network import class_name

    in_transformers = class_name(model_type, names) is not None
    if in_transformers and checkpoint.model_impl != "surefoot":
        return Generic
    if names or model_type:
        problem = f"the architecture {printable(', '.join(names) or model_type)} is not supported"
    else:
        problem = "neither `architectures` nor `model_type` is given"
    if in_transformers:
        others = "With --model-impl auto, transformers' code for it is tried"
    else:
        others = (
            f"Other decoders must be in transformers {version('transformers')}, since a "
            "checkpoint's own code is never run"
        )
    supported = ", ".join(name for each in families for name in each.architectures)
    raise CheckpointError(f"{checkpoint.config_path}: {problem}. Supported: {supported}. {others}.")
