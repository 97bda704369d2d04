"""Opens the CUDA backend after a self-check of its kernels on this GPU."""

import logging
from subprocess import CalledProcessError

import torch
import triton

from surefoot.backends.cuda.backend import DEFAULT_UTILIZATION, CudaBackend
from surefoot.backends.cuda.device import Device, Gpu, Interpreter
from surefoot.backends.cuda.self_check import check_kernels, retry_without_overlap
from surefoot.core.config import EngineConfig, Precision
from surefoot.core.errors import ConfigError

logger = logging.getLogger(__name__)

_passed: dict[tuple[int, Precision], bool] = {}  # By GPU: whether the check passed with overlap.


def open_cuda_backend(config: EngineConfig, precision: Precision, gpu: int) -> CudaBackend:
    device = _interpreter(precision) if triton.knobs.runtime.interpret else _gpu(gpu)
    if config.isa and config.isa != device.name:
        raise ConfigError(f"--isa names {config.isa!r}, but the device is {device.name!r}.")
    if gpu == 0:
        logger.warning(
            "The CUDA backend has not yet run on a GPU in the project's tests: only under Triton's "
            "interpreter, and through the compiler. Here it runs on %s.",
            device.name,
        )
    self_check = device.needs_self_check
    if self_check and (gpu, precision) not in _passed:
        logger.info("Checking the kernels. The first start on a machine also compiles them.")
        with device.guard():
            retry_without_overlap(device, lambda: check_kernels(CudaBackend(precision, device)))
        _passed[gpu, precision] = device.overlaps
    device.overlaps = _passed.get((gpu, precision), device.overlaps)
    utilization = config.gpu_memory_utilization or DEFAULT_UTILIZATION
    return CudaBackend(precision, device, utilization, self_check, config.kv_cache_dtype)


def _interpreter(precision: Precision) -> Device:
    if precision == "bfloat16":
        raise ConfigError(
            "Triton's interpreter computes wrongly in bfloat16. Pass --dtype float16 or float32."
        )
    return Interpreter()


def _gpu(index: int) -> Device:
    if torch.version.cuda is None:
        raise ConfigError(
            f"--device cuda needs a build of torch for CUDA, but this is {torch.__version__}."
        )
    if index >= (count := torch.cuda.device_count()):
        raise ConfigError(
            f"This needs {index + 1} or more GPUs, one per rank, but torch sees {count}. Check the "
            "driver, CUDA_VISIBLE_DEVICES and --tensor-parallel-size."
        )
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise ConfigError(
            f"The {torch.cuda.get_device_name(index)} is too old: the kernels need compute "
            "capability 8.0 (Ampere) or later. Pass --device cpu."
        )
    device = Gpu(index)  # First, or Triton would open a context on GPU 0.
    try:
        triton.runtime.driver.active.get_current_target()  # Builds Triton's link to the driver.
    except (RuntimeError, OSError, AssertionError, CalledProcessError) as error:
        raise ConfigError(
            "Triton cannot reach the GPU. It needs libcuda, a C compiler and Python's headers "
            f"(on Debian: gcc and python3-dev). {error}"
        ) from error
    return device
