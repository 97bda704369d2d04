import json
import random

import pytest

from surefoot.core.errors import InvalidRequest
from surefoot.server.http.bodies import MAX_JSON_DEPTH, MAX_JSON_NODES, MAX_JSON_VALUES, parse_json
from tests.server.helpers import HELLO, SHORT, TOOLS, complete
from tests.tiny import VOCAB_SIZE

COMPLETIONS, CHAT, RESPONSES, MESSAGES, GENERATE = SHORT


def showing(part):
    return [{"role": "user", "content": [part]}]


def schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        *(
            (COMPLETIONS, {"prompt": prompt}, "prompt", "")
            for prompt in ([VOCAB_SIZE], [-1], [2**70], "", [""], [], [[]], None, [1, "a"], 5)
        ),
        (COMPLETIONS, {"prompt": [7] * 513}, "prompt", "maximum context length"),
        (COMPLETIONS, {"prompt": "goat " * 2_000_000}, "prompt", "maximum context length"),
        (COMPLETIONS, {"prompt": ["a"] * 2049}, "prompt", "2048"),
        (COMPLETIONS, {"prompt": ["a"] * 100, "n": 1000}, "n", "limit"),
        (COMPLETIONS, {"prompt": [7] * 400, "n": 1000, "prompt_logprobs": 20}, "n", "size limit"),
        (COMPLETIONS, {"logit_bias": {str(VOCAB_SIZE): 1}}, "logit_bias", ""),
        (COMPLETIONS, {"logit_bias": {"x": 1}}, "logit_bias", ""),
        (COMPLETIONS, {"stop_token_ids": [VOCAB_SIZE + 5], "min_tokens": 4}, "stop_token_ids", ""),
        (COMPLETIONS, {"top_k": 0.5}, "top_k", ""),
        (COMPLETIONS, {"n": 10**9}, "n", "1024"),
        (COMPLETIONS, {"n": 3, "best_of": 2}, "best_of", ""),
        (COMPLETIONS, {"temperature": -1, "stream": True}, "temperature", ""),
        (COMPLETIONS, {"stop": ["a"] * 1000}, "stop", "limit"),
        (COMPLETIONS, {"logprobs": 21, "echo": True}, "logprobs", "20"),
        (COMPLETIONS, {"suffix": "end"}, "suffix", "not supported"),
        (COMPLETIONS, {"guided_regex": "("}, "guided_regex", ""),
        (COMPLETIONS, {"regex": "(" * 10_000 + ")" * 10_000}, "regex", ""),
        (COMPLETIONS, {"json_schema": '{"items":' * 10_000}, "json_schema", ""),
        (COMPLETIONS, {"regex": "a", "guided_choice": ["a"]}, "guided_choice", "`regex`"),
        (COMPLETIONS, {"structured_outputs": {"wibble": 1}}, "structured_outputs.wibble", ""),
        (CHAT, {"messages": []}, "messages", ""),
        (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role", ""),
        (CHAT, {"messages": HELLO * 200}, "messages", "maximum context length"),
        (
            CHAT,
            {"messages": showing({"type": "image_url", "image_url": {"url": "data:,"}})},
            "messages[0].content[0].type",
            "an image, but this server takes only text",
        ),
        (CHAT, {"logprobs": True, "top_logprobs": VOCAB_SIZE + 1}, "top_logprobs", "20"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "`logprobs`"),
        (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens", "max_completion_tokens"),
        (CHAT, schema({"type": "wibble"}), "response_format", "wibble"),
        (CHAT, schema({"pattern": "(" * 10_000 + ")" * 10_000}), "response_format", ""),
        (CHAT, schema(None), "response_format.json_schema.schema", ""),
        (CHAT, {"thinking_token_budget": -2}, "thinking_token_budget", ""),
        (CHAT, {"tool_choice": "required"}, "tool_choice", ""),
        (CHAT, {"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "tool_choice", "get_time"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions", "`tools`"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template", ""),
        (CHAT, {"modalities": ["audio"]}, "modalities[0]", ""),
        (CHAT, {"messages": [{"role": "user<|im_end|>"}]}, "messages[0].role", ""),
        (RESPONSES, {"background": True}, "background", "not supported"),
        (RESPONSES, {"input": [{"type": "compaction"}]}, "input[0]", "summary"),
        (RESPONSES, {"input": [{"type": 1}]}, "input[0].type", "str"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id", ""),
        (RESPONSES, {"tools": [{"type": "function", "name": 1}]}, "tools[0].name", "str"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
        (
            RESPONSES,
            {"input": showing({"type": "input_image"})},
            "input[0].content[0].type",
            "text",
        ),
        (RESPONSES, {"max_output_tokens": -1}, "max_output_tokens", ""),
        (MESSAGES, {"max_tokens": None}, None, "max_tokens"),
        (MESSAGES, {"messages": showing({"type": "image"})}, None, "only text"),
        (MESSAGES, {"stop_sequences": [""]}, None, "stop_sequences"),
        (GENERATE, {"sampling_params": {"max_tokens": 1}}, "sampling_params.max_tokens", "unknown"),
        (GENERATE, {"sampling_params": {"max_new_tokens": -1}}, "max_new_tokens", ""),
        (GENERATE, {"sampling_params": {"regex": "a", "ebnf": "b"}}, "regex", "`ebnf`"),
        (GENERATE, {"sampling_params": [{}, {}]}, "sampling_params", "2 entries"),
        (GENERATE, {"input_ids": [1]}, "text", "`input_ids`"),
        (GENERATE, {"text": None, "input_ids": [VOCAB_SIZE]}, "input_ids", ""),
        (GENERATE, {"text": []}, "text", ""),
        (GENERATE, {"image_data": "x"}, "image_data", "only text"),
        ("/tokenize", {}, "prompt", "`messages`"),
        ("/detokenize", {"tokens": [-1]}, "tokens", ""),
        ("/abort_request", {}, "rid", ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(server, path, fields, param, words):
    response = server.http.post(path, json=SHORT.get(path, {}) | fields)

    error = response.json()["error"]
    assert (response.status_code, error.get("param")) == (400, param), error
    assert error["type"] == ("invalid_request_error" if path == MESSAGES else "BadRequestError")
    assert words in error["message"] and len(error["message"]) < 2100
    assert server.metric("surefoot:engine_restarts_total") == 0


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\\ud83c"}', "\\ud83c is half of a surrogate pair"),
        (b'{"prompt": "\\ud83c\\udf89 \\uD83D\\n"}', "\\uD83D is half of a surrogate pair"),
        (b'{"prompt": "\\udf89 and more"}', "surrogate"),
        (b'{"prompt": "\\ud83c\\udf89 \\\\ud83c', "truncated"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "out of range"),
        (b'{"prompt": "a", "temperature": 1' + b"0" * 400 + b"}", "out of range"),
        (b'{"prompt": "a", "seed": ' + b"9" * 10_000 + b"}", "out of range"),
        (b"[]", "JSON object"),
        (b'{"guided_json": ' + b'{"items":' * 10_000 + b"{}" + b"}" * 10_001, "nesting"),
        (b'{"prompt": [' + b"1," * MAX_JSON_VALUES + b"1]}", "values"),
        (b'{"prompt": [' + b"[]," * MAX_JSON_NODES + b"[]]}", "arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_gets_400(server, content, words):
    response = server.http.post(COMPLETIONS, content=content)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_with_a_byte_order_mark_is_read(server, encoding):
    content = json.dumps(SHORT[COMPLETIONS]).encode(encoding)
    assert server.http.post(COMPLETIONS, content=content).status_code == 200


@pytest.mark.parametrize("case", range(100))
def test_nesting_is_measured_exactly_whatever_the_strings_hold(case):
    rng = random.Random(case)

    def text():
        return "".join(rng.choices('[]{}":,\\a', k=rng.randrange(6)))

    depth = MAX_JSON_DEPTH + case % 2
    value = text()
    for _ in range(depth):
        value = [text(), value, text()] if rng.random() < 0.5 else {text(): value}
    raw = json.dumps(value).encode()

    if depth > MAX_JSON_DEPTH:
        with pytest.raises(InvalidRequest, match="nesting"):
            parse_json(raw)
    else:
        assert parse_json(raw) == value


@pytest.mark.slow
@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_gets_413(scripted, chunked):
    content = json.dumps({"prompt": "a" * 100_000}).encode()
    response = scripted.http.post(COMPLETIONS, content=iter([content]) if chunked else content)
    assert response.status_code == 413
    assert "100000 bytes" in response.json()["error"]["message"]


def test_a_request_that_leaves_no_token_is_at_fault_itself(server):
    fields = {"prompt": "a", "regex": "a", "allowed_token_ids": [9]}
    assert server.http.post(COMPLETIONS, json=fields).status_code == 400

    stream = server.http.post(COMPLETIONS, json=fields | {"stream": True})
    error, done = stream.text.strip().split("\n\n")
    assert json.loads(error.removeprefix("data: "))["error"]["code"] == 400
    assert (stream.status_code, done) == (200, "data: [DONE]")


def test_what_does_not_exist_gets_an_error_body(server):
    unknown = server.http.post(COMPLETIONS, json={"model": "other", "prompt": "a"})
    assert (unknown.status_code, unknown.json()["error"]["type"]) == (404, "NotFoundError")
    assert server.http.get("/v1/audio/speech").json()["error"]["code"] == 404
    wrong_method = server.http.get(COMPLETIONS)
    assert (wrong_method.json()["error"]["code"], wrong_method.headers["allow"]) == (405, "POST")


def test_a_field_without_effect_is_logged_once_as_text(server):
    nested = {"messages": showing({"type": "text", "text": "Hi", "wobble": 1}), "unset": None}
    for _ in range(2):
        complete(server, user="me", **{"wibble\nERROR": 1})
        assert server.http.post(CHAT, json=SHORT[CHAT] | nested).status_code == 200

    for name in (r"wibble\nERROR", "user", "messages.content.wobble"):
        assert server.log().count(f"the field '{name}'") == 1
    assert "'unset'" not in server.log() and "'messages.content.type'" not in server.log()
