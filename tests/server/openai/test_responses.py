import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseInputItemParam, ResponseStreamEvent, ToolParam

from tests.server import scripted as script
from tests.server.helpers import (
    FUNCTIONS,
    HELLO,
    TOOLS,
    assert_prompt_of_chat,
    chat_call,
    post,
    streamed,
)
from tests.server.openai.test_chat import Forecast
from tests.server.sdk_examples import examples

PATH = "/v1/responses"
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]


def test_a_response_is_the_chat_completion(server):
    client = server.openai()
    system = {"role": "system", "content": "Be brief"}
    chat = client.chat.completions.create(
        model=server.model, messages=[system, *HELLO], temperature=0, max_tokens=9
    )
    response = client.responses.create(
        model=server.model,
        instructions="Be brief",
        input="Hello",
        temperature=0,
        max_output_tokens=9,
        store=False,
    )

    assert response.output_text == chat.choices[0].message.content
    assert response.status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.usage.input_tokens == chat.usage.prompt_tokens
    assert response.usage.total_tokens == chat.usage.total_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_thought_text_and_calls_are_items(scripted, stream):
    options = {"model": "first", "input": "Hello", "tools": FLAT_TOOLS}
    if stream:
        with scripted.openai().responses.stream(**options) as events:
            response = events.get_final_response()
    else:
        response = scripted.openai().responses.create(**options)

    thought, _, *calls = response.output
    assert thought.content[0].text == script.THOUGHT
    assert response.output_text == script.TEXT
    assert [(call.name, json.loads(call.arguments)) for call in calls] == script.CALLS
    assert response.status == "completed"
    assert response.usage.output_tokens_details.reasoning_tokens == 2


@pytest.mark.parametrize("limit", [2, 9, 99])
def test_events_have_the_clients_own_types(scripted, limit):
    fields = {"input": "Hello", "tools": FLAT_TOOLS, "max_output_tokens": limit}
    Response.model_validate(post(scripted, "/v1/responses", **fields))
    events = streamed(scripted, "/v1/responses", **fields)

    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == ("response.completed" if limit == 99 else "response.incomplete")
    for item in events[-1]["response"]["output"]:
        deltas = [e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])


def test_output_items_go_back_in_as_one_message(scripted):
    client = scripted.openai()
    output = client.responses.create(model="first", input="Hello", tools=FLAT_TOOLS).output
    result = {"type": "function_call_output", "call_id": output[2].call_id, "output": "sunny"}
    again = client.responses.create(model="first", input=[*HELLO, *output, result])

    calls = [{"function": {"name": name, "arguments": value}} for name, value in script.CALLS]
    assistant = {"role": "assistant", "content": script.TEXT, "tool_calls": calls}
    chat = [*HELLO, assistant, {"role": "tool", "content": "sunny"}]
    assert again.usage.input_tokens == post(scripted, "/tokenize", messages=chat)["count"]


def test_parse_gives_a_pydantic_model(server):
    response = server.openai().responses.parse(
        model=server.model, input="Hello", text_format=Forecast, temperature=0
    )
    assert isinstance(response.output_parsed, Forecast)


def test_a_call_can_be_demanded(server):
    choice = {"type": "function", "name": "get_time"}
    reply = post(server, "/v1/responses", input="Hello", tools=FLAT_TOOLS[1:], tool_choice=choice)
    assert [(item["name"], json.loads(item["arguments"])) for item in reply["output"]] == [
        ("get_time", {})
    ]
    prompt = post(server, "/tokenize", messages=HELLO, tools=TOOLS[1:])
    assert reply["usage"]["input_tokens"] == prompt["count"]


def demand(server, tool, stream, choice=None):
    """The item of a call to this tool, checked against the client's types."""
    choice = choice or {"type": tool["type"], "name": tool["name"]}
    fields = {"input": "Hello", "tools": [tool], "tool_choice": choice, "temperature": 0}
    fields |= {"reasoning": {"effort": "none"}, "parallel_tool_calls": False}
    if not stream:
        return Response.model_validate(post(server, PATH, **fields)).output[-1]
    events = streamed(server, PATH, **fields)
    *events, last = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    item = last.response.output[-1]
    assert events[-1].item == item
    if item.type == "custom_tool_call":
        deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
        assert "".join(deltas) == item.input
    return item


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("syntax", "definition"),
    [("regex", r'say "a\\b"\né'), ("lark", 'start: "say " WORD "\\né"\nWORD: "\\"a\\\\b\\""')],
)
def test_a_custom_tools_input_is_held_to_its_grammar(scripted, stream, syntax, definition):
    format = {"type": "grammar", "syntax": syntax, "definition": definition}
    call = demand(scripted, {"type": "custom", "name": "note", "format": format}, stream)
    assert (call.type, call.name, call.input) == ("custom_tool_call", "note", 'say "a\\b"\né')


