"""Finds out what a chat template can take, by rendering small conversations with it."""

from collections.abc import Callable, Container
from functools import cached_property
from typing import Any

from surefoot.frontend.text.markers import HARMONY_CHANNEL

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # Templates differ in the key.

_NO_PARAMETERS = {"type": "object", "properties": {}}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_NAME = "probed_tool"
_TOOL = {"name": _NAME, "description": "A tool", "parameters": _PARAMETERS}
_LONG_ID = "call_" + "x" * 24
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
# gpt-oss's and Muse's templates print any effort, but their models know only these.
_TRAINED_EFFORTS = {HARMONY_CHANNEL: _EFFORTS[1:4], "reasoning_strength": _EFFORTS[1:5]}

# The roles of a probe are written as letters. C is an assistant's call, and T a tool's result.
_ROLES = {"S": "system", "U": "user", "A": "assistant", "C": "assistant", "T": "tool"}
# For each role, a probe and which of its messages gets an image.
_WITH_IMAGE = {"system": ("SU", 0), "user": ("U", 0), "assistant": ("UAU", 1), "tool": ("UCT", 2)}


class TemplateProbe:
    """A template takes a conversation if it raises nothing, and shows all its text in order.

    Many drop or move a message without an error. Each property is probed once, when first needed.
    """

    def __init__(
        self, source: str, tokens: Container[str], render: Callable[..., str], has_tools: bool
    ) -> None:
        """`render` takes messages, tools and, as keywords, the template's variables."""
        self.source = source
        self.tokens = tokens  # The tokenizer's added ones.
        self._render = render
        self._tools = [{"type": "function", "function": _TOOL}] if has_tools else None
        self._roles: dict[str, bool] = {}
        self._image_roles: dict[str, bool] = {}

    @cached_property
    def is_usable(self) -> bool:
        """False if the template needs more than messages, so that no probe means anything."""
        return self._takes("UAU")

    @cached_property
    def takes_system(self) -> bool:
        return self._takes("SU")

    @cached_property
    def keeps_system(self) -> bool:
        """Mistral's older templates show it only while a user's message is the last."""
        return self._takes("SUA")

    @cached_property
    def takes_more_systems(self) -> bool:
        """Muse's template shows a late one, but then drops its own first one, with the tools."""
        texts = (self._text(_conversation(roles), self._tools) for roles in ("U", "UASU"))
        starts = {text.partition(_mark(0))[0] for text in texts}
        return self._takes("SSUSASU") and self._takes("UASSU") and len(starts) == 1

    @cached_property
    def takes_any_start(self) -> bool:
        return self._takes("S") and self._takes("AU")

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._takes("UUAAU")

    @cached_property
    def empty_reply(self) -> str:
        """The least that an assistant's message can hold."""
        return "" if self._takes("UAU", lambda m: m[1].update(content="")) else "..."

    @cached_property
    def takes_calls(self) -> bool:
        return self._takes("UCTAU") or self.needs_arguments_as_text

    @cached_property
    def needs_arguments_as_text(self) -> bool:
        return not self._takes("UCTAU") and self._takes("UCTAU", as_text=True)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        def join(messages: list[Message]) -> None:
            messages[1]["tool_calls"] += messages.pop(2)["tool_calls"]

        return self._takes("UCCTT", join, self.needs_arguments_as_text)

    @cached_property
    def takes_any_call_id(self) -> bool:
        def rename(messages: list[Message]) -> None:
            messages[1]["tool_calls"][0]["id"] = messages[2]["tool_call_id"] = _LONG_ID

        return self._takes("UCT", rename, self.needs_arguments_as_text)

    @cached_property
    def takes_user_after_call(self) -> bool:
        return self._takes("UCTUCU", as_text=self.needs_arguments_as_text)

    @cached_property
    def takes_results_without_calls(self) -> bool:
        return self._takes("UTATTAU")

    @cached_property
    def needs_text_as_reasoning(self) -> bool:
        """Whether a call can have thinking before it, but no text as well.

        gpt-oss's template refuses such text, Muse's drops it, and Gemma 4's moves it to the end.
        """

        def shows(word: str, content: str) -> bool:
            messages = _conversation("UCT", self.needs_arguments_as_text)
            messages[1] |= dict.fromkeys(REASONING_KEYS, "probethought") | {"content": content}
            return word in self._text(messages, self._tools).partition(_mark(2))[0]

        return shows("probethought", "") and not shows("probetext", "probetext")

    @cached_property
    def needs_defaults_as_text(self) -> bool:
        """gpt-oss's template fails on a default that is no string, if the schema lists choices."""

        def takes(default: Any) -> bool:
            parameters = _PARAMETERS | {"properties": {"key": {"enum": [1], "default": default}}}
            tool = {"type": "function", "function": _TOOL | {"parameters": parameters}}
            return bool(self._text(_conversation("U"), [tool]))

        return not takes(1) and takes("1")

    @cached_property
    def shows_tools(self) -> bool:
        return _NAME in self._text(_conversation("U"), self._tools)

    @cached_property
    def tool_defaults(self) -> dict[str, Any]:
        """The optional fields of a function that the template cannot do without."""
        bare = [{"type": "function", "function": {"name": _NAME}}]
        is_enough = bool(self._text(_conversation("U"), bare))
        return {} if is_enough else {"description": "", "parameters": _NO_PARAMETERS}

    @cached_property
    def _trained_efforts(self) -> tuple[str, ...]:
        return next((each for text, each in _TRAINED_EFFORTS.items() if text in self.source), ())

    @cached_property
    def _efforts(self) -> list[str]:
        messages, known = _conversation("U"), self._trained_efforts or _EFFORTS
        return [each for each in known if self._text(messages, None, reasoning_effort=each)]

    def fit_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Give the settings for thinking the values and names that the template reads."""
        fitted = dict(variables)
        if effort := variables.get("reasoning_effort"):
            fitted["reasoning_effort"] = self._nearest_effort(effort)
            if "reasoning_strength" in self.source:  # Muse's name.
                fitted.setdefault("reasoning_strength", fitted["reasoning_effort"])
        if "enable_thinking" in variables and "not thinking is defined" in self.source:
            fitted.setdefault("thinking", variables["enable_thinking"])  # DeepSeek-V3.1's name.
        return fitted

    def _nearest_effort(self, effort: Any) -> Any:
        """The nearest that the template takes, or the higher of two. Qwen3.8's refuses "high"."""
        if effort == "none" and self._trained_efforts:
            return self._trained_efforts[0]
        if effort not in _EFFORTS or not self._efforts:
            return effort
        wanted = _EFFORTS.index(effort)
        return min(reversed(self._efforts), key=lambda each: abs(_EFFORTS.index(each) - wanted))

    def names(self, role: str) -> bool:
        """Whether the template has this role, as opposed to printing whatever role it is given."""
        return f"'{role}'" in self.source or f'"{role}"' in self.source

    def takes_role(self, role: str) -> bool:
        role = role if self.names(role) else "other"  # So the cache is bounded by the template.
        if role not in self._roles:

            def rename(messages: list[Message]) -> None:
                for message in messages[0], messages[2], messages[4]:
                    message["role"] = role

            self._roles[role] = self._takes("SUSASU", rename)
        return self._roles[role]

    def shows_images(self, role: str, token: str) -> bool:
        """Whether it takes parts in such a message, and writes `token` in an image's place."""
        if role not in _WITH_IMAGE:
            return False
        if role not in self._image_roles:
            roles, index = _WITH_IMAGE[role]
            messages = _conversation(roles, role == "tool" and self.needs_arguments_as_text)
            before, after = ({"type": "text", "text": text} for text in ("probeone", "probetwo"))
            messages[index]["content"] = [before, {"type": "image"}, after]
            between, found, _ = self._text(messages, self._tools).partition("probetwo")
            self._image_roles[role] = bool(found) and token in between.partition("probeone")[2]
        return self._image_roles[role]

    def _takes(
        self,
        roles: str,
        edit: Callable[[list[Message]], None] | None = None,
        as_text: bool = False,
    ) -> bool:
        messages = _conversation(roles, as_text)
        if edit:
            edit(messages)
        text, place = self._text(messages, self._tools), 0
        for mark in map(_mark, range(len(roles))):
            if mark in str(messages) and (place := text.find(mark, place)) < 0:
                return False
        return True

    def _text(self, messages: list[Message], tools: Tools, **variables: Any) -> str:
        try:
            return self._render(messages, tools, **variables)
        except Exception:  # A template is a program, and may raise anything.
            return ""


def _mark(index: int) -> str:
    return f"probe{index}text"


def _conversation(roles: str, as_text: bool = False) -> list[Message]:
    messages, ids = [], []
    for index, letter in enumerate(roles):
        message: Message = {"role": _ROLES[letter], "content": _mark(index)}
        id = f"call{index:05}"
        if letter == "C":
            ids.append(id)
            arguments = f'{{"key": "{_mark(index)}"}}' if as_text else {"key": _mark(index)}
            function = {"name": _NAME, "arguments": arguments}
            call = {"id": id, "type": "function", "function": function}
            message |= {"content": "", "tool_calls": [call]}
        elif letter == "T":
            message["tool_call_id"] = ids.pop(0) if ids else id
        messages.append(message)
    return messages
