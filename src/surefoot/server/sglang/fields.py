"""The body of /generate, and the requests that it stands for."""

import copy
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, field, structs

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.requests.params import SamplingParams
from surefoot.server.constraints import Schema, Spellings, constraint_spelling, one_constraint
from surefoot.server.http.bodies import Body
from surefoot.server.service import Label, Service, check_prompt_count, new_id, output_kind

Start = Annotated[int, Meta(ge=-1)]

# Our names for SGLang's sampling parameters, where the two differ.
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
}
_CONSTRAINTS = {
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "structural_tag": "structural_tag",
}


class _ImageData(Struct):
    url: str


_Image = str | _ImageData  # A URL, a file's path, or a file in base64.


class Sampling(Struct, forbid_unknown_fields=True):
    max_new_tokens: int | None = 128
    min_new_tokens: int | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    sampling_seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    stop_regex: str | list[str] | None = None
    no_stop_trim: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    json_schema: Schema | str | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: dict[str, Any] | str | None = None

    def constraints(self) -> Spellings:
        return {name: {kind: getattr(self, name)} for name, kind in _CONSTRAINTS.items()}

    def keywords(self) -> dict[str, Any]:
        given = {
            _RENAMED.get(name, name): value
            for name, value in structs.asdict(self).items()
            if value is not None and name not in _CONSTRAINTS
        }
        constraint = one_constraint(self.constraints())
        return {"max_tokens": None, "structured_outputs": constraint} | given


class GenerateBody(Body, kw_only=True):
    """A field that may be a list has one value for all prompts, or one for each."""

    refused: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("video_data", "audio_data"), "this server takes only text and images"),
        "custom_logit_processor": "a request cannot bring code",
        "input_embeds": "a prompt is text or token ids",
        "return_hidden_states": "hidden states are not returned",
        "session_params": "send the whole text; the prefix cache keeps what was computed",
    }

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    image_data: _Image | list[_Image | list[_Image] | None] | None = None
    sampling_params: Sampling | list[Sampling] = field(default_factory=Sampling)
    rid: Label | list[Label] | None = None
    stream: bool = False
    return_logprob: bool | list[bool] = False
    logprob_start_len: Start | list[Start] | None = None
    top_logprobs_num: int | list[int] = 0
    token_ids_logprob: list[int | list[int] | None] | None = None
    return_text_in_logprobs: bool = False
    lora_path: str | list[str | None] | None = None
    cache_salt: str | None = None
    priority: int = 0

    def spelling(self) -> Mapping[str, str]:
        names = {ours: theirs for theirs, ours in _RENAMED.items()}
        names["prompt"] = "text" if self.input_ids is None else "input_ids"
        names["logprobs"] = names["prompt_logprobs"] = "top_logprobs_num"
        if isinstance(self.sampling_params, Sampling):
            names |= constraint_spelling(self.sampling_params.constraints())
        return names

    def prompts(self) -> tuple[Sequence[str | list[int]], bool]:
        """The prompts, and whether they came as a batch."""
        if (self.text is None) == (self.input_ids is None):
            raise InvalidRequest("Give either `text` or `input_ids`.", "text")
        prompts = self.text if self.input_ids is None else _ids("input_ids", self.input_ids)
        if not isinstance(prompts, list):
            return [prompts if isinstance(prompts, str) else list(prompts or ())], False
        check_prompt_count(len(prompts), "prompt")
        return [prompt or [] for prompt in prompts], True

    def requests(
        self, service: Service, prompts: Sequence[str | list[int]], batch: bool
    ) -> list[Request]:
        def each(name: str, value: Any) -> list[Any]:
            if not isinstance(value, list):
                return [value] * len(prompts)
            if len(value) != len(prompts):
                message = f"`{name}` has {len(value)} entries for {len(prompts)} prompts."
                raise InvalidRequest(message, name)
            return value

        if self.image_data and not service.takes_images:
            why = service.engine.image_list().no_images
            raise InvalidRequest(f"This server takes only text: {why}.", "image_data")
        columns = zip(
            prompts,
            each("sampling_params", self.sampling_params),
            each("rid", self.rid),
            each("return_logprob", self.return_logprob),
            each("logprob_start_len", self.logprob_start_len),
            each("top_logprobs_num", self.top_logprobs_num),
            each("token_ids_logprob", _ids("token_ids_logprob", self.token_ids_logprob or [])),
            map(service.adapter_named, each("lora_path", self.lora_path)),
            each("image_data", self.image_data) if batch else [self.image_data],
            strict=True,
        )
        requests = []
        common: dict[int, SamplingParams] = {}  # Prompts mostly share their `Sampling`.
        for prompt, sampling, rid, scored, start, top, asked, adapter, images in columns:
            if id(sampling) not in common:
                common[id(sampling)] = SamplingParams(
                    **sampling.keywords(),
                    penalize_prompt=False,
                    flat_logprobs=True,
                    output_kind=output_kind(self.stream),
                )
            params = common[id(sampling)]
            if start is None:  # A request that generates nothing can only mean its prompt.
                start = 0 if sampling.max_new_tokens == 0 else -1
            if scored:
                params = copy.copy(params)  # It shares the large lists, and is checked later.
                params.logprobs, params.token_ids_logprob = top, asked
            if scored and start >= 0:
                params.prompt_logprobs, params.score_from = top, start
            rid = rid or new_id()
            requests.append(
                Request(
                    prompt,
                    params,
                    rid,
                    None,
                    self.cache_salt,
                    self.priority,
                    adapter=adapter,
                    images=_urls(images),
                )
            )
        return requests


def _urls(given: Any) -> list[str]:
    if given is None or isinstance(given, list):
        return [url for each in given or () for url in _urls(each)]
    text = given if isinstance(given, str) else given.url
    # In base64, a JPEG starts with a slash too.
    is_bare = text.startswith("/9j/") or not (text.startswith("/") or ":" in text[:8])
    return [f"data:;base64,{text}" if is_bare else text]


def _ids(name: str, ids: Sequence[Any]) -> tuple[int, ...] | list[Any]:
    """One list of ids as a tuple, or a batch of such lists as a list."""
    kinds = set(map(type, ids))
    if kinds <= {int}:
        return tuple(ids)
    if int in kinds:
        raise InvalidRequest(f"`{name}` mixes single token ids with lists.", name)
    return list(ids)
