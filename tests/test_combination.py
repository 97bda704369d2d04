"""Every pair of features, on one rank of a CPU. tests/combination.py has the cases and checks."""

import asyncio
import dataclasses

import pytest

from surefoot import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from surefoot.frontend.requests.params import RequestOutputKind
from tests import tiny_heads
from tests.combination import (
    ENGINE_FEATURES,
    MODELS,
    case_id,
    check,
    check_preemption,
    engine_settings,
    pairwise,
    served_alone,
)

# Every model meets every drafter only with --thorough. Otherwise one model of each kind does, and
# the rest meet two drafters each, so that a new family adds little to CI's time.
TYPICAL = ["llama", "gpt2", "gemma3", "qwen3_5", "qwen3_5_moe", "gptq-int4-act-order", "int4"]
EVERY_PAIR = pairwise(ENGINE_FEATURES)
TYPICAL_CASES = pairwise(ENGINE_FEATURES | {"model": TYPICAL})
CASES = list(TYPICAL_CASES)
for index, model in enumerate(model for model in MODELS if model not in TYPICAL):
    drafters = (ENGINE_FEATURES["drafter"] * len(MODELS))[2 * index : 2 * index + 2]
    of_model = {case["drafter"]: case for case in EVERY_PAIR if case["model"] == model}
    CASES += [of_model[drafter] for drafter in drafters]
CASES += [pytest.param(c, marks=pytest.mark.thorough) for c in EVERY_PAIR if c not in CASES]

RELOADED = [
    {"lookup": "shared", "tree": "chain"} | case
    for case in [
        {"model": "int4", "drafter": "eagle3", "enable_lora": True},
        {"model": "qwen3_5 with images", "drafter": "self"},
    ]
]
RELOADED += [pytest.param(case, marks=pytest.mark.thorough) for case in EVERY_PAIR]

REPLICATED = [{"model": "qwen3_5 with images", "drafter": "mtp", "enable_lora": True}]
REPLICATED = [{"lookup": "shared", "tree": "chain"} | case for case in REPLICATED]
IN_PARTS = REPLICATED[0] | {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}
REPLICATED += [pytest.param(case, marks=pytest.mark.thorough) for case in [IN_PARTS, *EVERY_PAIR]]

PREEMPTED = [{"model": model, "drafter": "draft", "lookup": "shared"} for model in MODELS]
PREEMPTED += [{"model": "llama", "drafter": kind, "lookup": "none"} for kind in tiny_heads.KINDS]
PREEMPTED += [{"model": "qwen3_5", "drafter": "dspark", "lookup": "own"}]
PREEMPTED += [{"model": m, "drafter": "mtp", "lookup": "none"} for m in ("qwen3_5", "gemma4")]


@pytest.mark.parametrize(
    ("model", "drafter", "tree", "steps_in_flight"),
    [
        ("llama", "draft", "64 nodes", 1),
        ("qwen3_5", "mtp", "chain", 1),
        ("gemma3", "none", "adaptive", 2),
        pytest.param("gemma4_e", "mtp", "64 nodes", 2, marks=pytest.mark.slow),
    ],
)
def test_many_features_at_once(model, drafter, tree, steps_in_flight, caplog):
    case = {"model": model, "drafter": drafter, "lookup": "own", "tree": tree}
    case |= {"max_total_tokens": 5 * 32, "max_num_batched_tokens": 33, "enable_lora": True}
    check(case | {"steps_in_flight": steps_in_flight}, caplog)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_features_combine(case, caplog):
    """A typical model's cases take the two halves of the requests in turn."""
    check(case, caplog, half=CASES.index(case) % 2 if case in TYPICAL_CASES else 0)


@pytest.mark.slow
@pytest.mark.parametrize("case", RELOADED, ids=case_id)
def test_new_weights_and_sleep_leave_nothing_of_the_old(case, caplog):
    check(case, caplog, reload=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", REPLICATED, ids=case_id)
def test_replicas_combine(case, caplog):
    check(case | {"data_parallel_size": 2}, caplog, reload=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", PREEMPTED, ids=case_id)
def test_preemption_under_large_trees_and_then_scoring_give_the_same_logprobs(case, caplog):
    check_preemption(case, caplog)


@pytest.mark.slow
@pytest.mark.parametrize(("drafter", "lookup"), [("draft", "shared"), ("mlp", "none")])
def test_streams_and_aborts_in_the_engine_process(drafter, lookup, caplog):
    prompts, params, alone = served_alone("llama", None)
    assert any(each.n == 2 for each in params)
    case = {"model": "llama", "drafter": drafter, "lookup": lookup, "tree": "64 nodes"}
    case |= {"max_total_tokens": 5 * 32, "max_num_batched_tokens": 33}
    args = AsyncEngineArgs(**engine_settings(case))

    async def stream(engine, index):
        deltas = dataclasses.replace(params[index], output_kind=RequestOutputKind.DELTA)
        samples = [([], "", []) for _ in alone[index].outputs]
        accepted = 0
        async for output in engine.generate(prompts[index], deltas, str(index)):
            for delta in output.outputs:
                accepted += delta.num_accepted
                news = (delta.token_ids, delta.text, delta.logprobs)
                samples[delta.index] = tuple(map(lambda a, b: a + b, samples[delta.index], news))
        assert samples == [(o.token_ids, o.text, o.logprobs) for o in alone[index].outputs]
        return accepted

    async def leave(engine, index):
        endless = SamplingParams(seed=index, n=8, max_tokens=100, ignore_eos=True)
        async for output in engine.generate("The sky is", endless, f"leaver {index}"):
            await engine.abort(output.request_id)
        assert "abort" in [sample.finish_reason for sample in output.outputs]

    async def main():
        async with AsyncLLMEngine.from_engine_args(args) as engine:
            leavers = [leave(engine, i) for i in range(4)]
            return await asyncio.gather(*leavers, *(stream(engine, i) for i in range(len(prompts))))

    assert any(asyncio.run(main())), "drafts were accepted"
    assert "Starting another" not in caplog.text
