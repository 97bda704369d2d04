"""A scripted model that thinks and calls a tool as gpt-oss does, through each protocol's client."""

import json

import pytest

from tests import servers
from tests.frontend.text import templates
from tests.server import scripted as script
from tests.server.helpers import FUNCTIONS, HELLO, TOOLS, WEATHER_SCHEMA

THOUGHT, ARGUMENTS = "Hmm, the weather.", '{"city": "Zürich"}'
SPECIAL = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call")]
PIECES = [
    *("<|channel|>", "analysis", "<|message|>", "Hmm, ", "the weather.", "<|end|>"),
    *("<|start|>", "assistant", "<|channel|>", "commentary", " to=functions.", "get_weather"),
    *("<|constrain|>", "json", "<|message|>", ARGUMENTS, "<|call|>"),
]
OFF = {"type": "disabled"}
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    """No flag names a parser, and no config names `<|call|>` as an EOS. Lookup speculates."""
    folder = script.build(tmp_path_factory.mktemp("harmony"), PIECES, SPECIAL)
    flags = ["--chat-template", templates.CHANNELS, "--threads", 1]
    flags += ["--override-generation-config", '{"temperature": 0, "presence_penalty": 2}']
    with servers.launch(folder, *flags) as server:
        yield server
        assert "unexpected" not in server.log()


def chat(server, stream, messages=HELLO, **fields):
    fields |= {"model": "default", "messages": messages, "max_tokens": 60}
    completions = server.openai().chat.completions
    if not stream:
        return completions.create(**fields)
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    for chunk in completions.create(**fields, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@either_way
@pytest.mark.parametrize("choice", ["auto", "required", TOOLS[0]])
def test_chat_thinks_and_calls(harmony, stream, choice):
    [reply] = chat(harmony, stream, tools=TOOLS, tool_choice=choice).choices
    [call] = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.reasoning) == ("tool_calls", THOUGHT)
    assert (call.function.name, call.function.arguments) == ("get_weather", ARGUMENTS)
    assert not reply.message.content


@either_way
def test_a_response_format_holds_for_the_final_channel(harmony, stream):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": WEATHER_SCHEMA}}
    [reply] = chat(harmony, stream, response_format=form, stop=["the", "a"]).choices
    assert (reply.message.reasoning, reply.message.content) == (THOUGHT, ARGUMENTS)


@either_way
def test_a_call_that_a_stop_string_cuts_is_not_offered_to_be_run(harmony, stream):
    [reply] = chat(harmony, stream, tools=TOOLS, stop="rich").choices
    [call] = reply.message.tool_calls
    assert (reply.finish_reason, call.function.arguments) == ("stop", '{"city": "Zü')
    tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS]
    message = harmony.anthropic().messages.create(
        model="default", messages=HELLO, tools=tools, max_tokens=60, stop_sequences=["rich"]
    )
    assert message.stop_reason == "stop_sequence"


def test_a_call_that_is_cut_after_its_header_is_incomplete(harmony):
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    response = harmony.openai().responses.create(
        model="default", input=HELLO, tools=tools, max_output_tokens=PIECES.index(ARGUMENTS)
    )
    assert (response.output[-1].status, response.output[-1].arguments) == ("incomplete", "")


def test_the_marker_after_a_call_ends_the_reply(harmony):
    reply = chat(harmony, False, tools=TOOLS, tool_choice="none")
    assert reply.usage.completion_tokens == len(PIECES)
    assert reply.choices[0].message.content == ARGUMENTS


@pytest.mark.parametrize(
    ("fields", "thought"),
    [
        ({"reasoning_effort": "none"}, None),
        ({"reasoning_effort": "minimal"}, THOUGHT),
        ({"thinking_token_budget": 4}, "Hmm, "),
    ],
)
def test_thinking_can_be_bounded(harmony, fields, thought):
    message = chat(harmony, False, tools=TOOLS, extra_body=fields).choices[0].message
    assert getattr(message, "reasoning", None) == thought
    assert message.tool_calls[0].function.arguments == ARGUMENTS


@either_way
def test_responses_loop_with_their_thinking_in_the_cache(harmony, stream):
    responses = harmony.openai().responses
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    items, earlier = [*HELLO], None
    for _ in range(3):
        fields = {"model": "default", "input": items, "tools": tools}
        if stream:
            with responses.stream(**fields, reasoning={"effort": "low"}) as events:
                response = events.get_final_response()
        else:
            response = responses.create(**fields, reasoning={"effort": "high"})
        thought, call = response.output
        assert (thought.content[0].text, call.arguments) == (THOUGHT, ARGUMENTS)
        if earlier:  # The template puts a call's header in another order than the model does.
            through_thought = earlier.input_tokens + PIECES.index("assistant") + 1
            assert response.usage.input_tokens_details.cached_tokens >= through_thought
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Fine"}
        items += [thought.to_dict(), call.to_dict(), result]
        earlier = response.usage


@either_way
def test_messages_loop_with_text_beside_the_thinking(harmony, stream):
    messages = harmony.anthropic().messages
    tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS]
    turns = [*HELLO]
    for _ in range(2):
        fields = {"model": "default", "messages": turns, "tools": tools, "max_tokens": 60}
        if stream:
            with messages.stream(**fields) as events:
                message = events.get_final_message()
        else:
            message = messages.create(**fields)
        thought, call = message.content
        assert (message.stop_reason, thought.thinking) == ("tool_use", THOUGHT)
        assert (call.name, call.input) == ("get_weather", json.loads(ARGUMENTS))
        said = [thought.to_dict(), {"type": "text", "text": "Wait."}, call.to_dict()]
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Fine"}
        turns += [{"role": "assistant", "content": said}, {"role": "user", "content": [result]}]
    assert [block.type for block in messages.create(**fields, thinking=OFF).content] == ["tool_use"]
