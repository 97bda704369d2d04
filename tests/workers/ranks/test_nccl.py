"""NCCL's ways of failing, on a stand-in. Rank 0 is this process, as it is a user's under `LLM`."""

import os
import time
from functools import partial

import pytest

from surefoot import LLM, EngineUnavailable, SamplingParams
from surefoot.engine.engine import Engine
from surefoot.workers.ranks import followers as watcher
from tests.frontend.helpers import essence, totals
from tests.workers.ranks.faults import fake_nccl
from tests.workers.ranks.helpers import PAIR, followers

thorough = pytest.mark.thorough

STAGES = PAIR | {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}


@pytest.fixture
def nccl(faults, monkeypatch):
    (faults / "nccl").touch()
    monkeypatch.setenv("SUREFOOT_SHARED_MEMORY", "0")
    fake_nccl.install(faults, partial(monkeypatch.setattr, raising=False))
    return faults


@pytest.mark.parametrize(
    "ranks", [pytest.param(PAIR, marks=pytest.mark.slow), pytest.param(STAGES, marks=thorough)]
)
def test_a_rank_that_dies_during_the_set_up_ends_the_start(tiny_llama, nccl, ranks):
    for fault in ("killed-connecting-1", "stuck-connecting-0"):
        (nccl / fault).touch()
    with pytest.raises(EngineUnavailable, match="Rank 1 was killed"):
        LLM(tiny_llama, **ranks)
    assert time.time() - nccl.stat().st_mtime < 10 and not followers()


@thorough
def test_a_set_up_that_never_ends_is_given_up(tiny_llama, nccl, monkeypatch):
    (nccl / "stuck-connecting-0").touch()
    monkeypatch.setattr(watcher, "LOADING_PATIENCE", 5)
    with pytest.raises(EngineUnavailable, match="not connected within 15 s"):
        LLM(tiny_llama, **PAIR, watchdog_timeout=3)
    assert not followers()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param("network-error-0", "NCCL has failed with COMM_ERROR", marks=pytest.mark.slow),
        pytest.param("network-error-1", "Rank 1: NCCL has failed with COMM_ERROR", marks=thorough),
        pytest.param("raises-0", "NCCL error: unhandled cuda error", marks=thorough),
        pytest.param("raises-1", "Rank 1: NCCL error: unhandled cuda error", marks=thorough),
    ],
)
@pytest.mark.parametrize("ranks", [PAIR, pytest.param(STAGES, marks=thorough)])
def test_an_error_replaces_the_ranks_and_spares_the_process(
    tiny_llama, nccl, ranks, fault, message, monkeypatch, caplog
):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # As torchrun sets it.
    params = SamplingParams(seed=1, max_tokens=12, ignore_eos=True, logprobs=1)
    step, steps = Engine.step, iter(range(10**6))

    def faulty_step(engine, announce):
        if next(steps) == 5:
            (nccl / fault).touch()
        return step(engine, announce)

    with LLM(tiny_llama, **ranks, speculation=False) as llm:
        [undisturbed] = llm.generate("The sky is blue", params, use_tqdm=False)
        monkeypatch.setattr(Engine, "step", faulty_step)
        [output] = llm.generate("The sky is blue", params, use_tqdm=False)
        assert essence(output) == essence(undisturbed)
        assert message in caplog.text and totals(llm).engine_restarts == 1
    assert not (nccl / "process-ended").exists()
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"
    assert "TORCH_NCCL_ENABLE_MONITORING" not in os.environ
