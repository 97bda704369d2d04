"""What only a GPU can run, or can run in time."""

import json
import logging
import os
import signal
import sys
from contextlib import closing
from importlib.util import find_spec
from operator import itemgetter
from unittest.mock import patch

import msgspec
import torch

from surefoot import LLM, SamplingParams
from surefoot.backends.ranks import RankSpec, Rendezvous, open_group
from surefoot.core.batch import Span
from tests import combination, tiny
from tests.backends.cuda.support import ON_GPU, cases, opened, randn, require

FEATURES = {name: v for name, v in combination.ENGINE_FEATURES.items() if name != "threads"}
SERVER_PACKAGES = ["httptools", "llguidance", "prometheus_client", "starlette", "uvicorn", "uvloop"]


class Log(logging.Handler):
    """In place of pytest's `caplog`."""

    def __enter__(self):
        self.records = []
        logging.getLogger("surefoot").addHandler(self)
        return self

    def __exit__(self, *exception):
        logging.getLogger("surefoot").removeHandler(self)

    def emit(self, record):
        if record.levelno >= logging.WARNING:
            self.records.append(record)


def combine(check, case, **base):
    require(ON_GPU, "a GPU")
    with Log() as log:
        check(case, log, device="cuda", **base)


def test_a_stream_over_http_goes_on_when_its_engine_is_killed():
    require(ON_GPU, "a GPU")
    require(all(map(find_spec, SERVER_PACKAGES)), "the server's packages")
    from tests import servers

    command = tiny.scratch_folder() / "surefoot"  # The checkout need not be installed.
    command.write_text(
        f"#!{sys.executable}\nimport sys\nsys.path[:] = {sys.path}\n"
        "from surefoot.cli.main import main\nsys.exit(main())"
    )
    command.chmod(0o700)
    folder = tiny.shared("llama", context=2048)
    asked = {"prompt": "The sky", "max_tokens": 2000, "ignore_eos": True, "seed": 3}
    with (
        patch.object(servers, "SUREFOOT", command),
        servers.launch(folder, "--dtype", "bfloat16", "--max-num-seqs", 2) as server,
    ):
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
    require(ON_GPU, "a GPU")
    settings = {"device": "cuda", "max_num_seqs": 2**24, "gpu_memory_utilization": 0.3}
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    with LLM(tiny.shared("llama"), **settings) as llm:
        params = SamplingParams(max_tokens=4, prompt_logprobs=5, n=8)
        llm.generate([[5] * 500] * 4, params, use_tqdm=False)
        assert 0.2 * total < torch.cuda.memory_allocated() - before < 0.3 * total
    assert torch.cuda.memory_allocated() - before < 0.01 * total


def test_nccl_sums_inside_a_graph():
    require(ON_GPU, "a GPU")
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


@cases(model=["bfloat16", "mixtral"])
def test_two_gpus_combine(model):
    require(torch.cuda.device_count() > 1, "two GPUs")
    require(hasattr(msgspec, "msgpack"), "msgspec, for ranks to talk")
    case = {"model": model, "drafter": "draft", "lookup": "own", "tree": "64 nodes"}
    combine(combination.check, case, tensor_parallel_size=2)


@cases(drafter=FEATURES["drafter"])
def test_preemption_under_large_trees(drafter):
    combine(
        combination.check_preemption, {"model": "bfloat16", "drafter": drafter, "lookup": "own"}
    )


@cases(case=sorted(combination.pairwise(FEATURES), key=itemgetter("model")) if ON_GPU else [{}])
def test_features_combine(case):
    combine(combination.check, case)
