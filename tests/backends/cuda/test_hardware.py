"""What only a GPU can run, or can run in time."""

import json
import os
import signal
import sys
from contextlib import closing
from operator import itemgetter

import pytest
import torch

from surefoot import LLM, SamplingParams
from surefoot.backends.ranks import RankSpec, Rendezvous, open_group
from surefoot.core.batch import Span, Step
from surefoot.core.config import EngineConfig
from surefoot.core.draws import Draw, Report, Sampling
from surefoot.workers.local import LocalWorker
from tests import combination, servers, tiny
from tests.backends.cuda.support import ON_GPU, needs_gpu, opened, randn
from tests.frontend.helpers import essence
from tests.models.test_shards import EIGHT_LEAVES

FEATURES = {name: v for name, v in combination.ENGINE_FEATURES.items() if name != "threads"}
CASES = combination.pairwise(FEATURES) if ON_GPU else []
HYBRID_CASE = next((c for c in CASES if (c["model"], c["drafter"]) == ("qwen3_5", "draft")), None)

pytestmark = needs_gpu


def test_queueing_steps_waits_for_nothing_and_gives_the_tokens_of_waiting():
    config = EngineConfig(model=str(tiny.shared("llama")), device="cuda", dtype="bfloat16")
    sampling = Sampling(temperature=1.0, top_p=0.9, logit_bias={3: 1.0})
    with closing(LocalWorker(config)) as worker:
        runner = worker.target

        def queue(start, tokens):
            runner.launch(Step([Span([0, 1, 2], start, tokens)], [len(tokens) - 1], tokens[0] < 0))
            return runner.draw([Draw(0, start, sampling, runner.vocab_size, report=Report(1))])

        waited = queue(0, [5] * 40).result()
        for start in range(40, 90):
            waited += queue(start, [waited[-1].token]).result()
        torch.cuda.set_sync_debug_mode("error")
        try:
            torch.cuda._sleep(10**9)  # Holds the GPU up, so that all steps are in flight at once.
            queued = [queue(0, [5] * 40), *(queue(start, [~0]) for start in range(40, 90))]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert [drawn for step in queued for drawn in step.result()] == waited


def test_a_stream_over_http_goes_on_when_its_engine_is_killed():
    command = [sys.executable, "-m", "surefoot"]  # The checkout need not be installed.
    folder = tiny.shared("llama", context=2048)
    asked = {"prompt": "The sky", "max_tokens": 2000, "ignore_eos": True, "seed": 3}
    flags = "--dtype", "bfloat16", "--max-num-seqs", 2
    with servers.launch(folder, *flags, command=command) as server:
        engine = server.engine_pid()
        expected = server.http.post("/v1/completions", json=asked).json()["choices"][0]["text"]
        with server.http.stream("POST", "/v1/completions", json=asked | {"stream": True}) as reply:
            events = (line[6:] for line in reply.iter_lines() if line.startswith("data: {"))
            texts = (json.loads(event)["choices"][0]["text"] for event in events)
            first = next(texts)
            os.kill(engine, signal.SIGKILL)
            assert first + "".join(texts) == expected
        assert server.metric("surefoot:engine_restarts_total") == 1
        assert torch.cuda.get_device_name() in server.log()


def test_the_pool_takes_what_the_worst_step_leaves_of_its_share():
    settings = {
        "device": "cuda",
        "dtype": "bfloat16",
        "max_num_seqs": 2**24,
        "gpu_memory_utilization": 0.3,
    }
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    with LLM(tiny.shared("llama"), **settings) as llm:
        params = SamplingParams(max_tokens=4, prompt_logprobs=5, n=8)
        llm.generate([[5] * 500] * 4, params, use_tqdm=False)
        assert 0.2 * total < torch.cuda.memory_allocated() - before < 0.3 * total
    assert torch.cuda.memory_allocated() - before < 0.01 * total


def test_nccl_sums_inside_a_graph():
    backend = opened("float32")
    x = randn(8, 64).to(backend.device)
    with closing(Rendezvous()) as rendezvous:
        group = open_group(RankSpec(0, 1, rendezvous.address), backend)
    with closing(group):
        run = backend.compile(
            lambda r: backend.sum_ranks(backend.feed(x, r), group), 8, eager=False
        )
        x += 1
        same = torch.equal(run([Span([0], 0, [0] * 5)]), x[:5])
    assert same and group.transport == "nccl"


def exhaustive_unless(first, value):
    return pytest.param(value, marks=[] if first else [pytest.mark.exhaustive])


@pytest.mark.exhaustive
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("model", ["bfloat16", "mixtral"])
def test_two_gpus_combine(model, caplog):
    case = {"model": model, "drafter": "draft", "lookup": "own", "tree": "64 nodes"}
    combination.check(case, caplog, device="cuda", tensor_parallel_size=2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_several_gpus_give_the_bits_of_one():
    folder, params = tiny.shared("llama", **EIGHT_LEAVES), SamplingParams(seed=1, logprobs=5)
    settings = {"device": "cuda", "dtype": "bfloat16", "max_total_tokens": 4096, "max_num_seqs": 2}

    def served(size):
        with LLM(folder, tensor_parallel_size=size, **settings) as llm:
            return essence(llm.generate("The sky is", params, use_tqdm=False)[0])

    assert served(min(torch.cuda.device_count(), 8)) == served(1)


@pytest.mark.parametrize(
    "drafter", [exhaustive_unless(d == "draft", d) for d in FEATURES["drafter"]]
)
def test_preemption_under_large_trees(drafter, caplog):
    case = {"model": "bfloat16", "drafter": drafter, "lookup": "own"}
    combination.check_preemption(case, caplog, device="cuda")


@pytest.mark.parametrize(
    "case",
    [
        exhaustive_unless(c["model"] == "bfloat16" or c is HYBRID_CASE, c)
        for c in sorted(CASES, key=itemgetter("model"))
    ],
    ids=combination.case_id,
)
def test_features_combine(case, caplog):
    combination.check(case, caplog, device="cuda")
