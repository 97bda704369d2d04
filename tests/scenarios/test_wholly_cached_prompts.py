"""Prefix caching on quantized and sharded models, where a step may have no prompt left to read."""

import pytest

from surefoot.core.batch import PAGE_SIZE
from tests import tiny
from tests.scenarios.twins import complete, corpus, plainly, serve

LENGTHS = [pages * PAGE_SIZE + offset for pages in (1, 3) for offset in (-1, 0, 1)]
REQUESTS = [
    (corpus(length, start), {"temperature": 0, "max_tokens": 8})
    for start, length in enumerate(LENGTHS)
]
ON_RAY = "--distributed-executor-backend ray"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "size", "executor"),
    [
        ("gptq-int4", 4, ON_RAY),
        pytest.param("marlin", 2, ON_RAY, marks=pytest.mark.thorough),
        pytest.param("marlin", 4, ON_RAY, marks=pytest.mark.thorough),
        ("mixtral", 2, ""),
    ],
)
def test_each_prompt_twice(model, size, executor):
    folder = tiny.shared_quantized(model) if model in tiny.FORMATS else tiny.shared(model)
    with serve(
        f"--model {folder} --enable-prefix-caching --tensor-parallel-size {size} {executor}"
    ) as server:
        first = [complete(server, *request) for request in REQUESTS]
        before = server.metric("vllm:prefix_cache_hits_total")
        second = [complete(server, *request) for request in REQUESTS]
        # All but the last token, which must run again for its logits.
        reusable = sum(length - 1 for length in LENGTHS)
        assert server.metric("vllm:prefix_cache_hits_total") == before + reusable
    assert first == second == plainly(folder, REQUESTS)
