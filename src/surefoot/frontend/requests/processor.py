"""Checks requests against the model and tokenizes them. Nothing invalid gets further."""

import dataclasses
import hashlib
import math
import operator
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from surefoot.core.draws import Report, Sampling
from surefoot.core.errors import InvalidRequest, PromptTooLong
from surefoot.core.images import Image
from surefoot.core.messages import Constraints, EngineInfo, Submit, Vocabulary
from surefoot.frontend.images.prompts import ImagePrompts, Picture, Slots
from surefoot.frontend.requests.cancellation import check_cancelled
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.requests.params import SamplingParams, integer, require_ids, require_unicode
from surefoot.frontend.requests.size_limit import PATTERN_CHARACTER_SIZE, InputLimit
from surefoot.frontend.requests.state import RequestState
from surefoot.frontend.text.image_marks import ImageList
from surefoot.frontend.text.model_text import ModelTexts
from surefoot.frontend.text.special_tokens import without_separators
from surefoot.frontend.text.stop_patterns import compile_pattern, pattern_size
from surefoot.frontend.text.stops import Stops
from surefoot.frontend.text.template import Chat
from surefoot.frontend.text.turn_cache import TurnCache

GREEDY_BELOW = 1e-5
MAX_SALT_LENGTH = 1024
# The tokenizer takes about 100 bytes of memory for a character and 250 for a token. These bound it.
MAX_CHARACTERS = 2**20  # Of a text, unless the context is so long that it allows more:
MAX_CHARACTERS_PER_TOKEN = 16  # four times what ordinary text has.
MAX_TOKENIZED = 2**19  # The tokens that `tokenize` gives, or a context's if those are more.
_PIECE = 2**15  # A long text's tokens are counted first, this many characters at a time.
_EXCESS_TOKENS = 2**17  # A text is tokenized whole if it cannot be more than this over its limit.
CUT_TOKENS = 64  # More than a cut through a text adds to its tokens.

# The parameters that can be large. Prompts that have the same objects there share what is built.
_LARGE = (
    *("logit_bias", "allowed_token_ids", "bad_words", "structured_outputs"),
    *("stop", "stop_regex", "stop_token_ids"),
    "detokenize",  # Not large, but checked together with the stops.
)
_DEFAULTS = SamplingParams()

_Count = Callable[[int, str], None]  # As `InputLimit.add`.


class _Shared(NamedTuple):
    """The large parameters, checked, and what is built from them."""

    params: SamplingParams
    constraints: Constraints | None
    stops: Stops | None


