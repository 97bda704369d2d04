"""LoRA adapters on a server of two ranks that speculates, through every API."""

import asyncio
import json
import os
import shutil
import signal

import pytest

from surefoot import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from surefoot.cli import run_batch
from tests import servers, tiny_adapters
from tests.server.helpers import complete, in_process, post

MESSAGES = [{"role": "user", "content": "Hello"}]
PROMPT = "Hello world"


@pytest.fixture(scope="module")
def requests(tiny_llama):
    return tiny_adapters.shared(tiny_llama)


@pytest.fixture(scope="module")
def served(tiny_llama, tiny_draft, requests):
    flags = ["--lora-modules", *(f"{each.lora_name}={each.lora_path}" for each in requests)]
    flags += ["--served-model-name", "base", "--api-key", "sk-goat", "--max-lora-rank", 8]
    flags += ["--speculative-model", tiny_draft, "--speculative-policy", "fixed"]
    flags += ["--num-speculative-tokens", 2, "--tensor-parallel-size", 2, "--threads", 1]
    with servers.launch(tiny_llama, *flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}) as s:
        yield s
        assert "unexpected" not in s.log()


@pytest.fixture(scope="module")
def expected(tiny_llama, requests):
    """By the model's name: the texts that follow `PROMPT` and `MESSAGES`."""
    params, texts = SamplingParams(temperature=0, max_tokens=16), {}
    with LLM(tiny_llama, enable_lora=True, speculation=False, threads=1) as llm:
        for name, each in zip(("base", "first", "second"), (None, *requests), strict=True):
            outputs = llm.generate(PROMPT, params, False, lora_request=each)
            outputs += llm.chat(MESSAGES, params, False, lora_request=each)
            texts[name] = [output.outputs[0].text for output in outputs]
    assert all(len(set(column)) == 3 for column in zip(*texts.values(), strict=True))
    return texts


def text(server, model, **fields):
    return complete(server, PROMPT, model=model, **fields)["choices"][0]["text"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["base", "first", "second"])
