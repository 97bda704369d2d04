"""Requests to sample from, or score, one row of logits. The logits never leave the worker."""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct

from surefoot.core.config import LogprobsMode


class Sampling(Struct, frozen=True, kw_only=True):
    """How a sequence turns logits into a token. Applied in the order of the fields."""

    logit_bias: dict[int, float] = {}  # The engine fills it in, from the shared `Constraints`.
    repetition_penalty: float = 1.0
    penalize_prompt: bool = True  # Whether the repetition penalty counts the prompt's tokens.
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    temperature: float = 0.0  # Zero is greedy. Otherwise at least 1e-5.
    min_p: float = 0.0
    top_k: int = 0  # Zero is no limit. Below 2**31.
    top_p: float = 1.0
    seed: int = 0  # In [0, 2**64), with the sample's index already added.

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


class Report(Struct, frozen=True):
    """Which logprobs to return for a token, besides its own."""

    top: int = 0
    token_ids: Sequence[int] = ()
    mode: LogprobsMode = "raw_logprobs"


class Score(Struct, frozen=True, array_like=True, gc=False):
    """A token's logprob and rank (the best is 1), and what its `Report` asked for."""

    token: int
    logprob: float
    rank: int
    top_tokens: Sequence[int] = ()  # Best first; ties go to the lowest id.
    top_logprobs: Sequence[float] = ()
    asked_logprobs: Sequence[float] = ()  # Of `Report.token_ids`.


class Draw(Struct, frozen=True, gc=False):
    """A request to sample the token that follows a row."""

    row: int  # Of the logits.
    position: int  # Of the token to be drawn. With the seed, it keys the noise.
    sampling: Sampling
    vocab_size: int  # Ids from here on are padding, and never drawn.
    history: Sequence[int] = ()  # The whole path. Needed only with penalties.
    prompt_length: int = 0
    banned: Sequence[int] = ()
    allowed: bytes | None = None  # Bit `id % 8` of byte `id // 8`; ids past its end are barred.
    report: Report | None = None


class Drawn(Struct, frozen=True, gc=False):
    """The result of a `Draw`. `token` is negative if there is none: see the constants below."""

    token: int
    score: Score | None = None


class PendingDraws(Protocol):
    """Draws that a device may still be working on."""

    @property
    def tokens(self) -> Any:
        """An int32 tensor on the device, which later passes can read without the host's help."""

    def result(self) -> list[Drawn]:
        """Wait for them, and for all work that was queued before. May be called again."""


NOT_FINITE = -1  # The row's logits hold a NaN or an infinity.
NONE_ALLOWED = -2


class Ranking(Struct, frozen=True, gc=False):
    """A row's best candidates under a `Draw`'s rules and noise, best first.

    `chances` is the softmax, over the allowed tokens, of `logit / temperature + noise`, or of the
    logits alone when greedy. min_p, top_k and top_p play no part. Both lists are empty if the
    logits are not finite.
    """

    tokens: Sequence[int]
    chances: Sequence[float]
