"""Conversations into prompt text, through the model's chat template."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec

from surefoot.core.errors import ConfigError, InvalidRequest
from surefoot.frontend.text.fitting import fit
from surefoot.frontend.text.image_marks import ImageList
from surefoot.frontend.text.probing import REASONING_KEYS, Message, TemplateProbe, Tools
from surefoot.system.textfiles import read_text

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_PARTS = ("image_url", "input_image", "image_pil", "image")
_IMAGE_KEYS = ("image_url", "image_pil", "image", "url", "path")
# Template variables that would be taken for arguments of `apply_chat_template`.
_RESERVED = {
    *("self", "conversation", "conversations", "messages", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "tokenize", "tokenizer_kwargs"),
    *("return_assistant_tokens_mask", "sanitize_control_tokens"),
}


@dataclass(frozen=True)
class Chat:
    """A conversation in OpenAI's shape, to be rendered by the chat template."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template: str | None = None  # Jinja source, in place of the engine's.
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # Overrides `add_generation_prompt`.
    describe_tools: bool = True  # In the system message, if the template leaves them out.
    images: Sequence[Any] = ()  # Those that the messages' text has marks for already.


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


class ChatRenderer:
    """Renders chats for one transformers tokenizer."""

    def __init__(self, hf: Any) -> None:
        self._hf = hf
        self._probe = lru_cache(maxsize=16)(partial(_probe, hf))

    def render(
        self,
        chat: Chat,
        escape: Callable[[Any], Any] | None = None,
        images: ImageList | None = None,
    ) -> str:
        """`escape` maps all the data that the template is given.

        The messages' images are added to `images`, and the text has their marks.
        """
        images = images or ImageList()
        if not (chat.chat_template or self._hf.chat_template):
            raise InvalidRequest(
                "This model has no chat template. Supply one with --chat-template (chat_template= "
                "in Python), or send plain completions.",
                "messages",
            )
        if not _is_list(chat.messages) or not chat.messages:
            raise InvalidRequest("messages must be a list of at least one message.", "messages")
        variables = dict(chat.chat_template_kwargs or {})
        if reserved := variables.keys() & _RESERVED:
            raise InvalidRequest(
                f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs"
            )
        messages = [_message(m, f"messages[{i}]", images) for i, m in enumerate(chat.messages)]
        try:
            tools = [_tool(tool) for tool in chat.tools or ()] or None
            source = self._hf.get_chat_template(chat.chat_template, tools)
            probe = self._probe(source, bool(tools))
            messages, tools = fit(messages, tools, probe, chat.describe_tools)
            variables = probe.fit_variables(variables)
            if escape:
                messages, tools, variables = escape([messages, tools, variables])
            if placeholder := images.placeholder if images.sources else None:
                messages = [placeholder.insert(each, probe.shows_images) for each in messages]
            text = _apply(
                self._hf,
                source,
                messages,
                tools,
                add_generation_prompt=chat.add_generation_prompt
                and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **variables,
            )
            return placeholder.replace(text) if placeholder else text
        except InvalidRequest:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            cause = str(error).partition("\n")[0][:300]
            raise InvalidRequest(
                f"The chat template refused these messages: {cause}", "messages"
            ) from None


def arguments_as_object(arguments: Any) -> dict[str, Any]:
    """Templates and Anthropic's protocol need an object, even of a call that was cut short."""
    try:
        parsed = msgspec.json.decode(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = arguments
    return dict(parsed or {}) if isinstance(parsed, Mapping | None) else {"invalid_json": arguments}


def _apply(hf: Any, source: str, messages: list[Message], tools: Tools, /, **options: Any) -> str:
    return str(
        hf.apply_chat_template(
            messages, tools=tools, chat_template=source, tokenize=False, **options
        )
    )


def _probe(hf: Any, source: str, has_tools: bool) -> TemplateProbe:
    render = partial(_apply, hf, source, add_generation_prompt=True)
    return TemplateProbe(source, hf.get_added_vocab(), render, has_tools)


def _tool(tool: Any) -> dict[str, Any]:
    if callable(tool):  # As transformers allows.
        from transformers.utils.chat_template_utils import get_json_schema

        tool = get_json_schema(tool)
    return dict(tool)


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _message(message: Any, where: str, images: ImageList) -> Message:
    """As templates expect it: the content is one string, and a call's arguments are an object."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequest(f"{where} must be an object with a role.", "messages")
    content = content_text(message.get("content"), f"{where}.content", images)
    result = {**message, "content": content}
    if reasoning := result.get("reasoning") or result.get("reasoning_content"):
        result |= dict.fromkeys(REASONING_KEYS, reasoning)
    if calls := result.pop("tool_calls", None):
        if not _is_list(calls):
            raise InvalidRequest(f"{where}.tool_calls must be a list.", "messages")
        result["tool_calls"] = [_call(call, f"{where}.tool_calls") for call in calls]
    return result


def content_text(content: Any, where: str = "content", images: ImageList | None = None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not _is_list(content):
        raise InvalidRequest(f"{where} must be text or a list of parts.", "messages")
    images = images or ImageList()
    return "\n".join(_part(part, f"{where}[{i}]", images) for i, part in enumerate(content))


def _part(part: Any, where: str, images: ImageList) -> str:
    if isinstance(part, str):
        return part
    kind = str(part.get("type", "text")) if isinstance(part, Mapping) else type(part).__name__
    if kind in _IMAGE_PARTS:
        source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
        source = source.get("url") if isinstance(source, Mapping) else source
        if source is None:
            raise InvalidRequest(f"{where} is an {kind} part without an image.", "messages")
        return images.mark(source, where)
    if kind not in _TEXT_PARTS:
        raise InvalidRequest(
            f"{where} has the type {kind[:40]!r}, but only text and images are supported.",
            "messages",
        )
    if not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
        raise InvalidRequest(f"{where} is a {kind} part without text.", "messages")
    return text


def _call(call: Any, where: str) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        raise InvalidRequest(f"Each of {where} must be an object with a function.", "messages")
    arguments = arguments_as_object(call["function"].get("arguments"))
    return {**call, "function": {**call["function"], "arguments": arguments}}
