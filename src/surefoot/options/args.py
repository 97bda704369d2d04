"""From keywords, in any of their spellings, to one checked `EngineConfig`."""

import difflib
import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args, get_origin

import msgspec

from surefoot.core.batch import PAGE_SIZE
from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError
from surefoot.options.keywords import (
    ALIASES,
    DRAFT_METHODS,
    FIELDS,
    IGNORED,
    KEYWORDS,
    LACKING,
    LOOKUP_METHODS,
    MAXIMUMS,
    MINIMUMS,
    SPECULATIVE_KEYS,
    STORED_FORMATS,
    VALUES,
)

logger = logging.getLogger(__name__)


def engine_config(keywords: Mapping[str, Any], spell: Callable[[str], str] = str) -> EngineConfig:
    """Raises `ConfigError`. `spell` writes a keyword as the user knows it, say as a flag.

    None leaves a keyword unset. Any value may be text, as on a command line: "8", "32k" or JSON.
    """
    given: dict[str, Any] = {}
    spelling: dict[str, str] = {}
    ignored = []
    block_size = PAGE_SIZE
    for written, name, value in _flattened(keywords, spell):
        if value is None:
            continue
        if name == "hf_token":
            if isinstance(value, str):  # Every child process inherits it, and no config holds it.
                os.environ["HF_TOKEN"] = value
            continue
        if name == "block_size" and keywords.get("num_gpu_blocks_override") is not None:
            block_size = _parse(written, name, value)
            continue
        if name.endswith("quantization") and value in STORED_FORMATS:
            ignored.append(
                f"{written} {value} has no effect: a checkpoint's format is read from its files, "
                "and only int8 and int4 quantize float weights."
            )
            continue
        if name in IGNORED:
            ignored.append(f"{written} has no effect: {IGNORED[name].reason}.")
            continue
        value = _parse(written, name, value)
        if name in LACKING:
            if value not in LACKING[name].off:
                raise ConfigError(
                    f"{written} is {value!r}, but Surefoot does not support "
                    f"{LACKING[name].feature}."
                )
        elif value is not None:
            if given.setdefault(name, value) != value:
                raise ConfigError(
                    f"{spelling[name]} and {written} are one setting, but were given as "
                    f"{given[name]!r} and {value!r}."
                )
            spelling[name] = written

    if not given.get("model"):
        raise ConfigError("No model was given. Name a folder or a model on Hugging Face.")
    if given.pop("disable_radix_cache", False):
        given["enable_prefix_caching"] = False
    if "async_scheduling" in given:
        given.setdefault("steps_in_flight", 2 if given.pop("async_scheduling") else 1)
    if given.pop("disable_overlap_schedule", False):
        given.setdefault("steps_in_flight", 1)
    if rope := {key: given.pop(key) for key in ("rope_scaling", "rope_theta") if key in given}:
        given["hf_overrides"] = given.get("hf_overrides", {}) | rope
    _settle_pool(given, block_size)
    _settle_ranks(given, spelling)
    _settle_speculation(given, spell)
    for line in ignored:
        logger.warning(line)
    return EngineConfig(**given)


def _flattened(
    keywords: Mapping[str, Any], spell: Callable[[str], str]
) -> list[tuple[str, str, Any]]:
    """Each keyword as it was written, its one name here, and its value."""
    result = []
    for keyword, value in keywords.items():
        if keyword not in KEYWORDS:
            raise _unknown(f"option {spell(keyword)}", keyword, KEYWORDS, spell)
        if keyword != "speculative_config":
            result.append((spell(keyword), ALIASES.get(keyword, keyword), value))
        elif value is not None:
            for key, item in _parse(spell(keyword), keyword, value).items():
                if key not in SPECULATIVE_KEYS:
                    raise _unknown(f"key {key!r} in {spell(keyword)}", key, SPECULATIVE_KEYS, repr)
                result.append((f"{spell(keyword)}.{key}", SPECULATIVE_KEYS[key], item))
    return result


def _unknown(
    what: str, name: str, known: Mapping[str, Any], spell: Callable[[str], str]
) -> ConfigError:
    nearest = difflib.get_close_matches(str(name), known, n=1, cutoff=0.5)
    return ConfigError(f"Unknown {what}." + "".join(f" Did you mean {spell(n)}?" for n in nearest))


