"""How the replicas on one machine divide its cores, its GPUs and its memory."""

import os

from msgspec import Struct
from msgspec.structs import replace

from surefoot.backends import uses_gpu
from surefoot.backends.cpu.threads import default_threads, rank_cpus, set_affinity
from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError
from surefoot.system.memory import keep_to_share
from surefoot.system.ray_context import ray_context


class Share(Struct, frozen=True):
    replicas: int = 1  # On this machine.
    index: int | None = None  # Among those. None if Ray has chosen the GPUs, and nothing is pinned.


def take_share(config: EngineConfig, share: Share) -> EngineConfig:
    """Confines this process and those that it starts. It must not have imported torch yet."""
    if share.replicas == 1:
        return config
    keep_to_share(share.replicas)
    threads = config.threads or max(1, default_threads() // (share.replicas * config.ranks))
    if share.index is not None:
        set_affinity(rank_cpus(share.index, share.replicas))
        _take_gpus(config, share.index, share.replicas)
    return replace(config, threads=threads)


def _take_gpus(config: EngineConfig, index: int, replicas: int) -> None:
    needed, visible = replicas * config.ranks, os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = list(map(str, range(needed))) if visible is None else visible.split(",")
    gpus = sorted(ray_context().gpus) or gpus  # An actor may see more than it holds.
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[index * config.ranks :][: config.ranks])
    if index and uses_gpu(config) and os.environ.get("TRITON_INTERPRET") != "1":
        import torch

        if torch.cuda.device_count() < config.ranks:
            raise ConfigError(
                f"{replicas} replicas need {needed} GPUs, one per rank, and there are too few. "
                "Check CUDA_VISIBLE_DEVICES and --data-parallel-size."
            )
