"""Pipeline stages give the bits of one stage, whatever else is on, and after a stage is lost."""

import asyncio
import logging
import signal

import pytest

from surefoot import LLM, SamplingParams
from surefoot.frontend.requests.inputs import Request
from tests import combination, tiny
from tests.combination import DEEP_GEMMA, check, check_preemption
from tests.frontend.helpers import essence, supervised, totals, until
from tests.servers import gone
from tests.workers.ranks.faults.sitecustomize import HANG, POISON
from tests.workers.ranks.helpers import RAY, descendants, followers

slow, thorough = pytest.mark.slow, pytest.mark.thorough

TWO = {"pipeline_parallel_size": 2, "threads": 1}
THREE = {"pipeline_parallel_size": 3}
SHARDED = {"tensor_parallel_size": 2}
LORA = {"enable_lora": True}
CROWDED = {"lookup": "own", "tree": "64 nodes"}
CROWDED |= {"max_num_batched_tokens": 33, "max_total_tokens": 8 * 32}
FEATURES = combination.ENGINE_FEATURES | {
    "model": ["llama", "gpt2", "gemma3", DEEP_GEMMA, "qwen3_5", "int4", "qwen3_vl with images"],
    "tensor_parallel_size": [1, 2],
    "distributed_executor_backend": ["mp", "ray"],
}


def reloaded(case, caplog):
    check(case, caplog, reload=True)


def run(check, case, caplog):
    """The plain engine that it is compared with has one stage of one rank."""
    caplog.set_level(logging.INFO, "surefoot")
    check(case := TWO | case, caplog)
    assert f"{case['pipeline_parallel_size']} stages on 127.0.0.1" in caplog.text
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.parametrize(
    ("check", "model", "drafter", "more"),
    [
        pytest.param(reloaded, "qwen3_5 with images", "eagle3", SHARDED | LORA, marks=slow),
        pytest.param(check, "llama", "self", {}, marks=slow),
        *(
            pytest.param(*case, marks=thorough)
            for case in [
                (check_preemption, "nemotron_h", "mtp", THREE),
                (check, DEEP_GEMMA, "assistant", SHARDED),
                (check, DEEP_GEMMA, "self", LORA),
                (check, DEEP_GEMMA, "none", SHARDED | LORA),
                (check, "gemma4 with images", "none", {}),
                (check, "qwen3_vl with images", "dflash2", {}),
                (check, "gemma3 in transformers", "eagle3", THREE | LORA),
                (check, "llama in GGUF", "draft", {"steps_in_flight": 2}),
                (check_preemption, "gemma3", "self", THREE | SHARDED),
                (check, "gpt2", "mlp", RAY),
                (reloaded, "gemma3", "draft", {"data_parallel_size": 2}),
                (check, "llama", "draft", SHARDED | {"speculative_draft_tensor_parallel_size": 2}),
            ]
        ),
    ],
)
def test_features_combine(check, model, drafter, more, caplog):
    run(check, CROWDED | {"model": model, "drafter": drafter} | more, caplog)


@thorough
@pytest.mark.parametrize("case", combination.pairwise(FEATURES), ids=combination.case_id)
def test_every_pair_of_features_combines(case, caplog):
    run(check, case, caplog)


@thorough
@pytest.mark.parametrize("device", ["reference", "cuda"])
def test_other_backends(device, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    case = {"model": "llama", "drafter": "eagle3", "lookup": "none", "tree": "chain"}
    settings = combination.engine_settings(case, device=device, speculative_quantization="none")
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=1)

    def served(**stages):
        with LLM(**settings | stages) as llm:
            outputs = llm.generate(["The sky", "One"], params, use_tqdm=False)
            assert totals(llm).spec_decode_num_draft_tokens > 0
        return [output.outputs[0] for output in outputs]

    for ours, theirs in zip(served(**TWO), served(), strict=True):
        assert ours.token_ids == theirs.token_ids
        # The interpreter's sums depend on the batch, unless a process is told to fix their order.
        tolerance = 1e-4 if device == "cuda" else 0
        assert abs(ours.cumulative_logprob - theirs.cumulative_logprob) <= tolerance


@pytest.mark.parametrize(
    "signals",
    [
        pytest.param([signal.SIGKILL], marks=slow),
        pytest.param([signal.SIGSTOP, signal.SIGKILL], marks=thorough),
    ],
)
def test_streams_go_on_unchanged_after_a_stage_is_lost(tiny_llama, signals, caplog):
    params = SamplingParams(seed=1, n=3, max_tokens=400, ignore_eos=True, logprobs=1)
    with LLM(tiny_llama, threads=1) as llm:
        undisturbed = list(map(essence, llm.generate("The sky", params, use_tqdm=False)))
        fingerprint = llm._info.fingerprint

    async def main(engine):
        stream = await engine.submit([Request("The sky", params)])
        for number in signals:
            tokens, group = engine.stats().generation_tokens, descendants(engine.pid)
            [first_stage] = followers(engine.pid)
            await until(lambda tokens=tokens: engine.stats().generation_tokens > tokens)
            first_stage.send_signal(number)
            await until(lambda: not engine.ready)
            await until(lambda group=group: engine.ready and all(map(gone, group)))
        return list(map(essence, await stream.results()))

    with supervised(tiny_llama, **TWO, max_total_tokens=4096, watchdog_timeout=3) as engine:
        assert asyncio.run(main(engine)) == undisturbed
        assert engine.stats().restarts == len(signals)
        assert engine.info.fingerprint == fingerprint
    assert "Rank 1 " in caplog.text


@thorough
def test_a_hung_stage_is_replaced_and_a_prompt_that_crashes_one_fails_alone(faults, caplog):
    params = SamplingParams(max_tokens=3, ignore_eos=True)
    with LLM(tiny.shared(), **TWO, watchdog_timeout=1.5) as llm:
        outputs = llm.generate([HANG], params, use_tqdm=False)
        outputs += llm.generate([[5, 6], POISON], params, use_tqdm=False)
    assert [output.error is None for output in outputs] == [True, True, False]
    assert "no progress" in caplog.text
