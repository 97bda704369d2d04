"""Compressed bodies, and the limits on one body and on all of them."""

import asyncio
import gzip
import json
import tracemalloc
import zlib
from random import Random

import pytest
from starlette.requests import ClientDisconnect, Request

from surefoot.server.http import uploads
from surefoot.server.http.bodies import Body
from surefoot.server.http.errors import ApiError
from surefoot.server.http.uploads import BodyMemory, Upload

LIMIT = 2**20
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": uploads.zstd.compress}
STALL, LEAVE = object(), object()


class Note(Body):
    text: str


def note(size):
    return b'{"text": "'.ljust(size - 2, b"a") + b'"}'


def request(*chunks, encoding="identity"):
    waiting = list(chunks)

    async def receive():
        chunk = waiting.pop(0)
        if chunk is STALL:
            await asyncio.Event().wait()
        if chunk is LEAVE:
            return {"type": "http.disconnect"}
        return {"type": "http.request", "body": chunk, "more_body": bool(waiting)}

    return Request({"type": "http", "headers": [(b"content-encoding", encoding.encode())]}, receive)


async def read(memory, *chunks, **options):
    """The note's text, or the error."""
    with Upload(memory) as upload:
        try:
            return (await upload.read(request(*chunks, **options), Note)).text
        except ClientDisconnect as error:
            return error
        except Exception as error:
            return ApiError.of(error)


def read_alone(*chunks, **options):
    return asyncio.run(read(BodyMemory(LIMIT), *chunks, **options))


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_body_is_read_however_it_is_cut(encoding):
    random, compress = Random(0), COMPRESSORS[encoding]
    for size in (0, 100, 2**18 - 12, 2**19, LIMIT - 12):
        text = random.randbytes(size // 20).hex().ljust(size, "a")
        body = json.dumps({"text": text}).encode()
        for data in (compress(body), compress(body[:7]) + compress(body[7:])):
            cuts = [0, *sorted(random.choices(range(len(data)), k=5)), len(data)]
            chunks = [data[cuts[i] : cuts[i + 1]] for i in range(6)]
            assert read_alone(*chunks, encoding=encoding.upper()) == text


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_broken_body_is_refused_by_its_encodings_name(encoding):
    data = COMPRESSORS[encoding](note(100))
    for broken in (note(100), data[:-3], data + b"rubbish", b""):
        error = read_alone(broken, encoding=encoding)
        assert error.status == 400 and f"not valid {encoding}" in error.message


@pytest.mark.parametrize("encoding", ["br", "gzip, gzip"])
def test_an_unknown_encoding_is_named(encoding):
    error = read_alone(note(100), encoding=encoding)
    assert error.status == 415 and f"`{encoding}`" in error.message


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_decompression_stops_at_the_limit(encoding):
    data = COMPRESSORS[encoding](note(16 * LIMIT))
    tracemalloc.start()
    try:
        assert read_alone(data, encoding=encoding).status == 413
        assert tracemalloc.get_traced_memory()[1] < 3 * LIMIT
    finally:
        tracemalloc.stop()


def test_stalled_uploads_share_a_limit_and_give_way_to_smaller_ones(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_UNPARSED_BYTES", 4 * LIMIT)

    async def main():
        memory = BodyMemory(LIMIT)
        stalled = [asyncio.create_task(read(memory, note(LIMIT), STALL)) for _ in range(30)]
        await asyncio.sleep(0.01)
        assert memory.unparsed == 4 * LIMIT
        assert [task.result().status for task in stalled if task.done()] == [503] * 26

        assert await read(memory, note(LIMIT // 2)) == "a" * (LIMIT // 2 - 12)
        assert isinstance(await read(memory, b"{", LEAVE), ClientDisconnect)
        for task in stalled:
            task.cancel()
        await asyncio.wait(stalled)
        assert (memory.unparsed, memory.open, memory.receiving) == (0, 0, {})

    asyncio.run(main())


def test_bodies_count_until_their_requests_end_but_small_ones_always_fit(monkeypatch):
    size = 2 * uploads.SMALL_BODY_BYTES
    monkeypatch.setattr(uploads, "MAX_OPEN_BYTES", 32 * size)

    async def main():
        memory = BodyMemory(size)
        with Upload(memory) as first:
            await first.read(request(note(size)), Note)
            for _ in range(31):
                await Upload(memory).read(request(note(size)), Note)
            assert (await read(memory, note(size))).status == 503
            assert await read(memory, note(13)) == "a"
        assert await read(memory, note(size)) == "a" * (size - 12)

    asyncio.run(main())