class InputProcessor:
    """Any thread may use it."""

    def __init__(self, texts: ModelTexts, info: EngineInfo) -> None:
        self._tokenizer = texts.tokenizer
        self._info, self._config = info, info.config
        self._context = info.context_limit
        self._vocab_size = min(texts.tokenizer.size, info.vocab_size)
        self._eos = sorted(id for id in texts.eos_token_ids if 0 <= id < self._vocab_size)
        longest = self._context * self._tokenizer.longest_token
        allowed = max(MAX_CHARACTERS, self._context * MAX_CHARACTERS_PER_TOKEN)
        self._max_characters = min(longest, allowed)
        self._images = ImagePrompts(info, self._tokenizer)
        self._turns = TurnCache(self._tokenizer)

    def image_list(self) -> ImageList:
        return self._images.new_list()

    def render(self, chat: Chat) -> tuple[str, list[Any]]:
        """A chat as the prompt and the images of a `Request`."""
        images = self.image_list()
        images.sources += chat.images
        return self._tokenizer.render(chat, images), images.sources

    def vocabulary(self) -> Vocabulary:
        for_grammars = None if self._info.pooler else self._tokenizer.to_json()
        return Vocabulary(self._vocab_size, self._eos, for_grammars)

    def process(
        self, requests: Sequence[Request], first_arrival: int, limit: InputLimit | None = None
    ) -> list[RequestState]:
        """`first_arrival` counts the prompts that the engine was given before these."""
        now = time.time()
        count = limit.add if limit else _no_limit
        built: dict[tuple[int, ...], _Shared] = {}
        checked: dict[int, tuple[SamplingParams, dict[str, Any], Stops | None]] = {}
        states = []
        for index, request in enumerate(requests):
            check_cancelled()
            if not request.pooling:
                require_generator(self._info)
            if id(given := request.params) not in checked:
                if (key := _large_objects(given)) not in built:
                    built[key] = self._build(given, index, count)
                checked[id(given)] = self._check(given, built[key])
            params, fields, stops = checked[id(given)]
            try:
                text, ids, images = self._prompt(request, params, limit)
                count(len(ids), _param(request.prompt))
            except InvalidRequest as error:
                if len(requests) == 1:
                    raise
                raise type(error)(f"Prompt {index}: {error}", error.param) from None
            states.append(
                RequestState(
                    request_id=request.request_id,
                    index=index,
                    prompt=text and without_separators(text),
                    params=params,
                    submit=self._submit(
                        request, ids, images, params, fields, first_arrival + index
                    ),
                    adapter=request.adapter,
                    stops=stops,
                    reasoning=request.reasoning,
                    # A grammar ends at EOS whatever the request says.
                    eos_token_ids=()
                    if params.ignore_eos and not params.structured_outputs
                    else self._eos,
                    tokenizer=self._tokenizer,
                    arrival_time=now,
                )
            )
        return states

    def tokenize(self, prompt: str | Chat, add_special_tokens: bool | None) -> list[int]:
        characters = max(self._max_characters, MAX_CHARACTERS)
        tokens, param = max(self._context, MAX_TOKENIZED), _param(prompt)
        text, slots = self._with_images(Request(prompt), tokens, InputLimit(self._context))
        require_unicode(param, text)
        if add_special_tokens is None:
            add_special_tokens = not isinstance(prompt, Chat)
        if len(text) <= characters and len(self._tail(text, tokens, characters)) == len(text):
            ids, _ = self._images.place(self._tokenizer.encode(text, add_special_tokens), slots)
            if len(ids) <= tokens:
                return ids
        raise InvalidRequest(
            f"The text is over the limit of {characters} characters or {tokens} tokens.", param
        )

    def _with_images(
        self, request: Request, room: float, limit: InputLimit | None
    ) -> tuple[Any, Slots]:
        """The prompt, as text or ids, with one token for each tile of its images."""
        given, param, sources = request.prompt, _param(request.prompt), request.images
        if isinstance(given, Chat):
            given, sources = self.render(given)
        prompt, tokens = given if isinstance(given, str) else token_ids(given), 0
        if not sources:
            return prompt, []

        def count(picture: Picture) -> None:  # So that no more are decoded than can be served.
            nonlocal tokens
            if (tokens := tokens + picture.tokens) > room:
                raise self._too_long(f"{tokens} tokens or more in its images", param)
            if limit:
                limit.add_pixels(max(picture.decoded_pixels, picture.size // 3))

        try:
            return self._images.insert(prompt, sources, _salt(request.cache_salt), count)
        except InvalidRequest as error:
            raise type(error)(str(error), error.param or param) from None

    def _prompt(
        self, request: Request, params: SamplingParams, limit: InputLimit | None
    ) -> tuple[str | None, list[int], list[Image]]:
        """The text, unless the prompt was given as ids, the ids, and the images among them."""
        given, param = request.prompt, _param(request.prompt)
        room = self._context - (params.max_tokens != 0)
        keep = params.truncate_prompt_tokens
        if keep == -1:
            keep = max(self._context - params.max_tokens, 1) if params.max_tokens else room

        prompt, slots = self._with_images(request, math.inf if keep else room, limit)
        text = None
        if isinstance(prompt, str):
            text = prompt
            if len(text) > self._max_characters and not keep:
                raise self._too_long(f"{len(text)} characters", param)
            require_unicode(param, text)
            tail = self._tail(text, min(keep or room, room), self._max_characters)
            if len(tail) < len(text) and (not keep or keep > room):
                raise self._too_long(f"{len(text)} characters", param)
            if (special := request.add_special_tokens) is None:
                special = isinstance(given, str)
            if self._config.enable_prefix_caching and not special:
                ids = self._turns.encode(tail, _salt(request.cache_salt))
            else:
                ids = self._tokenizer.encode(tail, special)
            if keep and len(tail) < len(text) and len(ids) <= keep:
                raise self._too_long(f"{len(text)} characters", param)
        else:
            ids = prompt

        ids, images = self._images.place(ids, slots, keep)
        if not ids:
            raise InvalidRequest("The prompt is empty. It needs at least one token.", param)
        if len(ids) > room:
            raise self._too_long(f"{len(ids)} tokens", param)
        require_ids(param, ids, self._vocab_size)
        return text, ids, images

    def _tail(self, text: str, tokens: int, characters: int) -> str:
        """The whole text if that is cheap to tokenize, or else an end that exceeds a limit."""
        start, found, uncounted = len(text), 0, len(text.encode())  # A token has a byte or more.
        while found + uncounted > tokens + _EXCESS_TOKENS:
            if found > tokens or len(text) - start > characters:
                return text[start:]
            check_cancelled()
            piece = text[max(start - _PIECE, 0) : start]
            start, uncounted = start - len(piece), uncounted - len(piece.encode())
            found += len(self._tokenizer.encode(piece, False)) - CUT_TOKENS
        return text

    def _too_long(self, size: str, param: str) -> PromptTooLong:
        setting = "--max-model-len"
        if self._context < (self._config.max_model_len or 0):
            in_bytes = self._config.kv_cache_memory_bytes
            setting = "--kv-cache-memory-bytes" if in_bytes else "--max-total-tokens"
        return PromptTooLong(
            f"The prompt has {size}, but this model's maximum context length is {self._context} "
            f"tokens, the answer included. Shorten it, or raise {setting}.",
            param,
        )

    def _build(self, given: SamplingParams, index: int, count: _Count) -> _Shared:
        params = given.clone()
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            require_ids(name, getattr(params, name) or (), self._vocab_size)
        if params.allowed_token_ids:
            params.allowed_token_ids = sorted(set(params.allowed_token_ids))
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            count(len(getattr(params, name) or ()), name)

        grammar = _grammar(params, self._tokenizer.added_tokens)
        count(len(grammar or "") // 4, "structured_outputs")
        constraints = Constraints(
            index,
            params.logit_bias or {},  # type: ignore[arg-type]  # Keys are ints by now.
            list(params.allowed_token_ids) if params.allowed_token_ids else None,
            self._bad_words(params.bad_words or (), count),
            grammar,
        )
        is_empty = constraints == Constraints(index)
        return _Shared(params, None if is_empty else constraints, self._stops(params, count))

    def _stops(self, params: SamplingParams, count: _Count) -> Stops | None:
        if not (params.stop or params.stop_regex):
            return None
        sources, patterns = dict.fromkeys(params.stop_regex or ()), []
        count(sum(map(pattern_size, sources)) * PATTERN_CHARACTER_SIZE, "stop_regex")
        count(sum(map(len, params.stop or ())), "stop")
        for source in sources:
            check_cancelled()
            patterns.append(compile_pattern(source))
        return Stops(params.stop or (), patterns, self._tokenizer)

    def _check(
        self, given: SamplingParams, shared: _Shared
    ) -> tuple[SamplingParams, dict[str, Any], Stops | None]:
        """A private copy of the parameters, the fields of `Submit` that they fix, and the stops."""
        params = dataclasses.replace(given, **{name: getattr(_DEFAULTS, name) for name in _LARGE})
        for name in _LARGE:
            setattr(params, name, getattr(shared.params, name))
        require_ids("token_ids_logprob", params.token_ids_logprob or (), self._vocab_size)

        for name in ("logprobs", "prompt_logprobs"):
            if getattr(params, name) == -1:
                setattr(params, name, self._vocab_size)

        mode = self._config.logprobs_mode
        logprobs = self._report("logprobs", params, mode)
        if logprobs is None and params.token_ids_logprob:
            logprobs = Report(0, params.token_ids_logprob, mode)
        if logprobs is None and (params.best_of or 0) > params.n:
            logprobs = Report()
        if params.use_beam_search:
            logprobs = self._beam_report(params)
        # Nothing is sampled at a prompt's positions, so there is nothing processed to report.
        prompt_mode = "raw_logits" if mode.endswith("logits") else "raw_logprobs"
        stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._eos)}
        fields = {
            "stop_token_ids": sorted(stop_ids),
            "constraints": shared.constraints,
            "logprobs": logprobs,
            "prompt_logprobs": self._report("prompt_logprobs", params, prompt_mode),
        }
        return params, fields, shared.stops

    def _report(self, name: str, params: SamplingParams, mode: Any) -> Report | None:
        if (top := getattr(params, name)) is None:
            return None
        if top > (limit := min(self._config.max_logprobs, self._vocab_size)):
            raise InvalidRequest(
                f"{name} asks for {top} tokens at each position; the limit is {limit} "
                "(--max-logprobs).",
                name,
            )
        return Report(top, params.token_ids_logprob or (), mode)

    def _beam_report(self, params: SamplingParams) -> Report:
        """Twice as many candidates as beams, as in vLLM, among the tokens that are allowed."""
        width, limit = params.best_of or params.n, self._config.max_logprobs
        if 2 * width > limit:
            raise InvalidRequest(
                f"A beam search of width {width} needs {2 * width} logprobs at each position; the "
                f"limit is {limit} (--max-logprobs).",
                "best_of" if params.best_of else "n",
            )
        # Nothing is sampled, so whatever would reshape the distribution for sampling is off.
        params.temperature, params.top_k, params.top_p, params.min_p = 1.0, 0, 1.0, 0.0
        top = min(max(2 * width, params.logprobs or 0), self._vocab_size)
        return Report(top, params.token_ids_logprob or (), "processed_logprobs")

    def _bad_words(self, words: Sequence[str], count: _Count) -> list[list[int]]:
        """Each word as it is tokenized at the start of a text, and after a space."""
        spellings = {space + word.lstrip() for word in words for space in ("", " ")}
        encoded = set()
        for text in spellings:
            check_cancelled()
            ids = self._tokenizer.encode(text, False)
            count(len(ids), "bad_words")
            encoded.add(tuple(ids))
        return sorted(list(ids) for ids in encoded if ids and max(ids) < self._vocab_size)

    def _submit(
        self,
        request: Request,
        ids: list[int],
        images: list[Image],
        params: SamplingParams,
        fields: dict[str, Any],
        arrival: int,
    ) -> Submit:
        length = len(ids)
        max_tokens = self._context - length
        if params.max_tokens is not None:
            max_tokens = min(max_tokens, params.max_tokens)
        greedy = params.temperature < GREEDY_BELOW or params.top_p == 0
        return Submit(
            id=0,
            request=0,
            tokens=ids,
            prompt_length=length,
            images=images,
            sampling=Sampling(
                repetition_penalty=params.repetition_penalty,
                penalize_prompt=bool(params.penalize_prompt),
                frequency_penalty=params.frequency_penalty,
                presence_penalty=params.presence_penalty,
                temperature=0.0 if greedy else params.temperature,
                min_p=params.min_p,
                top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
                top_p=params.top_p or 1.0,
                seed=self._seed(params.seed, arrival),
            ),
            max_tokens=max_tokens,
            min_tokens=min(params.min_tokens, max_tokens),
            score_from=min(params.score_from + 1, length),
            thinking_budget=request.thinking_budget,
            adapter=request.adapter.digest if request.adapter else "",
            pooling=request.pooling.of(length) if request.pooling else None,
            cache_salt=_salt(request.cache_salt),
            priority=integer("priority", request.priority, -(2**63), 2**63 - 1),
            **fields,
        )

    def _seed(self, seed: int | None, arrival: int) -> int:
        if seed is not None:
            return seed % 2**64
        if self._config.seed is None:
            return secrets.randbits(64)
        # Hashed, since samples count up from their request's seed.
        key = f"{self._config.seed} {arrival}".encode()
        return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())


