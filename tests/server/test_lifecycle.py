"""Starting, failing and stopping. Most of these tests need a server of their own."""

import os
import re
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import httpx
import openai
import psutil
import pytest

from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError
from surefoot.server.config import ServerConfig
from surefoot.server.http.connections import connection_limit
from surefoot.server.run import serve
from tests.server.helpers import (
    ENDLESS,
    HELLO,
    SHORT,
    complete,
    data_of,
    deaf_client,
    open_sequences,
    paused,
)
from tests.servers import PATIENCE, SUREFOOT, gone, launch, wait_until


@pytest.fixture(scope="module")
def small(tiny_llama):
    flags = ["--max-num-seqs", 2, "--max-queued-requests", 1, "--max-total-tokens", 512]
    with launch(tiny_llama, *flags, "--watchdog-timeout", 3, "--threads", 1) as server:
        yield server


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


@pytest.mark.slow
def test_a_full_queue_answers_503(small):
    with ThreadPoolExecutor() as pool, paused(small):
        accepted = [pool.submit(complete, small) for _ in range(3)]
        wait_until(lambda: open_sequences(small) == 3, "the queue is full")
        refused = [small.http.post(path, json=body) for path, body in SHORT.items()]

    for response in refused:
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert "queue is full" in response.json()["error"]["message"]
    assert all(request.result()["choices"] for request in accepted)


def test_each_sample_reports_its_own_preemptions(small):
    before = small.metric("vllm:num_preemptions_total")
    sampling = {"n": 2, "max_new_tokens": 300, "ignore_eos": True}
    replies = small.http.post("/generate", json={"text": "Hi", "sampling_params": sampling}).json()

    older, younger = (reply["meta_info"]["num_retractions"] for reply in replies)
    assert older == 0 < younger == small.metric("vllm:num_preemptions_total") - before


