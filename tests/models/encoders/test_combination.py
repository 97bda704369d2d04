"""Images with every other feature, bit for bit, and what the caches keep of them."""

import asyncio
import os
import signal
import threading

import pytest
from PIL import Image

from surefoot import LLM, SamplingParams
from surefoot.frontend.images import pictures
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.text.template import Chat
from surefoot.models.encoders import inputs
from surefoot.models.encoders.encoder import Encoder
from tests import combination, tiny, tiny_vision
from tests.combination import ENGINE_FEATURES, WITH_IMAGES, case_id, pairwise
from tests.frontend.helpers import complete, essence, supervised, until
from tests.tiny_vision import IMAGE, asking, file_of, picture

CROWDED = {"lookup": "own", "max_total_tokens": 5 * 32, "max_num_batched_tokens": 7}
SCORED = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=1)
SMALL = {"threads": 1, "max_total_tokens": 1024, "speculation": False}


def case_of(family, drafter, tree="chain", **settings):
    return CROWDED | {"model": f"{family} with images", "drafter": drafter, "tree": tree} | settings


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        case_of("qwen3_5", "mtp", max_num_batched_tokens=33),
        case_of("gemma3", "none", "adaptive", steps_in_flight=2, enable_lora=True),
        *(
            pytest.param(case, marks=pytest.mark.thorough)
            for case in pairwise(ENGINE_FEATURES | {"model": WITH_IMAGES})
        ),
    ],
    ids=case_id,
)
def test_images_combine(case, caplog):
    combination.check(case, caplog)
    prompts, *_ = combination.served_alone(case["model"], None)
    assert sum("multi_modal_data" in prompt for prompt in prompts) > 2


@pytest.mark.slow
@pytest.mark.parametrize("family", [pytest.param("qwen3_vl", marks=pytest.mark.thorough), "gemma3"])
def test_preemption_changes_nothing(family, caplog):
    case = {"model": f"{family} with images", "drafter": "draft", "lookup": "shared"}
    combination.check_preemption(case, caplog)


@pytest.mark.thorough
@pytest.mark.parametrize(("family", "size"), [("qwen3_vl", 2), ("gemma3", 3), ("gemma4", 2)])
def test_images_combine_on_several_ranks(family, size, caplog):
    combination.check(case_of(family, "draft", tensor_parallel_size=size), caplog)


def prompt_of(family, *images, before="The sky is blue", **fields):
    text = before + "".join(f"{tiny_vision.placeholder(family)} and" for _ in images)
    return {"prompt": text, "multi_modal_data": {"image": list(images)}, **fields}


@pytest.fixture
def encoded(monkeypatch):
    """The key of each image that an encoder of this process is given."""
    keys, encode = [], Encoder.encode
    monkeypatch.setattr(
        Encoder, "encode", lambda e, image: keys.append(image.key) or encode(e, image)
    )
    return keys


def test_an_image_is_read_once_and_never_taken_for_another(encoded, monkeypatch):
    first, other = picture(0, 32, 24), picture(0, 32, 24)
    other.putpixel((31, 23), (0, 0, 0))
    with LLM(tiny_vision.shared("qwen3_vl"), max_num_batched_tokens=5, **SMALL) as llm:

        def run(*images, **fields):
            return llm.generate(prompt_of("qwen3_vl", *images, **fields), SCORED, False)[0]

        fresh = run(first)
        before = fresh.prompt_token_ids.index(IMAGE)
        again = run(file_of(first))
        assert again.num_cached_tokens == len(fresh.prompt_token_ids) - 1
        assert essence(again) == essence(fresh)
        assert run(first, before="Another start").num_cached_tokens == 0
        assert len(encoded) == 1

        changed = run(other)
        assert changed.num_cached_tokens == before and essence(changed) != essence(fresh)
        # The same bytes and as many tokens, in another shape.
        assert run(Image.frombytes("RGB", (24, 32), first.tobytes())).num_cached_tokens == before
        assert llm.generate([fresh.prompt_token_ids], SCORED, False)[0].num_cached_tokens == before
        assert run(first, other).num_cached_tokens == len(fresh.prompt_token_ids)
        assert len(encoded) == 3
        assert run(first, cache_salt="another tenant").num_cached_tokens == 0
        assert len(encoded) == 4

        monkeypatch.setattr(inputs, "CACHE_BYTES", 0)
        for image in (other, first):  # Each evicts the other, but lasts over its own chunks.
            run(image, before="A third start")
        assert len(encoded) == 5


