"""The models of one rank, in this process. Without tensor parallelism, it is the whole worker."""

import logging
from collections.abc import Sequence
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version

from msgspec.structs import replace

from surefoot.backends import open_backend
from surefoot.backends.ops import Backend
from surefoot.checkpoints import Checkpoint, open_checkpoint
from surefoot.core.batch import PAGE_SIZE
from surefoot.core.config import EngineConfig, Quantization
from surefoot.core.messages import EngineInfo
from surefoot.models import Model, context_length, load_model
from surefoot.workers.head_states import StateStore
from surefoot.workers.runner import LocalRunner
from surefoot.workers.sizing import measure_room, pool_pages

logger = logging.getLogger(__name__)


class LocalWorker:
    """Loads the models, and sizes their KV to the memory that is left.

    The target's states at `taps` are kept in `states`.
    """

    def __init__(self, config: EngineConfig, taps: Sequence[int] = ()) -> None:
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

        models = [load(checkpoint, context, config.quantization)]
        self.states = StateStore(models[0], taps) if taps else None
        if draft:
            limit = config.speculative_max_model_len or context
            length = min(context, context_length(draft), limit)
            models.append(load(draft, length, _draft_quantization(config, draft)))

        room = measure_room(config, backend, models, self.states.page_bytes if self.states else 0)
        pages = pool_pages(config, [room], context)
        self._backend: Backend | None = backend
        self.target = LocalRunner(models[0], config, pages, context, self.states)
        self.draft = LocalRunner(models[1], config, pages, length) if draft else None
        self._runners = [runner for runner in (self.target, self.draft) if runner]

        config = replace(
            config,
            revision=checkpoint.revision,
            speculative_revision=draft.revision if draft else config.speculative_revision,
            dtype=precision,
            isa=backend.isa,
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
        self._backend = self.states = None


def _draft_quantization(config: EngineConfig, draft: Checkpoint) -> Quantization | None:
    if config.speculative_quantization == "auto":
        # A draft's pass is bound by memory, and its rounding cannot change the text.
        return None if "quantization_config" in draft.config else "int8"
    return None if config.speculative_quantization == "none" else config.speculative_quantization


def _fingerprint(config: EngineConfig, checkpoint: Checkpoint) -> str:
    try:
        release = version("surefoot")
    except PackageNotFoundError:  # Run from a checkout.
        release = None
    settings = (config.load_format, config.dtype, config.quantization, config.max_model_len)
    facts = (release, checkpoint.identity, *settings, config.isa, config.tensor_parallel_size)
    return "fp_" + sha256(ascii(facts).encode()).hexdigest()[:12]