def _parse(written: str, name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name == "dtype":
        value = str(value).removeprefix("torch.")
    if isinstance(value, str | int):
        value = VALUES.get(name, {}).get(value, value)
    if value is None:
        return None

    kind, hint = KEYWORDS[name], FIELDS.get(name, KEYWORDS[name])
    try:
        if isinstance(value, str) and kind is dict:
            value = json.loads(value)
        if isinstance(value, str) and kind is int:
            value = size(value)
        value = msgspec.convert(value, hint, strict=False)
    except (ValueError, RecursionError):
        raise ConfigError(f"{written} must be {_expected(hint, kind)}, not {value!r}.") from None
    if name not in LACKING and kind in (int, float):
        low, high = MINIMUMS.get(name, 1), MAXIMUMS.get(name, 2**31 - 1)
        if not low <= value <= high:
            raise ConfigError(f"{written} must be from {low} to {high}, not {value}.")
    return value


def size(text: str) -> int:
    """A whole number. As in vLLM, 32k is 32000 and 32K is 32768."""
    if match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kmgKMG])", text):
        base = 1024 if match[2].isupper() else 1000
        return round(float(match[1]) * int(base ** ("kmg".index(match[2].lower()) + 1)))
    return int(text)


def _expected(hint: Any, kind: type) -> str:
    literals = [part for part in (hint, *get_args(hint)) if get_origin(part) is Literal]
    if choices := [choice for literal in literals for choice in get_args(literal)]:
        return "one of " + ", ".join(choices)
    names = {int: "an integer", float: "a number", bool: "true or false", dict: "a JSON object"}
    return names.get(kind, "text")


def _settle_pool(given: dict[str, Any], block_size: int) -> None:
    if blocks := given.pop("num_gpu_blocks_override", None):
        tokens = blocks * block_size
        given["max_total_tokens"] = min(tokens, given.get("max_total_tokens", tokens))
    space = os.environ.get("VLLM_CPU_KVCACHE_SPACE")
    if space and not given.keys() & {"max_total_tokens", "kv_cache_memory_bytes"}:
        if not re.fullmatch(r"\d{1,6}(\.\d+)?", space.strip()):
            raise ConfigError(f"VLLM_CPU_KVCACHE_SPACE must be a number of GiB, not {space!r}.")
        given["kv_cache_memory_bytes"] = int(float(space) * 2**30) or None


def _settle_ranks(given: dict[str, Any], spelling: dict[str, str]) -> None:
    executor = "distributed_executor_backend"
    if given.pop("use_ray", False) and given.setdefault(executor, "ray") != "ray":
        raise ConfigError(f"{spelling['use_ray']} contradicts {spelling[executor]} mp.")
    ranks, draft = given.get("tensor_parallel_size", 1), "speculative_draft_tensor_parallel_size"
    if given.get(draft, 1) not in (1, ranks):
        raise ConfigError(
            f"{spelling[draft]} must be 1 or the model's tensor-parallel size, which is {ranks}, "
            f"not {given[draft]}."
        )


def _settle_speculation(given: dict[str, Any], spell: Callable[[str], str]) -> None:
    method = given.pop("speculative_method", "").lower()
    if given.get("speculative_model") in ("[ngram]", "ngram"):
        del given["speculative_model"]
        method = method or "ngram"
    draft = given.get("speculative_model")

    if method and method not in LOOKUP_METHODS + DRAFT_METHODS:
        raise ConfigError(
            f"Surefoot does not support the speculative method {method!r}. "
            "It has ngram (lookup, which is on by default), draft_model, eagle, eagle3 and "
            "mlp_speculator."
        )
    if method in DRAFT_METHODS and not draft:
        raise ConfigError(f"The speculative method {method} needs {spell('speculative_model')}.")
    if method in LOOKUP_METHODS and draft:
        raise ConfigError(f"The speculative method {method} takes no model, but got {draft!r}.")
    if given.get("num_speculative_tokens") == 0:
        del given["num_speculative_tokens"]
        given["speculation"] = False


class AsyncEngineArgs:
    """Takes the same keywords as `LLM`. They can be read and assigned as attributes."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        for keyword in keywords.keys() - KEYWORDS.keys():
            raise _unknown(f"option {keyword}", keyword, KEYWORDS, str)
        vars(self).update(keywords, model=model)

    def __getattr__(self, name: str) -> Any:
        if name not in KEYWORDS:
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        return getattr(EngineConfig(model=""), name, None)

    def __repr__(self) -> str:
        keywords = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({keywords})"

    def _config(self) -> EngineConfig:
        return engine_config(vars(self))


EngineArgs = AsyncEngineArgs
