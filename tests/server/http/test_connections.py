"""Limits on headers and connections, with a web server in this process and no engine."""

import asyncio
import contextlib
import socket
import ssl
from types import SimpleNamespace

import pytest
import trustme
import uvloop
from starlette.requests import Request
from starlette.responses import Response

from surefoot.server.config import ServerConfig
from surefoot.server.http import connections
from surefoot.server.http.connections import MAX_HEADER_BYTES, MAX_HEADERS
from surefoot.server.http.web_server import WebServer

GET = b"GET / HTTP/1.1\r\nHost: test\r\n"
SLOW = b"GET /slow HTTP/1.1\r\n\r\n"
CHUNKED = b"POST /slow HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


class Site:
    """/slow waits for `release`, /large overfills a socket, and /echo returns its body."""

    def __init__(self, address):
        self.address, self.release, self.scopes = address, asyncio.Event(), asyncio.Queue()
        self.writers = []

    async def app(self, scope, receive, send):
        self.scopes.put_nowait(scope)
        if scope["path"] == "/echo":
            return await Response(await Request(scope, receive).body())(scope, receive, send)
        if scope["path"] == "/slow":
            await self.release.wait()
        await Response(b"x" * 2**24 if scope["path"] == "/large" else b"done")(scope, receive, send)

    async def send(self, data=b"", **options):
        reader, writer = await asyncio.open_connection(*self.address, **options)
        self.writers.append(writer)
        writer.write(data)
        return reader

    async def status(self, data, **options):
        return int((await (await self.send(data, **options)).readline()).split()[1])


def run(test, limit=100, tls=None, **options):
    engine = SimpleNamespace(error=None, num_requests=0, shutdown=lambda: None)

    async def main(listener):
        site = Site(listener.getsockname())
        server = WebServer(site.app, engine, ServerConfig(**options), listener, limit, tls)
        site.open = server.server_state.connections
        serving = asyncio.create_task(server.serve())
        try:
            await asyncio.wait_for(test(site), 30)
        finally:
            site.release.set()
            for writer in site.writers:
                writer.transport.abort()
            server.should_exit = True
            await serving

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        uvloop.run(main(listener))


async def is_dropped(reader):
    with contextlib.suppress(ConnectionResetError):
        return await reader.read() == b""
    return True


def padded(size):
    return (GET + b"X-Pad: ").ljust(size - 4, b"a") + b"\r\n\r\n"


def test_headers_are_served_up_to_their_limits_and_refused_past_them():
    async def test(site):
        for request, status in [
            (padded(MAX_HEADER_BYTES), 200),
            (padded(MAX_HEADER_BYTES + 1), 431),
            (GET + b"a: b\r\n" * (MAX_HEADERS - 1) + b"\r\n", 200),
            (GET + b"a: b\r\n" * MAX_HEADERS + b"\r\n", 431),
            # These never end, so the refusal cannot have waited for the end.
            (GET + b"a: b\r\n" * 10**6, 431),
            (GET + b"a: " + b"b" * 10**7, 431),
            (b"GET /" + b"a" * 10**7, 431),
            (b"\r\n" * 10**6, 431),
            (b"\x16\x03\x01 not HTTP", 400),
            (b"CONNECT test:80 HTTP/1.1\r\n\r\n", 400),
        ]:
            assert await site.status(request) == status, request[:60]

    run(test)


def test_each_request_of_a_connection_has_the_whole_limit():
    async def test(site):
        reader = await site.send()
        for _ in range(3):
            site.writers[0].write(padded(MAX_HEADER_BYTES))
            assert (await reader.readuntil(b"done")).startswith(b"HTTP/1.1 200")

    run(test)


@pytest.mark.parametrize(
    "tail",
    [b"0\r\n" + b"a: b\r\n" * 10**5, b"0\r\na: " + b"b" * 10**6, b"1;" + b"e" * 10**6],
    ids=["many", "long", "extension"],
)
def test_trailers_and_chunk_extensions_have_the_limit_of_headers(tail):
    async def test(site):
        assert await is_dropped(await site.send(CHUNKED + tail))

    run(test)


def test_pipelined_requests_are_not_queued():
    async def test(site):
        reply = await (await site.send((GET + b"\r\n") * 10)).read()
        assert reply.count(b"HTTP/1.1 200") == 1 and b"connection: close" in reply

    run(test)


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 4\r\n\r\nbody",
        b"Transfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\n\r\n",
    ],
)
def test_an_offer_to_upgrade_is_ignored_as_javas_client_needs(rest):
    head = b"POST /echo HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"

    async def test(site):
        reader = await site.send()
        for _ in range(2):
            site.writers[0].write(head + rest)
            assert b"content-length: 4" in await reader.readuntil(b"\r\n\r\n")
            assert await reader.readexactly(4) == b"body"

    run(test)


def test_only_so_many_connections_may_hold_half_their_headers(monkeypatch):
    monkeypatch.setattr(connections, "MAX_PARTIAL_HEADERS", 2)

    async def test(site):
        readers = []
        for _ in range(3):
            readers.append(await site.send(GET))
            assert await site.status(GET + b"\r\n") == 200
        assert await is_dropped(readers[0])
        site.writers[2].write(b"\r\n")
        assert await readers[1].readuntil(b"done")

    run(test)


@pytest.mark.parametrize("secure", [False, True])
def test_a_new_connection_replaces_the_longest_idle_but_never_a_busy_one(secure):
    tls, options = None, {}
    if secure:  # Then the idle ones never finish their handshakes.
        authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        options = {"ssl": ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())}

    async def test(site):
        busy = await site.send(SLOW, **options)
        await site.scopes.get()
        idle = [await site.send() for _ in range(20)]
        assert await site.status(GET + b"\r\n", **options) == 200
        assert all([await is_dropped(reader) for reader in idle[:18]])
        site.release.set()
        assert await busy.readuntil(b"done")

    run(test, limit=4, tls=tls)


def test_a_connection_is_refused_when_all_are_busy():
    async def test(site):
        busy = await site.send(SLOW)
        await site.scopes.get()
        assert await is_dropped(await site.send(GET + b"\r\n"))
        site.release.set()
        assert await busy.readuntil(b"done")

    run(test, limit=1)


@pytest.mark.slow
def test_stalled_clients_are_dropped_but_a_long_request_is_not(monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 0.1)

    async def test(site):
        patient, half = await site.send(SLOW), await site.send(GET)
        await site.send(b"GET /large HTTP/1.1\r\n\r\n")
        assert await is_dropped(half)
        while len(site.open) > 1:
            await asyncio.sleep(0.05)
        site.release.set()
        assert await patient.readuntil(b"done")

    run(test, keep_alive_timeout=0)


def test_a_frame_is_sent_without_waiting_for_more():
    async def test(site):
        assert await site.status(GET + b"\r\n") == 200
        [connection] = site.open
        ours = connection.transport.get_extra_info("socket")
        assert ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

    run(test)
