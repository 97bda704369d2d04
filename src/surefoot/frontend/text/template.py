"""Conversations into prompt text, through the model's chat template."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from surefoot.core.errors import ConfigError, InvalidRequest
from surefoot.frontend.requests.inputs import Chat
from surefoot.system.textfiles import read_text

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# Template variables that would be taken for arguments of `apply_chat_template`.
_RESERVED = {
    *("self", "conversation", "conversations", "messages", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "tokenize", "tokenizer_kwargs"),
    *("return_assistant_tokens_mask", "sanitize_control_tokens"),
}


def read_template(given: str) -> str:
    """The source of `--chat-template`, which is Jinja, or the path of a Jinja or JSON file."""
    import jinja2

    source = given if re.search(r"\{[{%]", given) else read_text(Path(given).expanduser())
    if given.lower().endswith(".json"):
        try:
            source = json.loads(source)["chat_template"]
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f'{given} is not a JSON object with a "chat_template".') from None
    if not isinstance(source, str) or not re.search(r"\{[{%]", source):
        raise ConfigError(f"{given} holds no Jinja template.")
    try:
        # transformers adds the tag `generation`, which to the parser is a block like any other.
        plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source)
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}"
        ) from None
    return source


def render(hf: Any, chat: Chat) -> str:
    if not (chat.chat_template or hf.chat_template):
        raise InvalidRequest(
            "This model has no chat template. Supply one with --chat-template (chat_template= in "
            "Python), or send plain completions.",
            "messages",
        )
    if not _is_list(chat.messages) or not chat.messages:
        raise InvalidRequest("messages must be a list of at least one message.", "messages")
    variables = dict(chat.chat_template_kwargs or {})
    if reserved := variables.keys() & _RESERVED:
        raise InvalidRequest(
            f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs"
        )
    messages = [_message(message, f"messages[{i}]") for i, message in enumerate(chat.messages)]
    tools = list(chat.tools) if chat.tools else None
    try:
        template = hf.get_chat_template(chat.chat_template, tools)
        if not re.search("""["']developer["']""", template):
            for message in messages:
                message["role"] = "system" if message["role"] == "developer" else message["role"]
        return str(
            hf.apply_chat_template(
                messages,
                tools=tools,
                chat_template=template,
                add_generation_prompt=chat.add_generation_prompt
                and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **variables,
            )
        )
    except Exception as error:  # A template is a program, and may raise anything.
        cause = str(error).partition("\n")[0][:300]
        raise InvalidRequest(
            f"The chat template refused these messages: {cause}", "messages"
        ) from None


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _message(message: Any, where: str) -> dict[str, Any]:
    """As templates expect it: the content is one string, and a call's arguments are an object."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequest(f"{where} must be an object with a role.", "messages")
    result = {**message, "content": _content(message.get("content"), f"{where}.content")}
    if calls := result.pop("tool_calls", None):
        if not _is_list(calls):
            raise InvalidRequest(f"{where}.tool_calls must be a list.", "messages")
        result["tool_calls"] = [_call(call, f"{where}.tool_calls") for call in calls]
    return result


def _content(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not _is_list(content):
        raise InvalidRequest(f"{where} must be text or a list of text parts.", "messages")
    return "\n".join(_part(part, where) for part in content)


def _part(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = str(part.get("type", "text")) if isinstance(part, Mapping) else type(part).__name__
    if kind not in _TEXT_PARTS:
        raise InvalidRequest(
            f"{where} has a part of type {kind[:40]!r}, but only text is supported.", "messages"
        )
    if not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
        raise InvalidRequest(f"{where} has a {kind} part without text.", "messages")
    return text


def _call(call: Any, where: str) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        raise InvalidRequest(f"Each of {where} must be an object with a function.", "messages")
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        # A call that was cut short comes back in the history, and must not end the conversation.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}
