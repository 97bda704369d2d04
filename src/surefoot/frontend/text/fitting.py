"""Fits a conversation to what its chat template can take.

What the template takes is left as it is. A message is changed only on account of the template and
of its neighbours, so a conversation's earlier prompt stays in the prefix cache as it grows.
"""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import Any

from surefoot.frontend.text.markers import calls_as_deepseek, dump, with_calls
from surefoot.frontend.text.probing import REASONING_KEYS, Message, TemplateProbe, Tools

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")  # The only kind that Mistral's templates take.
_TOOLS_AS_TEXT = "You can call these tools:\n{}\nTo call one, reply with nothing but {}"
_PLAIN_CALL = '{"name": its name, "arguments": an object of its arguments}.'
_EXAMPLE = {"name": "tool_name", "arguments": {"parameter": "value"}}


def fit(
    messages: list[Message], tools: Tools, template: TemplateProbe, describe_tools: bool
) -> tuple[list[Message], Tools]:
    """`messages` have text as their content, and objects as their calls' arguments."""
    if not template.is_usable:
        return messages, tools
    messages = [_fit_role(message, template) for message in messages]
    if tools and template.shows_tools:
        tools = [_fit_tool(tool, template) for tool in tools]
    elif tools and describe_tools:
        messages = _with_tools_as_text(messages, tools, template)
    messages = list(_fit_calls(messages, template))
    messages = _fit_system(messages, template, bool(tools))
    return _fit_turns(messages, template), tools


def _message(role: str, content: str = "") -> Message:
    return {"role": role, "content": content}


def _merged(messages: list[Message]) -> Message:
    texts = (message["content"] for message in messages)
    return messages[-1] | {"content": "\n\n".join(filter(None, texts))}


def _leading_system(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))


def _fit_role(message: Message, template: TemplateProbe) -> Message:
    role = message["role"]
    if role in ("system", "user", "assistant", "tool"):
        return message
    if role == "developer" and not (template.names(role) and template.takes_role(role)):
        return message | {"role": "system"}
    if template.takes_role(role):
        return message
    return _message("user", f"{role}: {message['content']}")


def _fit_tool(tool: dict[str, Any], template: TemplateProbe) -> dict[str, Any]:
    function = tool.get("function")
    if not isinstance(function, dict):
        return tool
    missing = {k: v for k, v in template.tool_defaults.items() if function.get(k) is None}
    match function:
        case {"parameters": {"properties": dict(given)}} if template.needs_defaults_as_text:
            properties = {key: _with_default_as_text(schema) for key, schema in given.items()}
            missing["parameters"] = function["parameters"] | {"properties": properties}
    return tool | {"function": function | missing}


def _with_default_as_text(schema: Any) -> Any:
    match schema:
        case {"default": value} if not isinstance(value, str) and schema.keys() & {"enum", "oneOf"}:
            return schema | {"default": dump(value)}
    return schema


def _with_tools_as_text(
    messages: list[Message], tools: list[dict[str, Any]], template: TemplateProbe
) -> list[Message]:
    """Ask for calls in the form that is parsed: plain JSON, unless the model has its own."""
    form = _PLAIN_CALL
    if calls_as_deepseek(template.source, template.tokens):
        form = with_calls("a call in this form:\n", [_EXAMPLE], template.source, template.tokens)
    listed = "\n".join(dump(tool.get("function", tool)) for tool in tools)
    system = _leading_system(messages)
    described = _merged([*system, _message("system", _TOOLS_AS_TEXT.format(listed, form))])
    return [described, *messages[len(system) :]]


def _fit_calls(messages: list[Message], template: TemplateProbe) -> Iterator[Message]:
    """Each assistant's message, then the results of its calls, then the rest up to the next."""
    starts = [i for i, message in enumerate(messages) if message["role"] == "assistant" or not i]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        first, rest = messages[start], messages[start:end]
        if first.get("tool_calls"):
            results, rest = _match_results(first["tool_calls"], rest[1:])
            yield from _fit_exchange(first, results, template, start)
        for message in rest:
            is_refused = message["role"] == "tool" and not template.takes_results_without_calls
            yield _result_as_text(message, message.get("name")) if is_refused else message


