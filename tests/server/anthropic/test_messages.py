import json

import anthropic
import pytest

from tests.server import scripted as script
from tests.server.helpers import FUNCTIONS, HELLO, WEATHER_SCHEMA, post

TOOLS = [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS]


def create(server, stream=False, **options):
    options = {"model": server.model, "messages": HELLO, "max_tokens": 99} | options
    if not stream:
        return server.anthropic().messages.create(**options)
    with server.anthropic().messages.stream(**options) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_is_the_chat_completion(server, stream):
    system = "Once upon a time there was a little goat. " * 6
    messages = [{"role": "system", "content": system}, *HELLO]
    chat = post(server, "/v1/chat/completions", messages=messages, temperature=0, max_tokens=9)
    blocks = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
    message = create(server, stream, system=blocks, max_tokens=9, extra_body={"top_k": 1})
    counted = server.anthropic().messages.count_tokens(
        model=server.model, system=system, messages=HELLO
    )

    usage = message.usage
    assert message.content[0].text == chat["choices"][0]["message"]["content"]
    assert (message.stop_reason, usage.output_tokens) == ("max_tokens", 9)
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    assert counted.input_tokens == chat["usage"]["prompt_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_thought_text_and_calls_are_blocks(scripted, stream):
    message = create(scripted, stream, tools=TOOLS, thinking={"type": "adaptive"})

    thought, text, *calls = message.content
    assert (thought.thinking, text.text) == (script.THOUGHT, script.TEXT)
    assert [(call.name, call.input) for call in calls] == script.CALLS
    assert message.stop_reason == "tool_use"


def test_thinking_can_be_bounded_or_disabled(scripted):
    thought, text = create(scripted, thinking={"type": "enabled", "budget_tokens": 2}).content
    assert thought.thinking == "Hmm, " and text.text.startswith(script.TEXT)
    assert [block.type for block in create(scripted, thinking={"type": "disabled"}).content] == [
        "text"
    ]


def test_blocks_go_back_in_as_messages(scripted):
    blocks = create(scripted, tools=TOOLS).content
    result = {"type": "tool_result", "tool_use_id": blocks[2].id, "content": "sunny"}
    turns = [
        *HELLO,
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [result, {"type": "text", "text": "Thanks"}]},
    ]
    counted = scripted.anthropic().messages.count_tokens(model="first", messages=turns)

    calls = [{"function": {"name": name, "arguments": value}} for name, value in script.CALLS]
    chat = [
        *HELLO,
        {"role": "assistant", "content": script.TEXT, "tool_calls": calls},
        {"role": "tool", "content": "sunny"},
        {"role": "user", "content": "Thanks"},
    ]
    assert counted.input_tokens == post(scripted, "/tokenize", messages=chat)["count"]


def test_a_last_turn_by_the_assistant_is_continued(scripted):
    begun = [*HELLO, {"role": "assistant", "content": "Let me"}]
    message = create(scripted, messages=begun, stop_sequences=["<tool"])
    assert [block.text for block in message.content] == [" look."]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "<tool")


def test_arguments_that_are_cut_short_are_kept(scripted):
    message = create(scripted, tools=TOOLS, max_tokens=9)
    assert (message.content[-1].input, message.stop_reason) == (
        {"invalid_json": '{"ci'},
        "max_tokens",
    )


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "get_time"}])
def test_a_call_can_be_demanded(server, choice):
    choice = choice | {"disable_parallel_tool_use": True}
    message = create(server, tools=TOOLS[1:], tool_choice=choice, max_tokens=200)
    assert [(block.name, block.input) for block in message.content] == [("get_time", {})]


def test_a_format_binds(server):
    config = {"format": {"type": "json_schema", "schema": WEATHER_SCHEMA}}
    message = create(server, output_config=config)
    assert json.loads(message.content[0].text)["city"] in ("Paris", "Zürich")
    assert message.stop_reason == "end_turn"


def test_errors_have_anthropics_shape(scripted):
    with pytest.raises(anthropic.NotFoundError) as caught:
        create(scripted, model="other")
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.AuthenticationError) as caught:
        scripted.anthropic().with_options(api_key="wrong").messages.count_tokens(
            model="first", messages=HELLO
        )
    assert caught.value.body["error"]["type"] == "authentication_error"