def test_a_custom_call_and_its_output_reach_the_prompt(scripted):
    call = {"type": "custom_tool_call", "call_id": "1", "name": "note", "input": "Buy hay"}
    output = {"type": "custom_tool_call_output", "call_id": "1", "output": "Noted"}
    chat = [
        *HELLO,
        {"role": "assistant", "tool_calls": [chat_call("1", "note", {"input": "Buy hay"})]},
        {"role": "tool", "tool_call_id": "1", "content": "Noted"},
    ]
    assert_prompt_of_chat(scripted, PATH, {"input": [*HELLO, call, output]}, chat)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["shell", "local_shell", "apply_patch", "tool_search"])
def test_a_built_in_tools_call_has_its_own_type_and_goes_back_in(scripted, kind, stream):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": kind}]}
    call = demand(scripted, {"type": kind, "execution": "client"}, stream, choice)
    assert call.type == f"{kind}_call"

    counts = scripted.openai().responses.input_tokens
    with_call = counts.count(model="first", input=[*HELLO, call]).input_tokens
    assert with_call > counts.count(model="first", input=HELLO).input_tokens + len(kind)


def test_a_call_names_its_namespace(scripted):
    group = {"type": "namespace", "name": "clock", "description": "", "tools": FLAT_TOOLS[1:]}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [group]}
    call = demand(scripted, group, False, allowed)
    assert (call.namespace, call.name) == ("clock", "get_time")


def test_allowed_tools_narrow_the_calls_and_leave_the_prompt(scripted):
    only = [{"type": "function", "name": "get_time"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": only}
    body = {"input": "Hello", "tools": FLAT_TOOLS, "tool_choice": choice, "temperature": 0}
    body["parallel_tool_calls"] = False
    calls = [item["name"] for item in post(scripted, PATH, **body)["output"] if "name" in item]
    assert calls == ["get_time"]
    assert_prompt_of_chat(scripted, PATH, body, HELLO, TOOLS)


def test_functions_can_be_called_beside_any_tool_of_the_sdk(scripted):
    for tool in examples(ToolParam):
        reply = post(scripted, PATH, input="Hello", tools=[tool, *FLAT_TOOLS])
        assert [item["name"] for item in reply["output"][2:]] == ["get_weather", "get_time"], tool
    assert scripted.log().count("a tool of type 'web_search'") == 1


def test_any_item_of_the_sdk_is_taken_unless_only_openai_can_read_it(scripted):
    statuses = {}
    for item in examples(ResponseInputItemParam):
        response = scripted.http.post(f"{PATH}/input_tokens", json={"input": [*HELLO, item]})
        if response.status_code != 200:
            statuses[item["type"]] = response.status_code
    assert statuses == {"compaction": 400, "compaction_trigger": 400, "item_reference": 404}


def test_an_image_in_a_result_becomes_a_note(scripted):
    parts = [{"type": "input_text", "text": "A goat"}, {"type": "input_image", "image_url": "x"}]
    output = {"type": "function_call_output", "call_id": "1", "output": parts}
    text = "A goat\n[The image is left out: this model reads only text.]"
    chat = [*HELLO, {"role": "tool", "content": text}]
    assert_prompt_of_chat(scripted, PATH, {"input": [*HELLO, output]}, chat)


@pytest.mark.parametrize("stream", [False, True])
def test_a_previous_response_stands_for_its_whole_conversation(scripted, stream):
    def respond(**fields):
        fields |= {"tools": FLAT_TOOLS, "instructions": "Not carried over"}
        if stream:
            return streamed(scripted, PATH, **fields)[-1]["response"]
        return post(scripted, PATH, **fields)

    def results(response):
        ids = [item["call_id"] for item in response["output"][2:]]
        return [{"type": "function_call_output", "call_id": id, "output": "Done"} for id in ids]

    first = respond(input="Hello")
    second = respond(input=results(first), previous_response_id=first["id"])
    assert scripted.http.get(f"{PATH}/{second['id']}").json() == second
    scripted.openai().responses.delete(first["id"])

    calls = [chat_call("", *call) for call in script.CALLS]
    turn = [{"role": "assistant", "content": script.TEXT, "tool_calls": calls}]
    turn += [{"role": "tool", "content": "Done"}] * 2
    body = {"input": results(second), "previous_response_id": second["id"]}
    assert_prompt_of_chat(scripted, PATH, body, [*HELLO, *turn, *turn])
    references = [{"type": "item_reference", "id": item["id"]} for item in second["output"]]
    body = {"input": [*HELLO, *references, *results(second)]}
    assert_prompt_of_chat(scripted, PATH, body, [*HELLO, *turn])


@pytest.mark.parametrize("cause", ["not stored", "deleted", "another key"])
def test_an_unknown_response_gets_openais_errors(scripted, cause):
    client = scripted.openai()
    id = client.responses.create(model="first", input="Hello", store=cause != "not stored").id
    if cause == "deleted":
        client.responses.delete(id)
    elif cause == "another key":
        client = client.with_options(api_key="sk-spare")

    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(model="first", input="More", previous_response_id=id)
    assert caught.value.code == "previous_response_not_found"
    for action in client.responses.retrieve, client.responses.delete:
        with pytest.raises(openai.NotFoundError):
            action(id)


def test_a_prompt_that_is_too_long_has_the_code_on_which_codex_compacts(scripted):
    with pytest.raises(openai.BadRequestError) as caught:
        scripted.openai().responses.create(model="first", input="z " * script.CONTEXT, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
