import json
from typing import Literal

import pydantic
import pytest

from tests.server import scripted as script
from tests.server.helpers import HELLO, TOOLS, WEATHER_SCHEMA, chat_call, post, streamed

PATH = "/v1/chat/completions"


def prompt_of(server, tokenizer, **fields):
    reply = post(server, PATH, max_tokens=1, return_token_ids=True, **fields)
    return tokenizer.decode(reply["prompt_token_ids"])


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]


def test_a_stream_joins_to_the_unstreamed_reply(server):
    client = server.openai()
    options = {"model": server.model, "messages": HELLO, "n": 2, "seed": 3}
    options |= {"max_completion_tokens": 30, "max_tokens": 2, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**options, extra_body={"ignore_eos": True})
    *chunks, last = client.chat.completions.create(
        **options,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )

    for choice in whole.choices:
        opening, *parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert opening.delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        entries = choice.logprobs.content
        assert [entry for part in parts for entry in part.logprobs.content] == entries
        assert [len(entry.top_logprobs) for entry in entries] == [2] * 30
        spelt = b"".join(bytes(entry.bytes) for entry in entries if "<|" not in entry.token)
        assert spelt.decode(errors="replace") == choice.message.content
        assert [part.finish_reason for part in parts if part.finish_reason] == ["length"]
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 60


def test_the_prompt_is_the_templates(server, tokenizer):
    arguments = {"city": "Paris"}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    history = [
        {"role": "system", "content": "Be brief"},
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "sunny"},
    ]
    expected = tokenizer.apply_chat_template(
        history, tools=TOOLS[:1], add_generation_prompt=True, tokenize=False
    )
    call["function"]["arguments"] = json.dumps(arguments)
    history[0] = {"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}

    assert prompt_of(server, tokenizer, messages=history, tools=TOOLS[:1]) == expected
    counted = post(server, "/tokenize", messages=history, tools=TOOLS[:1])
    assert tokenizer.decode(counted["tokens"]) == expected


def test_a_reply_can_be_begun_for_the_model(server, tokenizer):
    begun = [*HELLO, {"role": "assistant", "content": "The sky"}]
    continued = prompt_of(server, tokenizer, messages=begun, continue_final_message=True)
    assert continued.endswith("assistant\nThe sky")
    bare = prompt_of(server, tokenizer, messages=HELLO, add_generation_prompt=False)
    assert bare.endswith("Hello<|im_end|>\n")


def test_ids_and_prompt_logprobs_come_in_both_dialects(server):
    fields = {"messages": HELLO, "max_tokens": 9, "seed": 1, "prompt_logprobs": 0}
    whole = post(server, PATH, return_token_ids=True, **fields)
    opening, *chunks = streamed(server, PATH, return_token_ids=True, **fields)

    [choice] = whole["choices"]
    assert choice["token_ids"] == choice["response_token_ids"]
    assert choice["token_ids"] == [id for c in chunks for id in c["choices"][0]["token_ids"]]
    assert whole["prompt_token_ids"] == choice["prompt_token_ids"] == opening["prompt_token_ids"]
    assert whole["prompt_logprobs"] == opening["prompt_logprobs"]
    assert len(whole["prompt_logprobs"]) == whole["usage"]["prompt_tokens"]


class Forecast(pydantic.BaseModel):
    city: Literal["Paris", "Zürich"]
    sunny: bool


def test_parse_gives_a_pydantic_model(server):
    reply = server.openai().chat.completions.parse(
        model=server.model, messages=HELLO, response_format=Forecast, seed=0
    )
    assert isinstance(reply.choices[0].message.parsed, Forecast)


def test_json_mode_starts_an_object(server):
    reply = post(
        server, PATH, messages=HELLO, response_format={"type": "json_object"}, max_tokens=9
    )
    assert reply["choices"][0]["message"]["content"].lstrip().startswith("{")


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "get_time"}}]
)
def test_a_call_can_be_demanded(server, choice):
    reply = server.openai().chat.completions.create(
        model=server.model,
        messages=HELLO,
        tools=TOOLS[1:],
        tool_choice=choice,
        parallel_tool_calls=False,
        seed=0,
    )
    assert calls_of(reply.choices[0].message) == [("get_time", {})]
    assert reply.choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize("stream", [False, True])
