"""An MLP speculator, named by the address of its page, and streams of several samples."""

import shutil

import pytest

from tests import tiny, tiny_heads
from tests.scenarios.twins import POLICIES, assert_speculated, complete, plainly, serve

PROMPT = "The quick brown fox"
STREAMED = {"n": 2, "max_tokens": 60, "seed": 1, "temperature": 0.8}
RANKED = STREAMED | {"best_of": 4}


def cached_as(name, folder, cache):
    """Puts a checkpoint where a download of `name` would have."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
def test_each_sample_streams_to_its_end(tiny_llama, tmp_path, policy):
    env = cached_as("tiny/accelerator", tiny_heads.shared("mlp", tiny_llama), tmp_path)
    with serve(
        f"--model {tiny_llama} --speculative_model https://huggingface.co/tiny/accelerator "
        f"--use-v2-block-manager --enforce-eager {policy}",
        env,
    ) as server:
        client, texts, endings = server.openai(), ["", ""], []
        model = client.models.list().data[0].id
        for chunk in client.completions.create(
            model=model, prompt=PROMPT, stream=True, echo=False, **STREAMED
        ):
            for choice in chunk.choices:
                texts[choice.index] += choice.text
                endings += [choice.index] * (choice.finish_reason in ("stop", "length"))
        served = [complete(server, PROMPT, params) for params in (STREAMED, RANKED)]
        assert_speculated(server, policy)

    assert served == plainly(tiny_llama, [(PROMPT, STREAMED), (PROMPT, RANKED)])
    assert texts == tiny.tokenizer().batch_decode(served[0], skip_special_tokens=True)
    assert sorted(endings) == [0, 1] and texts[0] != texts[1]
