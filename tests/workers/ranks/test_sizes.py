"""Each size is close to size 1, and gives one set of bits, whatever the executor or transport."""

import logging
from contextlib import closing

import pytest

from surefoot import LLM, SamplingParams
from surefoot.core.config import EngineConfig
from surefoot.engine.engine import Engine
from tests import combination, tiny

SIZES = (2, 3, 4)
FEATURES = combination.ENGINE_FEATURES | {
    "model": ["llama", "gpt2", "mixtral", "gptq-int4-act-order", "bfloat16"],
    "size": SIZES,
    "distributed_executor_backend": ["mp", "ray"],
    "transport": ["shared memory", "gloo"],
    "sharded_draft": [False, True],
}


def logprobs(output):
    positions = [*(output.prompt_logprobs or [None])[1:], *output.outputs[0].logprobs]
    return {
        (i, token): entry.logprob for i, top in enumerate(positions) for token, entry in top.items()
    }


def run(check, case, monkeypatch, caplog):
    """The plain engine that it is compared with always has `mp` and shared memory."""
    case = dict(case)
    size, transport = case.pop("size"), case.pop("transport")
    if case.pop("sharded_draft") and case["drafter"] == "draft":
        case["speculative_draft_tensor_parallel_size"] = size
    combination.served_alone(case["model"], tensor_parallel_size=size)

    monkeypatch.setenv("SUREFOOT_SHARED_MEMORY", str(int(transport == "shared memory")))
    caplog.clear()
    caplog.set_level(logging.INFO, "surefoot.workers")
    check(case, caplog, tensor_parallel_size=size)
    assert f"{size} ranks on 127.0.0.1 exchange through {transport}." in caplog.text
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3, pytest.param(4, marks=pytest.mark.thorough)])
def test_logprobs_are_close_to_those_of_one_rank(size):
    *_, sharded = combination.served_alone("llama", tensor_parallel_size=size)
    *_, whole = combination.served_alone("llama")
    for ours, theirs in zip(sharded, whole, strict=True):
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "size", "executor", "transport", "drafter", "sharded_draft"),
    [
        (combination.check, 3, "mp", "shared memory", "draft", True),
        (combination.check_preemption, 3, "mp", "gloo", "eagle3", False),
        (combination.check_preemption, 3, "mp", "shared memory", "self", False),
        (combination.check, 2, "ray", "shared memory", "draft", False),
    ],
)
def test_features_combine(
    check, size, executor, transport, drafter, sharded_draft, monkeypatch, caplog
):
    case = {"model": "llama", "drafter": drafter, "lookup": "none", "tree": "64 nodes"}
    case |= {"max_num_batched_tokens": 33, "max_total_tokens": 5 * 32}
    case |= {"size": size, "distributed_executor_backend": executor}
    run(check, case | {"transport": transport, "sharded_draft": sharded_draft}, monkeypatch, caplog)


@pytest.mark.thorough
def test_latent_attention_with_its_mtp_head_and_an_8_bit_kv(monkeypatch, caplog):
    case = {"model": "deepseek_v3 in fp8 KV", "drafter": "mtp", "lookup": "none", "tree": "chain"}
    case |= {"max_num_batched_tokens": 33, "max_total_tokens": 5 * 32}
    case |= {"size": 2, "transport": "shared memory", "sharded_draft": False}
    run(combination.check, case, monkeypatch, caplog)


def test_two_steps_in_flight_on_two_ranks(monkeypatch, caplog):
    case = {"model": "llama", "drafter": "none", "lookup": "none", "tree": "adaptive"}
    case |= {"steps_in_flight": 2, "max_num_batched_tokens": 33, "max_total_tokens": 5 * 32}
    case |= {"size": 2, "transport": "shared memory", "sharded_draft": False}
    run(combination.check, case, monkeypatch, caplog)


@pytest.mark.thorough
@pytest.mark.parametrize("case", combination.pairwise(FEATURES), ids=combination.case_id)
def test_every_pair_of_features_combines(case, monkeypatch, caplog):
    run(combination.check, case, monkeypatch, caplog)


@pytest.mark.slow
def test_the_size_is_part_of_the_fingerprint(tiny_llama):
    def fingerprint(size):
        with closing(
            Engine(EngineConfig(model=str(tiny_llama), tensor_parallel_size=size))
        ) as engine:
            return engine.info.fingerprint

    assert fingerprint(1) != fingerprint(2)


@pytest.mark.thorough
@pytest.mark.parametrize("size", SIZES)
def test_a_real_model_with_three_kv_heads(size):
    def serve(**settings):
        params = SamplingParams(temperature=0, max_tokens=16, logprobs=0, prompt_logprobs=0)
        with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", **settings) as llm:
            [output] = llm.generate(tiny.CORPUS, params, use_tqdm=False)
            return logprobs(output)

    whole, sharded = serve(), serve(tensor_parallel_size=size)
    print("largest difference:", max(abs(sharded[key] - whole[key]) for key in whole))
    assert sharded == pytest.approx(whole, abs=1e-3)
    assert serve(tensor_parallel_size=size, distributed_executor_backend="ray") == sharded
