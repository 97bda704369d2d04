"""Measures what a request with fields at their limits costs a server and its other clients.

    python scripts/bench_limits.py [--pairs 40] [--only 'chat: n + *'] [flags of surefoot serve]

It starts a server on loopback, and sends each field alone, then seeded pairs of fields, beside a
plain stream and a liveness probe. The default model has a real tokenizer and a context of 131,072,
but one narrow layer of random weights: the faster the engine, the harder the front is pressed.
"""

import argparse
import asyncio
import contextlib
import json
import os
import socket
import sys
import tempfile
import time
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import combinations
from random import Random
from typing import IO, Any, NamedTuple

import httpx
import psutil

from surefoot.frontend.requests import params, processor, size_limit
from surefoot.frontend.structured import limits as grammar_limits
from surefoot.server.service import MAX_PROMPTS

MAX_ADDED_MIB, MAX_PROBE_SECONDS, MAX_GAP_SECONDS = 300, 1.0, 2.0  # Memory beyond the answer's.
RESTART_ABOVE_MIB = 60  # What earlier requests have left resident counts against later ones.
MIB = 2**20

COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_AND_LONG = {
    **{"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64},
    **{"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 131072},
}

Json = dict[str, Any]


class Sizes(NamedTuple):
    vocabulary: int
    context: int
    text: int = 30_000_000  # Bytes that fit a body.
    items: int = 50_000  # Messages or keys that fit a body.
    answer_tokens: int = size_limit.MAX_SIZE
    max_tokens: int = 16  # Unless that is the field at its limit.
    sequences: int = 65_535  # --max-queued-sequences, less the plain stream.


class Case(NamedTuple):
    name: str
    path: str
    parts: list[Json]  # Merged, they are the body.

    def body(self) -> bytes:
        body: Json = {}
        for part in self.parts:
            old, new = body.get("sampling_params", {}), part.get("sampling_params", {})
            body |= part
            if isinstance(new, list):
                small = self.parts[0]["sampling_params"]  # A body has no room to repeat the large.
                body["sampling_params"] = [old | new[0], *(small | each for each in new[1:])]
            elif new:
                body["sampling_params"] = old | new
        return json.dumps(body, ensure_ascii=False).encode()


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def sampling_fields(sizes: Sizes) -> dict[str, Json]:
    """Those that OpenAI's routes and /generate spell alike."""
    stops, length = range(params.MAX_STOPS), params.MAX_STOP_LENGTH
    properties = {f"p{i}": {"type": "string"} for i in range(grammar_limits.MAX_PROPERTIES)}
    return {
        "n": {"n": params.MAX_N},
        "logit_bias": {"logit_bias": {str(id): id % 7 - 3 for id in range(sizes.vocabulary)}},
        "penalties": {"repetition_penalty": 2, "frequency_penalty": 2, "top_p": 0.999},
        "stop": {"stop": [f"{i}" + "🦙" * (length - 3) for i in stops]},
        "stop_token_ids": {
            "stop_token_ids": [
                i % (sizes.vocabulary // 8) for i in range(params.MAX_STOP_TOKEN_IDS)
            ]
        },
        "many patterns": {"stop_regex": [f"zq{i}[a-z]+qq" for i in stops]},
        "long patterns": {"stop_regex": [f"{i}" + "(a)" * (length // 3 - 1) for i in stops]},
        "large pattern": {"stop_regex": r"z\X{19000}"},
        "large patterns": {"stop_regex": [f"z{i}[a-c]{{19000}}" for i in stops]},
        "slow pattern": {"stop_regex": r"(?s)(.|..)+\1\x00"},
        "schema": {"json_schema": {"type": "object", "properties": properties}},
        "regex": {"regex": "[a-z]x" * (grammar_limits.MAX_PATTERN_CHARACTERS // 6)},
        "forced text": {"ebnf": f'root ::= "{"a" * (grammar_limits.MAX_SOURCE_CHARACTERS - 20)}"'},
    }


def openai_fields(sizes: Sizes) -> dict[str, Json]:
    words, length = range(params.MAX_BAD_WORDS), params.MAX_STOP_LENGTH
    return sampling_fields(sizes) | {
        "best_of": {"best_of": params.MAX_N},
        "beams": {"use_beam_search": True, "best_of": 10},
        "max_tokens": {"max_tokens": sizes.context, "ignore_eos": True},
        "stream": {"stream": True, "return_token_ids": True},
        "allowed_token_ids": {
            "allowed_token_ids": [i % sizes.vocabulary for i in range(params.MAX_TOKEN_LIST)]
        },
        "bad_words": {"bad_words": [f"{i} " + "ab " * (length // 3 - 2) for i in words]},
        "heavy bad_words": {"bad_words": [f"{i}" + "🦙" * (length - 4) for i in words]},
        "choice": {"guided_choice": [f"{i:07}" for i in range(sizes.items)]},
        "prompt_logprobs": {"prompt_logprobs": 20},
        "truncate": {"truncate_prompt_tokens": -1},
    }


def fields(sizes: Sizes) -> dict[str, tuple[Json, dict[str, Json]]]:
    """For each route: a small body, and the fields that can be added to it at their limits."""
    full = sizes.context - 64
    texts = {
        "full": " the" * full,
        "long": " the" * (sizes.text // 4),
        "dense": "1" * (sizes.context * 5),
        "sparse": " " * min(sizes.context * 16, sizes.text),
        "heavy": "🦙" * min(sizes.context * 16, sizes.text // 4),
    }
    prompts = [f"{i} goats" for i in range(MAX_PROMPTS)]
    long_prompts = [f"{i}" + " the" * min(full, sizes.text // 4 // MAX_PROMPTS) for i in prompts]
    turns = [user("Hi") | {"role": ("user", "assistant")[i % 2]} for i in range(sizes.items + 1)]
    schema = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(10)}}
    tools = [{"name": f"f{i}", "parameters": schema} for i in range(grammar_limits.MAX_TOOLS)]
    positions = sizes.answer_tokens // params.MAX_N // (1 + 21 * size_limit.LOGPROB_SIZE) - 1
    largest = {"prompt": [300] * positions, "n": params.MAX_N, "max_tokens": 1}
    completions = openai_fields(sizes) | {
        **{f"{name} prompt": {"prompt": text} for name, text in texts.items()},
        "prompts": {"prompt": prompts},
        "sequences": {"prompt": prompts[: sizes.sequences // params.MAX_N], "n": params.MAX_N},
        "echo": {"echo": True, "return_token_ids": True},
        "long prompts": {"prompt": long_prompts},
        "logprobs": {"logprobs": 20, "echo": True},
        "largest answer": largest | {"prompt_logprobs": 20},
        "largest echo": largest | {"logprobs": 20, "echo": True},
    }
    chat = openai_fields(sizes) | {
        **{f"{name} message": {"messages": [user(text)]} for name, text in texts.items()},
        "messages": {"messages": turns},
        "tools": {"tools": [{"type": "function", "function": tool} for tool in tools]},
        "logprobs": {"logprobs": True, "top_logprobs": 20},
    }
    asked = list(range(params.MAX_ASKED_LOGPROBS))
    generate = {name: {"sampling_params": each} for name, each in sampling_fields(sizes).items()}
    generate |= {
        "max_tokens": {"sampling_params": {"max_new_tokens": None, "ignore_eos": True}},
        "stream": {"stream": True},
        "full prompt": {"text": texts["full"]},
        "prompts": {"text": prompts},
        "logprobs": {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20}
        | {"token_ids_logprob": asked},
        "own schemas": {
            "text": prompts,
            "sampling_params": [{"json_schema": schema | {"title": text}} for text in prompts],
        },
    }
    messages: dict[str, Json] = {
        "messages": {"messages": turns},
        "stop": {"stop_sequences": sampling_fields(sizes)["stop"]["stop"]},
        "tools": {"tools": [{"name": tool["name"], "input_schema": schema} for tool in tools]},
    }
    responses: dict[str, Json] = {
        "input": {"input": turns},
        "tools": {"tools": [{"type": "function"} | tool for tool in tools]},
    }
    return {
        COMPLETIONS: ({"prompt": "Hello", "max_tokens": sizes.max_tokens}, completions),
        CHAT: ({"messages": [user("Hello")], "max_tokens": sizes.max_tokens}, chat),
        GENERATE: (
            {"text": "Hello", "sampling_params": {"max_new_tokens": sizes.max_tokens}},
            generate,
        ),
        MESSAGES: (
            {"model": "default", "messages": [user("Hello")], "max_tokens": sizes.max_tokens},
            messages,
        ),
        RESPONSES: ({"input": "Hello", "max_output_tokens": sizes.max_tokens}, responses),
        "/tokenize": (
            {"return_token_strs": True},
            {"text": {"prompt": "1" * min(processor.MAX_TOKENIZED, sizes.text)}},
        ),
        "/detokenize": ({}, {"tokens": {"tokens": [300] * min(2 * MIB - 8, sizes.text // 8)}}),
    }


def draw_cases(sizes: Sizes, pairs: int, seed: int) -> list[Case]:
    """Each field alone, on the first route that has it, and then a sample of the pairs."""
    alone: list[Case] = []
    paired: list[Case] = []
    for path, (small, large) in fields(sizes).items():
        route = path.removeprefix("/v1").strip("/").partition("/")[0]
        for name, part in large.items():
            if all(case.parts[1] != part.get("sampling_params", part) for case in alone):
                alone.append(Case(f"{route}: {name}", path, [small, part]))
        for (a, first), (b, second) in combinations(large.items(), 2):
            if not _keys(first) & _keys(second):
                paired.append(Case(f"{route}: {a} + {b}", path, [small, first, second]))
    return alone + Random(seed).sample(paired, min(pairs, len(paired)))


def _keys(part: Json) -> set[str]:
    """Fields with a key in common cannot be in one request."""
    grammars = {"json_schema", "regex", "ebnf", "guided_choice"}
    sampling = part.get("sampling_params", {})
    keys = {*part, *(sampling[0] if isinstance(sampling, list) else sampling)} - {"sampling_params"}
    return {"grammar" if key in grammars else key for key in keys}


class Server:
    def __init__(self, arguments: list[str], log: IO[bytes]) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [sys.executable, "-m", "surefoot", "serve", *arguments]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        env = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
        self.front = psutil.Popen(command, stdout=log, stderr=log, env=env)
        self.processes = [self.front]
        self.fresh_mib = [0.0]

    def warm_up(self) -> Sizes:
        """Waits until it is ready, and has it load what it loads only when first asked."""
        with httpx.Client(base_url=self.url, timeout=600, trust_env=False) as http:
            while True:
                if self.front.poll() is not None:
                    sys.exit("The server has exited. Its log says why.")
                with contextlib.suppress(httpx.TransportError):
                    context = http.get("/v1/models").json()["data"][0]["max_model_len"]
                    break
                time.sleep(0.1)

            def is_unknown(id: int) -> bool:
                return http.post("/detokenize", json={"tokens": [id]}).is_error

            vocabulary = bisect_left(range(MIB), True, key=is_unknown)
            body = {"messages": [user("Hello")], "max_tokens": 2, "regex": "a+", "stop_regex": "b"}
            http.post(CHAT, json=body).raise_for_status()
        self.processes += self.front.children(recursive=True)
        self.fresh_mib = self.resident_mib()
        return Sizes(vocabulary, context)

    def resident_mib(self) -> list[float]:
        return [process.memory_info().rss / MIB for process in self.processes]

    def cpu_seconds(self) -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in self.processes))

    def close(self) -> None:
        self.front.kill()  # The engine ends with it.
        self.front.wait()


@dataclass
class Result:
    outcome: str = "left"  # Or the reply's status.
    refusal: bytes = b""
    seconds: float = 0.0
    answer_mib: float = 0.0
    added_mib: float = 0.0  # The peak of all the server's processes, above a fresh server's,
    front_mib: float = 0.0  # and the front's alone.
    probe: float = 0.0  # The slowest answer, in seconds.
    gap: float = 0.0  # The plain stream's longest wait for a token.
    busy_after: float = 0.0  # How long the server worked on once all clients had left.

    def faults(self) -> Iterator[str]:
        if self.outcome not in ("200", "400", "left"):
            yield self.outcome
        if self.added_mib - self.answer_mib > MAX_ADDED_MIB:
            yield "memory"
        if self.probe > MAX_PROBE_SECONDS:
            yield "probe"
        if self.gap > MAX_GAP_SECONDS:
            yield "stream"


class Trial:
    """One request, beside a plain stream and a probe."""

    def __init__(self, server: Server, http: httpx.AsyncClient, cap_mib: float) -> None:
        self.result = Result()
        self._server, self._http, self._cap_mib = server, http, cap_mib
        self._token = asyncio.Event()

    async def run(self, case: Case, seconds: float) -> None:
        body = case.body()
        async with asyncio.TaskGroup() as tasks:
            watchers = [tasks.create_task(self._watch_memory()), tasks.create_task(self._probe())]
            stream = tasks.create_task(self._stream())
            await self._next_token()
            await self._send(case.path, body, seconds)
            await self._next_token()
            stream.cancel()
            await self._until_idle()
            for watcher in watchers:
                watcher.cancel()

    async def _send(self, path: str, body: bytes, seconds: float) -> None:
        began, result = time.monotonic(), self.result
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._http.stream("POST", path, content=body) as r:
                async for piece in r.aiter_raw():
                    result.answer_mib += len(piece) / MIB
                    if r.is_error:
                        result.refusal += piece
                result.outcome = str(r.status_code)
        result.seconds = time.monotonic() - began

    async def _stream(self) -> None:
        body = {"prompt": "Hello", "max_tokens": None, "ignore_eos": True, "stream": True}
        last = None
        while True:
            async with self._http.stream("POST", COMPLETIONS, json=body) as response:
                async for line in response.raise_for_status().aiter_lines():
                    if line.startswith("data:"):
                        now = time.monotonic()
                        self.result.gap, last = max(self.result.gap, now - (last or now)), now
                        self._token.set()

    async def _next_token(self) -> None:
        self._token.clear()
        await self._token.wait()

    async def _probe(self) -> None:
        while True:
            began = time.monotonic()
            (await self._http.get("/health/live")).raise_for_status()
            self.result.probe = max(self.result.probe, time.monotonic() - began)
            await asyncio.sleep(0.05)

    async def _watch_memory(self) -> None:
        result, fresh = self.result, self._server.fresh_mib
        while True:
            resident = self._server.resident_mib()
            result.added_mib = max(result.added_mib, sum(resident) - sum(fresh))
            result.front_mib = max(result.front_mib, resident[0] - fresh[0])
            if sum(resident) > self._cap_mib:
                raise MemoryError
            await asyncio.sleep(0.01)

    async def _until_idle(self) -> None:
        began = time.monotonic()
        while True:
            self.result.busy_after, before = time.monotonic() - began, self._server.cpu_seconds()
            await asyncio.sleep(0.2)
            if self._server.cpu_seconds() - before < 0.035:
                return


async def measure(server: Server, case: Case, options: argparse.Namespace) -> Result:
    async with httpx.AsyncClient(
        base_url=server.url, timeout=options.seconds + 60, trust_env=False
    ) as http:
        trial = Trial(server, http, options.cap_mib)
        try:
            await trial.run(case, options.seconds)
        except* (MemoryError, httpx.HTTPError, psutil.Error) as errors:
            trial.result.outcome = type(errors.exceptions[0]).__name__
    return trial.result


def run(options: argparse.Namespace, arguments: list[str], log: IO[bytes]) -> bool:
    server, results = Server(arguments, log), []
    try:
        cases = draw_cases(
            server.warm_up(), sys.maxsize if options.only else options.pairs, options.seed
        )
        print(f"{'':52} reply     s  answer  added  front  probe    gap  after")
        print(f"{'':52}                 MiB    MiB    MiB      s      s      s")
        for case in cases[options.skip :]:
            if options.only and not any(fnmatch(case.name, each) for each in options.only):
                continue
            r = asyncio.run(measure(server, case, options))
            results.append(r)
            print(
                f"{case.name:52} {r.outcome:>5} {r.seconds:5.1f} {r.answer_mib:7.1f} "
                f"{r.added_mib:6.0f} {r.front_mib:6.0f} {r.probe:6.2f} {r.gap:6.2f} "
                f"{r.busy_after:6.1f}  {' '.join(r.faults()).upper()}",
                flush=True,
            )
            if r.refusal and options.verbose:
                print(f"    {r.refusal[:200].decode(errors='replace')}")
            is_broken = r.outcome in r.faults()
            if is_broken or sum(server.resident_mib()) - sum(server.fresh_mib) > RESTART_ABOVE_MIB:
                server.close()
                server = Server(arguments, log)
                server.warm_up()
    finally:
        server.close()
    if not results:
        sys.exit("No request's name matches --only.")
    failed = sum(any(result.faults()) for result in results)
    print(
        f"{failed} of {len(results)} requests failed. At most, one added "
        f"{max(r.added_mib - r.answer_mib for r in results):.0f} MiB beyond its answer, the probe "
        f"took {max(r.probe for r in results):.2f} s, and the stream waited "
        f"{max(r.gap for r in results):.2f} s."
    )
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", help="a model to serve as it is, in place of the default")
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", action="append", help="a pattern for names, among all pairs")
    parser.add_argument("--skip", type=int, default=0, help="resume after this many requests")
    parser.add_argument("--seconds", type=float, default=4, help="after which a client leaves")
    parser.add_argument("--cap-mib", type=float, default=4096, help="above which it is killed")
    parser.add_argument("--verbose", action="store_true", help="show why requests are refused")
    options, flags = parser.parse_known_args()
    default = [DEFAULT_MODEL, "--load-format", "dummy"]
    default += ["--hf-overrides", json.dumps(SMALL_AND_LONG)]
    default += ["--max-total-tokens", "256K"]  # The KV pool becomes resident as it is used.
    with tempfile.NamedTemporaryFile(prefix="surefoot-limits-", suffix=".log", delete=False) as log:
        print(f"The server's log is {log.name}", flush=True)
        passed = run(options, [*([options.model] if options.model else default), *flags], log.file)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
