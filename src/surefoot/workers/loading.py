"""Loads what one rank holds of the target, and of its draft model or draft head."""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

from surefoot.backends.ops import Backend
from surefoot.backends.ranks import Group
from surefoot.checkpoints import Checkpoint, open_checkpoint, open_target
from surefoot.core.config import EngineConfig, Quantization, max_rows
from surefoot.core.errors import CheckpointError, ConfigError
from surefoot.core.images import ImageInfo
from surefoot.models import Model, check_ranks, context_length, load_model, outline
from surefoot.models.encoders.loading import layers_after_images
from surefoot.models.heads import (
    Head,
    announces_mtp,
    borrows_kv,
    check_mtp,
    first_lender,
    is_head,
    load_head,
    load_mtp,
)
from surefoot.models.partition import Outline, partition
from surefoot.models.self_draft import self_draft
from surefoot.models.sites import Sites
from surefoot.models.stage import ALL_LAYERS, Stage
from surefoot.workers.adapters import Adapters
from surefoot.workers.head_states import StateStore

logger = logging.getLogger(__name__)


class Sources(NamedTuple):
    target: Checkpoint
    draft: Checkpoint | None = None
    head: Checkpoint | None = None
    mtp: bool = False  # `head` is a whole model's checkpoint, which should have an MTP head.


class Models(NamedTuple):
    target: Model
    context: int
    states: StateStore | None
    adapters: Adapters | None = None
    draft: Model | None = None
    head: Head | None = None
    draft_context: int = 0
    self_draft: Model | None = None

    def with_self_draft(self) -> "Models":
        return self._replace(self_draft=self_draft(self.target))

    @property
    def taps(self) -> Sequence[int]:
        return self.states.taps if self.states else ()

    @property
    def images(self) -> ImageInfo | None:
        return self.target.images.info if self.target.images else None


def shards_draft(config: EngineConfig) -> bool:
    return config.speculative_draft_tensor_parallel_size > 1


def draft_ranks(config: EngineConfig, sources: Sources) -> int:
    """A head that reads the target's KV must run wherever that lies."""
    if sources.head and borrows_kv(sources.head):
        return config.tensor_parallel_size
    return config.speculative_draft_tensor_parallel_size


def open_sources(config: EngineConfig, rank: int) -> Sources:
    """The checkpoints that this rank has a part in. No tensor is read."""
    target, dummy = open_target(config), config.load_format == "dummy"
    name = config.speculative_model
    drafting_ranks = config.tensor_parallel_size if name and shards_draft(config) else 1
    if target.pooler or not config.speculation or rank >= drafting_ranks:
        return Sources(target)
    draft = (
        open_checkpoint(name, config.speculative_revision, config.download_dir) if name else None
    )
    if draft and borrows_kv(draft):  # vLLM and SGLang call this MTP too.
        return Sources(target, head=draft)
    if config.mtp and rank:
        return Sources(target)
    if config.mtp:
        try:
            check_mtp(draft or target, target, dummy)
        except CheckpointError as error:
            raise ConfigError(f"MTP was asked for, but cannot be used: {error}") from None
        return Sources(target, head=draft or target, mtp=True)
    if draft is None:
        by_default = config.mtp is None and not config.self_draft and announces_mtp(target)
        return Sources(target, head=target, mtp=True) if by_default else Sources(target)
    if is_head(draft, dummy):
        return Sources(target, head=draft if rank == 0 else None)
    return Sources(target, draft)


def plan_stages(config: EngineConfig) -> list[Stage]:
    """Refuses numbers of ranks and stages that a model cannot take, before any is started."""
    sources = open_sources(config, rank=0)
    check_ranks(sources.target, config.tensor_parallel_size)
    if sources.draft:
        check_ranks(sources.draft, config.speculative_draft_tensor_parallel_size)
    if sources.head and shards_draft(config) and not borrows_kv(sources.head):
        logger.warning(
            "--speculative-draft-tensor-parallel-size has no effect on a draft head, which is "
            "small, and runs on rank 0."
        )
    return _cut(config, sources) if config.pipeline_parallel_size > 1 else [ALL_LAYERS]


def _cut(config: EngineConfig, sources: Sources) -> list[Stage]:
    """The last stage also samples and drafts, so it gets fewer layers."""
    target = sources.target
    context = config.max_model_len or context_length(target)
    layers, output, ties = outline(target, context)
    for layer in range(1, layers_after_images(target, config)):
        ties[layer] = "the layers that the image encoder adds to must lie in the first stage"
    if sources.head and borrows_kv(sources.head):
        for layer in range(first_lender(target) + 1, len(layers)):
            ties[layer] = "the layers whose KV the assistant reads must lie in the last stage"

    # One pass of the drafter, which does not always run, and then often runs several.
    drafter = layers[-1] + output if sources.head else 0
    if sources.draft:
        draft = outline(sources.draft, min(context, context_length(sources.draft)))
        drafter = sum(draft.layers) + draft.output
    count, given = config.pipeline_parallel_size, config.pipeline_layer_partition
    return partition(target.name, Outline(layers, output + drafter, ties), count, given)


def load_models(
    config: EngineConfig,
    sources: Sources,
    context: int,
    backend: Backend,
    group: Group | None,
    taps: Sequence[int],
    stage: Stage = ALL_LAYERS,
) -> Models:
    dummy = config.load_format == "dummy"
    load = functools.partial(load_model, backend=backend, dummy=dummy)
    sites = Sites() if config.enable_lora else None
    target = load(
        sources.target,
        max_model_len=context,
        quantization=config.quantization,
        group=group,
        sites=sites,
        images=config,
        stage=stage,
    )
    rows = max_rows(config) + target.max_overrun
    adapters = Adapters(backend, sites, rows) if sites else None
    length = min(context, config.speculative_max_model_len or context)
    if head := _load_head(config, sources, target, length):
        states = StateStore(target, head.taps, head.hidden_size)
        return Models(target, context, states, adapters, head=head, draft_context=length)

    tapped = StateStore(target, taps) if taps else None
    models = Models(target, context, tapped, adapters, draft_context=length)
    if config.speculation and config.self_draft:
        return models.with_self_draft()
    if not sources.draft:
        return models
    length = min(length, context_length(sources.draft))
    draft = load(
        sources.draft,
        max_model_len=length,
        quantization=_draft_quantization(config, sources.draft),
        group=group if shards_draft(config) else None,
    )
    return models._replace(draft=draft, draft_context=length)


def _load_head(config: EngineConfig, sources: Sources, target: Model, length: int) -> Head | None:
    if sources.head is None:
        return None
    checkpoints, dummy = (sources.head, sources.target), config.load_format == "dummy"
    # A quantized model often leaves its MTP head in floats, so its config says nothing of that.
    quantization = _draft_quantization(config, None if sources.mtp else sources.head)
    if not sources.mtp:
        return load_head(
            *checkpoints, target, max_model_len=length, quantization=quantization, dummy=dummy
        )
    try:
        return load_mtp(*checkpoints, target, quantization=quantization, dummy=dummy)
    except CheckpointError as error:
        if config.mtp:
            raise
        logger.warning("Starting without MTP, as with --no-mtp: %s", error)
        return None


def _draft_quantization(config: EngineConfig, draft: Checkpoint | None) -> Quantization | None:
    if config.speculative_quantization == "auto":
        # A draft's pass is bound by memory bandwidth, and quantizing it cannot change the output.
        # int8 keeps the acceptance rate. int4 loses about as much acceptance as it saves time.
        return None if draft and "quantization_config" in draft.config else "int8"
    return None if config.speculative_quantization == "none" else config.speculative_quantization
