"""The one form of a chat, into which each protocol's is translated.

Its messages and tools have OpenAI's shape, which is the one that chat templates read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, to_builtins

from surefoot.frontend.parsers import Event, ReplyParser, Tool
from surefoot.frontend.parsers.plan import ToolChoice
from surefoot.frontend.requests.outputs import CompletionOutput
from surefoot.frontend.text.template import Chat
from surefoot.server.constraints import Schema

Role = Literal["system", "developer", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Budget = Annotated[int, Meta(ge=-1, le=2**31)]  # Of thinking, in tokens. -1 is no bound.


class TextPart(Struct, tag="text"):
    text: str


class Invocation(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class Call(Struct, tag="function", kw_only=True):
    id: str = ""
    function: Invocation


class Message(Struct, omit_defaults=True):
    role: Role
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Function(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class FunctionTool(Struct, tag="function"):
    function: Function


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[FunctionTool] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    separate_reasoning: bool = True
    effort: Effort | None = None
    thinking_budget: int = -1

    def chat(self, default_variables: Mapping[str, Any]) -> Chat:
        variables = dict(default_variables)
        if self.effort:
            variables |= {"reasoning_effort": self.effort, "enable_thinking": self.effort != "none"}
        return Chat(
            to_builtins(self.messages),
            to_builtins(self.tools) or None,
            chat_template_kwargs={**variables, **self.variables},
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )

    def callable_tools(self) -> list[Tool]:
        functions = (tool.function for tool in self.tools)
        return [Tool(each.name, each.parameters, bool(each.strict)) for each in functions]


def read_delta(parser: ReplyParser, delta: CompletionOutput) -> list[Event]:
    events = parser.feed(delta.text)
    return events + parser.finish() if delta.finish_reason else events
