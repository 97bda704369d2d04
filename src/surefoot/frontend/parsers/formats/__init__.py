"""Finds a model's formats: by vLLM's or SGLang's name for them, or else from its chat template."""

from collections.abc import Container, Mapping
from typing import TypeVar

from surefoot.core.errors import ConfigError
from surefoot.frontend.parsers.formats import (
    gemma4,
    glm,
    granite,
    hermes,
    lfm2,
    llama,
    minimax,
    mistral,
    nemotron,
    pythonic,
    qwen3_coder,
)
from surefoot.frontend.parsers.reasoning import (
    THINK_BRACKETS,
    THINK_TAGS,
    THOUGHT_CHANNEL,
    Thinking,
)
from surefoot.frontend.parsers.tools import ToolFormat
from surefoot.frontend.text.fitting import GRANITE_CALLS, LFM2_START, LFM2_TOOLS

T = TypeVar("T")

TOOL_FORMATS = {
    **dict.fromkeys(["hermes", "qwen", "qwen25"], hermes.HERMES),
    **dict.fromkeys(["qwen3_coder", "qwen3_xml"], qwen3_coder.QWEN3_CODER),
    **dict.fromkeys(["llama3_json", "llama3", "llama4_json"], llama.LLAMA),
    **dict.fromkeys(["pythonic", "llama4_pythonic"], pythonic.PYTHONIC),
    "mistral": mistral.MISTRAL,
    "gemma4": gemma4.GEMMA4,
    "lfm2": lfm2.LFM2,
    "nemotron_json": nemotron.NEMOTRON,
    "granite": granite.GRANITE,
    **dict.fromkeys(["glm45", "glm"], glm.GLM45),
    "glm47": glm.GLM47,
    "minimax_m2": minimax.MINIMAX,
}
REASONING_FORMATS = {
    **dict.fromkeys(["qwen3", "qwen3_thinking", "deepseek_r1", "deepseek_v3", "glm45"], THINK_TAGS),
    **dict.fromkeys(["nemotron_v3", "nemotron_3", "nano_v3", "super_v3"], THINK_TAGS),
    **dict.fromkeys(["glm47", "minimax_m2", "minimax"], THINK_TAGS),
    **dict.fromkeys(["minimax_m2_append_think", "minimax_append_think"], THINK_TAGS),
    "mistral": THINK_BRACKETS,
    "gemma4": THOUGHT_CHANNEL,
}


def find_tool_format(name: str | None, template: str, tokens: Container[str]) -> ToolFormat | None:
    if name:
        found = _look_up(TOOL_FORMATS, name, "--tool-call-parser")
    elif qwen3_coder.FUNCTION in template and qwen3_coder.PARAMETER in template:
        found = qwen3_coder.QWEN3_CODER
    elif hermes.OPEN in template and glm.KEY in template:
        has_newlines = any(glm.KEY_END + newline in template for newline in ("\n", r"\n"))
        found = glm.GLM45 if has_newlines else glm.GLM47
    elif hermes.OPEN in template:
        found = hermes.HERMES
    elif minimax.OPEN in template:
        found = minimax.MINIMAX
    elif GRANITE_CALLS in template:
        found = granite.GRANITE
    elif gemma4.OPEN in template:
        found = gemma4.GEMMA4
    elif mistral.CALLS in template:
        found = mistral.MISTRAL
    elif nemotron.OPEN in template:
        found = nemotron.NEMOTRON
    elif LFM2_START in template or (LFM2_TOOLS in template and LFM2_START in tokens):
        found = lfm2.LFM2
    elif pythonic.EXAMPLE in template:
        found = pythonic.PYTHONIC
    elif "ipython" in template and '"parameters"' in template:
        found = llama.LLAMA
    else:
        return None
    if found is mistral.MISTRAL and mistral.ARGS not in template and mistral.ARGS not in tokens:
        return mistral.MISTRAL_LIST
    return found


def find_thinking(name: str | None, template: str) -> Thinking | None:
    if name:
        return _look_up(REASONING_FORMATS, name, "--reasoning-parser")
    for thinking in (THINK_TAGS, THINK_BRACKETS, THOUGHT_CHANNEL):
        if thinking.opening in template or thinking.closing in template:
            return thinking
    return None


def _look_up(formats: Mapping[str, T], name: str, flag: str) -> T:
    try:
        return formats[name.lower().replace("-", "_")]
    except KeyError:
        raise ConfigError(
            f"{flag} {name} is not supported. Choose from {', '.join(formats)}, "
            "or leave the flag out to go by the chat template."
        ) from None
