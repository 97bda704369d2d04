"""The models of one rank, in this process. With one rank, it is the whole worker."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version

from msgspec.structs import replace

from surefoot.backends import open_backend, release_memory, uses_gpu
from surefoot.backends.faults import device_errors
from surefoot.backends.ops import Backend
from surefoot.checkpoints import Checkpoint
from surefoot.core.batch import PAGE_SIZE
from surefoot.core.config import EngineConfig, max_rows
from surefoot.core.errors import CheckpointError
from surefoot.core.messages import EngineInfo
from surefoot.core.orders import (
    Free,
    LoadAdapter,
    LoadWeights,
    OpenCaches,
    Source,
    UnloadAdapter,
    WorkerOrder,
)
from surefoot.models import Model, context_length, foreign_code
from surefoot.models.caches import group_bytes, longest_window
from surefoot.models.heads.block import BlockHead
from surefoot.system.ray_context import ray_context
from surefoot.workers.block_head import LocalBlockHead
from surefoot.workers.defaults import defaults_for, with_defaults
from surefoot.workers.head import LocalHead
from surefoot.workers.loading import Models, Sources, draft_ranks, load_models, open_sources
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
        self._setup = setup = setup or RankSetup(gpu=ray_context().gpu(0))
        self._taps = taps
        if config.gpu_memory_utilization and not uses_gpu(config) and setup.rank == 0:
            logger.warning(
                "--gpu-memory-utilization has no effect on a CPU: the KV pool is sized from free "
                "memory, or by --max-total-tokens."
            )
        config, sources, backend = self._open(config)
        context, fingerprint = config.max_model_len or 0, _fingerprint(config, sources.target)
        self._backend: Backend | None = backend
        self._group = setup.join_group(config, fingerprint, backend)

        models = load_models(config, sources, context, backend, self._group, taps, setup.stage)
        self._kept_taps = setup.agree_on_taps(models.taps)
        models.target.open_inbox(self._kept_taps, max_rows(config))
        profile = self._profile(config, models)
        self._sizes = sizes = setup.cache_sizes(config, profile, context)
        if sizes.self_draft:
            models = models.with_self_draft()
        if models.self_draft and setup.rank == 0:
            _announce_self_draft(models.self_draft)
        pages = sizes.pages
        self._open_runners(config, models, sizes)
        self._models: Models | None = models
        self._shape = _shape(models)
        self.states = models.states
        self.info = EngineInfo(
            replace(
                config,
                max_total_tokens=pages * PAGE_SIZE,
                max_mamba_cache_size=sizes.states or None,
                mtp=sources.mtp and models.head is not None,
                self_draft=models.self_draft is not None,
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
            pooler=sources.target.pooler,
            images=models.images,
            no_images=models.target.no_images,
            checkpoint=sources.target.identity,
        )

    def control(self, order: WorkerOrder) -> None:
        self.prepare(order)()

    @device_errors()
    def prepare(self, order: WorkerOrder) -> Callable[[], None]:
        """Does what may fail on one rank alone, and changes nothing.

        Returns what then makes the change. Only that may wait for other ranks.
        """
        match order:
            case Free():
                return partial(self._free, order.weights)
            case LoadWeights():
                return self._load(order.source) if order.source or not self._models else _nothing
            case OpenCaches():
                return self._open_caches
            case LoadAdapter() | UnloadAdapter():
                assert self._models and self._models.adapters
                return self._models.adapters.prepare(order)

    def has_adapter(self, digest: str) -> bool:
        return bool(self._models and self._models.adapters and digest in self._models.adapters)

    def progress(self) -> int:
        backend = self._backend
        return backend.progress() if backend else 0

    def close(self) -> None:
        self._close_runners()
        if self._group:
            self._group.close()
        self._backend = self._group = self._models = self.states = None

    def _open(self, config: EngineConfig) -> tuple[EngineConfig, Sources, Backend]:
        """The config that it returns has the checkpoints' and the device's choices filled in."""
        setup = self._setup
        sources = open_sources(config, setup.rank)
        context = config.max_model_len or context_length(sources.target)
        precision = sources.target.precision if config.dtype == "auto" else config.dtype
        threads = config.threads or setup.threads
        backend = open_backend(replace(config, threads=threads), precision, setup.gpu)
        drafter, pooler = sources.draft or sources.head, sources.target.pooler
        config = replace(
            with_defaults(config, backend),
            revision=sources.target.revision,
            speculative_revision=drafter.revision if drafter else config.speculative_revision,
            dtype=precision,
            isa=backend.isa,
            convert=pooler.kind if pooler else config.convert,  # New weights may have any name.
            speculation=config.speculation and not pooler,
            enable_prefix_caching=config.enable_prefix_caching and not (pooler and pooler.encoder),
            max_model_len=context,
            speculative_draft_tensor_parallel_size=draft_ranks(config, sources),
        )
        return config, sources, backend

    def _load(self, source: Source | None) -> Callable[[], None]:
        """Loads as a start does, into a new backend, so that nothing of the old weights is left."""
        config = self.info.config_for(source) if source else self.info.config
        config, sources, backend = self._open(config)
        fingerprint = _fingerprint(config, sources.target)
        if not source and fingerprint != self.info.fingerprint:
            raise CheckpointError(
                f"The weights in {config.model} have changed since they were loaded. Give them, or "
                "others, as an update."
            )
        context, stage = config.max_model_len or 0, self._setup.stage
        models = load_models(config, sources, context, backend, self._group, self._taps, stage)
        # Only rank 0 knows the head, which must not ask the earlier stages for other states.
        models.target.open_inbox([*self._kept_taps, *models.taps], max_rows(config))
        if _shape(models) != self._shape:
            raise CheckpointError(
                f"{config.model} has another architecture or other sizes than the model that is "
                "being served. Start a new server for it."
            )
        config = replace(config, mtp=sources.mtp and models.head is not None)

        def commit() -> None:
            self._free(weights=True)
            self._backend, self._models, self.states = backend, models, models.states
            self.info = replace(
                self.info,
                config=config,
                fingerprint=fingerprint,
                checkpoint=sources.target.identity,
            )

        return commit

    @device_errors()
    def _free(self, weights: bool) -> None:
        self._close_runners()
        if weights:
            self._backend = self._models = self.states = None
        release_memory()

    @device_errors()
    def _open_caches(self) -> None:
        assert self._models
        self._profile(self.info.config, self._models)  # A GPU checks its kernels in that step.
        self._open_runners(self.info.config, self._models, self._sizes)

    def _profile(self, config: EngineConfig, models: Models) -> MemoryProfile:
        return profile_memory(
            config, models, lambda: self._dummy_step(config, models, self._setup.rank)
        )

    def _open_runners(self, config: EngineConfig, models: Models, sizes: CacheSizes) -> None:
        self.target = LocalRunner(
            *(models.target, config, sizes, models.context, models.states, models.adapters),
            tapped=bool(self._kept_taps),
        )
        self.draft = None
        self.head: LocalHead | None = None
        if models.draft:
            # A draft keeps all of its KV under the target's `Span.pages`, windows or not.
            self.draft = LocalRunner(
                models.draft, config, replace(sizes, window_pages=0), models.draft_context
            )
        if models.self_draft:
            self.draft = LocalRunner(
                models.self_draft, config, sizes, models.draft_context, caches=self.target.caches
            )
        if isinstance(models.head, BlockHead) and models.states:
            self.head = LocalBlockHead(
                models.head, models.states, config, sizes.pages, models.draft_context
            )
        elif models.head and models.states:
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


def _announce_self_draft(draft: Model) -> None:
    if draft.weight_bytes:
        logger.info("An int4 copy of the weights serves as a draft. --no-self-draft leaves it out.")
    else:
        logger.warning("--self-draft gains nothing here: the model has no float weights to round.")


def _nothing() -> None:
    pass


def _shape(models: Models) -> tuple[object, ...]:
    """What the caches and the front have been sized for."""
    target = models.target
    kept = group_bytes(target.ops, target.keeps), longest_window(target.all_keeps)
    pooler = target.pooling and target.pooling.pooler
    return (
        type(target),
        pooler,
        target.vocab_size,
        target.hidden_size,
        target.layers,
        kept,
        target.inbox.width,
        models.images,
    )


def _memory_by_part(models: Models, profile: MemoryProfile, sizes: CacheSizes) -> dict[str, int]:
    drafter = models.draft or models.head or models.self_draft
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
    settings = (*formats, config.max_model_len, *filter(None, [checkpoint.pooler]))
    facts = (release, checkpoint.identity, *settings, config.isa)
    return "fp_" + sha256(ascii(facts + foreign_code(checkpoint)).encode()).hexdigest()[:12]
