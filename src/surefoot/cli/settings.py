"""Sorts keywords into the engine's config and the server's.

The engine's keywords are tabled in `frontend.keywords`, since `LLM` takes them too. These
tables hold the rest.
"""

import json
import logging
import os
from collections.abc import Container, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError
from surefoot.options import keywords
from surefoot.options.args import engine_config, size
from surefoot.options.flags import Flags, as_flag
from surefoot.options.keywords import Ignored, Lacking
from surefoot.server.config import ServerConfig

logger = logging.getLogger(__name__)

_Positive = Annotated[int, Meta(ge=1)]
_Text = Annotated[str, Meta(min_length=1)]
_Texts = Annotated[tuple[_Text, ...], Meta(min_length=1)]
_Level = Literal["trace", "debug", "info", "warning", "error", "critical"]


class Field(NamedTuple):
    """A keyword that sets a field of `ServerConfig`."""

    type: type
    valid: Any
    expected: str
    name: str | None = None  # If it differs from the keyword.


_SWITCH = Field(bool, bool, "true or false")
_TEXT = Field(str, _Text, "text")
_COUNT = Field(int, _Positive, "a whole number above 0")

FIELDS = {
    "host": Field(str, _Text, "an address"),
    "port": Field(int, Annotated[int, Meta(ge=0, le=65535)], "from 0 to 65535"),
    "served_model_name": Field(list, _Texts, "one or more names", "served_model_names"),
    "api_key": Field(list, _Texts, "one or more keys, none of them empty", "api_keys"),
    "allowed_origins": Field(list, tuple[_Text, ...], "a list of origins"),
    "default_chat_template_kwargs": Field(dict, dict[str, Any], "a JSON object"),
    "tool_call_parser": Field(str, _Text, "a parser's name"),
    "reasoning_parser": Field(str, _Text, "a parser's name"),
    "max_body_bytes": _COUNT,
    "stream_interval": _COUNT,
    "incremental_streaming_output": _SWITCH,
    "return_tokens_as_token_ids": _SWITCH,
    "shutdown_timeout": Field(float, Annotated[float, Meta(ge=0)], "seconds"),
    "keep_alive_timeout": _COUNT,
    "access_log": _SWITCH,
    "constrain_tool_calls": _SWITCH,
    "uds": _TEXT,
    "root_path": _TEXT,
    "ssl_keyfile": _TEXT,
    "ssl_keyfile_password": _TEXT,
    "ssl_certfile": _TEXT,
    "ssl_ca_certs": _TEXT,
    "ssl_cert_reqs": Field(int, Literal[0, 1, 2], "0, 1 or 2"),
    "ssl_ciphers": _TEXT,
    "otlp_traces_endpoint": _TEXT,
}

# Keywords that are no fields, but act here.
DERIVED: dict[str, type] = {"log_level": str, "disable_uvicorn_access_log": bool}

ALIASES = {"uvicorn_log_level": "log_level", "stream_output": "incremental_streaming_output"}

IGNORED = {
    "enable_auto_tool_choice": Ignored(bool, "tool calls are always parsed"),
    "enable_prompt_tokens_details": Ignored(bool, "usage always counts cached tokens"),
    "enable_cache_report": Ignored(bool, "usage always counts cached tokens"),
    "enable_metrics": Ignored(bool, "/metrics is always served"),
    "log_requests": Ignored(bool, "prompts are never logged"),
    "max_log_len": Ignored(int, "prompts are never logged"),
    "log_level_http": Ignored(str, "--log-level sets every log's level"),
    "decode_log_interval": Ignored(int, "figures are logged every 10 s"),
    "chat_template_content_format": Ignored(str, "messages are fitted to the template"),
    "api_server_count": Ignored(int, "one process serves HTTP"),
    "disable_frontend_multiprocessing": Ignored(bool, "the engine always has its own process"),
    "disable_fastapi_docs": Ignored(bool, "no documentation pages are served"),
    "skip_server_warmup": Ignored(bool, "no warm-up request is sent"),
}

