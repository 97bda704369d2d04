"""Finds a model's formats: by vLLM's or SGLang's name for them, or else from its chat template."""

from collections.abc import Container, Mapping
from typing import TypeVar

from surefoot.core.errors import ConfigError
from surefoot.frontend.parsers.channels import MESSAGE, Channels
from surefoot.frontend.parsers.formats import (
    deepseek,
    gemma4,
    glm,
    hermes,
    lists,
    llama,
    mistral,
    pythonic,
    qwen3_coder,
)
from surefoot.frontend.parsers.formats.harmony import HARMONY
from surefoot.frontend.parsers.formats.minimax import MINIMAX
from surefoot.frontend.parsers.formats.muse import MUSE
from surefoot.frontend.parsers.reasoning import (
    SEED_THINK,
    THINK_BRACKETS,
    THINK_TAGS,
    THOUGHT_CHANNEL,
    Thinking,
)
from surefoot.frontend.parsers.tools import ToolFormat
from surefoot.frontend.text import markers

T = TypeVar("T")

TOOL_FORMATS = {
    **dict.fromkeys(["hermes", "qwen", "qwen25", "qwen3_json", "granite4"], hermes.HERMES),
    **dict.fromkeys(["qwen3_coder", "qwen3_xml"], qwen3_coder.QWEN3_CODER),
    **dict.fromkeys(["llama3_json", "llama3", "llama4_json"], llama.LLAMA),
    **dict.fromkeys(["pythonic", "llama4_pythonic"], pythonic.PYTHONIC),
    "seed_oss": qwen3_coder.SEED_OSS,
    "mistral": mistral.MISTRAL,
    "gemma4": gemma4.GEMMA4,
    "lfm2": pythonic.LFM2,
    "nemotron_json": lists.NEMOTRON,
    "granite": lists.GRANITE,
    **dict.fromkeys(["glm45", "glm"], glm.GLM45),
    "glm47": glm.GLM47,
    "minimax_m2": MINIMAX,
    **dict.fromkeys(["deepseek_v3", "deepseekv3"], deepseek.V3),
    **dict.fromkeys(["deepseek_v31", "deepseekv31"], deepseek.V3_1),
    **dict.fromkeys(["openai", "gpt_oss"], HARMONY.calls),
    **dict.fromkeys(["muse_glimmer", "muse"], MUSE.calls),
}
REASONING_FORMATS: dict[str, Thinking | Channels] = {
    **dict.fromkeys(["qwen3", "qwen3_thinking", "deepseek_r1", "deepseek_v3", "glm45"], THINK_TAGS),
    **dict.fromkeys(["nemotron_v3", "nemotron_3", "nano_v3", "super_v3"], THINK_TAGS),
    **dict.fromkeys(["glm47", "minimax_m2", "minimax"], THINK_TAGS),
    **dict.fromkeys(["minimax_m2_append_think", "minimax_append_think"], THINK_TAGS),
    "seed_oss": SEED_THINK,
    "mistral": THINK_BRACKETS,
    "gemma4": THOUGHT_CHANNEL,
    **dict.fromkeys(["openai_gptoss", "gpt_oss"], HARMONY),
    **dict.fromkeys(["muse_glimmer", "muse"], MUSE),
}


def find_formats(
    template: str, tokens: Container[str], tool_parser: str | None, reasoning_parser: str | None
) -> tuple[ToolFormat, Thinking | Channels | None]:
    """The format of calls, and that of thinking."""
    form, thinking = _tool_format_of(template, tokens), _thinking_of(template)
    if tool_parser:
        named = _look_up(TOOL_FORMATS, tool_parser, "--tool-call-parser")
        # vLLM's two names for GLM mean one parser, so the template decides between the spellings.
        form = form if {form, named} <= {glm.GLM45, glm.GLM47} else named
    if reasoning_parser:
        thinking = _look_up(REASONING_FORMATS, reasoning_parser, "--reasoning-parser")

    for channels in (HARMONY, MUSE):  # Each of these is one format for calls and thinking.
        is_calls, is_thinking = form is channels.calls, thinking is channels
        if not (is_calls or is_thinking):
            continue
        if (tool_parser and not is_calls) or (reasoning_parser and not is_thinking):
            raise ConfigError(
                "gpt-oss and Muse have one format for both tool calls and reasoning, so "
                "--tool-call-parser, --reasoning-parser and the chat template must agree on it. "
                "Leave the flags out to go by the template."
            )
        return channels.calls, channels
    if form is mistral.MISTRAL and mistral.ARGS not in template and mistral.ARGS not in tokens:
        form = mistral.MISTRAL_LIST
    return form, thinking


def _tool_format_of(template: str, tokens: Container[str]) -> ToolFormat:
    if channels := _channels_of(template):
        return channels.calls
    if qwen3_coder.SEED_OSS.trigger in template:
        return qwen3_coder.SEED_OSS
    if qwen3_coder.FUNCTION in template and qwen3_coder.PARAMETER in template:
        return qwen3_coder.QWEN3_CODER
    if hermes.OPEN in template and glm.KEY in template:
        has_newlines = any(glm.KEY_END + newline in template for newline in ("\n", r"\n"))
        return glm.GLM45 if has_newlines else glm.GLM47
    if markers.calls_as_deepseek(template, tokens):
        return deepseek.V3 if markers.DEEPSEEK_FENCE in template else deepseek.V3_1
    # Apriel's and MiniMax-M3's templates mention Hermes's tag, but their calls have other forms.
    if hermes.OPEN in template and "<tool_calls>" not in template and "<invoke" not in template:
        return hermes.HERMES
    for form in (
        gemma4.GEMMA4,
        MINIMAX,
        lists.GRANITE,
        mistral.MISTRAL,
        lists.NEMOTRON,
        pythonic.LFM2,
    ):
        if form.trigger in template:
            return form
    if markers.LFM2_TOOLS in template and markers.LFM2_START in tokens:
        return pythonic.LFM2
    if pythonic.EXAMPLE in template:
        return pythonic.PYTHONIC
    return llama.LLAMA if "ipython" in template and '"parameters"' in template else llama.PLAIN_JSON


def _thinking_of(template: str) -> Thinking | Channels | None:
    if channels := _channels_of(template):
        return channels
    for thinking in (THINK_TAGS, THINK_BRACKETS, THOUGHT_CHANNEL, SEED_THINK):
        if thinking.opening in template or thinking.closing in template:
            return thinking
    return None


def _channels_of(template: str) -> Channels | None:
    if MESSAGE in template and MUSE.calls.trigger in template:
        return MUSE
    return HARMONY if MESSAGE in template and HARMONY.label in template else None


def _look_up(formats: Mapping[str, T], name: str, flag: str) -> T:
    try:
        return formats[name.lower().replace("-", "_")]
    except KeyError:
        raise ConfigError(
            f"{flag} {name} is not supported. Choose from {', '.join(formats)}, "
            "or leave the flag out to go by the chat template."
        ) from None
