"""Every size gives the bits of size 1, whatever the executor or transport."""

import logging

import pytest

from surefoot import LLM, SamplingParams
from tests import combination, tiny
from tests.models.test_shards import EIGHT_LEAVES

SIZES = (2, 3, 4)
FEATURES = combination.ENGINE_FEATURES | {
    "model": ["llama", "gpt2", "mixtral", "awq", "gptq-int4-act-order", "bfloat16"],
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
    """The plain engine that it is compared with has one rank."""
    case = dict(case)
    size, transport = case.pop("size"), case.pop("transport")
    if case.pop("sharded_draft") and case["drafter"] == "draft":
        case["speculative_draft_tensor_parallel_size"] = size

    monkeypatch.setenv("SUREFOOT_SHARED_MEMORY", str(int(transport == "shared memory")))
    caplog.clear()
    caplog.set_level(logging.INFO, "surefoot.workers")
    check(case | {"tensor_parallel_size": size}, caplog)
    assert f"{size} ranks on 127.0.0.1 exchange through {transport}." in caplog.text
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "shared_memory"),
    [
        (2, "0"),
        *(pytest.param(n, "1", marks=pytest.mark.thorough) for n in (3, 4, 8)),
        pytest.param(8, "0", marks=pytest.mark.thorough),
    ],
)
def test_the_bits_and_the_fingerprint_are_those_of_one_rank(size, shared_memory, monkeypatch):
    monkeypatch.setenv("SUREFOOT_SHARED_MEMORY", shared_memory)
    params = SamplingParams(seed=0, max_tokens=16, ignore_eos=True, logprobs=5, prompt_logprobs=0)

    def serve(**settings):
        with LLM(tiny.shared("llama", **EIGHT_LEAVES), device="cpu", **settings) as llm:
            [output] = llm.generate(tiny.CORPUS, params, use_tqdm=False)
            return combination.bits(output), llm._info.fingerprint

    assert serve(tensor_parallel_size=size) == serve()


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


@pytest.mark.thorough
@pytest.mark.parametrize("size", SIZES)
def test_a_real_model_with_three_kv_heads(size):
    def serve(**settings):
        params = SamplingParams(temperature=0, max_tokens=16, logprobs=0, prompt_logprobs=0)
        with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", **settings) as llm:
            [output] = llm.generate(tiny.CORPUS, params, use_tqdm=False)
            return logprobs(output)

    whole, sharded = serve(), serve(tensor_parallel_size=size)
    assert sharded == whole
    assert serve(tensor_parallel_size=size, distributed_executor_backend="ray") == sharded
