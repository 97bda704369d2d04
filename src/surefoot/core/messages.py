"""What the front and the engine say to each other, inline or between processes."""

from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from surefoot.core.config import EngineConfig
from surefoot.core.draws import Report, Sampling, Score
from surefoot.core.errors import (
    CheckpointError,
    ConfigError,
    InvalidRequest,
    RequestFailed,
    SurefootError,
)
from surefoot.core.images import NO_ENCODER, Image, ImageInfo
from surefoot.core.orders import Order, Source
from surefoot.core.pooling import Pooler, Pooling


class Vocabulary(Struct, tag=True, frozen=True):
    """What the engine needs of the tokenizer. It is the first command that an engine gets."""

    size: int  # The model's ids from here on are padding.
    eos_token_ids: list[int]
    tokenizer_json: str | None = None  # Grammars are compiled against it.


class ThinkingBudget(Struct, frozen=True):
    """A thought that is still open after this many generated tokens gets its closing token."""

    tokens: int
    opening: int | None  # None if the prompt has opened the thought.
    closing: int


class Constraints(Struct, frozen=True):
    """The settings of a request that can be large. Its sequences share one copy of them."""

    id: int = 0  # Unique within the request.
    logit_bias: dict[int, float] = {}
    allowed_token_ids: list[int] | None = None
    bad_words: list[list[int]] = []
    grammar: str | None = None  # As llguidance serializes it.


class Submit(Struct, tag=True, frozen=True, kw_only=True):
    """Starts a sequence, or resumes one that another engine began. The front has validated it."""

    id: int
    request: int  # The front's `RequestGroup`. Different ones are admitted in turns.
    tokens: list[int]  # The prompt, and then whatever was generated before.
    prompt_length: int
    images: list[Image] = []  # In the order of their positions, all within the prompt.
    sampling: Sampling
    max_tokens: int  # Counted from the prompt's end, and within the context limit. May be zero.
    min_tokens: int = 0
    stop_token_ids: list[int] = []  # With the EOS ids, unless the request ignores them.
    # The first sequence that has them brings them. Later ones give their id, until `Release`.
    constraints: Constraints | int | None = None
    thinking_budget: ThinkingBudget | None = None
    logprobs: Report | None = None
    prompt_logprobs: Report | None = None
    score_from: int = 1  # The first prompt position that `prompt_logprobs` covers; at least 1.
    adapter: str = ""  # The digest of a LoRA adapter that has been loaded.
    pooling: Pooling | None = None  # Every sequence of a pooling model has this, and no other.
    cache_salt: str | None = None
    priority: int = 0  # Lower is admitted first.


class Abort(Struct, tag=True, frozen=True):
    """Ends sequences, without a last update. Unknown ids are ignored."""

    ids: list[int]


class Release(Struct, tag=True, frozen=True):
    """Drops the `Constraints` and pixels of requests that have no sequence left in the engine."""

    requests: list[int]


Command = Vocabulary | Submit | Abort | Release | Order  # Only an order is answered, with `Done`.


class Update(Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step added to one sequence."""

    id: int
    tokens: list[int] = []  # A stop token is included, as the last.
    cached_tokens: int = 0  # Prompt tokens found in the cache at the first admission.
    scores: list[Score] = []  # One per token, if logprobs were asked for.
    prompt_scores: list[Score] = []  # In order from `score_from`, each position once.
    drafted: int = 0  # Draft rows verified in this step,
    accepted: int = 0  # and how many of them were right.
    finish: Literal["stop", "length", "error"] | None = None
    error: str | None = None
    invalid: bool = False  # The error is the request's own: its grammar, or no token allowed.
    pooled: bytes = b""  # The float32 vectors that `Submit.pooling` asked for.


class Load(Struct, array_like=True):
    """The engine after a step. The counters cover that step alone."""

    running: int = 0
    waiting: int = 0
    pool_usage: float = 0.0  # The share of pages that sequences hold.
    preempted: list[int] = []  # Sequences that lost their pages.
    cache_queries: int = 0  # In tokens,
    cache_hits: int = 0  # as is this.
    admitted: list[int] = []  # Sequences that ran for the first time.


class StepResult(Struct, tag=True):
    updates: list[Update]
    load: Load


class EngineInfo(Struct, tag=True, frozen=True):
    """What an engine settled on at start."""

    # With the revisions, dtype, instruction set, context length and pool size filled in, so that
    # an engine started from it gives the same bits.
    config: EngineConfig
    context_limit: int  # The lesser of `max_model_len` and the pool.
    vocab_size: int  # The model's, padding included.
    pages: int
    fingerprint: str  # A hash of all that the bits depend on.
    step_seconds: float = 0.5  # Prompts are cut into chunks that keep a step about this short.
    memory: dict[str, int] = {}  # The bytes that each part takes on rank 0, for the log.
    window: int = 0  # The target's longest sliding window, if such layers have their own pages,
    window_pages: int = 0  # and how many of those there are.
    states: int = 0  # Slots for the states of recurrent layers, if any model has such layers.
    pooler: Pooler | None = None  # None if the model generates.
    checkpoint: str = ""  # The target's `Checkpoint.identity`.
    images: ImageInfo | None = None  # None if it takes no images,
    no_images: str = NO_ENCODER  # and then why.

    def config_for(self, source: Source) -> EngineConfig:
        """For other weights. A trainer saves neither an MTP head nor the settings for images."""
        config = self.config
        return replace(
            config,
            model=source.model,
            revision=source.revision,
            load_format="auto",
            mtp=None if config.mtp and not config.speculative_model else config.mtp,
            language_model_only=not self.images,
            mm_processor_kwargs=self.images.settings if self.images else {},
        )


class Refusal(Struct, frozen=True):
    """Why an order was not carried out."""

    message: str
    invalid: bool  # The fault is the order's own: it names a damaged file, say.

    @classmethod
    def of(cls, error: Exception) -> Self:
        ours = isinstance(error, SurefootError)
        message = str(error) if ours else f"{type(error).__name__}: {error}"
        invalid = isinstance(error, InvalidRequest | CheckpointError | ConfigError)
        return cls(message.encode(errors="backslashreplace").decode(), invalid)

    def exception(self, prefix: str = "") -> SurefootError:
        return (InvalidRequest if self.invalid else RequestFailed)(prefix + self.message)


class Done(Struct, tag=True, frozen=True):
    """Answers an order."""

    info: EngineInfo
    error: Refusal | None = None
