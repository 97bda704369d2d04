"""A sharded Qwen and its draft on Ray, where verifying takes more rows than there are seats."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import tiny
from tests.scenarios.twins import POLICIES, assert_speculated, complete, corpus, plainly, serve
from tests.workers.ranks.helpers import followers

REQUESTS = [
    (corpus(length), {"max_tokens": 24, "temperature": temperature, "seed": length, "n": n})
    for length, temperature, n in [(5, 0, 1), (40, 0.7, 2), (700, 0, 1), (33, 1.0, 1)]
]


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("size", [2, pytest.param(8, marks=pytest.mark.thorough)])
def test_requests_take_turns_and_all_speculate(size, policy):
    target = tiny.shared_wide("qwen2", num_attention_heads=8, context=32768)
    with serve(
        f"--model {target} --max-model-len 24000 --tensor-parallel-size {size} --swap-space 20 "
        "--gpu-memory-utilization 0.9 --max-num-seqs 1 "
        f"--speculative-model {tiny.shared_draft(target)} --num-speculative-tokens 4 "
        "--speculative-max-model-len 24000 --use-v2-block-manager "
        f"--distributed-executor-backend ray {policy}"
    ) as server:
        with ThreadPoolExecutor() as pool:
            served = list(pool.map(lambda request: complete(server, *request), REQUESTS))
        assert_speculated(server, policy)
        assert f"{size} ranks" in server.log()
        assert {follower.nice() for follower in followers()} == {os.nice(0)}
    assert served == plainly(target, REQUESTS, max_model_len=24000)
