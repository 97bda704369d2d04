"""Sizes the KV pool. Page ids are shared, so all ranks and all models get the same number."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec import Struct

from surefoot.core.batch import PAGE_SIZE, Span, pages_for
from surefoot.core.config import EngineConfig
from surefoot.core.draws import Draw, Report, Sampling
from surefoot.core.errors import ConfigError
from surefoot.system.memory import machine_id, memory
from surefoot.workers.loading import Models
from surefoot.workers.worker import LOGIT_ROWS, Ranker, Runner, max_draft_rows, max_rows

logger = logging.getLogger(__name__)

_POOL_SHARE = 0.7  # Of the free memory. The front and the rest of the machine need some too.
_FLOATS_PER_ROW = 32  # What a row's activations take at once, in units of the hidden size.


class MemoryProfile(Struct, frozen=True):
    """What a rank needs, and what it has once its weights are loaded. Sizes are in bytes."""

    device_id: str  # A GPU or a machine. Ranks that have the same one share its memory.
    page: int  # One KV page of all layers, of the target and the drafter.
    step: int  # The activations and logits of the largest step.
    total: int
    free: int
    on_gpu: bool = False  # Then `free` is what --gpu-memory-utilization leaves.


def profile_memory(
    config: EngineConfig, models: Models, worst_step: Callable[[], None]
) -> MemoryProfile:
    """A GPU runs `worst_step` to see what it takes. On a CPU, an estimate is enough."""
    backend = models.target.ops
    loaded = [model for model in (models.target, models.draft, models.head) if model]
    page = sum(m.layers * backend.page_bytes(m.kv_heads, m.head_dim) for m in loaded if m.layers)
    page += models.states.page_bytes if models.states else 0
    if device := backend.profile(worst_step):
        return MemoryProfile(device.name, page, device.step, device.total, device.free, on_gpu=True)
    logit_rows = max(LOGIT_ROWS, max_draft_rows(config))
    step = pages_for(max_draft_rows(config)) * page + 4 * sum(
        max_rows(config) * _FLOATS_PER_ROW * m.hidden_size + logit_rows * m.vocab_size
        for m in loaded
    )
    return MemoryProfile(machine_id(), page, step, *memory())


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


def pool_pages(config: EngineConfig, profiles: Sequence[MemoryProfile], context: int) -> int:
    """As many pages as the fullest device can hold."""
    if config.max_total_tokens or config.kv_cache_memory_bytes:
        return _given_pages(config, profiles)
    pages = min(config.max_num_seqs * pages_for(context), *map(_free_pages, _by_device(profiles)))
    if pages * PAGE_SIZE < context:
        logger.warning(
            "Free memory holds the KV of %d tokens, so the context is limited to that, not %d.",
            pages * PAGE_SIZE,
            context,
        )
    return pages


def _by_device(profiles: Sequence[MemoryProfile]) -> list[MemoryProfile]:
    devices = defaultdict(list)
    for profile in profiles:
        devices[profile.device_id].append(profile)
    return [
        MemoryProfile(
            device_id,
            page=sum(profile.page for profile in shared),
            step=sum(profile.step for profile in shared),
            total=min(profile.total for profile in shared),
            free=min(
                profile.free for profile in shared
            ),  # The last to load saw everybody's weights.
            on_gpu=shared[0].on_gpu,
        )
        for device_id, shared in devices.items()
    ]


def _free_pages(profile: MemoryProfile) -> int:
    pages = (
        int((1.0 if profile.on_gpu else _POOL_SHARE) * (profile.free - profile.step))
        // profile.page
    )
    if pages < 1:
        cure = "Raise --gpu-memory-utilization, lower" if profile.on_gpu else "Lower"
        raise ConfigError(
            f"After the weights, {_gib(profile.free)} of memory is free, and a step needs "
            f"{_gib(profile.step)}. {cure} --max-num-batched-tokens, use --quantization, or pick a "
            "smaller model."
        )
    return pages


def _given_pages(config: EngineConfig, profiles: Sequence[MemoryProfile]) -> int:
    page = max(profile.page for profile in profiles)  # A size in bytes is each rank's.
    sizes = []
    if config.max_total_tokens:
        sizes.append((pages_for(config.max_total_tokens), "--max-total-tokens"))
    if config.kv_cache_memory_bytes:
        setting = "--kv-cache-memory-bytes or VLLM_CPU_KVCACHE_SPACE"
        sizes.append((config.kv_cache_memory_bytes // page, setting))
    pages, setting = min(sizes)
    if pages < 1:
        raise ConfigError(f"One page of the KV pool takes {page} bytes. Raise {setting}.")
    for profile in _by_device(profiles):
        if pages * profile.page > profile.total:
            raise ConfigError(
                f"A KV pool of {pages * PAGE_SIZE} tokens takes {_gib(pages * profile.page)}, but "
                f"there is only {_gib(profile.total)} of memory. Lower {setting}."
            )
    return pages


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
