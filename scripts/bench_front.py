"""Measures how many tokens and requests a second one front serves.

    python scripts/bench_front.py [--replicas 1 4 8] [--cases chat tools] [flags of surefoot serve]

The real server runs over engines that cost next to nothing (`stand_in_engine.py`). Of the model,
only the tokenizer and the chat template are used. Prompts and replies are cut from our docs. Each
connection sends its next chat request when the last is answered. All is on loopback. The front gets
one core, and the engines and the client share the others.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import select
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import msgspec
import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from scripts.bench_host import END_OF_BODY, allow_connections, cpu_seconds, post
from scripts.stand_in_engine import Reply, Script
from surefoot.core.config import EngineConfig
from surefoot.frontend.text.model_text import load_texts
from tests import servers

ROOT = Path(__file__).parents[1]
VARIANTS = 32  # Of each case's prompt and reply.
TURN_TOKENS = 250  # A long prompt is a chat with turns of this length.
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
PROBE_SECONDS = 0.05
SERIAL = "#serial#"  # Stands for the request's number, so that no new turn is like another.

_FILE = {"type": "object", "properties": {"path": {"type": "string"}, "text": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": _FILE}}
    for name in ("write", "append", "search", "replace", "run", "review", "send", "note")
]


@dataclass(frozen=True)
class Case:
    fields: dict[str, Any] = field(default_factory=dict)  # Of its requests.
    prompt_tokens: int = 100
    per_step: int = 1  # Tokens.
    continues: bool = False  # Whether the server has seen all but the prompt's last turn.

    @property
    def is_about_prompts(self) -> bool:
        return self.prompt_tokens >= 1000


CASES = {
    "chat": Case(),
    "drafts": Case(per_step=3),
    "whole": Case({"stream": False}),
    "stop": Case({"stop": ["\nObservation:", "</answer>"]}),
    "tools": Case({"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}),
    "logprobs": Case({"logprobs": True, "top_logprobs": 5}),
    "prompt-1000": Case(prompt_tokens=1000),
    "prompt-8000": Case(prompt_tokens=8000),
    "turn-8000": Case(prompt_tokens=8000, continues=True),
}


class Texts:
    """Draws the cases' requests, and the replies that the engines are to give them."""

    def __init__(self, model: str, reply_tokens: int) -> None:
        self.tokenizer = load_texts(EngineConfig(model=model)).tokenizer
        self.replies: list[Reply] = []
        self._reply_tokens = reply_tokens
        self._random = Random(0)
        text = "".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md")))
        self._corpus = self.tokenizer.encode(text.replace("<", "("), False)  # With no markers.

    def body(self, case: Case) -> dict[str, Any]:
        size = min(case.prompt_tokens, TURN_TOKENS)
        roles = itertools.cycle(["user", "assistant"])
        messages = [
            {"role": next(roles), "content": self._text(size) + SERIAL * (not case.continues)}
            for _ in range(case.prompt_tokens // size)
        ]
        messages[0]["content"] += SERIAL * case.continues
        reply = self._reply(1 if case.is_about_prompts else self._reply_tokens, case)
        self.replies.append(Reply(reply, case.per_step))
        return {
            "messages": messages[::-1],
            "max_tokens": len(reply),
            "seed": len(self.replies) - 1,
            "stream": True,
            "chat_template_kwargs": {"enable_thinking": False},
        } | case.fields

    def _reply(self, count: int, case: Case) -> list[int]:
        """With tools, it is a thought, then text, and then a call, in about equal parts."""
        if "tools" not in case.fields:
            return self._tokens(count)
        thought, text, argument = (self._text(count * 3 // 10) for _ in range(3))
        call = json.dumps({"name": "write", "arguments": {"path": "a.md", "text": argument}})
        reply = f"<think>\n{thought}\n</think>\n{text}\n<tool_call>\n{call}\n</tool_call>"
        return (self.tokenizer.encode(reply, False) + self._tokens(count))[:count]

    def _text(self, tokens: int) -> str:
        return self.tokenizer.decode(self._tokens(tokens))

    def _tokens(self, count: int) -> list[int]:
        start = self._random.randrange(len(self._corpus) - count)
        return self._corpus[start : start + count]


class Connection:
    """Finds where each reply ends, and parses no more, since it shares cores with the server."""

    _serials = itertools.count()

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), servers.PATIENCE)
        self.socket.settimeout(None)
        self.sent_at = 0.0  # Zero while no request is open.
        self.token_at = 0.0  # Zero until the reply's first.
        self._length: int | None = None  # What is left of the body, or -1 if it comes in chunks.
        self._tail = b""

    def send(self, request: bytes) -> None:
        self.sent_at, self.token_at, self._length, self._tail = time.monotonic(), 0.0, None, b""
        self.socket.sendall(request.replace(SERIAL.encode(), b"%08d" % next(self._serials)))

    def read(self) -> bytes:
        """The next part of the body."""
        data = self.socket.recv(1 << 18)
        assert data, "the server has closed a connection"
        if self._length is None:
            assert data.startswith(b"HTTP/1.1 200"), data
            head, _, data = data.partition(b"\r\n\r\n")
            length = re.search(rb"content-length: (\d+)", head)
            self._length = int(length[1]) if length else -1
        if self._length >= 0:
            self._length -= len(data)
        assert not data.endswith(END_OF_BODY) or b'{"error":' not in data, data
        self._tail = self._tail[-len(END_OF_BODY) :] + data[-len(END_OF_BODY) :]
        return data

    @property
    def is_answered(self) -> bool:
        return self._length == 0 or (self._length == -1 and self._tail.endswith(END_OF_BODY))


@dataclass
class Tally:
    chunks: int = 0
    longest_gap: float = 0.0  # Between two chunks of a stream.
    first_token_waits: list[float] = field(default_factory=list)
    health_waits: list[float] = field(default_factory=list)


class Clients:
    def __init__(self, port: int, bodies: list[dict[str, Any]], streams: int) -> None:
        self._requests = itertools.cycle([post("/v1/chat/completions", body) for body in bodies])
        self._poll = select.epoll()
        self._connections: dict[int, Connection] = {}
        self._probe, *connections = (self._connect(port) for _ in range(1 + streams))
        # The first replies are cut to all lengths, so that later requests arrive evenly.
        for i, (connection, body) in enumerate(zip(connections, itertools.cycle(bodies))):
            tokens = 1 + body["max_tokens"] * i // streams
            connection.send(post("/v1/chat/completions", body | {"max_tokens": tokens}))

    def _connect(self, port: int) -> Connection:
        connection = Connection(port)
        self._poll.register(connection.socket, select.EPOLLIN)
        self._connections[connection.socket.fileno()] = connection
        return connection

    def run(self, replies: int) -> Tally:
        """Returns when this many more replies have ended."""
        tally, probe, next_probe = Tally(), self._probe, 0.0
        while replies:
            if not probe.sent_at and time.monotonic() > next_probe:
                probe.send(HEALTH)
            for fd, _ in self._poll.poll(PROBE_SECONDS):
                connection = self._connections[fd]
                data, now = connection.read(), time.monotonic()
                if connection is probe:
                    if probe.is_answered:
                        tally.health_waits.append(now - probe.sent_at)
                        probe.sent_at, next_probe = 0.0, now + PROBE_SECONDS
                    continue
                tally.chunks += data.count(b'"choices":')
                if connection.token_at:
                    tally.longest_gap = max(tally.longest_gap, now - connection.token_at)
                elif data:
                    tally.first_token_waits.append(now - connection.sent_at)
                connection.token_at = now if data else 0.0
                if connection.is_answered:
                    connection.send(next(self._requests))
                    if not (replies := replies - 1):
                        break
        return tally

    def close(self) -> None:
        for connection in self._connections.values():
            connection.socket.close()
        self._poll.close()


def measure(
    server: servers.Server, bodies: list[dict[str, Any]], streams: int, replies: int
) -> dict[str, float]:
    """Times `replies`, after as many as there are `streams`."""
    front = psutil.Process(server.process.pid)
    with contextlib.closing(Clients(server.port, bodies, streams)) as clients:
        clients.run(streams)
        log, began, used = len(server.log()), time.monotonic(), cpu_seconds(front)
        tally = clients.run(replies)
        seconds, used = time.monotonic() - began, cpu_seconds(front) - used
        stalls = re.findall(r"stalled for ([\d.]+) s", server.log()[log:])
        memory = front.memory_info().rss
    servers.wait_until(lambda: not server.metric("vllm:num_requests_running"), "all have ended")
    assert "ERROR" not in server.log(), server.log()
    tokens = replies * bodies[0]["max_tokens"]
    return {
        "requests/s": replies / seconds,
        "tokens/s": tokens / seconds,
        "tokens/CPU s": tokens / used,
        "tokens/chunk": tokens / tally.chunks,
        "first ms": 1000 * float(np.median(tally.first_token_waits)),
        "first p99": 1000 * float(np.percentile(tally.first_token_waits, 99)),
        "longest gap": 1000 * tally.longest_gap,
        "health p99": 1000 * float(np.percentile(tally.health_waits or [seconds], 99)),
        "stalled s": sum(map(float, stalls)),
        "MiB": memory / 2**20,
    }


@contextlib.contextmanager
def launch(model: str, script: Script, *flags: object) -> Iterator[servers.Server]:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(msgspec.json.encode(script))
        command = [sys.executable, ROOT / "scripts" / "stand_in_engine.py"]
        env = {"STAND_IN_SCRIPT": file.name}
        with servers.launch(model, *flags, env=env, command=command) as server:
            yield server


def pin(front: psutil.Process, own: Sequence[int], others: Sequence[int]) -> None:
    for process in (front, *front.children(), psutil.Process()):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, own if process is front else others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM3-3B", help="with <think>, <tool_call>"
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--streams", type=int, default=256, help="for each replica")
    parser.add_argument("--tokens", type=int, default=500, help="of each reply")
    parser.add_argument("--step-ms", type=float, default=10)
    parser.add_argument("--cores", type=int, default=1, help="for the front; 0 pins nothing")
    args, flags = parser.parse_known_args()

    allow_connections(max(args.replicas) * args.streams)
    texts = Texts(args.model, args.tokens)
    bodies = {name: [texts.body(CASES[name]) for _ in range(VARIANTS)] for name in args.cases}
    script = Script(args.step_ms / 1000, texts.tokenizer.size, texts.replies)
    cores = sorted(os.sched_getaffinity(0))
    for replicas in args.replicas:
        with launch(args.model, script, "--data-parallel-size", replicas, *flags) as server:
            if 0 < args.cores < len(cores):
                pin(psutil.Process(server.process.pid), cores[: args.cores], cores[args.cores :])
            for name in args.cases:
                streams = replies = replicas * args.streams
                if CASES[name].is_about_prompts:
                    streams, replies = 32, 2_000_000 // CASES[name].prompt_tokens
                figures = measure(server, bodies[name], streams, replies)
                if name == args.cases[0]:
                    print(f"{replicas} replicas".ljust(12), *(f"{key:>12}" for key in figures))
                print(f"{name:12}", *(f"{value:12.1f}" for value in figures.values()), flush=True)


if __name__ == "__main__":
    main()
