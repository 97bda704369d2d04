"""Requests with fields at their limits, alone and in seeded pairs.

scripts/bench_limits.py draws them. It also times them, with a long context and a real vocabulary.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import psutil
import pytest

from scripts.bench_limits import MAX_ADDED_MIB, MIB, Sizes, draw_cases
from tests import tiny
from tests.server.helpers import complete, open_sequences
from tests.servers import wait_until

SIZES = Sizes(tiny.VOCAB_SIZE, 512, text=2**20, items=2000, answer_tokens=2**21, max_tokens=1)
CASES = draw_cases(SIZES, pairs=16, seed=0)
ALONE = [case for case in CASES if " + " not in case.name]
PAIRS = [case for case in CASES if " + " in case.name]
QUICK = ("completions: logit_bias", "completions: large patterns")

# These go past the context or another limit. Any other field is served at its limit.
REFUSED = {
    **dict.fromkeys(("large patterns", "heavy bad_words"), "over the limit"),
    **dict.fromkeys(("long", "dense", "sparse", "heavy"), "context length"),
    **dict.fromkeys(("messages", "input", "tools"), "context length"),
}


def send_beside_a_neighbour(server, case, seconds=None):
    """Returns the reply, or None if the client left after `seconds`."""
    processes = [psutil.Process(server.process.pid), psutil.Process(server.engine_pid())]

    def resident():
        return sum(process.memory_info().rss for process in processes) / MIB

    def send():
        with contextlib.suppress(httpx.ReadTimeout):
            return server.http.post(case.path, content=case.body(), timeout=seconds)

    expected, before = complete(server, max_tokens=4)["choices"], resident()
    with ThreadPoolExecutor(2) as threads:
        reply, neighbour = threads.submit(send), threads.submit(complete, server, max_tokens=4)
        while wait([reply], 0.01).not_done:
            assert resident() - before < MAX_ADDED_MIB
    assert neighbour.result()["choices"] == expected
    wait_until(lambda: open_sequences(server) == 0, "the request has ended")
    wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0, "its pages are free")
    assert server.engine_pid() == processes[1].pid
    return reply.result()


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[] if case.name in QUICK else pytest.mark.slow) for case in ALONE],
    ids=lambda case: case.name,
)
def test_a_field_at_its_limit_is_served_or_refused_with_the_cause(server, case):
    field = case.name.partition(": ")[2].removesuffix(" prompt").removesuffix(" message")
    is_long = field in ("sequences", "prompts", "long prompts", "own schemas")
    reply = send_beside_a_neighbour(server, case, 0.5 if is_long else None)
    if field in REFUSED:
        assert reply.status_code == 400 and REFUSED[field] in reply.text
    elif reply is not None:
        assert reply.status_code == 200, reply.text


@pytest.mark.slow
@pytest.mark.parametrize("case", PAIRS, ids=lambda case: case.name)
def test_two_fields_at_their_limits_hurt_nobody(server, case):
    reply = send_beside_a_neighbour(server, case, 0.5)
    if reply is not None and reply.status_code != 200:
        assert reply.status_code == 400 and reply.json()["error"]["message"]
