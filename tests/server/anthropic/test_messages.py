import json

import anthropic
import pytest
from anthropic.types.beta import BetaContentBlockParam, BetaToolUnionParam

from tests.server import scripted as script
from tests.server.helpers import (
    FUNCTIONS,
    HELLO,
    WEATHER_SCHEMA,
    assert_prompt_of_chat,
    chat_call,
    post,
)
from tests.server.sdk_examples import examples

PATH = "/v1/messages"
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


def test_tools_can_be_called_beside_any_tool_of_the_sdk(scripted):
    for tool in examples(BetaToolUnionParam):
        reply = post(
            scripted, PATH, model="first", messages=HELLO, max_tokens=99, tools=[tool, *TOOLS]
        )
        assert [(each["name"], each["input"]) for each in reply["content"][2:]] == script.CALLS, (
            tool
        )


@pytest.mark.parametrize(
    ("place", "refused"), [("turn", {"image", "document", "container_upload"}), ("result", set())]
)
def test_any_block_of_the_sdk_is_taken_but_for_media_in_a_turn(scripted, place, refused):
    def status(block):
        if place == "result":
            block = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
        body = {"model": "first", "messages": [{"role": "user", "content": [block]}]}
        return scripted.http.post(f"{PATH}/count_tokens", json=body).status_code

    statuses = {block["type"]: status(block) for block in examples(BetaContentBlockParam)}
    assert statuses == {kind: 400 if kind in refused else 200 for kind in statuses}
    assert refused < statuses.keys()


def test_redacted_thinking_leaves_the_prompt_as_it_is(scripted):
    blocks = [{"type": "redacted_thinking", "data": "AAAA"}, {"type": "text", "text": "Hi"}]
    turns = [*HELLO, {"role": "assistant", "content": blocks}, *HELLO]
    chat = [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]
    assert_prompt_of_chat(scripted, PATH, {"messages": turns}, chat)


def test_documents_of_text_reach_the_prompt(scripted):
    source = {"type": "text", "media_type": "text/plain", "data": "They climb."}
    found = {"source": "a.example", "title": "Hay", "content": [{"type": "text", "text": "Dry."}]}
    blocks = [
        {"type": "document", "title": "Goats", "source": source},
        {"type": "search_result"} | found,
    ]
    chat = [{"role": "user", "content": "Goats\nThey climb.\nHay\na.example\nDry."}]
    assert_prompt_of_chat(scripted, PATH, {"messages": [{"role": "user", "content": blocks}]}, chat)


def test_a_deferred_tool_is_described_where_a_result_refers_to_it(scripted):
    use = {"type": "tool_use", "id": "1", "name": "find", "input": {}}
    found = [{"type": "tool_reference", "tool_name": name} for name in ("nap", "unknown")]
    found.append({"type": "text", "text": "One match"})
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    turns = [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    body = {"messages": turns, "tools": [{"name": "find"}, {"name": "nap", "defer_loading": True}]}

    chat = [
        *HELLO,
        {"role": "assistant", "tool_calls": [chat_call("1", "find", {})]},
        {"role": "tool", "content": 'You can now call this tool: {"name":"nap"}\nOne match'},
    ]
    assert_prompt_of_chat(scripted, PATH, body, chat, [{"function": {"name": "find"}}])


def test_a_removed_tool_is_no_longer_called(scripted):
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "get_weather"}}
    turns = [*HELLO, {"role": "system", "content": [removal]}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    message = create(scripted, messages=turns, tools=TOOLS, tool_choice=choice)
    assert message.content[-1].name == "get_time"


@pytest.mark.parametrize(
    ("max_tokens", "reason"), [(3, "max_tokens"), (99, "model_context_window_exceeded")]
)
def test_a_full_context_has_its_own_stop_reason(scripted, max_tokens, reason):
    def turns(length):
        return [{"role": "user", "content": "z" * length}]

    rest = scripted.anthropic().messages.count_tokens(model="first", messages=turns(0)).input_tokens
    message = create(scripted, messages=turns(script.CONTEXT - rest - 3), max_tokens=max_tokens)
    assert (message.stop_reason, message.usage.output_tokens) == (reason, 3)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        create(scripted, messages=turns(script.CONTEXT))
