"""From the engine's checked options to its config, where several options bear on one field."""

import logging
import os
import re
from collections.abc import Callable
from typing import Any

from surefoot.core.batch import PAGE_SIZE
from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError
from surefoot.core.images import MAX_IMAGES
from surefoot.options.adapters import adapter_paths
from surefoot.options.ray_actor import fit_to_actor
from surefoot.options.values import TRUTH

logger = logging.getLogger(__name__)

_TASKS = ("generate", "embed", "classify", "score", "reward")
_LOOKUP_METHODS = ("ngram", "ngram_gpu", "suffix")
_BLOCK_METHODS = ("dflash", "dspark")
_DRAFT_METHODS = ("draft_model", "standalone", "eagle", "eagle3", "mlp_speculator", *_BLOCK_METHODS)
_MTP_METHODS = re.compile(r"(\w+_)?mtp|nextn")  # vLLM has a name for each family's.


def assemble(values: dict[str, Any], spell: Callable[[str], str]) -> EngineConfig:
    """The config from checked values. `spell` writes a name as the user knows it, say as a flag."""
    if not values.get("model"):
        raise ConfigError("No model was given. Name a folder or a model on Hugging Face.")
    if rope := {key: values.pop(key) for key in ("rope_scaling", "rope_theta") if key in values}:
        values["hf_overrides"] = values.get("hf_overrides", {}) | rope
    _choose_task(values, spell)
    _size_pool(values, spell)
    _cut_stages(values, spell)
    _count_media(values, spell)
    _choose_drafter(values, spell)
    _name_adapters(values, spell)
    fit_to_actor(values, spell)
    # The token stays out of the config, which is logged and served. Child processes inherit it.
    token = str(values.pop("hf_token", ""))
    if token and token.lower() not in TRUTH:  # In vLLM, true means the stored login.
        os.environ["HF_TOKEN"] = token
    return EngineConfig(**values)


def _choose_task(values: dict[str, Any], spell: Callable[[str], str]) -> None:
    """vLLM has since split its `task` into `runner` and `convert`."""
    if task := values.pop("task", None):
        if task not in _TASKS:
            raise ConfigError(f"{spell('task')} must be one of {', '.join(_TASKS)}, not {task!r}.")
        values.setdefault("runner", "generate" if task == "generate" else "pooling")
        if task in ("embed", "classify"):
            values.setdefault("convert", task)
    if values.get("runner") == "generate" and values.get("convert") in ("embed", "classify"):
        raise ConfigError(f"A model cannot both generate and {values['convert']}.")


def _size_pool(values: dict[str, Any], spell: Callable[[str], str]) -> None:
    block_size = values.pop("block_size", None)
    if blocks := values.pop("num_gpu_blocks_override", None):
        tokens = blocks * (block_size or PAGE_SIZE)
        values["max_total_tokens"] = min(tokens, values.get("max_total_tokens", tokens))
    elif block_size:
        logger.warning("%s has no effect: there is one kind of KV page.", spell("block_size"))
    space = os.environ.get("VLLM_CPU_KVCACHE_SPACE")
    if space and not values.keys() & {"max_total_tokens", "kv_cache_memory_bytes"}:
        if not re.fullmatch(r"\d{1,6}(\.\d+)?", space.strip()):
            raise ConfigError(f"VLLM_CPU_KVCACHE_SPACE must be a number of GiB, not {space!r}.")
        values["kv_cache_memory_bytes"] = int(float(space) * 2**30) or None


def _cut_stages(values: dict[str, Any], spell: Callable[[str], str]) -> None:
    name = "pipeline_layer_partition"
    if values.get("pipeline_parallel_size", 1) > 1:
        variables = ("VLLM_PP_LAYER_PARTITION", "SGLANG_PP_LAYER_PARTITION")
        values.setdefault(name, next(filter(None, map(os.environ.get, variables)), None))
    elif name in values:
        raise ConfigError(f"{spell(name)} needs a {spell('pipeline_parallel_size')} above 1.")


