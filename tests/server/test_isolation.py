"""One request costs the others neither time nor memory. The server runs in this process."""

import asyncio
import gc
import threading
import weakref

import httpx
import pytest

from surefoot import AsyncEngineArgs, AsyncLLMEngine
from surefoot.frontend.jobs import Job
from surefoot.frontend.structured import limits
from surefoot.frontend.tokenizer import Tokenizer
from surefoot.server.app import create_app
from surefoot.server.config import ServerConfig
from surefoot.server.openai.logprobs import LogprobWriter
from tests.server.helpers import SHORT

COMPLETIONS, CHAT, *_ = SHORT
DEEP = {"guided_json": '{"items":' * 10_000 + "{}" + "}" * 10_000}
SCORED = {"prompt": [7] * 400, "echo": True, "logprobs": 20}


@pytest.fixture(scope="module")
def app(tiny_llama):
    args = AsyncEngineArgs(tiny_llama, threads=1, speculation=False)
    with AsyncLLMEngine.from_engine_args(args) as engine:
        yield create_app(engine, ServerConfig())


def client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


@pytest.mark.parametrize(
    ("owner", "slow", "path", "fields", "status"),
    [
        (limits, "read_json", COMPLETIONS, DEEP, 400),
        (limits, "read_json", CHAT, DEEP, 400),
        (Tokenizer, "encode", COMPLETIONS, {"prompt": "goat " * 600}, 400),
        (LogprobWriter, "for_completion", COMPLETIONS, SCORED, 200),
        (LogprobWriter, "for_completion", COMPLETIONS, SCORED | {"stream": True}, 200),
    ],
    ids=["schema", "schema in a chat", "long prompt", "scores", "streamed scores"],
)
def test_others_are_served_meanwhile(app, monkeypatch, owner, slow, path, fields, status):
    begun, other_done, original = threading.Event(), threading.Event(), getattr(owner, slow)
    overtaken = []

    def held(*arguments):
        if not begun.is_set():
            begun.set()
            overtaken.append(other_done.wait(60))
        return original(*arguments)

    async def main():
        async with client(app) as http:
            request = asyncio.create_task(http.post(path, json=SHORT[path] | fields))
            await asyncio.to_thread(begun.wait, 60)
            other = await http.post(COMPLETIONS, json=SHORT[COMPLETIONS] | {"stream": True})
            other_done.set()
            return other.status_code, (await request).status_code

    monkeypatch.setattr(owner, slow, held)
    assert asyncio.run(main()) == (200, status)
    assert overtaken == [True]


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_is_freed_without_waiting_for_a_collection(app, monkeypatch, stream):
    jobs, original = weakref.WeakSet(), Job.__init__
    monkeypatch.setattr(Job, "__init__", lambda job, **k: jobs.add(job) or original(job, **k))

    async def main():
        async with client(app) as http:
            for path, body in SHORT.items():
                assert (await http.post(path, json=body | {"stream": stream})).status_code == 200

    gc.disable()
    try:
        asyncio.run(main())
        assert not list(jobs)
    finally:
        gc.enable()
