"""The request fields that completions and chat completions share."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from msgspec import Struct, structs, to_builtins

from surefoot.frontend.requests.params import SamplingParams
from surefoot.server.constraints import (
    Schema,
    Spellings,
    constraint_spelling,
    json_constraint,
    one_constraint,
)
from surefoot.server.http.bodies import Body
from surefoot.server.service import Label, Service, new_id

# These mean the same to `SamplingParams`.
_SAMPLING_FIELDS = (
    *("n", "best_of", "temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("allowed_token_ids", "bad_words", "min_tokens", "ignore_eos", "truncate_prompt_tokens"),
    *("stop", "stop_token_ids", "stop_regex", "skip_special_tokens"),
    *("spaces_between_special_tokens", "use_beam_search", "length_penalty"),
)


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ResponseFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: Schema | None = None  # {"name", "schema", "strict"}, or the schema itself.
    schema: Schema | None = None  # As llama.cpp and Fireworks take it.
    format: dict[str, Any] | None = None  # This and the rest belong to a structural tag.
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None

    def constraint(self) -> dict[str, Any]:
        if self.type == "text":
            return {}
        if self.type == "structural_tag":
            return {"structural_tag": to_builtins(self)}
        schema = self.json_schema or {}
        if "schema" in schema or schema.keys() <= {"name", "description", "strict"}:
            return json_constraint(
                self.type, schema.get("schema", self.schema), "response_format.json_schema.schema"
            )
        return {"json": schema}


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Schema | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: dict[str, Any] | str | None = None


class GenerationBody(Body, kw_only=True):
    refused: ClassVar[Mapping[str, str]] = {
        "logits_processors": "a request cannot bring code",
        "custom_logit_processor": "a request cannot bring code",
        "guided_whitespace_pattern": "the whitespace of JSON cannot be chosen",
        "prompt_embeds": "a prompt is text or token ids",
        "return_hidden_states": "hidden states are not returned",
    }

    model: str = ""
    lora_path: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    request_id: Label | None = None
    rid: Label | None = None
    priority: int = 0
    cache_salt: str | None = None

    n: int = 1
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None

    min_tokens: int | None = None
    ignore_eos: bool | None = None
    truncate_prompt_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    stop_regex: str | list[str] | None = None
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False

    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Schema | str | None = None
    regex: str | None = None
    ebnf: str | None = None

    def adapter_name(self) -> str | None:
        return self.lora_path

    def spelling(self) -> Mapping[str, str]:
        return constraint_spelling(self._constraints())

    def reply_id(self, prefix: str) -> str:
        return self.rid or prefix + (self.request_id or new_id())

    def params(self, service: Service, **own: Any) -> SamplingParams:
        return service.params(
            self.stream,
            **{name: getattr(self, name) for name in _SAMPLING_FIELDS},
            include_stop_str_in_output=self.include_stop_str_in_output or self.no_stop_trim,
            structured_outputs=one_constraint(self._constraints()),
            **own,
        )

    def tokens_as_ids(self, service: Service) -> bool:
        if self.return_tokens_as_token_ids is None:
            return service.config.return_tokens_as_token_ids
        return self.return_tokens_as_token_ids

    def _constraints(self) -> Spellings:
        structured = self.structured_outputs
        return {
            "response_format": self.response_format.constraint() if self.response_format else {},
            "structured_outputs": structs.asdict(structured) if structured else {},
            "guided_json": {"json": self.guided_json},
            "guided_regex": {"regex": self.guided_regex},
            "guided_choice": {"choice": self.guided_choice},
            "guided_grammar": {"grammar": self.guided_grammar},
            "json_schema": {"json": self.json_schema},
            "regex": {"regex": self.regex},
            "ebnf": {"grammar": self.ebnf},
        }