LACKING = {
    "middleware": Lacking(str, "plugins"),
    "tool_parser_plugin": Lacking(str, "plugins"),
    "lora_modules": Lacking(list, "LoRA adapters"),
    "lora_paths": Lacking(list, "LoRA adapters"),
    "response_role": Lacking(str, "replies in another role", ("assistant",)),
    "allow_auto_truncate": Lacking(bool, "cutting prompts unasked", (False,)),
}

_KEY_VARIABLES = ("SUREFOOT_API_KEY", "VLLM_API_KEY")
IGNORED_VARIABLES = {
    "VLLM_CPU_OMP_THREADS_BIND": "threads follow the process's affinity, or --threads",
    "VLLM_BATCH_INVARIANT": "results never depend on the batch",
}

KEYWORDS = DERIVED | {name: row.type for name, row in (FIELDS | IGNORED | LACKING).items()}
KEYWORDS |= {alias: KEYWORDS[name] for alias, name in ALIASES.items()}


class Settings(NamedTuple):
    engine: EngineConfig
    server: ServerConfig
    own: dict[str, Any]  # The keywords that are the command's own, as they were given.


def read_settings(
    arguments: list[str], own: Mapping[str, type] = {}, used: Container[str] = FIELDS
) -> Settings:
    """Read the flags of a command that runs a model.

    It may have keywords of its `own`, and names those of the server's that are `used`. The others
    are let through, so that one config file serves every command.
    """
    flags = Flags(keywords.KEYWORDS | KEYWORDS | dict(own), keywords.ALIASES | ALIASES)
    given = flags.read(arguments)
    for_command = {keyword: given.pop(keyword) for keyword in own if keyword in given}
    for_server = {ALIASES.get(k, k): given.pop(k) for k in KEYWORDS if k in given}
    if "log_level" in for_server:
        _set_log_level(for_server.pop("log_level"))
    server = _server_config(for_server)
    engine = engine_config(given, as_flag)
    for keyword in for_server:
        if keyword in IGNORED:
            logger.warning("%s has no effect: %s.", as_flag(keyword), IGNORED[keyword].reason)
        elif keyword in FIELDS and keyword not in used:
            logger.warning("%s has no effect on this command.", as_flag(keyword))
    for variable, reason in IGNORED_VARIABLES.items():
        if os.environ.get(variable):
            logger.warning("%s has no effect: %s.", variable, reason)
    return Settings(engine, server, for_command)


def _server_config(given: dict[str, Any]) -> ServerConfig:
    fields: dict[str, Any] = {}
    if key := next(filter(None, map(os.environ.get, _KEY_VARIABLES)), None):
        fields["api_keys"] = (key,)
    if given.get("disable_uvicorn_access_log"):
        fields["access_log"] = False
    for keyword, value in given.items():
        if keyword in FIELDS:
            fields[FIELDS[keyword].name or keyword] = parse(keyword, FIELDS[keyword], value)
        elif keyword in LACKING and value not in LACKING[keyword].off:
            feature = LACKING[keyword].feature
            raise ConfigError(
                f"{as_flag(keyword)} is set, but Surefoot does not support {feature}."
            )
    return ServerConfig(**fields)


def parse(keyword: str, field: Field, value: Any) -> Any:
    """The value, checked, from its text."""
    shown = "" if keyword in ("api_key", "ssl_keyfile_password") else f", not {value!r}"
    try:
        if field.type is list and isinstance(value, str):
            value = [value]
        if keyword == "allowed_origins" and len(value) == 1 and str(value[0]).startswith("["):
            value = json.loads(value[0])  # vLLM takes these as one JSON list.
        if isinstance(value, str) and field.type is dict:
            value = json.loads(value)
        if isinstance(value, str) and field.type is int:
            value = size(value)
        return msgspec.convert(value, field.valid, strict=False)
    except (ValueError, RecursionError):
        raise ConfigError(f"{as_flag(keyword)} must be {field.expected}{shown}.") from None


def _set_log_level(text: object) -> None:
    levels = Field(str, _Level, "debug, info, warning, error or critical")
    level = parse("log_level", levels, str(text).lower()).replace("trace", "debug")
    for name in ("surefoot", "uvicorn"):
        logging.getLogger(name).setLevel(level.upper())
