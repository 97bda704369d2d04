"""Sizes the caches. Page and state ids are shared, so all ranks and models get the same sizes."""

import logging
import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from surefoot.core.batch import PAGE_SIZE, Span, pages_for
from surefoot.core.config import (
    EngineConfig,
    max_draft_rows,
    max_rows,
    max_steps_in_flight,
    scratch_pages,
    scratch_slots,
)
from surefoot.core.draws import Draw, Report, Sampling
from surefoot.core.errors import ConfigError
from surefoot.models import Model
from surefoot.models.caches import group_bytes, longest_window
from surefoot.models.self_draft import mostly_floats, self_draft_bytes
from surefoot.system.memory import machine_id, memory
from surefoot.workers.loading import Models
from surefoot.workers.worker import LOGIT_ROWS, Ranker, Runner

logger = logging.getLogger(__name__)

_POOL_SHARE = 0.7  # Of the free memory. The front and the rest of the machine need some too.
_FLOATS_PER_ROW = 32  # What a row's activations take at once, in units of the hidden size.
_SELF_DRAFT_SHARE = 1 / 3  # By default, it may take this much of what the caches can spare.
_LEAST_SELF_DRAFT = 128 << 20  # In a smaller model, the weights are too little of a pass's time.
_MAX_PAGES = 1 << 26
_BYTES_SETTING = "--kv-cache-memory-bytes or VLLM_CPU_KVCACHE_SPACE"
_OR_STATES = " or --max-mamba-cache-size"


class CacheSizes(Struct, frozen=True):
    """Of each group that `models/caches.py` describes."""

    pages: int
    window_pages: int = 0  # If zero, layers with a window lie under `pages` too.
    states: int = 0
    self_draft: bool = False  # Whether room has been left for each `MemoryProfile.self_draft`.


class MemoryProfile(Struct, frozen=True):
    """What a rank needs, and what it has once its weights are loaded. Sizes are in bytes."""

    device_id: str  # A GPU or a machine. Ranks that have the same one share its memory.
    page: int  # One KV page of the target's layers without a window, and of the drafter.
    step: int  # The activations and logits of the largest step.
    total: int
    free: int
    on_gpu: bool = False  # Then `free` is what --gpu-memory-utilization leaves.
    window: int = 0  # In tokens: the target's longest.
    window_page: int = 0  # One KV page of the target's layers with a window.
    state: int = 0  # The state of all recurrent layers, of the target and the drafter.
    overrun: int = 0  # As `Model.max_overrun`.
    self_draft: int = 0  # The weights of one that was not asked for, but should pay.

    def kv_bytes(self, sizes: CacheSizes) -> int:
        return sizes.pages * self.page + (sizes.window_pages or sizes.pages) * self.window_page

    def cache_bytes(self, sizes: CacheSizes) -> int:
        return self.kv_bytes(sizes) + sizes.states * self.state


def profile_memory(
    config: EngineConfig, models: Models, worst_step: Callable[[], None]
) -> MemoryProfile:
    """A GPU runs `worst_step` to see what it takes. On a CPU, an estimate is enough."""
    backend = models.target.ops
    drafter = models.draft or models.head
    target = group_bytes(backend, models.target.keeps)
    draft = group_bytes(backend, drafter.keeps if drafter else ())
    page = target.page + draft.page + draft.window_page
    page += models.states.page_bytes if models.states else 0
    groups = {
        "window": longest_window(models.target.all_keeps),
        "window_page": target.window_page,
        "state": target.state + draft.state,
        "overrun": models.target.max_overrun,
    }
    unprofiled = models.target.images.most_bytes() if models.target.images else 0
    unprofiled += _transfer_bytes(config, models.target)
    if gpu := backend.profile(worst_step):
        step = gpu.step + unprofiled
        return MemoryProfile(gpu.name, page, step, gpu.total, gpu.free, True, **groups)
    logit_rows = max(LOGIT_ROWS, max_draft_rows(config))
    step = unprofiled + scratch_pages(config) * (page + target.window_page)
    step += len(scratch_slots(config)) * (target.draft_row + draft.draft_row)
    step += 4 * sum(
        max_rows(config) * _FLOATS_PER_ROW * model.hidden_size + logit_rows * model.vocab_size
        for model in (models.target, drafter)
        if model
    )
    total, free = memory()
    return MemoryProfile(
        machine_id(), page, step, total, free, False, **groups, self_draft=_offer(config, models)
    )


def _transfer_bytes(config: EngineConfig, model: Model) -> int:
    """Of the states on their way to and from a pipeline stage: one pass's for each step in flight,
    and one more to send.
    """
    if config.pipeline_parallel_size == 1:
        return 0
    width = (1 + len(model.inbox.taps)) * model.hidden_size
    return 4 * width * (max_rows(config) + model.max_overrun) * (max_steps_in_flight(config) + 1)


def _offer(config: EngineConfig, models: Models) -> int:
    """The size of a self-draft, if it is the default for these models."""
    if not config.speculation or config.self_draft is not None or models.draft or models.head:
        return 0
    if config.speculative_quantization not in ("auto", "int4"):
        return 0
    size = self_draft_bytes(models.target) if mostly_floats(models.target) else 0
    return size if size * config.ranks >= _LEAST_SELF_DRAFT else 0


def dummy_pass(runner: Ranker, config: EngineConfig) -> None:
    """The pass that takes the most memory. No op's memory depends on the context's length."""
    rows, length = max_rows(config), min(runner.context, PAGE_SIZE)
    runner.forward([Span([0], 0, [0] * min(length, rows - i)) for i in range(0, rows, length)])
    runner.project(_most_outputs(config))


