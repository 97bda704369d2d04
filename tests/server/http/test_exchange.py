"""Clients that leave, stop reading, or wait long."""

import asyncio
import contextlib

import pytest
from starlette.responses import Response

from surefoot.server.http import exchange
from surefoot.server.http.errors import openai_failure
from tests.server.helpers import SHORT, complete, deaf_client, open_sequences, paused, send_only
from tests.servers import wait_until


def aborted(server):
    return server.metric("vllm:request_success_total", finished_reason="abort")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", SHORT)
def test_a_client_that_leaves_aborts_its_request(server, path, stream):
    before = aborted(server)
    with paused(server):
        with send_only(server, path, SHORT[path] | {"stream": stream}):
            wait_until(lambda: open_sequences(server) == 1, "the request waits")
        wait_until(lambda: open_sequences(server) == 0, "the request is dropped")
    assert aborted(server) == before + 1


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_nobody_up(server):
    expected, before = complete(server)["choices"], aborted(server)
    with deaf_client(server):
        assert complete(server)["choices"] == expected

    wait_until(lambda: open_sequences(server) == 0, "the request is dropped")
    wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0, "its pages are free")
    assert aborted(server) > before


def test_a_client_that_leaves_during_its_upload_is_no_error(server):
    with send_only(server, "/v1/completions", SHORT["/v1/completions"], missing=1):
        complete(server)
    complete(server)
    assert "Traceback" not in server.log()


def test_a_waiting_stream_gets_comments_and_a_failing_one_an_event(monkeypatch, caplog):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.001)
    sent = []

    async def frames():
        while len(sent) < 3:
            await asyncio.sleep(0.001)
        yield b"data: 1\n\n"
        raise KeyError("private".upper())

    async def handler():
        return exchange.EventStream(contextlib.nullcontext(), frames(), openai_failure)

    async def send(message):
        sent.append(message)

    async def run():
        await exchange.Exchange(handler)({"path": "/"}, asyncio.Event().wait, send)

    asyncio.run(run())

    *comments, data, last = [message["body"] for message in sent[1:]]
    assert set(comments) == {b": keep-alive\n\n"} and data == b"data: 1\n\n"
    assert last.startswith(b'data: {"error":') and last.endswith(b"data: [DONE]\n\n")
    assert "KeyError" in caplog.text and "PRIVATE" not in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_goes_in_pieces_with_no_comment_between(monkeypatch, stream):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.001)
    monkeypatch.setattr(exchange, "PIECE_BYTES", 10)
    data, sent = b"data: %b\n\n" % (b"7" * 42), []

    async def frames():
        yield bytearray(data)

    async def handler():
        events = exchange.EventStream(contextlib.nullcontext(), frames(), openai_failure)
        return events if stream else Response(memoryview(data))

    async def send_slowly(message):
        sent.append(message.get("body", b""))
        if sent[-1] and message.get("more_body"):
            await asyncio.sleep(0.005)

    asyncio.run(exchange.Exchange(handler)({"path": "/"}, asyncio.Event().wait, send_slowly))

    assert b"".join(sent).startswith(data)
    assert max(len(piece) for piece in sent if b"7" in piece) == 10