def test_every_api_chooses_by_model(served, expected, name):
    openai, (completion, chat) = served.openai(), expected[name]
    settings = {"model": name, "temperature": 0}
    reply = openai.completions.create(prompt=PROMPT, **settings)
    assert (reply.model, reply.choices[0].text) == (name, completion)
    chunks = openai.chat.completions.create(
        messages=MESSAGES, max_tokens=16, stream=True, **settings
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == chat
    reply = openai.responses.create(input=MESSAGES, max_output_tokens=16, **settings)
    assert (reply.model, reply.output_text) == (name, chat)
    reply = post(served, "/v1/messages", messages=MESSAGES, max_tokens=16, **settings)
    assert (reply["model"], reply["content"][0]["text"]) == (name, chat)


@pytest.mark.slow
def test_sglang_s_spellings_choose_too(served, expected):
    assert text(served, "base:first") == text(served, "", lora_path="first") == expected["first"][0]
    fields = {"text": [PROMPT] * 3, "sampling_params": {"temperature": 0, "max_new_tokens": 16}}
    replies = post(served, "/generate", lora_path=[None, "first", "second"], **fields)
    assert [reply["text"] for reply in replies] == [each[0] for each in expected.values()]
    refusal = served.http.post("/generate", json=fields | {"lora_path": "third"})
    assert refusal.status_code == 400 and "`third` is not loaded" in refusal.text
    refusal = served.http.post("/v1/completions", json={"model": "third", "prompt": PROMPT})
    assert refusal.status_code == 404 and "`base`, `first`, `second`" in refusal.text


@pytest.mark.slow
def test_models_lists_the_adapters(served, requests):
    base, *cards = served.openai().models.list().data
    assert (base.id, base.parent) == ("base", None)
    assert [(c.id, c.root, c.parent) for c in cards] == [
        (each.lora_name, each.lora_path, "base") for each in requests
    ]
    assert served.openai().models.retrieve("second") == cards[1]


@pytest.mark.slow
def test_adapters_are_loaded_replaced_and_unloaded_at_run_time(
    served, expected, requests, tiny_gpt2
):
    def call(path, **body):
        return served.http.post(path, json={"lora_name": "new"} | body)

    load, unload = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
    first, second, foreign = (r.lora_path for r in (*requests, tiny_adapters.shared(tiny_gpt2)[0]))
    assert served.http.post(load, headers={"Authorization": ""}).status_code == 401
    assert call(load, lora_path=first).text == "Success: LoRA adapter 'new' added successfully."
    for body, problem in [
        ({"lora_path": second}, "already been loaded"),
        ({"lora_path": second, "lora_name": "base"}, "name of the base model"),
        ({"lora_path": first + "/none", "load_inplace": True}, "does not exist"),
        ({"lora_path": foreign, "load_inplace": True}, "h.0.attn.c_attn.lora_A.weight names no"),
    ]:
        assert (refusal := call(load, **body)).status_code == 400 and problem in refusal.text
    assert text(served, "new") == expected["first"][0]
    before = complete(served, model="new")["system_fingerprint"]
    assert call(load, lora_path=second, load_inplace=True).status_code == 200
    assert complete(served, model="new")["system_fingerprint"] != before
    assert text(served, "new") == expected["second"][0]
    assert [call(unload).status_code for _ in range(2)] == [200, 404]
    assert text(served, "second") == expected["second"][0], "it had the same content"

    reply = call("/load_lora_adapter", lora_path=first).json()
    assert reply["success"] and reply["loaded_adapters"]["new"] == first
    assert [call("/unload_lora_adapter").json()["success"] for _ in range(2)] == [True, False]


@pytest.mark.slow
def test_a_stream_outlives_its_adapter_s_name_its_files_and_the_engine(
    served, tiny_llama, tmp_path
):
    folder = tiny_adapters.build(tmp_path / "gone", tiny_llama, seed=5)
    post(served, "/load_lora_adapter", lora_name="gone", lora_path=str(folder))
    shutil.rmtree(folder)
    settings = {"model": "gone", "prompt": PROMPT, "temperature": 0, "max_tokens": 300}
    settings |= {"logprobs": 0, "extra_body": {"ignore_eos": True}}
    create = served.openai().completions.create
    whole, chunks = create(**settings).choices[0], create(stream=True, **settings)
    logprobs = next(chunks).choices[0].logprobs.token_logprobs
    os.kill(served.engine_pid(), signal.SIGKILL)
    assert "gone" not in post(served, "/unload_lora_adapter", lora_name="gone")["loaded_adapters"]
    logprobs += [p for chunk in chunks for p in chunk.choices[0].logprobs.token_logprobs]
    assert logprobs == whole.logprobs.token_logprobs
    assert "Starting another" in served.log()


def test_loading_at_run_time_is_opt_in(engine):
    async def load():
        async with in_process(engine) as client:
            body = {"lora_name": "a", "lora_path": "/none"}
            return await client.post("/v1/load_lora_adapter", json=body)

    refusal = asyncio.run(load())
    assert refusal.status_code == 404 and "--allow-runtime-lora-updating" in refusal.text


@pytest.mark.thorough
def test_the_async_engine_takes_lora_requests(tiny_llama, requests, expected):
    async def answer(engine, request):
        params = SamplingParams(temperature=0, max_tokens=16)
        outputs = [o async for o in engine.generate(PROMPT, params, "", lora_request=request)]
        return outputs[-1].outputs[0].text

    async def main():
        args = AsyncEngineArgs(tiny_llama, enable_lora=True, speculation=False, threads=1)
        async with AsyncLLMEngine(args) as engine:
            assert await engine.add_lora(requests[0]) and await engine.list_loras() == {1}
            texts = await asyncio.gather(*(answer(engine, each) for each in (None, *requests)))
            assert await engine.remove_lora(1) and await engine.list_loras() == {2}
            return texts

    assert asyncio.run(main()) == [each[0] for each in expected.values()]


@pytest.mark.thorough
def test_a_batch_file_chooses_by_model(tiny_llama, requests, expected, tmp_path):
    body = {"model": "first", "prompt": PROMPT, "temperature": 0}
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "1", "url": "/v1/completions", "body": body}))
    flags = ["-i", source, "-o", target, "--lora-modules", f"first={requests[0].lora_path}"]
    assert run_batch.main([str(each) for each in (tiny_llama, *flags)]) == 0
    reply = json.loads(target.read_text())["response"]["body"]
    assert reply["choices"][0]["text"] == expected["first"][0]
