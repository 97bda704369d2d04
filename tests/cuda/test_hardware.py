"""What only a GPU can run, or can run in time."""

import logging
from contextlib import closing

import msgspec
import torch

from surefoot import LLM, SamplingParams
from surefoot.backends.ranks import Meeting, Seat, open_group
from surefoot.core.batch import Span
from tests import combination, tiny
from tests.cuda.support import ON_GPU, cases, opened, randn, require

FEATURES = {name: v for name, v in combination.ENGINE_FEATURES.items() if name != "threads"}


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
    with closing(Meeting()) as meeting:
        group = open_group(Seat(0, 1, meeting.address), backend)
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


@cases(case=combination.pairwise(FEATURES) if ON_GPU else [{}])
def test_features_combine(case):
    combine(combination.check, case)
