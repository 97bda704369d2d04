"""A worker in the engine's own process."""

import logging
from collections.abc import Sequence
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version

import torch
from msgspec.structs import replace

from surefoot.backends import open_backend
from surefoot.backends.ops import Backend
from surefoot.checkpoints import Checkpoint, open_checkpoint
from surefoot.core.batch import PAGE_SIZE, Batch, pages_for
from surefoot.core.config import EngineConfig, Quantization
from surefoot.core.draws import Draw, Drawn, Ranking, Report, Score
from surefoot.core.errors import ConfigError
from surefoot.core.messages import EngineInfo
from surefoot.models import Model, context_length, load_model
from surefoot.workers.memory import memory
from surefoot.workers.worker import LOGIT_ROWS, max_draft_rows, scratch_slots

logger = logging.getLogger(__name__)

_POOL_SHARE = 0.7  # Of the free memory. The front and the rest of the machine need some too.
_FLOATS_PER_ROW = 32  # What a row's activations take at once, in units of the hidden size.


class LocalRunner:
    def __init__(
        self, model: Model, backend: Backend, config: EngineConfig, pages: int, context: int
    ) -> None:
        self.vocab_size = model.vocab_size
        self.context = context
        self._backend = backend
        self._head = model.head
        self._caches = [
            backend.kv_cache(
                scratch_slots(config, pages).stop // PAGE_SIZE, model.kv_heads, model.head_dim
            )
            for _ in range(model.layers)
        ]
        self._forward = model.compile(self._caches, _max_rows(config), config.enforce_eager)
        self._states = self._logits = torch.empty(0)

    def forward(self, batch: Batch) -> None:
        self._states = self._forward(batch)

    def project(self, rows: Sequence[int]) -> None:
        self._logits = self._backend.logits(self._states, rows, self._head)

    def draw(self, draws: Sequence[Draw]) -> list[Drawn]:
        return self._backend.draw(self._logits, draws)

    def score(
        self, rows: Sequence[int], tokens: Sequence[int], report: Report
    ) -> list[Score | None]:
        return self._backend.score(self._logits, rows, tokens, report)

    def rank(self, draws: Sequence[Draw], count: int) -> list[Ranking]:
        return self._backend.rank(self._logits, draws, count)

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._backend.copy_slots(self._caches, sources, targets)

    def close(self) -> None:
        del self._head, self._caches, self._forward, self._states, self._logits, self._backend


class LocalWorker:
    """Loads the models, and sizes their KV to the memory that is left."""

    def __init__(self, config: EngineConfig) -> None:
        checkpoint = open_checkpoint(config.model, config.revision, config.download_dir)
        context = config.max_model_len or context_length(checkpoint)
        draft = None
        if config.speculation and config.speculative_model:
            draft = open_checkpoint(
                config.speculative_model, config.speculative_revision, config.download_dir
            )
        precision = checkpoint.precision if config.dtype == "auto" else config.dtype
        backend = open_backend(config, precision)

        def load(source: Checkpoint, length: int, quantization: Quantization | None) -> Model:
            dummy = config.load_format == "dummy"
            return load_model(
                source, backend, max_model_len=length, quantization=quantization, dummy=dummy
            )

        models = [(load(checkpoint, context, config.quantization), context)]
        if draft:
            limit = config.speculative_max_model_len or context
            length = min(context, context_length(draft), limit)
            models.append((load(draft, length, _draft_quantization(config, draft)), length))

        pages = _pool_pages(config, backend, [model for model, _ in models], context)
        self._runners = [LocalRunner(m, backend, config, pages, length) for m, length in models]
        self._backend: Backend | None = backend
        self.target = self._runners[0]
        self.draft = self._runners[1] if draft else None

        config = replace(
            config,
            revision=checkpoint.revision,
            speculative_revision=draft.revision if draft else config.speculative_revision,
            dtype=precision,
            isa=backend.isa,
            threads=backend.threads,
            max_model_len=context,
            max_total_tokens=pages * PAGE_SIZE,
        )
        self.info = EngineInfo(
            config,
            context_limit=min(context, pages * PAGE_SIZE),
            vocab_size=self.target.vocab_size,
            pages=pages,
            fingerprint=_fingerprint(config, checkpoint),
        )

    def progress(self) -> int:
        backend = self._backend
        return backend.progress() if backend else 0

    def close(self) -> None:
        while self._runners:
            self._runners.pop().close()
        self._backend = None


def _max_rows(config: EngineConfig) -> int:
    return config.max_num_batched_tokens + max_draft_rows(config)


def _draft_quantization(config: EngineConfig, draft: Checkpoint) -> Quantization | None:
    if config.speculative_quantization == "auto":
        # A draft's pass is bound by memory, and its rounding cannot change the text.
        return None if "quantization_config" in draft.config else "int8"
    return None if config.speculative_quantization == "none" else config.speculative_quantization


def _pool_pages(config: EngineConfig, backend: Backend, models: list[Model], context: int) -> int:
    page = sum(m.layers * backend.page_bytes(m.kv_heads, m.head_dim) for m in models)
    total, free = memory()
    if config.max_total_tokens or config.kv_cache_memory_bytes:
        return _given_pages(config, page, total)

    logit_rows = max(LOGIT_ROWS, max_draft_rows(config))
    step = pages_for(max_draft_rows(config)) * page + 4 * sum(
        _max_rows(config) * _FLOATS_PER_ROW * m.hidden_size + logit_rows * m.vocab_size
        for m in models
    )
    pages = min(int(_POOL_SHARE * (free - step)) // page, config.max_num_seqs * pages_for(context))
    if pages < 1:
        raise ConfigError(
            f"After the weights, {_gib(free)} of memory is free, and a step needs {_gib(step)}. "
            "Lower --max-num-batched-tokens, use --quantization, or pick a smaller model."
        )
    if pages * PAGE_SIZE < context:
        logger.warning(
            "Free memory holds the KV of %d tokens, so the context is limited to that, not %d.",
            pages * PAGE_SIZE,
            context,
        )
    return pages


def _given_pages(config: EngineConfig, page: int, total: int) -> int:
    sizes = []
    if config.max_total_tokens:
        sizes.append((pages_for(config.max_total_tokens), "--max-total-tokens"))
    if config.kv_cache_memory_bytes:
        setting = "--kv-cache-memory-bytes or VLLM_CPU_KVCACHE_SPACE"
        sizes.append((config.kv_cache_memory_bytes // page, setting))
    pages, setting = min(sizes)
    if pages < 1:
        raise ConfigError(f"One page of the KV pool takes {page} bytes. Raise {setting}.")
    if pages * page > total:
        raise ConfigError(
            f"A KV pool of {pages * PAGE_SIZE} tokens takes {_gib(pages * page)}, but there is "
            f"only {_gib(total)} of memory. Lower {setting}."
        )
    return pages


def _fingerprint(config: EngineConfig, checkpoint: Checkpoint) -> str:
    try:
        release = version("surefoot")
    except PackageNotFoundError:  # Run from a checkout.
        release = None
    settings = (config.load_format, config.dtype, config.quantization, config.max_model_len)
    facts = (release, checkpoint.identity, *settings, config.isa)
    return "fp_" + sha256(ascii(facts).encode()).hexdigest()[:12]


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
