"""One request costs the others neither time nor memory. The server runs in this process."""

import asyncio
import gc
import json
import threading
import weakref

import pytest

from surefoot.frontend.requests.state import RequestState
from surefoot.frontend.structured import limits
from surefoot.frontend.text.tokenizer import Tokenizer
from surefoot.server.http import uploads
from surefoot.server.openai.logprobs import LogprobWriter
from tests.frontend.helpers import until
from tests.server.helpers import SHORT, TOOLS, in_process

COMPLETIONS, CHAT, *_ = SHORT
DEEP = {"guided_json": '{"items":' * 10_000 + "{}" + "}" * 10_000}
SCORED = {"prompt": [7] * 400, "echo": True, "logprobs": 20}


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
def test_others_are_served_meanwhile(engine, monkeypatch, owner, slow, path, fields, status):
    begun, other_done, original = threading.Event(), threading.Event(), getattr(owner, slow)
    overtaken = []

    def held(*arguments):
        if not begun.is_set():
            begun.set()
            overtaken.append(other_done.wait(60))
        return original(*arguments)

    async def main():
        async with in_process(engine) as http:
            monkeypatch.setattr(owner, slow, held)  # Only now: the app's start tokenizes too.
            request = asyncio.create_task(http.post(path, json=SHORT[path] | fields))
            await asyncio.to_thread(begun.wait, 60)
            other = await http.post(COMPLETIONS, json=SHORT[COMPLETIONS] | {"stream": True})
            other_done.set()
            return other.status_code, (await request).status_code

    assert asyncio.run(main()) == (200, status)
    assert overtaken == [True]


def test_many_slow_grammars_hold_up_no_other_request(engine, monkeypatch):
    waiting, others_done, original = [], threading.Event(), limits.read_json

    def held(*arguments):
        waiting.append(others_done)
        assert others_done.wait(60)
        return original(*arguments)

    async def main():
        async with in_process(engine) as http:

            def post(path, **fields):
                return asyncio.create_task(http.post(path, json=SHORT[path] | fields))

            slow = [post(path, guided_json={}) for path in (COMPLETIONS, CHAT) * 3]
            slow.append(post(CHAT, tools=TOOLS[1:], tool_choice="required"))
            await until(lambda: len(waiting) >= 6)
            monkeypatch.setattr(limits, "read_json", original)
            others = await asyncio.gather(post(CHAT), post(CHAT, tools=TOOLS[1:]))
            others_done.set()
            return {reply.status_code for reply in others + await asyncio.gather(*slow)}

    monkeypatch.setattr(limits, "read_json", held)
    assert asyncio.run(main()) == {200}


@pytest.mark.parametrize(("size", "status"), [(1, 408), (2**22, 200)])
def test_an_upload_earns_time_by_what_it_sends(engine, monkeypatch, size, status):
    async def body():
        yield b" " * size
        await asyncio.sleep(0.05)
        yield json.dumps(SHORT[COMPLETIONS]).encode()

    async def main():
        async with in_process(engine) as http:
            return await http.post(COMPLETIONS, content=body())

    monkeypatch.setattr(uploads, "UPLOAD_SECONDS", 0.01)
    assert asyncio.run(main()).status_code == status


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_is_freed_without_waiting_for_a_collection(engine, monkeypatch, stream):
    states, original = weakref.WeakSet(), RequestState.__init__
    monkeypatch.setattr(
        RequestState, "__init__", lambda state, **k: states.add(state) or original(state, **k)
    )

    async def main():
        async with in_process(engine) as http:
            for path, body in SHORT.items():
                assert (await http.post(path, json=body | {"stream": stream})).status_code == 200

    gc.disable()
    try:
        asyncio.run(main())
        assert not list(states)
    finally:
        gc.enable()