@pytest.mark.slow
@pytest.mark.parametrize(
    "failure", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)]
)
def test_a_stream_outlives_its_engine(small, failure):
    fields = {"prompt": "Hello", "n": 12, "max_tokens": 300, "temperature": 1, "seed": 7}
    fields |= {"logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    expected = complete(small, **fields)["choices"]
    restarts, engine = small.metric("surefoot:engine_restarts_total"), small.engine_pid()

    with small.http.stream("POST", "/v1/completions", json=fields | {"stream": True}) as response:
        lines = response.iter_lines()
        first = next(lines)
        os.kill(engine, failure)
        wait_until(lambda: small.http.get("/health").status_code == 503, "it is not ready")
        assert small.http.get("/health/live").status_code == 200
        parts = [chunk["choices"][0] for chunk in data_of([first, *lines])]

    for choice in expected:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        scores = [score for part in own for score in part["logprobs"]["token_logprobs"]]
        assert scores == choice["logprobs"]["token_logprobs"]
    assert small.metric("surefoot:engine_restarts_total") > restarts
    assert small.metric("vllm:num_preemptions_total") > 0, "two sequences must overfill the pool"
    assert small.http.get("/health_generate").status_code == 200


@pytest.mark.slow
def test_sigterm_lets_open_requests_finish(tiny_llama):
    with launch(tiny_llama, "--shutdown-timeout", PATIENCE) as server, ThreadPoolExecutor() as pool:
        with paused(server):
            request = pool.submit(complete, server)
            wait_until(lambda: open_sequences(server) == 1, "the request waits")
            server.process.terminate()
            wait_until(lambda: refuses_connections(server), "the drain has begun")

        assert request.result()["usage"]["completion_tokens"] == 16
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.slow
def test_when_the_drain_is_over_each_client_is_told(tiny_llama):
    with launch(tiny_llama, "--shutdown-timeout", 0.5) as server, ThreadPoolExecutor() as pool:
        gpt, claude = server.openai(), server.anthropic()
        engine = psutil.Process(server.engine_pid())
        with deaf_client(server), paused(server):
            short = {"model": "default", "messages": HELLO, "max_tokens": 9, "stream": True}
            chat = gpt.chat.completions.create(**short)
            response = gpt.responses.create(model="default", input="Hello", stream=True)
            message = claude.messages.create(**short)
            waiting = open_sequences(server)
            unstreamed = pool.submit(server.http.post, "/v1/completions", json=ENDLESS)
            wait_until(lambda: open_sequences(server) > waiting, "all are waiting")
            server.process.terminate()

            for stream in (chat, response, message):
                with pytest.raises((openai.APIError, anthropic.APIError), match="shut down"):
                    list(stream)
            assert unstreamed.result().status_code == 503
            assert server.process.wait(PATIENCE) == 0
            assert gone(engine) and "Traceback" not in server.log()


@pytest.mark.slow
def test_an_engine_that_cannot_start_again_ends_the_server(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    with launch(folder) as server, ThreadPoolExecutor() as pool:
        with paused(server):
            request = pool.submit(server.http.post, "/v1/completions", json=ENDLESS)
            wait_until(lambda: open_sequences(server), "the request waits")
            (folder / "config.json").unlink()
            os.kill(server.engine_pid(), signal.SIGKILL)

        assert request.result().status_code == 503
        assert server.process.wait(PATIENCE) == 1
        assert "could not be started again" in server.log()


@pytest.mark.slow
def test_a_model_without_a_template_completes_and_dies_with_its_server(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    (folder / "generation_config.json").write_text('{"top_k": 1, "eos_token_id": [2, 77]}')
    with launch(folder) as server:
        refusal = server.http.post("/v1/chat/completions", json={"messages": HELLO})
        assert refusal.status_code == 400 and "--chat-template" in refusal.text
        assert complete(server, temperature=1)["choices"] == complete(server)["choices"]
        ended = complete(server, ignore_eos=False, logit_bias={"77": 100})["choices"][0]
        assert (ended["token_ids"], ended["finish_reason"]) == ([77], "stop")

        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        assert children
        wait_until(lambda: all(map(gone, children)), "the children are gone")


def test_a_busy_port_is_reported_before_the_model_is_read(small):
    with launch("/no/such/model", port=small.port, wait=False) as second:
        assert second.process.wait(PATIENCE) != 0
        [line] = second.log().splitlines()
        assert f"Port {small.port}" in line and "--port" in line


@pytest.mark.parametrize("option", ["tool_call_parser", "reasoning_parser", "host"])
def test_a_bad_option_is_reported_before_the_model_is_read(option):
    with pytest.raises(ConfigError, match="--" + option.replace("_", "-")):
        serve(EngineConfig(model="/no/such/model"), ServerConfig(port=0, **{option: "a..b"}))


@pytest.mark.slow
@pytest.mark.parametrize("hard", [400, 4000])
def test_idle_connections_leave_the_descriptors_for_a_restart(tiny_llama, hard):
    command = ["sh", "-c", f'ulimit -Sn 400; ulimit -Hn {hard}; exec "$0" "$@"', SUREFOOT]
    connection_limit()  # This process needs the descriptors too.
    with launch(tiny_llama, command=command) as server, ExitStack() as idle:
        expected = complete(server)["choices"]
        for _ in range(1100):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        with httpx.Client(trust_env=False) as newcomer:
            assert newcomer.get(f"{server.url}/health").status_code == 200
        os.kill(server.engine_pid(), signal.SIGKILL)

        assert complete(server)["choices"] == expected
        assert server.metric("surefoot:engine_restarts_total") == 1
        assert f"up to {hard - 256:,} connections" in server.log()


def test_the_log_says_what_was_loaded_and_where_to_connect(server, tiny_llama, tiny_draft):
    log, tokens = server.log(), server.http.get("/server_info").json()["max_total_num_tokens"]
    assert f"Loaded {tiny_llama} in" in log and f"Speculation: {tiny_draft} and" in log
    assert re.search(r"Memory: weights [\d.]+ .iB, draft [\d.]+ .iB, KV cache [\d.]+ .iB", log)
    assert f"{tokens:,} tokens: {tokens / 512:,.1f} full contexts of 512" in log
    assert f"Ready on {server.url} " in log