def _match_results(
    calls: list[dict[str, Any]], messages: list[Message]
) -> tuple[list[Message], list[Message]]:
    """The results in the calls' order, and the other messages.

    Few templates show ids, so the model can pair a result with its call only by position.
    """
    waiting: dict[str, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        waiting[str(call.get("id") or "")].append(index)
    results: dict[int, Message] = {}
    unmatched = []
    for message in messages:
        if message["role"] == "tool" and (indexes := waiting.get(str(message.get("tool_call_id")))):
            results[indexes.popleft()] = message
        else:
            unmatched.append(message)
    unanswered = deque(index for index in range(len(calls)) if index not in results)
    others = []
    for message in unmatched:
        may_answer = message["role"] == "tool" and unanswered
        if may_answer and not (message.get("tool_call_id") and calls[unanswered[0]].get("id")):
            results[unanswered.popleft()] = message
        else:
            others.append(message)
    count = max(results, default=-1) + 1  # A gap would shift the later results to other calls.
    return [results.get(index, _message("tool")) for index in range(count)], others


def _fit_exchange(
    reply: Message, results: list[Message], template: TemplateProbe, position: int
) -> Iterator[Message]:
    calls = reply["tool_calls"]
    if not template.takes_calls:
        functions = [call["function"] for call in calls]
        text = with_calls(reply["content"], functions, template.source, template.tokens)
        if reply.get("reasoning") and "<think>" in template.source:
            # If SmolLM3 does not see the thinking before its call, it may make the call again.
            text = f"<think>\n{reply['reasoning']}\n</think>\n{text}"
        yield _message("assistant", text)
        for function, result in zip(functions, results, strict=False):
            is_taken = template.takes_results_without_calls
            yield result if is_taken else _result_as_text(result, function.get("name"))
        return
    if reply["content"] and template.needs_text_as_reasoning:
        thought = "\n\n".join(map(str, filter(None, [reply.get("reasoning"), reply["content"]])))
        reply = reply | dict.fromkeys(REASONING_KEYS, thought) | {"content": ""}
    calls = [_fit_call(call, template, f"{position}.{i}") for i, call in enumerate(calls)]
    results = [
        result | {"tool_call_id": call["id"]} for call, result in zip(calls, results, strict=False)
    ]
    if template.takes_parallel_calls:
        yield reply | {"tool_calls": calls}
        yield from results
        return
    for index, call in enumerate(calls):
        yield (_message("assistant") if index else reply) | {"tool_calls": [call]}
        yield from results[index : index + 1]


def _fit_call(call: dict[str, Any], template: TemplateProbe, position: str) -> dict[str, Any]:
    id = str(call.get("id") or "")
    if not template.takes_any_call_id and not _SHORT_ID.fullmatch(id):
        id = hashlib.sha256(ascii(id or position).encode()).hexdigest()[:9]
    function = call["function"]
    if template.needs_arguments_as_text:
        function = function | {"arguments": dump(function["arguments"])}
    return {"type": "function"} | call | {"id": id, "function": function}


def _result_as_text(result: Message, name: str | None) -> Message:
    return _message("user", f"Result of {name or 'a tool'}:\n{result['content']}")


def _fit_system(messages: list[Message], template: TemplateProbe, has_tools: bool) -> list[Message]:
    system = _leading_system(messages)
    rest = messages[len(system) :]
    has_more = len(system) > 1 or any(message["role"] == "system" for message in rest)
    if has_more and not template.takes_more_systems:
        system = [_merged(system)] if system else []
        rest = _without_system_role(rest)
    if not (rest and rest[0]["role"] == "user") and not template.takes_any_start:
        rest = [_message("user"), *rest]
    ends_with_user = not has_tools and bool(rest) and rest[-1]["role"] == "user"
    if not system or (template.takes_system if ends_with_user else template.keeps_system):
        return system + rest
    opening = rest[:1] if rest and rest[0]["role"] == "user" else []
    return [_merged(system + opening) | {"role": "user"}, *rest[len(opening) :]]


def _without_system_role(messages: list[Message]) -> list[Message]:
    """A late system message keeps its place, since moving it up would change the earlier prompt.

    After a tool's result it joins that result. As a user's message it would start a new turn, on
    which some templates drop the earlier thinking and others move the list of tools.
    """
    fitted: list[Message] = []
    for is_system, group in groupby(messages, lambda message: message["role"] == "system"):
        if not is_system:
            fitted += group
        elif fitted and fitted[-1]["role"] == "tool":
            fitted[-1] = fitted[-1] | {"content": _merged([fitted[-1], *group])["content"]}
        else:
            fitted += (message | {"role": "user"} for message in group)
    return fitted


def _fit_turns(messages: list[Message], template: TemplateProbe) -> list[Message]:
    """Make user and assistant alternate, if they must: by merging, or else with an empty turn."""
    fitted: list[Message] = []
    previous = ""
    for kind, group in groupby(messages, lambda m: "call" if m.get("tool_calls") else m["role"]):
        run = list(group)
        if kind in ("user", "assistant") and len(run) > 1 and not template.takes_repeated_roles:
            run = [_merged(run)]
        if kind == "assistant":
            run = [m | {"content": m["content"] or template.empty_reply} for m in run]
        if kind == "user" and previous in ("call", "tool"):
            if template.takes_calls and not template.takes_user_after_call:
                fitted.append(_message("assistant", template.empty_reply))
        elif kind == "call" and previous == "assistant" and not template.takes_repeated_roles:
            fitted.append(_message("user"))  # Merged, the text would be dropped beside the call.
        fitted += run
        previous = kind
    return fitted