def require_generator(info: EngineInfo) -> None:
    if info.pooler:
        raise InvalidRequest(
            "This model cannot generate: it embeds, scores or classifies.", "model"
        )


def _no_limit(size: int, param: str) -> None:
    pass


def _large_objects(params: SamplingParams) -> tuple[int, ...]:
    if not isinstance(params, SamplingParams):
        raise InvalidRequest(
            f"sampling_params must be SamplingParams, not {type(params).__name__}.",
            "sampling_params",
        )
    values = (getattr(params, name) for name in _LARGE)
    return tuple(0 if isinstance(value, list) and not value else id(value) for value in values)


def _param(prompt: object) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def token_ids(given: Any) -> list[int]:
    try:
        if not isinstance(given, bytes):
            return list(map(operator.index, given))
    except TypeError:
        pass
    raise InvalidRequest("A prompt must be text or a list of token ids.", "prompt")


def _salt(salt: Any) -> str | None:
    if salt is None:
        return None
    if not isinstance(salt, str) or len(salt) > MAX_SALT_LENGTH:
        raise InvalidRequest(
            f"cache_salt must be text of at most {MAX_SALT_LENGTH} characters.", "cache_salt"
        )
    require_unicode("cache_salt", salt)
    return salt


def _grammar(params: SamplingParams, added_tokens: dict[str, int]) -> str | None:
    if params.structured_outputs is None:
        return None
    from surefoot.frontend.structured import StructuredOutputsParams, compile_grammar

    if not isinstance(params.structured_outputs, StructuredOutputsParams):
        raise InvalidRequest(
            "structured_outputs must be StructuredOutputsParams.", "structured_outputs"
        )
    grammar = compile_grammar(params.structured_outputs, added_tokens)
    require_unicode("structured_outputs", grammar)
    return grammar
