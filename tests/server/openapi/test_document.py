"""/openapi.json against the server's real replies."""

import jsonschema
import pytest

from surefoot.server.app import ROUTES
from surefoot.server.openapi.replies import REPLIES
from surefoot.server.pooling import scores, vectors
from tests.server.helpers import FUNCTIONS, HELLO, SHORT, TOOLS, data_of, post

SCORED = {"prompt_logprobs": 1, "return_token_ids": True, "n": 2}
USAGE = {"stream_options": {"include_usage": True}}
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
ANTHROPIC_TOOLS = [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS]
LOGPROBS = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}

# Requests that bring out the optional fields.
RICH = {
    "/v1/completions": SCORED | {"echo": True, "logprobs": 1},
    "/v1/chat/completions": SCORED
    | {"tools": TOOLS, "max_tokens": 30, "logprobs": True, "top_logprobs": 1},
    "/v1/responses": {"tools": FLAT_TOOLS, "max_output_tokens": 30},
    "/v1/messages": {"tools": ANTHROPIC_TOOLS, "max_tokens": 30},
    "/generate": LOGPROBS | {"text": ["Hello", "Hi there"], "token_ids_logprob": [5]},
}


@pytest.fixture(scope="module")
def document(scripted):
    return scripted.http.get("/openapi.json").json()


@pytest.fixture(scope="module")
def check(document):
    """Holds a reply to its description, in which no field may be missing."""
    closed = {
        name: schema | {"additionalProperties": False}
        for name, schema in document["components"]["schemas"].items()
    }

    def check(response, path):
        replies = document["paths"][path][response.request.method.lower()]["responses"]
        content = replies["200" if response.status_code == 200 else "default"]["content"]
        if not response.content:
            assert not content, path
            return
        kind = response.headers["content-type"].partition(";")[0]
        schema = {"components": {"schemas": closed}} | content[kind]["schema"]
        if kind == "text/event-stream":
            values = data_of(response.text.split("\n"))
        else:
            values = [response.json() if kind == "application/json" else response.text]
        assert values
        for value in values:
            jsonschema.Draft202012Validator(schema).validate(value)

    return check


def test_every_route_of_the_api_is_described(document):
    page = {path for route in ROUTES for path in route.paths} - set(document["paths"])
    assert {path for path in page if not path.startswith("/page/")} == {"/", "/openapi.json"}
    assert {name.split()[1] for name in REPLIES} <= set(document["paths"])
    assert document["paths"]["/v1/models"]["get"]["security"]
    assert "security" not in document["paths"]["/health"]["get"]


def test_bodies_are_described(document):
    for path, body in SHORT.items():
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        validator = jsonschema.Draft202012Validator(document | schema["schema"])
        assert validator.is_valid(body)
        assert not validator.is_valid(body | {"stream": "yes"})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", SHORT)
def test_answers_and_errors_are_as_described(scripted, server, check, path, stream):
    plain = SHORT[path] | {"stream": stream} | (USAGE if stream and "compl" in path else {})
    for target, body, status in [
        (server, plain, 200),
        (scripted, plain | RICH[path], 200),
        (server, plain | {"stream": "yes"}, 400),
    ]:
        response = target.http.post(path, json=body)
        assert response.status_code == status, response.text
        check(response, path)


def test_the_other_replies_are_as_described(scripted, document, check):
    bodies = {
        "/invocations": SHORT["/v1/completions"],
        "/v1/responses/input_tokens": {"input": "Hello"},
        "/v1/messages/count_tokens": {"model": "default", "messages": HELLO},
        "/abort_request": {"rid": "none"},
        "/tokenize": {"prompt": "Hello", "return_token_strs": True},
        "/detokenize": {"tokens": [5]},
    }
    skipped = {route.paths[0] for route in ROUTES if route.admin}  # Others share this server.
    skipped |= {route.paths[0] for route in vectors.ROUTES + scores.ROUTES}  # See tests/pooling.
    stored = post(scripted, "/v1/responses", **SHORT["/v1/responses"])["id"]
    for method, path in map(str.split, REPLIES):
        if path not in SHORT and path not in skipped:
            url = path.format(id="first" if "models" in path else stored)
            response = scripted.http.request(method, url, json=bodies.get(path))
            assert response.status_code == 200, path
            check(response, path)
