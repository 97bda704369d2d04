"""Measures the CPU time that the server's Python spends on each token.

    python scripts/bench_host.py [--streams 256 1024] [--surefoot PATH] [flags of surefoot serve]

Many streams go through HTTP to a model that costs next to nothing. The unit is the CPU time that
a bare uvicorn application needs to stream one chunk, measured in the same run, so the figures
carry over between machines. The servers listen on loopback only.
"""

import argparse
import asyncio
import contextlib
import json
import resource
import selectors
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import servers, tiny

# The kernels count towards the engine's time, so the model is as small as they allow.
MODEL = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
MODEL |= {"num_attention_heads": 1, "num_key_value_heads": 1}
PROMPT_LENGTH = 8
BARE_CHUNK = b"data: %b\n\n" % (b"x" * 230)  # As long as a completion's.
END_OF_BODY = b"\r\n0\r\n\r\n"


async def bare_app(scope: Any, receive: Any, send: Any) -> None:
    """Streams `max_tokens` chunks, and lets the other streams run after each."""
    count = json.loads((await receive())["body"])["max_tokens"]
    await send({"type": "http.response.start", "status": 200, "headers": []})
    for _ in range(count):
        await send({"type": "http.response.body", "body": BARE_CHUNK, "more_body": True})
        await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": b""})


@contextlib.contextmanager
def bare_server() -> Iterator[tuple[psutil.Process, int]]:
    port = servers.free_port()
    command = [sys.executable, "-m", "uvicorn", "bench_host:bare_app", "--port", str(port)]
    command += ["--app-dir", str(Path(__file__).parent), "--lifespan=off", "--log-level=error"]

    def listens() -> bool:
        assert process.poll() is None, "uvicorn has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command) as process:
        try:
            servers.wait_until(listens, "uvicorn listens")
            yield psutil.Process(process.pid), port
        finally:
            process.kill()


def request(seed: int, tokens: int, chat: bool) -> bytes:
    random = Random(seed)
    body: dict[str, Any] = {"max_tokens": tokens, "ignore_eos": True, "stream": True, "seed": seed}
    if chat:
        text = "".join(random.choices("abcdefghijklmnop", k=PROMPT_LENGTH))
        body["messages"] = [{"role": "user", "content": text}]
    else:
        body["prompt"] = random.choices(range(3, tiny.VOCAB_SIZE), k=PROMPT_LENGTH)
    return post("/v1/chat/completions" if chat else "/v1/completions", body)


def post(path: str, body: dict[str, Any]) -> bytes:
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
    return f"{head}\r\n\r\n{content}".encode()


def allow_connections(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count + 512), hard))


def open_streams(port: int, requests: Sequence[bytes]) -> list[socket.socket]:
    """Returns once the server has accepted every request."""
    streams = [socket.create_connection(("127.0.0.1", port), servers.PATIENCE) for _ in requests]
    for stream, data in zip(streams, requests, strict=True):
        stream.sendall(data)
    for stream in streams:
        head = stream.recv(4096, socket.MSG_PEEK)
        assert head.startswith(b"HTTP/1.1 200"), head
    return streams


def count_chunks(streams: Sequence[socket.socket]) -> int:
    """Reads the streams to their ends."""
    bodies = {stream: bytearray() for stream in streams}
    with selectors.DefaultSelector() as selector:
        for stream in streams:
            selector.register(stream, selectors.EVENT_READ, stream)
        while selector.get_map():
            ready = selector.select(servers.PATIENCE)
            assert ready, "the streams have stalled"
            for key, _ in ready:
                stream, data = key.data, key.data.recv(1 << 16)
                assert data, "a stream was cut short"
                bodies[stream] += data
                if bodies[stream].endswith(END_OF_BODY):
                    selector.unregister(stream)
                    stream.close()
    return sum(body.count(b"data: ") - body.count(b"data: [DONE]") for body in bodies.values())


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def measure_unit(process: psutil.Process, port: int) -> float:
    before = cpu_seconds(process)
    chunks = count_chunks(open_streams(port, [request(0, 300, chat=False)] * 256))
    return (cpu_seconds(process) - before) / chunks


def measure(server: servers.Server, requests: Sequence[bytes]) -> tuple[float, float, float, int]:
    """The CPU seconds to accept the requests, those of front and engine after that, and chunks."""
    front, engine = psutil.Process(server.process.pid), psutil.Process(server.engine_pid())
    # The engine waits until all have arrived, or the first streams would end before the last began.
    engine.suspend()
    try:
        idle = cpu_seconds(front)
        streams = open_streams(server.port, requests)
        accepted, engine_before = cpu_seconds(front), cpu_seconds(engine)
    finally:
        engine.resume()
    chunks = count_chunks(streams)
    front_seconds = cpu_seconds(front) - accepted
    return accepted - idle, front_seconds, cpu_seconds(engine) - engine_before, chunks


def report(server: servers.Server, args: argparse.Namespace) -> None:
    count_chunks(open_streams(server.port, [request(i, 32, args.chat) for i in range(64)]))
    print("         unit   units per token   tokens   front's units per")
    print("streams    us   engine    front   /chunk    chunk    request")
    with bare_server() as bare:
        for streams in args.streams:
            requests = [request(streams + i, args.tokens, args.chat) for i in range(streams)]
            first_unit, before = measure_unit(*bare), server.metric("vllm:generation_tokens_total")
            accepting, front, engine, chunks = measure(server, requests)
            unit = (first_unit + measure_unit(*bare)) / 2
            tokens = server.metric("vllm:generation_tokens_total") - before
            assert tokens == streams * args.tokens, f"some requests failed:\n{server.log()}"
            print(
                f"{streams:7} {unit * 1e6:5.1f} {engine / tokens / unit:8.2f} "
                f"{front / tokens / unit:8.2f} {tokens / chunks:8.2f} "
                f"{front / chunks / unit:8.2f} {accepting / streams / unit:10.0f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--streams", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--tokens", type=int, default=128, help="of each stream")
    parser.add_argument("--chat", action="store_true", help="chat completions, not completions")
    parser.add_argument("--surefoot", default=servers.SUREFOOT, help="another checkout's command")
    parser.add_argument("--model", type=Path, help="a folder to keep the model in, between runs")
    args, flags = parser.parse_known_args()

    most = max(args.streams)
    allow_connections(most)
    flags = ["--threads", 1, "--max-num-seqs", most, "--max-total-tokens", most * 512, *flags]
    # A step has room for every stream, and for as many rows of drafts.
    flags = ["--max-num-batched-tokens", max(2 * most, 512), *flags]
    with tempfile.TemporaryDirectory() as scratch:
        model = args.model or Path(scratch)
        if not (model / "config.json").exists():
            tiny.build(model, **MODEL)
        with servers.launch(model, *flags, command=[args.surefoot]) as server:
            report(server, args)


if __name__ == "__main__":
    main()
