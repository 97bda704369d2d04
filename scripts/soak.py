"""Soaks a server of its own in mixed requests, bad requests, disconnects and engine kills.

    python scripts/soak.py --minutes 20 [--model NAME] [flags of surefoot serve]

It passes if every valid request gives what it gave undisturbed, every bad one gets a 4xx, all
pages come back and memory stays flat. The server listens on loopback only.
"""

import argparse
import asyncio
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 600  # Seconds that any one thing may take.
KILLS_END_AT = 0.6  # Of the run. The last engine then lives long enough to show a leak.
GROWTH_MB = 40  # What a process may gain and still count as flat.

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SUBJECTS = ["mountain goats", "the tides", "한국의 사계절", "sorting a list", "café culture 🙂"]
BACKGROUND = "Answer briefly, in plain words, and say so when you do not know. "
SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["topic", "count"],
}
FEATURES: list[dict[str, Any]] = [
    {"temperature": 0},
    {"n": 3},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.02},
    {"frequency_penalty": 0.7, "presence_penalty": 0.3, "repetition_penalty": 1.2},
    {"logit_bias": {"50": 4}},
    {"min_tokens": 4},
    {"stop": [" the", ".\n"]},
    {"bad_words": ["is"]},
    {"n": 4, "max_tokens": 160, "ignore_eos": True},  # Outgrows its admission, to press the pool.
]
COMPLETION_FEATURES: list[dict[str, Any]] = [
    {},
    {"logprobs": 2},
    {"logprobs": 1, "echo": True},
    {"best_of": 4},
    {"structured_outputs": {"regex": "[A-Z][a-z ]{5,40}\\."}},
]
CHAT_FEATURES: list[dict[str, Any]] = [
    {},
    {"logprobs": True, "top_logprobs": 2},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
    {
        "tools": [{"type": "function", "function": {"name": "note", "parameters": SCHEMA}}],
        "tool_choice": "required",
    },
]
BAD_BODIES = [
    b'{"prompt": "cut sho',
    b'{"prompt": "\\ud83c", "top_k": 0.5}',
    b'{"prompt": [-1]}',
    b'{"prompt": ""}',
    b'{"prompt": "a", "n": 1000000000}',
    b'{"prompt": "a", "logit_bias": {"99999999": 1}}',
    b'{"prompt": "a", "structured_outputs": {"json": {"type": "wibble"}}}',
    b'{"prompt": "a", "allowed_token_ids": []}',
    b'{"prompt": "' + b"word " * 2_000_000 + b'"}',
]


@dataclass
class Case:
    path: str
    body: dict[str, Any]
    expected: Any = None


def random_case(random: Random) -> Case:
    question = BACKGROUND * random.choice([0, 0, 1, 5]) + f"Explain {random.choice(SUBJECTS)}."
    body: dict[str, Any] = {"seed": random.randrange(2**32), "max_tokens": random.randint(4, 48)}
    for feature in random.sample(FEATURES, 2):
        body |= feature
    if random.random() < 0.5:
        body |= random.choice(CHAT_FEATURES) | {"messages": [{"role": "user", "content": question}]}
    else:
        body |= random.choice(COMPLETION_FEATURES) | {"prompt": question}
    body["stream"] = "best_of" not in body and random.random() < 0.6
    return Case(CHAT if "messages" in body else COMPLETIONS, body | {"return_token_ids": True})


