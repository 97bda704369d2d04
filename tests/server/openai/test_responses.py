import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server import scripted as script
from tests.server.helpers import FUNCTIONS, HELLO, TOOLS, post, streamed
from tests.server.openai.test_chat import Forecast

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
