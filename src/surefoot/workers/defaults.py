"""The settings whose best value depends on the device."""

from typing import NamedTuple

import torch
from msgspec.structs import replace

from surefoot.backends.ops import Backend
from surefoot.core.config import EngineConfig


class Defaults(NamedTuple):
    max_num_batched_tokens: int
    max_num_seqs: int
    step_seconds: float  # The longest that streams should wait while prompts are read.


CPU = Defaults(512, 128, 0.5)
# The sizes, and the memory from which a GPU counts as large, are those of vLLM's server.
GPU = Defaults(2048, 256, 0.1)
LARGE_GPU = Defaults(8192, 1024, 0.1)
_LARGE_GPU_BYTES = 70 << 30
# A prompt of one chunk keeps one stage busy at a time. So a pipeline's steps are this much smaller.
_PIPELINE_CHUNKS = 4


def defaults_for(backend: Backend) -> Defaults:
    if backend.device.type != "cuda":
        return CPU
    memory = torch.cuda.get_device_properties(backend.device).total_memory
    return LARGE_GPU if memory >= _LARGE_GPU_BYTES else GPU


def with_defaults(config: EngineConfig, backend: Backend) -> EngineConfig:
    """Fill in what the user has left to the device."""
    defaults, staged = defaults_for(backend), config.pipeline_parallel_size > 1
    rows = defaults.max_num_batched_tokens // (_PIPELINE_CHUNKS if staged else 1)
    return replace(
        config,
        max_num_batched_tokens=config.max_num_batched_tokens or rows,
        max_num_seqs=config.max_num_seqs or defaults.max_num_seqs,
        # A CPU has no idle time to fill, so there a second step could only waste rows.
        steps_in_flight=config.steps_in_flight or (2 if backend.asynchronous and not staged else 1),
    )
