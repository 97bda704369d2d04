import contextlib
import json
import os
import signal
import socket
import uuid

import httpx

from surefoot.server.app import create_app
from surefoot.server.config import ServerConfig
from tests.servers import wait_until

HELLO = [{"role": "user", "content": "Hello"}]

WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
FUNCTIONS = [
    {"name": "get_weather", "parameters": WEATHER_SCHEMA},
    {"name": "get_time", "parameters": NO_ARGUMENTS},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]

# A short request for each route that generates.
SHORT = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 4},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 4},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 4},
    "/v1/messages": {"model": "default", "messages": HELLO, "max_tokens": 4},
    "/generate": {"text": "Hello", "sampling_params": {"max_new_tokens": 4}},
}
# Half a million tokens: it is still running whenever a test gets round to ending it.
ENDLESS = {"prompt": "Hello", "n": 1024, "max_tokens": 500, "ignore_eos": True}
# Streamed, a few dozen of its samples are more than a socket's buffers hold.
BULKY = {"prompt": [7] * 400, "n": 380, "max_tokens": 100, "ignore_eos": True}
BULKY |= {"echo": True, "logprobs": 20, "stream": True}


def in_process(engine, max_requests=None, **options):
    """An async client of an application that runs in this process."""
    app = create_app(engine, ServerConfig(**options), max_requests)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def complete(server, prompt="Hello world", **fields):
    defaults = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return post(server, "/v1/completions", prompt=prompt, **defaults | fields)


def prompt_usage(reply):
    """The prompt's tokens and the cached ones, from a response or from Anthropic's message."""
    usage = reply["usage"]
    if (cached := usage.get("cache_read_input_tokens")) is not None:
        return usage["input_tokens"] + cached, cached
    return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


def assert_prompt_of_chat(server, path, body, messages, tools=()):
    """The routes show no prompts, but only the same prompt comes whole from the prefix cache."""
    shared = {"model": "default", "cache_salt": uuid.uuid4().hex, "max_tokens": 1}
    chat = post(server, "/v1/chat/completions", messages=messages, tools=tools, **shared)
    reply = post(server, path, **shared | body)
    length = chat["usage"]["prompt_tokens"]
    assert prompt_usage(reply) == (length, length - 1)


def chat_call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def data_of(lines):
    """The JSON of a stream's frames, without the last `[DONE]`."""
    frames = (line.removeprefix("data: ") for line in lines if line.startswith("data: "))
    return [json.loads(frame) for frame in frames if frame != "[DONE]"]


def streamed(server, path, **body):
    response = server.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return data_of(response.text.split("\n"))


@contextlib.contextmanager
def paused(server):
    """Stop the engine's process, so that requests wait."""
    pid = server.engine_pid()
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def send_only(server, path, body, missing=0):
    """The socket of a request whose reply nobody reads. Its last `missing` bytes never come."""
    content = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content) + missing}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def open_sequences(server):
    return server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting")


@contextlib.contextmanager
def deaf_client(server):
    """A stream that is stuck, since its client does not read."""

    def finished():
        return server.metric("vllm:request_success_total")

    before = finished()
    with send_only(server, "/v1/completions", BULKY):
        wait_until(lambda: finished() > before + 30, "the buffers are full")
        yield
