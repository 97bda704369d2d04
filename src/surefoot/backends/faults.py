"""Turns what torch raises about a device into errors that the engine knows."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from surefoot.core.errors import DeviceFault, RankLost


@contextmanager
def device_errors() -> Iterator[None]:
    """Surrounds or decorates work on tensors. Raises `MemoryError`, `RankLost` or `DeviceFault`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(
            "The GPU is out of memory. Use --quantization or --tensor-parallel-size, or lower "
            "--max-num-batched-tokens or the size of the KV pool."
        ) from error
    except RuntimeError as error:
        message = str(error)
        cause = message.partition("\n")[0]
        if "DefaultCPUAllocator" in message:
            raise MemoryError(cause) from error
        # NCCL also blames CUDA when a peer dies. If this GPU has failed, the next start shows it.
        if "NCCL" in message:
            raise RankLost(cause) from error
        if "CUDA" in message:
            raise DeviceFault(f"The GPU has failed, and needs a new process: {cause}") from error
        raise