def test_thought_text_and_calls_are_told_apart(scripted, stream):
    completions = scripted.openai().chat.completions
    options = {"model": "second", "messages": HELLO, "tools": TOOLS}
    if stream:
        with completions.stream(**options) as events:
            reply = events.until_done().current_completion_snapshot
    else:
        reply = completions.create(**options)

    message = reply.choices[0].message
    assert message.reasoning == message.reasoning_content == script.THOUGHT
    assert message.content == script.TEXT
    assert calls_of(message) == script.CALLS
    assert len({call.id for call in message.tool_calls}) == 2
    assert (reply.choices[0].finish_reason, reply.model) == ("tool_calls", "first")


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, "calm//"),
        ({"reasoning_effort": "high"}, "calm/high/True"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"mood": "wild"}}, "wild/none/False"),
    ],
)
def test_variables_reach_the_template(scripted, fields, shown):
    reply = post(scripted, PATH, messages=HELLO, return_token_ids=True, **fields)
    prompt = post(scripted, "/detokenize", tokens=reply["prompt_token_ids"])["prompt"]
    assert prompt.partition("|")[0] == shown


def test_the_other_protocols_set_the_same_variables(scripted):
    chat = post(scripted, PATH, messages=HELLO, reasoning_effort="low")
    response = post(scripted, "/v1/responses", input="Hello", reasoning={"effort": "low"})
    assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]

    plain = {"model": "first", "messages": HELLO}
    off = post(scripted, "/tokenize", **plain, chat_template_kwargs={"enable_thinking": False})
    counted = post(scripted, "/v1/messages/count_tokens", **plain, thinking={"type": "disabled"})
    assert counted["input_tokens"] == off["count"] > post(scripted, "/tokenize", **plain)["count"]


@pytest.mark.parametrize(("budget", "thought"), [(0, None), (2, "Hmm, "), (-1, script.THOUGHT)])
@pytest.mark.parametrize("regex", [None, "Let me"])
def test_thinking_ends_at_its_budget(scripted, budget, thought, regex):
    fields = {"thinking_token_budget": budget, "regex": regex, "temperature": 0}
    message = post(scripted, PATH, messages=HELLO, **fields)["choices"][0]["message"]
    assert message.get("reasoning") == thought
    assert message["content"].startswith("Let me")


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_applies_to_the_answer_and_not_to_the_thinking(scripted, stream):
    body = {"messages": HELLO, "stop": ["weather", " look"]}
    if stream:
        choices = [chunk["choices"][0] for chunk in streamed(scripted, PATH, **body)]
    else:
        choices = post(scripted, PATH, **body)["choices"]
    parts = [choice["delta" if stream else "message"] for choice in choices]
    texts = ["".join(part.get(key) or "" for part in parts) for key in ("reasoning", "content")]
    assert (*texts, choices[-1]["stop_reason"]) == (script.THOUGHT, "Let me", " look")