async def answer(http: httpx.AsyncClient, case: Case, salt: str | None = None) -> Any:
    """Each choice's text, tokens, logprobs and finish reason, however they were cut into chunks."""
    response = await http.post(case.path, json=case.body | {"cache_salt": salt})
    if response.status_code != 200:
        raise ValueError(f"status {response.status_code}: {response.text}")
    documents = [response.text]
    if case.body["stream"]:
        lines = response.text.split("\n")
        *documents, last = [line[6:] for line in lines if line.startswith("data: ")]
        if last != "[DONE]":
            raise ValueError("the stream has no end")

    choices: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for document in map(json.loads, documents):
        if "error" in document:
            raise ValueError(document["error"])
        for choice in document["choices"]:
            message = choice.get("delta") or choice.get("message") or {}
            logprobs = choice.get("logprobs") or {}
            parts = choices[choice["index"]]
            parts["text"] += choice.get("text") or message.get("content") or ""
            for call in message.get("tool_calls") or []:
                parts["text"] += call["function"].get("arguments") or ""
            parts["tokens"] += choice.get("token_ids") or []
            parts["logprobs"] += logprobs.get("token_logprobs") or logprobs.get("content") or []
            parts["finish"] += filter(None, [choice["finish_reason"]])
    return choices


@dataclass
class Soak:
    http: httpx.AsyncClient
    front: psutil.Process
    seconds: float
    began: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    memory: list[tuple[float, float, float]] = field(default_factory=list)  # When, front, engine.

    @property
    def elapsed(self) -> float:
        """As a share of the run."""
        return (time.monotonic() - self.began) / self.seconds

    def fault(self, message: str) -> None:
        self.faults.append(message)
        if len(self.faults) <= 20:
            print(f"FAULT: {message[:600]}", flush=True)

    async def until_ready(self) -> None:
        async with asyncio.timeout(PATIENCE):
            while self.front.status() != psutil.STATUS_ZOMBIE:
                with contextlib.suppress(httpx.TransportError):
                    if (await self.http.get("/health")).status_code == 200:
                        return
                await asyncio.sleep(0.2)
        raise RuntimeError("The server has exited.")

    async def metrics(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for family in text_string_to_metric_families((await self.http.get("/metrics")).text):
            for sample in family.samples:
                totals[sample.name] += sample.value  # type: ignore[assignment]
        return totals

    async def client(self, random: Random, cases: list[Case]) -> None:
        while self.elapsed < 1:
            case, roll = random.choice(cases), random.random()
            try:
                if roll < 0.1:
                    await self.send_bad(random.choice(BAD_BODIES))
                elif roll < 0.2:
                    await self.leave_early(case, random.uniform(0, 10))
                else:
                    await self.send_valid(case, random.choice([None, str(random.random())]))
            except (httpx.HTTPError, ValueError) as error:
                self.fault(f"{error!r} for {case.body}")
                await asyncio.sleep(1)

    async def send_valid(self, case: Case, salt: str | None) -> None:
        self.counts["valid requests"] += 1
        if await answer(self.http, case, salt) != case.expected:
            self.fault(f"the answer changed for {case.body}")

    async def send_bad(self, body: bytes) -> None:
        self.counts["bad requests"] += 1
        headers = {"content-type": "application/json"}
        response = await self.http.post(COMPLETIONS, content=body, headers=headers)
        if not response.is_client_error:
            self.fault(f"status {response.status_code} for {body[:80]!r}")

    async def leave_early(self, case: Case, after: float) -> None:
        body = case.body | {"max_tokens": 400, "ignore_eos": True}
        try:
            await asyncio.wait_for(self.http.post(case.path, json=body), after)
        except TimeoutError:
            self.counts["disconnects"] += 1

    async def kill_engines(self, kills: int) -> None:
        for kill in range(1, kills + 1):
            await asyncio.sleep((KILLS_END_AT * kill / kills - self.elapsed) * self.seconds)
            await self.until_ready()
            [engine] = self.front.children()
            engine.kill()
            self.counts["kills"] += 1
            while engine.is_running():
                await asyncio.sleep(0.05)
            if (status := (await self.http.get("/health/live")).status_code) != 200:
                self.fault(f"/health/live gave {status} during a restart")

    async def watch_memory(self) -> None:
        while self.elapsed < 1:
            with contextlib.suppress(psutil.NoSuchProcess):
                engine = sum(map(megabytes, self.front.children()))
                self.memory.append((self.elapsed, megabytes(self.front), engine))
            await asyncio.sleep(self.seconds / 200)

    def check_memory(self) -> None:
        for column, name, start in ((1, "front", 0.2), (2, "engine", KILLS_END_AT + 0.15)):
            early, late = (
                statistics.median(row[column] for row in self.memory if low <= row[0] <= low + 0.1)
                for low in (start, 0.9)
            )
            print(
                f"{name} memory: {early:.0f} MB at {start:.0%} of the run, {late:.0f} MB at its end"
            )
            if late > early + GROWTH_MB:
                self.fault(f"the {name}'s memory grew")

    async def check_idle(self) -> None:
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        for _ in range(60):
            metrics = await self.metrics()
            if not (held := [name for name in gauges if metrics[f"vllm:{name}"]]):
                break
            await asyncio.sleep(0.5)
        else:
            self.fault(f"with no client left, these are not zero: {held}")
        for name in ("generation_tokens", "num_preemptions", "prefix_cache_hits"):
            self.counts[name] = int(metrics[f"vllm:{name}_total"])
        self.counts["accepted drafts"] = int(metrics["vllm:spec_decode_num_accepted_tokens_total"])
        if (restarts := metrics["surefoot:engine_restarts_total"]) != self.counts["kills"]:
            self.fault(f"{restarts:g} restarts for {self.counts['kills']} kills")


def megabytes(process: psutil.Process) -> float:
    """Mapped files are left out: a process's share of them moves with the machine's other work."""
    memory = process.memory_info()
    return float(memory.rss - getattr(memory, "shared", 0)) / 1e6


@contextlib.contextmanager
def server(model: str, flags: list[str], log: Path) -> Iterator[tuple[psutil.Process, str]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [str(Path(sys.executable).with_name("surefoot")), "serve", model]
    # A small pool invites preemptions, and is soon all touched, so it does not pass for a leak.
    command += ["--max-total-tokens", "1536", *flags, "--host", "127.0.0.1", "--port", str(port)]
    env = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=env)
    try:
        yield psutil.Process(process.pid), f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(60)
        process.kill()
        process.wait()


async def run(options: argparse.Namespace, front: psutil.Process, url: str) -> bool:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=options.clients)
    async with httpx.AsyncClient(
        base_url=url, timeout=PATIENCE, limits=limits, trust_env=False
    ) as http:
        soak = Soak(http, front, options.minutes * 60)
        await soak.until_ready()
        random = Random(options.seed)
        cases = [random_case(random) for _ in range(options.cases)]
        print(f"Running {len(cases)} requests undisturbed, one at a time.", flush=True)
        for case in cases:
            case.expected = await answer(http, case)

        print(f"Soaking for {options.minutes:g} minutes.", flush=True)
        soak.began = time.monotonic()
        clients = [soak.client(Random(random.random()), cases) for _ in range(options.clients)]
        async with asyncio.timeout(soak.seconds + PATIENCE):
            await asyncio.gather(*clients, soak.kill_engines(options.kills), soak.watch_memory())
        await soak.check_idle()
    soak.check_memory()
    print(", ".join(f"{count} {name.replace('_', ' ')}" for name, count in soak.counts.items()))
    print(f"FAILED with {len(soak.faults)} faults." if soak.faults else "Passed.")
    return not soak.faults


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--cases", type=int, default=120, help="distinct valid requests")
    parser.add_argument("--seed", type=int, default=0)
    options, flags = parser.parse_known_args()
    if not options.minutes >= 0.5 or min(options.clients, options.cases) < 1:
        parser.error("it needs half a minute or more, a client and a case")

    log = Path(tempfile.mkdtemp(prefix="surefoot-soak-")) / "server.log"
    print(f"The server's log is {log}", flush=True)
    with server(options.model, flags, log) as (front, url):
        return 0 if asyncio.run(run(options, front, url)) else 1


if __name__ == "__main__":
    sys.exit(main())