def _name_adapters(values: dict[str, Any], spell: Callable[[str], str]) -> None:
    if paths := adapter_paths(values.pop("lora_modules", ()), spell("lora_modules")):
        values["lora_modules"] = paths
        if not values.setdefault("enable_lora", True):
            raise ConfigError(
                f"{spell('lora_modules')} needs {spell('enable_lora')}, which is off."
            )


def _count_media(values: dict[str, Any], spell: Callable[[str], str]) -> None:
    """vLLM also takes `{"count": 4, "width": 512}`, whose sizes only guide its memory profile."""
    limits = values.get("limit_mm_per_prompt", {})
    for kind, given in limits.items():
        limits[kind] = count = given.get("count", MAX_IMAGES) if isinstance(given, dict) else given
        if kind not in ("image", "video", "audio") or type(count) is not int or count < 0:
            raise ConfigError(
                f"{spell('limit_mm_per_prompt')} maps image, video or audio to a count, not "
                f"{kind!r} to {given!r}."
            )


def _choose_drafter(values: dict[str, Any], spell: Callable[[str], str]) -> None:
    method = values.pop("speculative_method", "").lower()
    if values.get("speculative_model") in ("[ngram]", "ngram"):
        del values["speculative_model"]
        method = method or "ngram"
    draft = values.get("speculative_model")
    is_own = draft in (None, values["model"])

    # SGLang's EAGLE means MTP, unless it is given another checkpoint.
    if _MTP_METHODS.fullmatch(method) or (method == "eagle" and is_own):
        if not values.setdefault("mtp", True):
            raise ConfigError(
                f"The speculative method {method} needs {spell('mtp')}, which is off."
            )
        if is_own and not values.get("speculative_revision"):
            values.pop("speculative_model", None)
    elif method in _LOOKUP_METHODS:
        values.setdefault("mtp", False)
        values.setdefault("self_draft", False)
    elif method and method not in _DRAFT_METHODS:
        raise ConfigError(
            f"Surefoot does not support the speculative method {method!r}. "
            "It has ngram (lookup, which is on by default), mtp, draft_model, eagle, eagle3, "
            "dflash, dspark and mlp_speculator."
        )
    elif method and not draft:
        raise ConfigError(f"The speculative method {method} needs {spell('speculative_model')}.")
    if method in _LOOKUP_METHODS and draft:
        raise ConfigError(f"The speculative method {method} takes no model, but got {draft!r}.")
    _choose_self_draft(values, spell)
    # SGLang counts a drafter's passes. A block takes one, however long it is.
    steps = values.pop("speculative_num_steps", None)
    if steps is not None and method not in _BLOCK_METHODS:
        depth = values.setdefault("num_speculative_tokens", steps)
        if depth != steps:
            raise ConfigError(
                f"{spell('num_speculative_tokens')} and {spell('speculative_num_steps')} are one "
                f"setting, but were given as {depth} and {steps}."
            )
    if values.get("num_speculative_tokens") == 0:
        del values["num_speculative_tokens"]
        values["speculation"] = False
    ranks, name = values.get("tensor_parallel_size", 1), "speculative_draft_tensor_parallel_size"
    if values.get(name, 1) not in (1, ranks):
        raise ConfigError(
            f"{spell(name)} must be 1 or the model's tensor-parallel size, which is {ranks}, "
            f"not {values[name]}."
        )


def _choose_self_draft(values: dict[str, Any], spell: Callable[[str], str]) -> None:
    draft = values.get("speculative_model"), values.get("speculative_revision")
    # The target, named as its own draft in int4, is a self-draft.
    if (
        draft == (values["model"], values.get("revision"))
        and values.get("speculative_quantization") == "int4"
        and not values.get("mtp")
        and values.setdefault("self_draft", True)
    ):
        del values["speculative_model"]
    if values.get("self_draft") and values.get("speculative_quantization") in ("none", "int8"):
        raise ConfigError(
            f"{spell('self_draft')} is in int4. Leave out {spell('speculative_quantization')}."
        )
    for other in ("speculative_model", "mtp"):
        if values.get("self_draft") and values.get(other):
            raise ConfigError(
                f"{spell('self_draft')} and {spell(other)} each name a draft. Pick one."
            )