def dummy_draws(runner: Runner, config: EngineConfig) -> None:
    sampling = Sampling(temperature=1.0, top_p=0.9, presence_penalty=1.0)
    size, rows = runner.vocab_size, _most_outputs(config)
    runner.draw([Draw(row, 0, sampling, size, [0], report=Report(1)) for row in rows]).result()
    runner.copy_slots([0], [1])  # So that no kernel is first compiled in the middle of serving.


def _most_outputs(config: EngineConfig) -> range:
    nodes = config.max_num_seqs + max_draft_rows(config)
    return range(min(max_rows(config), max(LOGIT_ROWS, nodes)))


def cache_sizes(
    config: EngineConfig, profiles: Sequence[MemoryProfile], context: int
) -> CacheSizes:
    """Divide the memory of the fullest device: first among the states, and the rest into pages."""
    devices, given = _by_device(profiles), config.kv_cache_memory_bytes
    drafts = all(p.self_draft for p in profiles)
    drafts &= all(d.self_draft <= _SELF_DRAFT_SHARE * _spare_bytes(config, d) for d in devices)
    if drafts:
        devices = [replace(d, free=d.free - d.self_draft) for d in devices]
    # A size in bytes is each rank's.
    budgets = [(p, given) for p in profiles] if given else [(d, _free_bytes(d)) for d in devices]
    states = _states(config, budgets)

    def sizes(pages: int) -> CacheSizes:
        return CacheSizes(pages, _window_pages(config, pages, profiles[0], context), states, drafts)

    def too_large(pages: int) -> bool:
        return any(profile.cache_bytes(sizes(pages)) > budget for profile, budget in budgets)

    # The free memory is only an estimate, so it does not overrule a size that the user has given.
    asked = pages_for(config.max_total_tokens or 0)
    most = asked or (_MAX_PAGES if given else config.max_num_seqs * pages_for(context))
    pages = asked if asked and not given else bisect(range(1, most + 1), False, key=too_large)

    setting = _BYTES_SETTING if given and not (asked and pages == asked) else "--max-total-tokens"
    if pages < 1 and given:
        least = max(profile.cache_bytes(sizes(1)) for profile in profiles)
        raise ConfigError(f"The smallest KV pool takes {least} bytes. Raise {setting}.")
    for device in devices:
        if pages < 1 and device.cache_bytes(sizes(1)) > _free_bytes(device):
            cure = "Raise --gpu-memory-utilization, lower" if device.on_gpu else "Lower"
            raise ConfigError(
                f"After the weights, {_gib(device.free)} of memory is free, and a step needs "
                f"{_gib(device.step + states * device.state)}. {cure} --max-num-batched-tokens"
                f"{_OR_STATES if states else ''}, use --quantization, or pick a smaller model."
            )
        if (needed := device.cache_bytes(sizes(pages))) > device.total:
            raise ConfigError(
                f"A KV pool of {pages * PAGE_SIZE} tokens takes {_gib(needed)}, but there is only "
                f"{_gib(device.total)} of memory. Lower {setting}{_OR_STATES if states else ''}."
            )
    if pages * PAGE_SIZE < context and not (asked or given):
        logger.warning(
            "Free memory holds the KV of %d tokens, so the context is limited to that, not %d.",
            pages * PAGE_SIZE,
            context,
        )
    return sizes(pages)


def _spare_bytes(config: EngineConfig, device: MemoryProfile) -> int:
    """Of the caches' memory, beyond the pool that was asked for, or else one full context."""
    free = _free_bytes(device)
    pages = pages_for(config.max_total_tokens or config.max_model_len or 0)
    by_bytes = (config.kv_cache_memory_bytes or 0) * config.ranks
    sizes = CacheSizes(pages, states=_states(config, [(device, free)]))
    return free - (by_bytes or device.cache_bytes(sizes))


def _states(config: EngineConfig, budgets: list[tuple[MemoryProfile, int]]) -> int:
    """One for each running sequence and two snapshots beside it, in at most half of the memory."""
    fitting = [budget // 2 // profile.state for profile, budget in budgets if profile.state]
    if not fitting:
        return 0
    # A sequence that resumes from a snapshot needs both that and a slot of its own.
    return config.max_mamba_cache_size or max(2, min(3 * config.max_num_seqs + 16, *fitting))


def _window_pages(config: EngineConfig, pages: int, profile: MemoryProfile, context: int) -> int:
    """Zero where a pool of their own would save the layers with a window nothing."""
    one_sequence = pages_for(profile.window + profile.overrun) + 1
    ratio = max(config.swa_full_tokens_ratio, one_sequence / pages_for(context))
    own = max(math.ceil(ratio * pages), one_sequence)
    return own if profile.window and own < pages else 0


def _by_device(profiles: Sequence[MemoryProfile]) -> list[MemoryProfile]:
    devices = defaultdict(list)
    for profile in profiles:
        devices[profile.device_id].append(profile)
    return [
        replace(
            shared[0],
            **{
                size: sum(getattr(profile, size) for profile in shared)
                for size in ("page", "window_page", "state", "step", "self_draft")
            },
            total=min(profile.total for profile in shared),
            # The last rank to load saw everybody's weights.
            free=min(profile.free for profile in shared),
        )
        for shared in devices.values()
    ]


def _free_bytes(device: MemoryProfile) -> int:
    return int((1.0 if device.on_gpu else _POOL_SHARE) * (device.free - device.step))


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
