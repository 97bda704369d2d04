"""What a request may ask for, and the limits on it."""

import contextlib
import dataclasses
import enum
import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from surefoot.core.errors import InvalidRequest

if TYPE_CHECKING:
    from surefoot.frontend.structured import StructuredOutputsParams

MAX_N = 1024  # Also bounds `best_of`.
MAX_STOPS = 256  # For each of `stop` and `stop_regex`.
MAX_STOP_LENGTH = 1024  # In characters; also bounds each of `bad_words`.
MAX_STOP_TOKEN_IDS = 1024
MAX_BAD_WORDS = 1024
MAX_ASKED_LOGPROBS = 128  # For `token_ids_logprob`.
MAX_TOKEN_LIST = 2**20  # For `logit_bias` and `allowed_token_ids`: more than any vocabulary.


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0  # Each output holds everything so far.
    DELTA = 1  # Each holds what is new since the last.
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. Names and meanings are vLLM's; the last group serves SGLang's routes.

    Raises `InvalidRequest` for a value that no model could serve. What depends on the model, such
    as the range of token ids, is checked when the request is submitted.
    """

    n: int = 1
    best_of: int | None = None  # Draws this many, and returns the `n` likeliest per token.
    temperature: float = 1.0  # Below 1e-5 is greedy.
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 is no limit.
    min_p: float = 0.0
    seed: int | None = None  # Sample `i` uses `seed + i`, modulo 2**64. -1 is no seed.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = None  # Clamped to ±100.
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: "StructuredOutputsParams | None" = None
    use_beam_search: bool = False  # With `best_of`, or else `n`, beams.
    length_penalty: float = 1.0  # Above 0, beam search prefers longer sequences.

    max_tokens: int | None = 16  # None is all the room in the context. 0 only reads the prompt.
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None  # Keeps this many, at the end. -1 keeps what fits.

    logprobs: int | None = None  # How many of the best to list beside a token's own. -1 is all.
    prompt_logprobs: int | None = None
    flat_logprobs: bool = False  # Saves memory: a position's dict is built each time it is read.
    detokenize: bool = True
    skip_special_tokens: bool = True
    keep_token_ids: Collection[int] = ()  # Special tokens that stay in the text all the same.
    spaces_between_special_tokens: bool = True  # As in vLLM, no effect on `tokenizers`' decoding.
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    penalize_prompt: bool = True  # Whether `repetition_penalty` counts the prompt's tokens.
    score_from: int = 0  # `prompt_logprobs` is None up to and including this position.
    token_ids_logprob: Sequence[int] | None = None  # Listed wherever logprobs are.
    stop_regex: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        self._check_sampling()
        self._check_stopping()
        self._check_reporting()
        for name in _FLAGS:
            if getattr(self, name) not in (True, False):
                raise _invalid(name, "true or false", getattr(self, name))

    def clone(self) -> "SamplingParams":
        """A copy that shares no list, validated again since the fields may have been assigned."""
        return dataclasses.replace(self)

    def _check_sampling(self) -> None:
        self.n = integer("n", self.n, 1, MAX_N)
        if self.best_of is not None:
            self.best_of = integer("best_of", self.best_of, self.n, MAX_N)
        self.temperature = _number("temperature", self.temperature, 0, 1e6)
        self.top_p = _number("top_p", self.top_p, 0, 1)
        self.top_k = integer("top_k", self.top_k, -1)
        self.min_p = _number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            self.seed = None if self.seed == -1 else integer("seed", self.seed)
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _number("repetition_penalty", self.repetition_penalty, 1e-3, 1e3)
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _ids(
                "allowed_token_ids", self.allowed_token_ids, MAX_TOKEN_LIST
            )
            if not self.allowed_token_ids:
                raise _invalid("allowed_token_ids", "a list of at least one id", [])
        self.length_penalty = _number("length_penalty", self.length_penalty, -32, 32)
        self.bad_words = _strings("bad_words", self.bad_words, MAX_BAD_WORDS)

    def _check_stopping(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = integer("max_tokens", self.max_tokens, 0)
        self.min_tokens = integer("min_tokens", self.min_tokens, 0, self.max_tokens)
        self.stop = _strings("stop", self.stop, MAX_STOPS)
        self.stop_regex = _strings("stop_regex", self.stop_regex, MAX_STOPS)
        self.stop_token_ids = _ids("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKEN_IDS)
        if (self.stop or self.stop_regex) and not self.detokenize:
            raise InvalidRequest("Stop strings are found in text, so they need detokenize.", "stop")
        if self.truncate_prompt_tokens not in (None, -1):
            self.truncate_prompt_tokens = integer(
                "truncate_prompt_tokens", self.truncate_prompt_tokens, 1
            )

    def _check_reporting(self) -> None:
        if self.logprobs is not None:
            self.logprobs = integer("logprobs", self.logprobs, -1)
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = integer("prompt_logprobs", self.prompt_logprobs, -1)
        self.score_from = integer("score_from", self.score_from, 0)
        self.token_ids_logprob = _ids(
            "token_ids_logprob", self.token_ids_logprob, MAX_ASKED_LOGPROBS
        )
        self.keep_token_ids = _ids("keep_token_ids", self.keep_token_ids, MAX_TOKEN_LIST)
        if not isinstance(self.output_kind, RequestOutputKind):
            raise _invalid("output_kind", "a RequestOutputKind", self.output_kind)


_FLAGS = [field.name for field in dataclasses.fields(SamplingParams) if field.type is bool]


def integer(param: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    if (
        isinstance(value, (int, numbers.Integral))  # The first is far quicker to check.
        and not isinstance(value, bool)
        and (low is None or int(value) >= low)
        and (high is None or int(value) <= high)
    ):
        return int(value)
    if low is None:
        raise _invalid(param, "an integer", value)
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise _invalid(param, f"an integer {bounds}", value)


def _number(param: str, value: Any, low: float, high: float) -> float:
    if type(value) is float and low <= value <= high:  # The checks below are slow.
        return value
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if low <= float(value) <= high:  # False for NaN.
                return float(value)
    raise _invalid(param, f"a number from {low:g} to {high:g}", value)


def _list(param: str, values: Any, limit: int) -> list[Any]:
    if values is None or (type(values) in (list, tuple) and not values):
        return []
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping):
        raise _invalid(param, "a list", values)
    items = list(values)
    if len(items) > limit:
        raise InvalidRequest(f"{param} has {len(items)} entries; the limit is {limit}.", param)
    return items


def _ids(param: str, values: Any, limit: int) -> list[int]:
    ids = _list(param, values, limit)
    if not ids or (set(map(type, ids)) == {int} and min(ids) >= 0):  # Twenty times as fast.
        return ids
    return [integer(param, value, 0) for value in ids]


def _strings(param: str, values: Any, limit: int) -> list[str]:
    strings = _list(param, [values] if isinstance(values, str) else values, limit)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_LENGTH:
            raise _invalid(param, f"strings of 1 to {MAX_STOP_LENGTH} characters", string)
        require_unicode(param, string)
    return strings


def _biases(biases: Any) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise _invalid("logit_bias", "a map from token ids to numbers", biases)
    keys, values = _list("logit_bias", biases.keys(), MAX_TOKEN_LIST), list(biases.values())
    ids = [int(k) if isinstance(k, str) and k.isdecimal() and len(k) < 20 else k for k in keys]
    if set(map(type, values)) != {float} or not all(-100 <= value <= 100 for value in values):
        checked = (_number("logit_bias", value, -math.inf, math.inf) for value in values)
        values = [min(100.0, max(-100.0, value)) for value in checked]
    return dict(zip(_ids("logit_bias", ids, MAX_TOKEN_LIST), values, strict=True))


def require_ids(param: str, ids: Collection[int], vocab_size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        wrong = next(id for id in ids if not 0 <= id < vocab_size)
        raise InvalidRequest(
            f"{param} holds the token id {reprlib.repr(wrong)}, which is out of vocabulary: "
            f"ids run from 0 to {vocab_size - 1}.",
            param,
        )


def require_unicode(param: str, text: str) -> None:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"{param} is not valid Unicode: it holds the lone surrogate "
            f"U+{ord(text[error.start]):04X}.",
            param,
        ) from None


def _invalid(param: str, expected: str, value: Any) -> InvalidRequest:
    return InvalidRequest(f"{param} must be {expected}, not {reprlib.repr(value)}.", param)
