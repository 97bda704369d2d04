import json
import shlex
import subprocess
import sys
import threading
from collections import Counter

import psutil
import pytest

from tests.bench import mock_server
from tests.servers import SUREFOOT, wait_until

MOCK = shlex.join([sys.executable, mock_server.__file__]) + " {port}"


def bench(*arguments):
    return subprocess.run([SUREFOOT, "bench", *arguments], capture_output=True, text=True)


@pytest.fixture
def pair():
    """Two servers' arguments, and the journal of what they were asked, in order."""
    journal = []
    servers = [mock_server.MockServer(name=name, journal=journal) for name in "ab"]
    for server in servers:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield [f"{server.name}={server.url}/v1" for server in servers], journal
    for server in servers:
        server.shutdown()
        server.server_close()


def test_servers_take_turns_at_the_same_work(pair):
    servers, journal = pair
    done = bench(*servers, "--output_tokens", "40", "-w", "rounds=4", "-w", "prompt-tokens=1k")

    assert done.returncode == 0, done.stderr
    assert "".join(name for name, _ in journal) == "ab" + "abba" * 2 + "ab" + "abba" * 3
    a, b = ([body | {"model": ""} for name, body in journal if name == own] for own in "ab")
    assert a == b
    assert len({str(body.get("prompt") or body["messages"]) for body in a}) == len(a)
    assert len(a[-1]["prompt"]) == 1000
    assert {"top_k": -1, "top_p": 1, "min_p": 0, "max_tokens": 40}.items() <= a[-1].items()
    assert done.stdout.count("a against b") == 2


def test_chats_share_their_system_prompt_and_carry_their_history(pair):
    (server, _), journal = pair
    bench(server, "-w", "streams=3,turns=2,system-tokens=200,output-tokens=2,rounds=2,warmup=0")

    chats = [body["messages"] for _, body in journal]
    systems = Counter(chat[0]["content"] for chat in chats)
    assert [(len(text), count) for text, count in systems.items()] == [(200, 6), (200, 6)]
    replies = [chat[2] for chat in chats if len(chat) == 4]
    assert replies == [{"role": "assistant", "content": "xx"}] * 6


@pytest.mark.slow
def test_results_outlive_a_later_failure_and_memory_counts_children(tmp_path):
    parent = "import subprocess, sys; subprocess.run(sys.argv[1:])"
    child = "import runpy, sys; ballast = b'x' * 10**8; del sys.argv[0]; "
    child += "runpy.run_path(sys.argv[0], run_name='__main__')"
    python = [sys.executable, "-c"]
    command = shlex.join([*python, parent, *python, child, mock_server.__file__]) + " {port}"
    saved = tmp_path / "out.json"

    done = bench(f"tree={command}", "-w", "rounds=2", "-w", "output-tokens=2k", "--json", saved)

    assert done.returncode == 1
    assert "too many tokens" in done.stderr.splitlines()[-1]
    report = json.loads(saved.read_text())
    assert report["servers"]["tree"]["peak_memory"] > 10**8
    (result,) = report["results"]
    assert result["overall"]["servers"]["tree"]["output_tokens"]["median"] == 128
    assert report["machine"]["cpu"]


def test_a_terminated_benchmark_stops_its_servers(tmp_path):
    saved = tmp_path / "out.json"
    arguments = [MOCK, MOCK, "-w", "rounds=1", "-w", "rounds=1000000", "--json", saved]
    with psutil.Popen([SUREFOOT, "bench", *arguments]) as process:
        wait_until(saved.exists, "the first workload has run")
        children = process.children()
        process.terminate()
    assert [child.is_running() for child in children] == [False, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["localhost:8000"], "neither an http(s) URL nor a command"),
        (["no-such-program {port}"], "Cannot start server1"),
        (["sh -c 'echo no model here; exit 3' {port}"], "status 3. Its last output: no model here"),
        ([f"a={MOCK}", f"a={MOCK}"], "same name"),
        ([MOCK, "-w", "stream=2"], "Did you mean streams?"),
        ([MOCK, "-w", "streams=0"], "streams"),
        ([MOCK, "-w", "turns=2,api=completions"], "need api=chat"),
        ([MOCK, "--steams", "2"], "Did you mean --streams?"),
        ([MOCK, "--prompts", "missing.txt"], "Cannot read missing.txt"),
        ([MOCK, "--json", "missing/out.json"], "Cannot write"),
        ([MOCK, "--timeout", "nan"], "--timeout must be from"),
    ],
)
def test_a_mistake_ends_in_one_line(arguments, problem):
    done = bench(*arguments)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    assert problem in done.stderr.splitlines()[-1]
