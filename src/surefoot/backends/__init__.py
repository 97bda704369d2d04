"""The ops, and their implementations. A backend's module is imported only when it is chosen."""

import functools
import gc
import logging
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from surefoot.core.config import EngineConfig, Precision
from surefoot.core.errors import ConfigError
from surefoot.system.memory import trim_heap

if TYPE_CHECKING:
    from surefoot.backends.ops import Backend

logger = logging.getLogger(__name__)

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # The second is WSL's.


def uses_gpu(config: EngineConfig) -> bool:
    """Whether the config asks for the CUDA backend, or leaves the choice and there is a GPU."""
    if config.device != "auto":
        return config.device == "cuda"
    if config.isa:  # Named by the user, or by a restart, which must not change the device.
        return config.isa.startswith("cuda")
    return _has_gpu()


def open_backend(config: EngineConfig, precision: Precision, gpu: int = 0) -> "Backend":
    """`gpu` counts among the visible GPUs."""
    if config.device == "reference":
        from surefoot.backends.reference import ReferenceBackend

        return ReferenceBackend(precision, config.kv_cache_dtype)

    if uses_gpu(config):
        if find_spec("triton") is None:
            raise ConfigError(
                "Serving on a GPU needs Triton. Install the extra `surefoot[cuda]`, or pass "
                "--device cpu."
            )
        from surefoot.backends.cuda.start import open_cuda_backend

        return open_cuda_backend(config, precision, gpu)

    from surefoot.backends.cpu.start import open_cpu_backend

    return open_cpu_backend(config, precision)


def release_memory() -> None:
    """Gives the system what is no longer referenced, on the host and on the current GPU."""
    import torch

    frozen = gc.get_freeze_count()
    gc.unfreeze()  # The engine's process freezes what it has loaded.
    gc.collect()
    if frozen:
        gc.freeze()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    trim_heap()


@functools.cache
def _has_gpu() -> bool:
    if not any(map(os.path.exists, _DRIVER_FILES)):
        return False
    import torch

    if torch.version.cuda is None:
        logger.warning(
            "There is a GPU driver, but this torch was built without CUDA. Using the CPU."
        )
        return False
    return torch.cuda.is_available()
