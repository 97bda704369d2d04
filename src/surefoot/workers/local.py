"""The models of one rank, in this process. Without tensor parallelism, it is the whole worker."""

import logging
from collections.abc import Sequence
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version

from msgspec.structs import replace

from surefoot.backends import open_backend, uses_gpu
from surefoot.backends.faults import device_errors
from surefoot.backends.ops import Backend
from surefoot.checkpoints import Checkpoint
from surefoot.core.batch import PAGE_SIZE
from surefoot.core.config import EngineConfig
from surefoot.core.messages import EngineInfo
from surefoot.models import context_length, foreign_code
from surefoot.workers.defaults import defaults_for, with_defaults
from surefoot.workers.head import LocalHead
from surefoot.workers.loading import Models, draft_ranks, load_models, open_sources
from surefoot.workers.rank_setup import RankSetup
from surefoot.workers.runner import LocalRunner
from surefoot.workers.sizing import (
    CacheSizes,
    MemoryProfile,
    dummy_draws,
    dummy_pass,
    profile_memory,
)

logger = logging.getLogger(__name__)


class LocalWorker:
    """Loads the models, and sizes their KV to the memory that is left.

    The target's states at `taps` are kept in `states`.
    """

    @device_errors()
    def __init__(
        self, config: EngineConfig, taps: Sequence[int] = (), setup: RankSetup | None = None
    ) -> None:
        setup = setup or RankSetup()
        sources = open_sources(config, setup.rank)
        context = config.max_model_len or context_length(sources.target)
        precision = sources.target.precision if config.dtype == "auto" else config.dtype
        threads = config.threads or setup.threads
        backend = open_backend(replace(config, threads=threads), precision, setup.gpu)
        if config.gpu_memory_utilization and not uses_gpu(config) and setup.rank == 0:
            logger.warning(
                "--gpu-memory-utilization has no effect on a CPU: the KV pool is sized from free "
                "memory, or by --max-total-tokens."
            )
        drafter = sources.draft or sources.head
        config = replace(
            with_defaults(config, backend),
            revision=sources.target.revision,
            speculative_revision=drafter.revision if drafter else config.speculative_revision,
            dtype=precision,
            isa=backend.isa,
            max_model_len=context,
            speculative_draft_tensor_parallel_size=draft_ranks(config, sources),
        )
        fingerprint = _fingerprint(config, sources.target)
        self._backend: Backend | None = backend
        self._group = setup.join_group(config, fingerprint, backend)

        models = load_models(config, sources, context, backend, self._group, taps)
        profile = profile_memory(
            config, models, lambda: self._dummy_step(config, models, setup.rank)
        )
        sizes = setup.cache_sizes(config, profile, context)
        pages = sizes.pages
        self._open_runners(config, models, sizes)
        self.states = models.states
        self.info = EngineInfo(
            replace(
                config,
                max_total_tokens=pages * PAGE_SIZE,
                max_mamba_cache_size=sizes.states or None,
                mtp=sources.mtp and models.head is not None,
            ),
            context_limit=min(context, pages * PAGE_SIZE),
            vocab_size=self.target.vocab_size,
            pages=pages,
            fingerprint=fingerprint,
            step_seconds=defaults_for(backend).step_seconds,
            memory=_memory_by_part(models, profile, sizes),
            window=profile.window if sizes.window_pages else 0,
            window_pages=sizes.window_pages,
            states=sizes.states,
        )

    def progress(self) -> int:
        backend = self._backend
        return backend.progress() if backend else 0

    def close(self) -> None:
        self._close_runners()
        if self._group:
            self._group.close()
        self._backend = self._group = self.states = None

    def _open_runners(self, config: EngineConfig, models: Models, sizes: CacheSizes) -> None:
        self.target = LocalRunner(models.target, config, sizes, models.context, models.states)
        self.draft = self.head = None
        if models.draft:
            # A draft keeps all of its KV under the target's `Span.pages`, windows or not.
            self.draft = LocalRunner(
                models.draft, config, replace(sizes, window_pages=0), models.draft_context
            )
        if models.head and models.states:
            caches = self.target.caches.layers
            self.head = LocalHead(
                models.head, models.states, caches, config, sizes.pages, models.draft_context
            )
        self._runners = [runner for runner in (self.target, self.draft, self.head) if runner]

    def _close_runners(self) -> None:
        while self._runners:
            self._runners.pop().close()

    def _dummy_step(self, config: EngineConfig, models: Models, rank: int) -> None:
        """All ranks do this at once, since a sharded model's passes are collective."""
        self._open_runners(config, models, CacheSizes(pages=1, states=1))
        for runner in self._runners:
            dummy_pass(runner, config)
            if rank == 0 and isinstance(runner, LocalRunner):
                dummy_draws(runner, config)
        self._close_runners()


def _memory_by_part(models: Models, profile: MemoryProfile, sizes: CacheSizes) -> dict[str, int]:
    drafter = models.draft or models.head
    return {
        "weights": models.target.weight_bytes,
        **({"draft": drafter.weight_bytes} if drafter else {}),
        "KV cache": profile.kv_bytes(sizes),
        **({"recurrent states": sizes.states * profile.state} if sizes.states else {}),
        "step": profile.step,
    }


def _fingerprint(config: EngineConfig, checkpoint: Checkpoint) -> str:
    try:
        release = version("surefoot")
    except PackageNotFoundError:  # Run from a checkout.
        release = None
    formats = (config.load_format, config.dtype, config.quantization, config.kv_cache_dtype)
    settings = (*formats, config.max_model_len)
    facts = (release, checkpoint.identity, *settings, config.isa, config.tensor_parallel_size)
    return "fp_" + sha256(ascii(facts + foreign_code(checkpoint)).encode()).hexdigest()[:12]
