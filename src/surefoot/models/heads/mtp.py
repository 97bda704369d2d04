"""Multi-token prediction (MTP): one more of the target's own layers, stored in its checkpoint.

The forms of Qwen, of DeepSeek and GLM, and of Nemotron-H compute the same, under other names.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from surefoot.backends.ops import Rows
from surefoot.checkpoints import Checkpoint
from surefoot.core.batch import Batch
from surefoot.core.errors import CheckpointError
from surefoot.models.caches import LayerCaches, Paged
from surefoot.models.families.llama import Llama, LlamaConfig
from surefoot.models.families.nemotron_h import NemotronH, NemotronHConfig
from surefoot.models.heads.base import Head, Target
from surefoot.models.layers.blocks import AnyBlock, MixerBlock, SelfAttention
from surefoot.models.layers.latent import LatentAttention
from surefoot.models.loader import Loader

_COUNT_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")


class Layout(NamedTuple):
    """The names of a head's modules."""

    token_norm: str
    state_norm: str
    fc: str
    blocks: Sequence[str]
    norm: str


def announces_mtp(checkpoint: Checkpoint) -> bool:
    """Whether config.json says that there is a head. A fine-tune has often lost its tensors."""
    config = checkpoint.config | checkpoint.text_config
    # Qwen3-Next has a head, and no key for it.
    default = config.get("model_type") == "qwen3_next"
    return bool(next((config[key] for key in _COUNT_KEYS if key in config), default))


def layouts(config: LlamaConfig) -> list[Layout]:
    """The published forms that a head for this target may have."""
    roots = ("mtp", "model.mtp", "language_model.mtp")
    if isinstance(config, NemotronHConfig):
        blocks = [(f"{root}.layers.0", f"{root}.layers.1") for root in roots]
        return [_with_eh_proj(names, "final_layernorm") for names in blocks]
    qwen = [
        Layout(
            f"{root}.pre_fc_norm_embedding",
            f"{root}.pre_fc_norm_hidden",
            f"{root}.fc",
            [f"{root}.layers.0"],
            f"{root}.norm",
        )
        for root in roots
    ]
    return qwen + [
        _with_eh_proj([f"{root}.layers.{config.num_hidden_layers}"], "shared_head.norm")
        for root in ("model", "model.language_model")
    ]


def _with_eh_proj(blocks: Sequence[str], norm: str) -> Layout:
    first, last = blocks[0], blocks[-1]
    return Layout(f"{first}.enorm", f"{first}.hnorm", f"{first}.eh_proj", blocks, f"{last}.{norm}")


class Mtp(Head):
    """Its rows lie one position later than in training, for the reason that `Decoder` gives.

    Where a checkpoint has a module for each depth, the first serves them all, as in vLLM.
    """

    def __init__(self, layout: Layout, load: Loader, target: Target, model: Llama) -> None:
        self.ops, self._model = load.backend, model
        self.vocab_size, self.hidden_size = model.vocab_size, model.hidden_size
        self.token_norm, self.state_norm, self.norm = (
            model.config.load_norm(load, name)
            for name in (layout.token_norm, layout.state_norm, layout.norm)
        )
        self.fc = load.linear({layout.fc: self.hidden_size}, 2 * self.hidden_size)
        self.blocks = list(map(_skipping_position_0, _load_blocks(model, load, layout.blocks)))
        self.keeps = [block.keeps for block in self.blocks]
        self.embedding, self.outputs = target.embedding(), [target.output()] * 2

    def prepare(self, batch: Batch) -> None:
        self._model.prepare(batch)  # The rope tables are the target's.

    def forward(
        self, stage: int, states: Sequence[Tensor], rows: Rows, caches: Sequence[LayerCaches]
    ) -> Tensor:
        ops, (state,) = self.ops, states
        token = self.token_norm(ops, ops.embed(self.embedding, rows))
        x = ops.linear(ops.concat([token, self.state_norm(ops, state)]), self.fc)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(ops, x, rows, cache)
        return self.norm(ops, x)


def _load_blocks(model: Llama, load: Loader, names: Sequence[str]) -> list[AnyBlock]:
    """They are like the target's last layer with full attention, or else with a window."""
    if isinstance(model, NemotronH):  # Attention and the experts are a block each.
        pairs = zip(names, "*E", strict=True)
        return [model.load_block_of_kind(load, name, kind) for name, kind in pairs]
    layers = [
        (kept.window is None, layer)
        for layer, keeps in enumerate(model.all_keeps)
        for kept in keeps
        if isinstance(kept, Paged)
    ]
    if not layers:
        raise CheckpointError("An MTP head needs a model with at least one attention layer.")
    return [model.load_block(load, name, max(layers)[1]) for name in names]


def _skipping_position_0(block: AnyBlock) -> AnyBlock:
    attends = SelfAttention, LatentAttention
    if not (isinstance(block, MixerBlock) and isinstance(mixer := block.mixer, attends)):
        return block
    return replace(block, mixer=replace(mixer, attention=replace(mixer.attention, skip=1)))