def test_only_a_strict_tool_is_refused_for_a_keyword(scripted):
    schema = WEATHER_SCHEMA | {"not": {"required": ["country"]}}

    def ask(strict):
        function = {"name": "get_weather", "parameters": schema, "strict": strict}
        body = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
        body |= {"messages": HELLO, "parallel_tool_calls": False}
        return scripted.http.post(PATH, json=body).json()

    [call] = ask(False)["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) in ({"city": "Paris"}, {"city": "Zürich"})
    error = ask(True)["error"]
    assert error["param"] == "tools" and '"not"' in error["message"]


def test_parsing_can_be_switched_off(scripted):
    fields = {"tools": TOOLS, "tool_choice": "none", "separate_reasoning": False}
    [choice] = post(scripted, PATH, messages=HELLO, **fields)["choices"]
    assert choice["message"] == {"role": "assistant", "content": "".join(script.PIECES[:-1])}
    assert choice["finish_reason"] == "stop"


def test_chunks_hold_the_stream_interval(scripted):
    chunks = streamed(scripted, "/v1/completions", prompt="Hi", logprobs=0, max_tokens=12)
    tokens = [chunk["choices"][0]["logprobs"]["tokens"] for chunk in chunks]
    assert all(len(some) >= 2 for some in tokens[1:-1])
    assert [token for some in tokens for token in some] == script.PIECES[:12]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "".join(script.PIECES[:12])


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_can_be_left_out(scripted, stream):
    fields = {"messages": HELLO, "tools": TOOLS, "include_reasoning": False}
    if stream:
        parts = [chunk["choices"][0]["delta"] for chunk in streamed(scripted, PATH, **fields)]
    else:
        parts = [post(scripted, PATH, **fields)["choices"][0]["message"]]
    assert "".join(part.get("content", "") for part in parts) == script.TEXT
    assert "Hmm" not in str(parts)


@pytest.mark.parametrize(
    "fields",
    [
        {"schema": WEATHER_SCHEMA},
        {"json_schema": WEATHER_SCHEMA},
        {"json_schema": {"name": "weather", "schema": WEATHER_SCHEMA}},
    ],
)
def test_a_schema_beside_json_mode_is_enforced(server, fields):
    format = {"type": "json_object"} | fields
    reply = post(server, PATH, messages=HELLO, response_format=format, seed=0)
    answer = json.loads(reply["choices"][0]["message"]["content"])
    assert answer in ({"city": "Paris"}, {"city": "Zürich"})


def test_allowed_tools_narrow_the_calls(scripted):
    allowed = {
        "mode": "required",
        "tools": [{"type": "function", "function": {"name": "get_time"}}],
    }
    reply = scripted.openai().chat.completions.create(
        model="first",
        messages=HELLO,
        tools=TOOLS,
        tool_choice={"type": "allowed_tools", "allowed_tools": allowed},
        parallel_tool_calls=False,
    )
    assert calls_of(reply.choices[0].message) == [("get_time", {})]


def test_a_custom_tool_is_called_and_its_call_goes_back_in(server, tokenizer):
    format = {"type": "grammar", "grammar": {"syntax": "regex", "definition": 'a "b"'}}
    fields = {"tools": [{"type": "custom", "custom": {"name": "note", "format": format}}]}
    fields |= {"tool_choice": {"type": "custom", "custom": {"name": "note"}}, "seed": 0}
    reply = server.openai().chat.completions.create(model="default", messages=HELLO, **fields)
    [call] = reply.choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "note", 'a "b"')

    deltas = [c["choices"][0]["delta"] for c in streamed(server, PATH, messages=HELLO, **fields)]
    pieces = [call["custom"]["input"] for delta in deltas for call in delta.get("tool_calls", ())]
    assert "".join(pieces) == 'a "b"'

    def prompt_after(call):
        return prompt_of(server, tokenizer, messages=[{"role": "assistant", "tool_calls": [call]}])

    assert prompt_after(call.to_dict()) == prompt_after(chat_call("", "note", {"input": 'a "b"'}))


def test_echo_repeats_a_begun_reply(scripted):
    begun = [*HELLO, {"role": "assistant", "content": "Let me"}]
    fields = {"messages": begun, "continue_final_message": True, "echo": True, "max_tokens": 1}
    assert post(scripted, PATH, **fields)["choices"][0]["message"]["content"] == "Let me look"
    chunks = streamed(scripted, PATH, **fields)
    assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == "Let me look"


def test_any_role_reaches_the_template(server, tokenizer):
    prompt = prompt_of(server, tokenizer, messages=[{"role": "my-critic", "content": "No"}])
    assert prompt.startswith("<|im_start|>my-critic\nNo")


def test_each_chunk_can_carry_the_usage_so_far(scripted):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = streamed(scripted, PATH, messages=HELLO, stream_options=options)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == len(script.PIECES)


def test_prompt_logprobs_are_null_unless_asked_for(scripted):
    assert post(scripted, PATH, messages=HELLO)["prompt_logprobs"] is None


@pytest.mark.parametrize(
    ("path", "fields"), [(PATH, {"messages": HELLO}), ("/v1/completions", {"prompt": "Hello"})]
)
def test_invocations_answers_as_the_route_of_its_body(scripted, path, fields):
    assert (
        post(scripted, "/invocations", **fields)["choices"]
        == post(scripted, path, **fields)["choices"]
    )
