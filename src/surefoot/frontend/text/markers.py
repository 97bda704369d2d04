"""Markers of particular models, which both the prompt's writer and the reply's parser must know."""

import json
from collections.abc import Container
from typing import Any

HARMONY_CHANNEL = "<|channel|>"
HARMONY_ENDINGS = ("<|return|>", "<|call|>")  # Of a reply.

# These models' templates may leave earlier calls out.
HERMES_OPEN, HERMES_CLOSE = "<tool_call>", "</tool_call>"  # SmolLM3's.
GRANITE_CALLS = "<|tool_call|>"
LFM2_TOOLS = "List of tools: "
LFM2_START, LFM2_END = "<|tool_call_start|>", "<|tool_call_end|>"
DEEPSEEK_MARKERS = tuple(
    f"<\uff5ctool▁{name}\uff5c>"
    for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
DEEPSEEK_FENCE = "```json"  # V3 and R1 have it, and V3.1 does not.


def calls_as_deepseek(template: str, tokens: Container[str]) -> bool:
    """R1's distillations have its template, but neither its markers nor its training in them."""
    calls = DEEPSEEK_MARKERS[0]
    return calls in template and (calls in tokens or "tools" in template)


def with_calls(
    content: str, functions: list[dict[str, Any]], template: str, tokens: Container[str]
) -> str:
    """A reply's text and calls, in the form that is parsed, because a model imitates them."""
    if calls_as_deepseek(template, tokens):
        return content + _deepseek_calls(functions, DEEPSEEK_FENCE in template)
    if GRANITE_CALLS in template:
        return f"{content}{GRANITE_CALLS}{dump(functions)}"
    if LFM2_TOOLS in template:
        return f"{content}{LFM2_START}[{', '.join(map(_python_call, functions))}]{LFM2_END}"
    form = f"{HERMES_OPEN}\n{{}}\n{HERMES_CLOSE}" if HERMES_OPEN in template else "{}"
    return "\n".join(filter(None, [content, *map(form.format, map(dump, functions))]))


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _python_call(function: dict[str, Any]) -> str:
    arguments = (f"{key}={dump(value)}" for key, value in function["arguments"].items())
    return f"{function.get('name')}({', '.join(arguments)})"


def _deepseek_calls(functions: list[dict[str, Any]], is_fenced: bool) -> str:
    calls, call, separator, call_end, calls_end = DEEPSEEK_MARKERS
    form = f"function{separator}%s\n{DEEPSEEK_FENCE}\n%s\n```" if is_fenced else f"%s{separator}%s"
    bodies = (form % (each.get("name"), dump(each["arguments"])) for each in functions)
    return calls + ("\n" * is_fenced).join(call + body + call_end for body in bodies) + calls_end
