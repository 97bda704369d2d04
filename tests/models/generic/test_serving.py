"""`--model-impl`, and the engine on a model that runs through transformers' code."""

import asyncio
import os
import signal
from unittest.mock import patch

import pytest

from surefoot import LLM, SamplingParams
from surefoot.backends.cuda import start
from surefoot.core.config import EngineConfig
from surefoot.core.errors import CheckpointError
from surefoot.frontend.requests.inputs import Request
from surefoot.workers.local import LocalWorker
from tests import servers, tiny
from tests.backends.cuda.devices import MetaDevice, NoBlockingCopies
from tests.backends.cuda.support import needs_interpreter
from tests.frontend.helpers import SMALL, essence, supervised, totals, until
from tests.models.generic import twins
from tests.models.helpers import copy, distance, load, logprobs, model_logprobs

THEIRS = "runs on the model code of transformers"


def test_a_built_in_family_runs_on_transformers_only_if_asked_to(tiny_llama, tmp_path, caplog):
    def fingerprint(folder, **settings):
        return LocalWorker(EngineConfig(model=str(folder), **SMALL, **settings)).info.fingerprint

    ours = fingerprint(tiny_llama)
    with pytest.raises(CheckpointError, match="the activation 'mish' is not one of"):
        fingerprint(copy(tiny_llama, tmp_path / "mish", hidden_act="mish"))
    assert THEIRS not in caplog.text
    assert fingerprint(tiny_llama, model_impl="transformers") != ours
    assert THEIRS in caplog.text


@pytest.mark.parametrize("name", ["surefoot", "vllm", "sglang"])
def test_transformers_can_be_ruled_out(name):
    with pytest.raises(CheckpointError, match=r"Olmo2ForCausalLM is not supported.*--model-impl"):
        LLM(twins.shared("olmo2"), model_impl=name)


def test_random_weights_need_only_a_config(tmp_path):
    twins.config("qwen2_moe").save_pretrained(tmp_path)
    assert logprobs(tmp_path, dummy=True).isfinite().all()


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("reference", marks=pytest.mark.slow),
        pytest.param("cuda", marks=[pytest.mark.thorough, needs_interpreter]),
    ],
)
def test_trees_samples_and_preemption_give_the_bits_of_a_plain_engine(device):
    """The draft runs through transformers too."""
    target = twins.shared("qwen2_moe", num_hidden_layers=1 if device == "cuda" else 2)
    corpus = tiny.tokenizer().encode(tiny.CORPUS)
    prompts = [{"prompt_token_ids": corpus[at : at + 31]} for at in (0, 40)]
    common = {"max_tokens": 6, "logprobs": 1, "ignore_eos": True}
    params = [
        SamplingParams(temperature=0, prompt_logprobs=0, **common),
        SamplingParams(temperature=0.8, seed=1, n=2, **common),
    ]
    base = {"device": device, "max_model_len": 64, "threads": 1}
    busy = {
        "speculative_model": str(tiny.shared_draft(target)),
        "speculative_policy": "fixed",
        "num_speculative_tokens": 2,
        "speculative_eagle_topk": 2,
        "max_total_tokens": 3 * 32,
        "max_num_batched_tokens": 64,
    }
    with LLM(target, **base, speculation=False, enable_prefix_caching=False, max_num_seqs=1) as llm:
        alone = list(map(essence, llm.generate(prompts, params, use_tqdm=False)))
    with LLM(target, **base, **busy) as llm:
        assert list(map(essence, llm.generate(prompts, params, use_tqdm=False))) == alone
        stats = totals(llm)
    assert stats.num_preemptions > 0 and stats.prefix_cache_hits > 0
    assert stats.spec_decode_num_draft_tokens > stats.spec_decode_num_accepted_tokens > 0


@pytest.mark.slow
def test_the_gpu_kernels_match_transformers():
    folder, tokens = twins.shared("qwen2_moe", num_hidden_layers=1), [5, 80, 3, 200]
    ours = model_logprobs(load(folder, "cuda")[1], tokens).cpu()
    assert distance(ours, twins.expected_logprobs(folder, tokens)) < 1e-3


@needs_interpreter
def test_a_pass_leaves_nothing_on_the_host_and_never_waits_for_the_device():
    device, params = MetaDevice(), SamplingParams(max_tokens=3, ignore_eos=True)
    with (
        patch.object(start, "Interpreter", lambda: device),
        LLM(twins.shared("qwen2_moe"), device="cuda", speculation=False) as llm,
    ):
        device.events.clear()
        with NoBlockingCopies():
            llm.generate(["One", "Two"], params, use_tqdm=False)
    events = [event for event in device.events if event in ("embedding", "wait")]
    assert events == ["embedding", *["embedding", "wait"] * 2, "wait"]


@pytest.mark.thorough
def test_the_server_chats_and_streams():
    with servers.launch(twins.shared("olmo2"), "--threads", "1") as server:
        create = server.openai().chat.completions.create
        request = {"model": server.model, "messages": [{"role": "user", "content": "The sky"}]}
        request |= {"max_tokens": 12, "temperature": 0}
        whole = create(**request).choices[0].message.content
        chunks = [chunk.choices[0].delta.content or "" for chunk in create(**request, stream=True)]
        assert whole and "".join(chunks) == whole
        assert THEIRS in server.log()


@pytest.mark.thorough
def test_a_stream_goes_on_unchanged_after_a_kill():
    folder = twins.shared("olmo3")
    request = Request(
        "The sky", SamplingParams(seed=0, max_tokens=400, ignore_eos=True, logprobs=1)
    )
    with LLM(folder, **SMALL) as llm:
        (undisturbed,) = llm.generate(request.prompt, request.params, use_tqdm=False)

    async def main(engine):
        stream = await engine.submit([request])
        await until(lambda: engine.stats().generation_tokens > 0)
        os.kill(engine.pid, signal.SIGKILL)
        return await stream.results()

    with supervised(folder, **SMALL) as engine:
        (output,) = asyncio.run(main(engine))
        assert engine.stats().restarts == 1
    assert essence(output) == essence(undisturbed)