@pytest.mark.slow
def test_an_image_that_is_longer_than_a_window_and_a_step_still_runs_whole():
    """The windows' pool holds one such sequence at a time. Some prompts end with their image."""
    family = "gemma4"
    prompts = [prompt_of(family, picture(i), picture(9), before="A goat" * i) for i in range(4)]
    with LLM(tiny_vision.shared(family), **SMALL | combination.PLAIN) as llm:
        ids = llm.generate(prompts[0], SCORED, False)[0].prompt_token_ids
        prompts += [prompts[0] | {"prompt_token_ids": ids[: -ids[::-1].index(IMAGE)]}] * 2
        alone = llm.generate(prompts, SCORED, False)
    tight = {"max_num_batched_tokens": 3, "swa_full_tokens_ratio": 0.01, "max_total_tokens": 512}
    with LLM(tiny_vision.shared(family), **SMALL | tight) as llm:
        assert list(map(essence, llm.generate(prompts, SCORED, False))) == list(map(essence, alone))


@pytest.mark.thorough
def test_text_is_served_while_many_images_wait_to_be_decoded(monkeypatch):
    opened, decode = threading.Event(), pictures.decode
    prompt = prompt_of("qwen3_vl", picture(0))
    request = Request(prompt["prompt"], SCORED, images=prompt["multi_modal_data"]["image"])

    async def main(engine):
        waiting = [asyncio.create_task(engine.submit([request])) for _ in range(40)]
        await asyncio.sleep(0)
        try:
            await asyncio.wait_for(complete(engine, [Request(Chat([asking("Hi")]), SCORED)]), 60)
            assert not any(task.done() for task in waiting)
        finally:
            opened.set()
        assert all([await (await task).results() for task in waiting])

    with supervised(tiny_vision.shared("qwen3_vl"), **SMALL) as engine:
        monkeypatch.setattr(pictures, "decode", lambda source: opened.wait() and decode(source))
        asyncio.run(main(engine))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@pytest.mark.slow
def test_an_image_s_embedding_has_the_same_bits_in_any_chunks(family):
    prompts = [prompt_of(family, picture(seed)) for seed in (0, 1, 0)]

    def vectors(**settings):
        with LLM(tiny_vision.shared(family), convert="embed", **SMALL | settings) as llm:
            return [output.outputs.embedding for output in llm.embed(prompts, use_tqdm=False)]

    first, other, again = whole = vectors(enable_prefix_caching=False)
    assert first == again != other
    assert vectors(max_num_batched_tokens=5) == whole


def test_new_weights_need_no_settings_and_forget_the_old_embeddings(tmp_path):
    source, prompt = tiny_vision.shared("qwen3_vl"), prompt_of("qwen3_vl", picture(0))
    trained = tiny.build_draft(tmp_path / "trained", source)
    with LLM(trained, **SMALL) as llm:
        expected = essence(llm.generate(prompt, SCORED, False)[0])
    (trained / "preprocessor_config.json").unlink()
    with LLM(source, **SMALL) as llm:
        assert essence(llm.generate(prompt, SCORED, False)[0]) != expected
        llm.update_weights_from_disk(str(trained))
        assert essence(llm.generate(prompt, SCORED, False)[0]) == expected


@pytest.mark.slow
def test_two_ranks_agree_with_one_and_go_on_unchanged_after_a_crash():
    folder, prompt = tiny_vision.shared("qwen3_vl"), prompt_of("qwen3_vl", picture(0), picture(1))
    params = SamplingParams(seed=0, n=2, max_tokens=300, ignore_eos=True, logprobs=0)
    request = Request(prompt["prompt"], params, images=prompt["multi_modal_data"]["image"])

    async def main(engine):
        (undisturbed,) = await (await engine.submit([request])).results()
        tokens, stream = engine.stats().generation_tokens, await engine.submit([request])
        await until(lambda: engine.stats().generation_tokens > tokens)
        os.kill(engine.pid, signal.SIGKILL)
        assert essence((await stream.results())[0]) == essence(undisturbed)
        assert engine.stats().restarts == 1
        return undisturbed.outputs[0]

    with supervised(folder, tensor_parallel_size=2, **SMALL) as engine:
        sharded = asyncio.run(main(engine))
    with LLM(folder, **SMALL) as llm:
        whole = llm.generate(prompt, params, False)[0].outputs[0]
    assert (sharded.token_ids, sharded.logprobs) == (whole.token_ids, whole.logprobs)
